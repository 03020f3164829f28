"""The three transforms on which torch builds `torch.fft`, `stft` and `istft`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from hitorch._ops.registry import aten, lowering

# torch's codes mean: no scaling, by the root of the length, and by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = ("forward", "ortho", "backward")
_MOST_AXES = 3  # of one XLA transform


@lowering(aten._fft_c2c.default)
def complex_to_complex(x: Array, dims: Sequence[int], scaling: int, forward: bool) -> Array:
    transform = jnp.fft.fftn if forward else jnp.fft.ifftn
    norm = (_FORWARD_NORMS if forward else _INVERSE_NORMS)[scaling]
    for start in range(0, len(dims), _MOST_AXES):
        x = transform(x, axes=dims[start : start + _MOST_AXES], norm=norm)
    return x


@lowering(aten._fft_r2c.default)
def real_to_complex(x: Array, dims: Sequence[int], scaling: int, onesided: bool) -> Array:
    transform = jnp.fft.rfft if onesided else jnp.fft.fft
    x = transform(x, axis=dims[-1], norm=_FORWARD_NORMS[scaling])
    return complex_to_complex(x, dims[:-1], scaling, forward=True)


@lowering(aten._fft_c2r.default)
def complex_to_real(x: Array, dims: Sequence[int], scaling: int, length: int) -> Array:
    x = complex_to_complex(x, dims[:-1], scaling, forward=False)
    return jnp.fft.irfft(x, length, axis=dims[-1], norm=_INVERSE_NORMS[scaling])
