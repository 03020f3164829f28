"""Elementwise arithmetic, comparison and selection."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hitorch._ops.promotion import Promotion
from hitorch._ops.registry import aten, lowering

ARITHMETIC, EXACT = Promotion.ARITHMETIC, Promotion.EXACT


def scaled(x: Array, factor: Any) -> Array:
    return x if isinstance(factor, int) and factor == 1 else x * jnp.asarray(factor, x.dtype)


@lowering(aten.add, promote=ARITHMETIC, unpromoted=["alpha"])
def add(x: Array, y: Array, alpha: Any) -> Array:
    return x + scaled(y, alpha)


@lowering(aten.sub, promote=ARITHMETIC, unpromoted=["alpha"])
def sub(x: Array, y: Array, alpha: Any) -> Array:
    return x - scaled(y, alpha)


@lowering(aten.addcmul, promote=ARITHMETIC, unpromoted=["value"])
def addcmul(x: Array, y: Array, z: Array, *, value: Any) -> Array:
    return x + scaled(y, value) * z


@lowering(aten.addcdiv, promote=ARITHMETIC, unpromoted=["value"])
def addcdiv(x: Array, y: Array, z: Array, *, value: Any) -> Array:
    return x + scaled(y, value) / z


@lowering(aten.lerp, promote=ARITHMETIC)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    span = end - start
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


@lowering(aten.pow, promote=ARITHMETIC)
def power(base: Array, exponent: Array) -> Array:
    return jnp.power(base, exponent)


@lowering(aten.where.self, promote=EXACT, unpromoted=["condition"])
def where(condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, x, y)


_COMPUTED: dict[Any, Callable[..., Array]] = {
    aten.mul: jnp.multiply,
    aten.div.Tensor: jnp.divide,
    aten.div.Scalar: jnp.divide,
    aten.neg: lax.neg,
    aten.abs: jnp.abs,
    aten.exp: lax.exp,
    aten.log: lax.log,
    aten.sqrt: lax.sqrt,
    aten.rsqrt: lax.rsqrt,
    aten.reciprocal: jnp.reciprocal,
    aten.tanh: lax.tanh,
    aten.sigmoid: lax.logistic,
    aten.sin: lax.sin,
    aten.cos: lax.cos,
    aten.erf: lax.erf,
}
_EXACT: dict[Any, Callable[..., Array]] = {
    aten.eq: jnp.equal,
    aten.ne: jnp.not_equal,
    aten.lt: jnp.less,
    aten.le: jnp.less_equal,
    aten.gt: jnp.greater,
    aten.ge: jnp.greater_equal,
    aten.maximum: jnp.maximum,
    aten.minimum: jnp.minimum,
    aten.bitwise_and: jnp.bitwise_and,
    aten.bitwise_or: jnp.bitwise_or,
    aten.bitwise_not: jnp.bitwise_not,
}
for _promotion, _table in ((ARITHMETIC, _COMPUTED), (EXACT, _EXACT)):
    for _op, _fn in _table.items():
        lowering(_op, promote=_promotion)(_fn)
