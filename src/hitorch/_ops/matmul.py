"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from hitorch._ops.promotion import math_dtype
from hitorch._ops.registry import aten, lowering


@lowering(aten.mm.default, aten.bmm.default)
def matmul(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, preferred_element_type=math_dtype(x.dtype))
