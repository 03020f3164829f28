"""Operators that draw random numbers."""

import jax
from jax import Array, ShapeDtypeStruct

from hitorch._ops.promotion import cast, math_dtype
from hitorch._ops.registry import aten, lowering


@lowering(aten.normal_.default, unread=["self"], operands=["mean", "std"])
def normal(target: ShapeDtypeStruct, mean: Array, std: Array, *, key: Array) -> Array:
    dtype = math_dtype(target.dtype)
    return jax.random.normal(key, target.shape, dtype) * cast(std, dtype) + cast(mean, dtype)


@lowering(aten.bernoulli_.float, unread=["self"], operands=["p"])
def bernoulli(target: ShapeDtypeStruct, p: Array, *, key: Array) -> Array:
    return jax.random.bernoulli(key, cast(p, "float32"), target.shape)
