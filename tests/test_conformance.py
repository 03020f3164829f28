"""A fixed part of the conformance sweep, from every family of operators and in every mode.

`python -m conformance.sweep` runs all of it.
"""

import functools

import pytest
from conformance.outcomes import all_checks, known_failures, run_check, surprises

SUBSET = {
    "float32": """
        add addmm argmax bincount cat cumsum erfinv fft.rfft gather index_put linalg.eigh
        linalg.inv logsumexp masked_select nn.functional.avg_pool1d nn.functional.conv1d
        nn.functional.cross_entropy nn.functional.gelu nn.functional.interpolate.bilinear
        nn.functional.pad.reflect nonzero normal sparse.sampled_addmm special.i1 topk var_mean
    """,
    "gradients": """
        atan2 bmm index_select linalg.det nn.functional.batch_norm nn.functional.embedding
        nn.functional.layer_norm nn.functional.mse_loss nn.functional.silu scatter_add softmax
        unfold
    """,
    "int64": "arange bitwise_left_shift div.floor_rounding mm pow remainder sum tril_indices",
    "bool": "addr any logical_xor masked_fill where",
    "bfloat16": "addcmul baddbmm log_softmax mean nn.functional.rms_norm sigmoid",
    "float64": "cummax lgamma linalg.cholesky matrix_exp nn.functional.ctc_loss roll",
    "complex64": "abs exp fft.ifft2 mul vdot view_as_real",
    "noncontiguous": "as_strided flip index_add lerp mv nn.functional.pixel_shuffle reshape",
    "variants": "addmv clamp cumprod index_copy linalg.cross sub tril",
    "errors": "cat dot gather kthvalue linalg.lstsq narrow nn.functional.conv2d sub",
    "modules_train": "nn.BatchNorm1d nn.GRUCell nn.Linear",
    "modules_eval": "nn.ConvTranspose1d nn.GroupNorm nn.MaxPool2d",
    "optimizers": "AdamW.foreach RMSprop SGD",
}


@functools.cache
def _checks():
    return {key[1:]: (key, check) for key, check in all_checks().items()}


@pytest.mark.parametrize(
    ("entry", "mode"), [(entry, mode) for mode, names in SUBSET.items() for entry in names.split()]
)
def test_entry(entry, mode):
    assert not surprises([run_check(*_checks()[entry, mode])], known_failures())
