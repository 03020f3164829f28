"""Tensors made from a few numbers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.promotion import cast, is_complex, is_inexact
from hitorch._ops.registry import aten, lowering


@lowering(aten.scalar_tensor.default)
def scalar_tensor(value: Array) -> Array:
    return value


def _range_meta(op: Any) -> Callable[..., torch.Tensor]:
    """Only the CPU kernel knows how it rounds the length of a range of floats."""

    def meta(*bounds: Any, **options: Any) -> torch.Tensor:
        if op.overloadpacket is aten.range or not all(isinstance(each, int) for each in bounds):
            options["device"] = "cpu"
        return op(*bounds, **options)

    return meta


def arange(*bounds: Any, out: ShapeDtypeStruct) -> Array:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    dtype = np.float64 if is_inexact(out.dtype) else np.int64
    return cast(start, dtype) + cast(step, dtype) * lax.iota(dtype, out.shape[0])


for _op in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.range.step):
    lowering(_op, shaped_by=["start", "end", "step"], meta=_range_meta(_op))(arange)


def evenly_spaced(start: Array, end: Array, steps: int) -> Array:
    """Each half counts from its own end, so that both ends are exact."""
    if steps == 1:
        return start[None]
    position = cast(lax.iota(np.int64, steps), start.dtype)
    step = (end - start) / (steps - 1)
    is_low = lax.iota(np.int64, steps) < steps // 2
    return jnp.where(is_low, start + step * position, end - step * (steps - 1 - position))


def _spacing_meta(op: Any) -> Callable[..., torch.Tensor]:
    """torch's meta kernels read tensor bounds, and accept a real dtype for complex ones."""

    def meta(start: Any, end: Any, steps: int, *base: float, **options: Any) -> torch.Tensor:
        bounds = [
            torch.ones_like(each, device="cpu") if torch.is_tensor(each) else each
            for each in (start, end)
        ]
        sample = op(*bounds, min(steps, 2), *base, **{**options, "device": "cpu"})
        return torch.empty(steps, dtype=sample.dtype, device="meta")

    return meta


def _double(x: Array, like: ShapeDtypeStruct) -> Array:
    return cast(x, np.complex128 if is_complex(like.dtype) else np.float64)


def linspace(start: Array, end: Array, steps: int, *, out: ShapeDtypeStruct) -> Array:
    start, end = (_double(cast(each, out.dtype), out) for each in (start, end))
    return evenly_spaced(start, end, steps)


def logspace(start: Array, end: Array, steps: int, base: float, *, out: ShapeDtypeStruct) -> Array:
    if steps > 1:
        start, end = cast(start, out.dtype), cast(end, out.dtype)
    exponents = evenly_spaced(_double(start, out), _double(end, out), steps)
    return jnp.power(cast(base, exponents.dtype), exponents)


for _name in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"):
    for _packet, _fn in ((aten.linspace, linspace), (aten.logspace, logspace)):
        _op = getattr(_packet, _name)
        lowering(_op, meta=_spacing_meta(_op))(_fn)


@lowering(aten.eye.default, aten.eye.m)
def eye(*_: int, out: ShapeDtypeStruct) -> Array:
    return jnp.eye(*out.shape, dtype=out.dtype)
