"""The product of three tensors behind nn.Bilinear and its gradients."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from hitorch._ops.layers.spatial import Ints
from hitorch._ops.promotion import math_dtype
from hitorch._ops.registry import aten, lowering


@lowering(aten._trilinear.default)
def trilinear(a: Array, b: Array, c: Array, *dims: Any) -> Array:
    """Each factor lacks some axes of the product, of which some are then summed."""
    ndim = a.ndim + len(dims[0])

    def without(missing: Ints) -> list[int]:
        return sorted(set(range(ndim)) - {each % ndim for each in missing})

    first, second, third, result = map(without, dims[:4])
    wide = math_dtype(a.dtype)
    return jnp.einsum(a, first, b, second, c, third, result, preferred_element_type=wide)
