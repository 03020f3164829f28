"""Computing in float64, for formulas that cancel too many digits to work in float32."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from hitorch._ops.promotion import cast


def in_double(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn` gets its arrays in float64, and broadcast to one shape."""

    @functools.wraps(fn)
    def widened(*arrays: Array) -> Array:
        return fn(*jnp.broadcast_arrays(*(cast(each, np.float64) for each in arrays)))

    return widened
