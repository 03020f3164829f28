"""The `reduction` argument of a loss."""

from jax import Array

from hitorch._ops.promotion import widen

NONE, MEAN, SUM = range(3)


def reduce_losses(losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def share_of(grad: Array, reduction: int, count: int) -> Array:
    """The gradient of each of the `count` losses that were reduced."""
    return widen(grad) / count if reduction == MEAN else widen(grad)
