"""Losses whose targets are class indices."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.checks import checked_index
from hitorch._ops.promotion import widen
from hitorch._ops.registry import aten, lowering

NONE, MEAN, SUM = range(3)


def _classes(target: Array, shape: tuple[int, ...], ignored: int) -> tuple[Array, Array, int]:
    """The targets with a class axis of size one, which of them count, and that axis."""
    axis = min(len(shape) - 1, 1)
    target = target.astype(jnp.int64).reshape(*shape[:axis], 1, *shape[axis + 1 :])
    counts = target != ignored
    classes = checked_index(jnp.where(counts, target, 0), shape[axis], "nll_loss", IndexError)
    return classes, counts, axis


@lowering(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array, Array]:
    classes, counts, axis = _classes(target, x.shape, ignored)
    picked = widen(jnp.take_along_axis(x, classes, axis, mode="clip"))
    weights = jnp.ones_like(picked) if weight is None else widen(weight).ravel()[classes]
    losses = jnp.where(counts, -picked * weights, 0).squeeze(axis)
    total_weight = jnp.where(counts, weights, 0).sum()
    if reduction == NONE and x.ndim > 1:
        return losses, jnp.zeros_like(total_weight)
    return losses.sum() / total_weight if reduction == MEAN else losses.sum(), total_weight


@lowering(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default, unread=["self"])
def nll_loss_backward(
    grad: Array,
    x: ShapeDtypeStruct,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: int,
    total_weight: Array,
) -> Array:
    classes, counts, axis = _classes(target, x.shape, ignored)
    grad = -widen(grad).reshape(classes.shape if grad.size != 1 else ())
    if reduction == MEAN:
        grad = grad / widen(total_weight)
    if weight is not None:
        grad = grad * widen(weight).ravel()[classes]
    # A comparison fuses into the gradient of the softmax that follows, where a scatter would not.
    chosen = lax.broadcasted_iota(jnp.int32, x.shape, axis) == classes.astype(jnp.int32)
    return jnp.where(chosen & counts, grad, 0)
