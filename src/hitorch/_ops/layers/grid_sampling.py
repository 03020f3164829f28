"""Sampling images and volumes at the points of a grid.

Limits are applied with `where`, so that a gradient at one is the CPU's, and not a half.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from hitorch._ops.layers.interpolation import cubic
from hitorch._ops.promotion import widen
from hitorch._ops.registry import aten, lowering

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _reflect(position: Array, low: float, span: int) -> Array:
    if span == 0:
        return jnp.zeros_like(position)
    distance = jnp.where(position < low, low - position, position - low) % (2 * span)
    return jnp.where(distance > span, 2 * span - distance, distance) + low


def _bring_inside(position: Array, size: int, padding: int, align_corners: bool) -> Array:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        position = _reflect(position, *((0, size - 1) if align_corners else (-0.5, size)))
    return jnp.where(position > 0, jnp.where(position < size - 1, position, size - 1), 0)


def _taps(
    coordinate: Array, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Array, Any]]:
    """The positions to read on one axis, as floats, each with its weight."""
    if align_corners:
        position = (coordinate + 1) * ((size - 1) / 2)
    else:
        position = (coordinate + 1) * (size / 2) - 0.5
    if mode == _CUBIC:
        left = jnp.floor(position)
        share = position - left
        distances = {-1: share + 1, 0: share, 1: 1 - share, 2: 2 - share}
        return [
            (_bring_inside(left + n, size, padding, align_corners), cubic(each, where=jnp.where))
            for n, each in distances.items()
        ]
    position = _bring_inside(position, size, padding, align_corners)
    if mode == _NEAREST:
        return [(jnp.round(position), 1)]
    left = jnp.floor(position)
    return [(left, 1 - (position - left)), (left + 1, position - left)]


def _sample_one(image: Array, grid: Array, *options: Any) -> Array:
    sizes = image.shape[1:]
    flat = image.reshape(len(image), math.prod(sizes))
    # A grid lists its coordinates from the last axis to the first.
    axes = [_taps(grid[..., -1 - n], size, *options) for n, size in enumerate(sizes)]
    total: Any = 0
    for corner in itertools.product(*axes):
        index: Any = 0
        inside: Any = True
        for (position, _), size in zip(corner, sizes, strict=True):
            inside &= (position >= 0) & (position < size)
            index = index * size + position.astype(jnp.int32 if flat.size < 2**31 else jnp.int64)
        weight = math.prod(each for _, each in corner)
        # The CPU's kernel for volumes skips what is outside. That for images multiplies it by 0.
        weight = jnp.where(inside, weight, 0) if len(sizes) == 3 else weight
        total += jnp.where(inside, jnp.take(flat, index, 1, mode="clip"), 0) * weight
    return total


@lowering(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Array, grid: Array, *options: Any) -> Array:
    return jax.vmap(lambda *pair: _sample_one(*pair, *options))(widen(x), widen(grid))


def _backward_meta(
    grad: torch.Tensor, x: torch.Tensor, grid: torch.Tensor, *options: Any
) -> tuple[torch.Tensor | None, torch.Tensor]:
    return x.new_empty(x.shape) if options[-1][0] else None, grid.new_empty(grid.shape)


@lowering(
    aten.grid_sampler_2d_backward.default,
    aten.grid_sampler_3d_backward.default,
    meta=_backward_meta,
)
def grid_sample_backward(grad: Array, x: Array, grid: Array, *options: Any) -> Sequence[Array]:
    _, backward = jax.vjp(lambda *pair: grid_sample(*pair, *options[:3]), widen(x), widen(grid))
    return backward(widen(grad))
