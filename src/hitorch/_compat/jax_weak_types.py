"""JAX has no public way to make an existing array weakly typed."""

import jax
from jax._src.lax import lax


def weakly_typed(array: jax.Array) -> jax.Array:
    return lax._convert_element_type(array, array.dtype, weak_type=True)
