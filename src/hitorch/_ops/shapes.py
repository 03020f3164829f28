"""Operators that rearrange elements into a new tensor."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from hitorch._ops.promotion import cast
from hitorch._ops.registry import aten, lowering


@lowering(aten.cat.default)
def cat(parts: Sequence[Array], dim: int, *, out: ShapeDtypeStruct) -> Array:
    return jnp.concatenate([cast(part, out.dtype) for part in parts if part.size], dim)
