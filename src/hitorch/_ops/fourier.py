"""The three transforms on which torch builds `torch.fft`, `stft` and `istft`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from hitorch._ops.registry import aten, lowering

# torch's codes mean: no scaling, by the root of the length, and by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = ("forward", "ortho", "backward")
_MOST_AXES = 3  # of one XLA transform


def _forward(x: Array, dim: int, norm: str) -> Array:
    """As a matrix. With more axes, XLA's partitioner may abort the process if `dim` is split."""
    rows = jnp.moveaxis(x, dim, -1)
    transformed = jnp.fft.fft(rows.reshape(-1, rows.shape[-1]), norm=norm)
    return jnp.moveaxis(transformed.reshape(rows.shape), -1, dim)


@lowering(aten._fft_c2c.default)
def complex_to_complex(x: Array, dims: Sequence[int], scaling: int, forward: bool) -> Array:
    if forward:
        for dim in dims:
            x = _forward(x, dim, _FORWARD_NORMS[scaling])
        return x
    for start in range(0, len(dims), _MOST_AXES):
        x = jnp.fft.ifftn(x, axes=dims[start : start + _MOST_AXES], norm=_INVERSE_NORMS[scaling])
    return x


@lowering(aten._fft_r2c.default)
def real_to_complex(x: Array, dims: Sequence[int], scaling: int, onesided: bool) -> Array:
    if not onesided:
        return complex_to_complex(x, dims, scaling, forward=True)
    x = jnp.fft.rfft(x, axis=dims[-1], norm=_FORWARD_NORMS[scaling])
    return complex_to_complex(x, dims[:-1], scaling, forward=True)


@lowering(aten._fft_c2r.default)
def complex_to_real(x: Array, dims: Sequence[int], scaling: int, length: int) -> Array:
    x = complex_to_complex(x, dims[:-1], scaling, forward=False)
    return jnp.fft.irfft(x, length, axis=dims[-1], norm=_INVERSE_NORMS[scaling])
