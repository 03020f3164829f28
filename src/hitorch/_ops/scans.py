"""Running sums, products and extremes."""

from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.promotion import cast, widen
from hitorch._ops.registry import aten, lowering


@lowering(aten.cumsum)
def cumsum(x: Array, dim: int, *, out: ShapeDtypeStruct) -> Array:
    return lax.cumsum(widen(cast(x, out.dtype)), dim % x.ndim) if x.ndim else x


@lowering(aten.cumprod)
def cumprod(x: Array, dim: int, *, out: ShapeDtypeStruct) -> Array:
    return lax.cumprod(widen(cast(x, out.dtype)), dim % x.ndim) if x.ndim else x
