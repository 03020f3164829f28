"""The two operators of `torch.amp.GradScaler`."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from hitorch._ops.promotion import widen
from hitorch._ops.registry import aten, lowering


def _require_single(op: str, dtype: torch.dtype, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.numel() != 1 or tensor.dtype != dtype:
            raise RuntimeError(f"{op}: {name} must be a 1-element {dtype} tensor.")


def _unscale_meta(grads: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    name = "_amp_foreach_non_finite_check_and_unscale_"
    _require_single(name, torch.float32, found_inf=found, inv_scale=factor)
    if not all(each.is_floating_point() for each in grads):
        raise NotImplementedError(f"{name} is implemented for real floating tensors only.")


@lowering(
    aten._amp_foreach_non_finite_check_and_unscale_.default,
    writes=["self", "found_inf"],
    meta=_unscale_meta,
    probe=False,
)
def check_and_unscale(grads: list[Array], found: Array, factor: Array) -> tuple[None, Any]:
    finite = jnp.array([jnp.isfinite(each).all() for each in grads], bool).all()
    unscaled = [widen(each) * factor.reshape(()) for each in grads]
    return None, (unscaled, jnp.where(finite, found, 1))


def _update_meta(scale: torch.Tensor, streak: torch.Tensor, found: torch.Tensor, *_: Any) -> None:
    _require_single("_amp_update_scale_", torch.float32, current_scale=scale, found_inf=found)
    _require_single("_amp_update_scale_", torch.int32, growth_tracker=streak)


@lowering(
    aten._amp_update_scale_.default,
    writes=["self", "growth_tracker"],
    meta=_update_meta,
    probe=False,
)
def update_scale(
    scale: Array, streak: Array, found: Array, growth: float, backoff: float, interval: int
) -> tuple[None, Any]:
    overflowed, is_due = found.reshape(()) != 0, streak.reshape(()) + 1 == interval
    grown = scale * growth
    kept = jnp.where(is_due & jnp.isfinite(grown), grown, scale)
    new_scale = jnp.where(overflowed, scale * backoff, kept)
    return None, (new_scale, jnp.where(overflowed | is_due, 0, streak + 1))
