"""Reductions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from hitorch._ops.dims import reduced_axes
from hitorch._ops.promotion import cast, widen
from hitorch._ops.registry import aten, lowering

Dims = int | Sequence[int] | None


@lowering(aten.sum)
def total(x: Array, dim: Dims = None, keepdim: bool = False, *, out: ShapeDtypeStruct) -> Array:
    return jnp.sum(widen(cast(x, out.dtype)), reduced_axes(dim, x.ndim), keepdims=keepdim)


@lowering(aten.mean)
def mean(x: Array, dim: Dims = None, keepdim: bool = False, *, out: ShapeDtypeStruct) -> Array:
    return jnp.mean(widen(cast(x, out.dtype)), reduced_axes(dim, x.ndim), keepdims=keepdim)


@lowering(aten.amax, aten.max.default)
def largest(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.max(x, reduced_axes(dim, x.ndim), keepdims=keepdim)


@lowering(aten.any.default, aten.any.dim)
def any_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.any(x != 0, reduced_axes(dim, x.ndim), keepdims=keepdim)
