"""A fixed part of the conformance sweep, from every family of operators and in every mode.

`python -m conformance.sweep` runs all of it.
"""

import functools

import pytest
from conformance.outcomes import all_checks, known_failures, run_check, surprises

SUBSET = {
    "float32": """
        add addmm argmax cat cumsum einsum erfinv fft.rfft gather index_put linalg.eigh linalg.inv
        linalg.lu_factor logsumexp masked_select matmul nn.functional.adaptive_avg_pool2d
        nn.functional.avg_pool1d nn.functional.conv1d nn.functional.conv_transpose2d
        nn.functional.cross_entropy nn.functional.dropout nn.functional.gelu
        nn.functional.interpolate.bilinear nn.functional.pad.reflect nonzero normal
        repeat_interleave scatter_reduce.amax sort sparse.sampled_addmm special.i1 stft topk
        var_mean
    """,
    "gradients": """
        __getitem__ atan2 bmm cumprod fft.irfft index_select linalg.det
        nn.functional.adaptive_max_pool2d nn.functional.batch_norm nn.functional.conv2d
        nn.functional.embedding nn.functional.group_norm nn.functional.interpolate.nearest
        nn.functional.layer_norm nn.functional.linear nn.functional.mse_loss
        nn.functional.scaled_dot_product_attention nn.functional.silu prod scatter_add softmax std
        unfold
    """,
    "int64": """
        arange bincount bitwise_left_shift div.floor_rounding gcd max.reduction_with_dim mm
        nn.functional.one_hot pow remainder sum tril_indices
    """,
    "bool": "addr any cat eq logical_xor masked_fill where",
    "bfloat16": """
        addcmul baddbmm log_softmax mean nn.functional.conv1d nn.functional.layer_norm
        nn.functional.rms_norm sigmoid var
    """,
    "float64": """
        cummax lgamma linalg.cholesky linalg.solve linspace matrix_exp nn.functional.ctc_loss roll
    """,
    "complex64": "abs div.no_rounding_mode exp fft.ifft2 linalg.eig mul sum vdot view_as_real",
    "noncontiguous": """
        as_strided flip index_add lerp mv nn.functional.avg_pool2d nn.functional.pixel_shuffle
        reshape scatter take
    """,
    "variants": "addmv clamp cumprod index_copy linalg.cross masked_scatter pow sub topk tril",
    "errors": """
        cat dot gather index_select kthvalue linalg.lstsq masked_fill narrow nn.functional.conv2d
        sub view
    """,
    "modules_train": "nn.BatchNorm1d nn.GRUCell nn.LSTMCell nn.Linear nn.NLLLoss",
    "modules_eval": "nn.ConvTranspose1d nn.GroupNorm nn.MaxPool2d nn.TransformerEncoderLayer",
    "optimizers": "Adagrad.foreach Adam.fused AdamW.foreach RMSprop SGD",
}


@functools.cache
def _checks():
    return {key[1:]: (key, check) for key, check in all_checks().items()}


@pytest.mark.parametrize(
    ("entry", "mode"), [(entry, mode) for mode, names in SUBSET.items() for entry in names.split()]
)
def test_entry(entry, mode):
    assert not surprises([run_check(*_checks()[entry, mode])], known_failures())
