"""Weight normalization: a weight as a direction and a length."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from hitorch._ops.layers.spatial import all_but
from hitorch._ops.promotion import widen
from hitorch._ops.registry import aten, lowering


def _meta(direction: torch.Tensor, length: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    wide = torch.promote_types(length.dtype, torch.float32)
    return direction.new_empty(direction.shape), length.new_empty(length.shape, dtype=wide)


def _row_sums(x: Array, dim: int) -> Array:
    return jnp.sum(x, all_but(dim % x.ndim, x.ndim), keepdims=True)


@lowering(aten._weight_norm_interface.default, meta=_meta)
def weight_norm(direction: Array, length: Array, dim: int) -> tuple[Array, Array]:
    direction = widen(direction)
    norms = jnp.sqrt(_row_sums(direction**2, dim))
    return direction * (widen(length).reshape(norms.shape) / norms), norms.reshape(length.shape)


def _backward_meta(grad: Any, direction: Any, length: Any, *_: Any) -> tuple[torch.Tensor, ...]:
    return direction.new_empty(direction.shape), length.new_empty(length.shape)


@lowering(aten._weight_norm_interface_backward.default, meta=_backward_meta)
def weight_norm_backward(
    grad: Array, direction: Array, length: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    grad, direction = widen(grad), widen(direction)
    overlap = _row_sums(grad * direction, dim)
    norms, lengths = (widen(each).reshape(overlap.shape) for each in (norms, length))
    grad_direction = lengths / norms * (grad - direction * overlap / norms**2)
    return grad_direction, (overlap / norms).reshape(length.shape)
