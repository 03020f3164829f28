"""torchvision's operators for object detection.

They exist only once torchvision is imported, so these functions are not in the table of lowerings.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hitorch._ops.checks import checked_index
from hitorch._ops.promotion import widen


def nms(boxes: Array, scores: Array, threshold: Array) -> tuple[Array, Array]:
    """Indices that begin with the boxes to keep, best first, and how many those are."""
    order = jnp.argsort(scores, descending=True, stable=True)
    lows, highs = jnp.split(widen(boxes)[order], 2, 1)
    areas, ranks = (highs - lows).prod(1), jnp.arange(len(boxes))

    def suppress(rank: Array, kept: Array) -> Array:
        sides = jnp.minimum(highs, highs[rank]) - jnp.maximum(lows, lows[rank])
        shared = jnp.maximum(sides, 0).prod(1)
        overlaps = shared / (areas[rank] + areas - shared) > threshold
        return kept & ~(overlaps & (ranks > rank) & kept[rank])

    kept = lax.fori_loop(0, len(boxes), suppress, jnp.ones(len(boxes), bool))
    return order[jnp.argsort(~kept, stable=True)], kept.sum()


def _over_samples(
    visit: Callable[[Array, tuple[Array, ...], Array], Array],
    total: Array,
    shape: tuple[int, ...],
    regions: Array,
    scale: float,
    bins: tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
) -> Array:
    """Fold `visit(total, (image, row, column), weight)` over the pixels that every bin averages.

    Those four have the shape [regions, *bins]. Without a sampling ratio, the number of samples
    in a bin follows from the size of its region, and the loop runs to the largest.
    """
    image = checked_index(regions[:, 0].astype(jnp.int32), shape[0], "roi_align", IndexError)
    corners = regions[:, 1:] * scale - (0.5 if aligned else 0)
    starts, ends = corners[:, 1::-1], corners[:, :1:-1]
    spans = (ends - starts if aligned else jnp.maximum(ends - starts, 1)) / jnp.array(
        bins, ends.dtype
    )
    counts: Any = jnp.full_like(spans, sampling_ratio) if sampling_ratio > 0 else jnp.ceil(spans)
    counts = jnp.where(jnp.isfinite(counts), counts, 0)
    rows, columns = jnp.maximum(counts.max(0), 1).astype(jnp.int32)

    def taps(axis: int, sample: Array) -> list[tuple[Array, Array]]:
        start, span, count = (each[:, axis, None] for each in (starts, spans, counts))
        size, offset = shape[2 + axis], sample.astype(span.dtype) + 0.5
        position = start + jnp.arange(bins[axis], dtype=span.dtype) * span + offset * span / count
        inside = (sample < count) & (position >= -1) & (position <= size)
        position = jnp.where(inside, jnp.clip(position, 0, size - 1), 0)
        low, share = position.astype(jnp.int32), position % 1
        pairs = (low, 1 - share), (jnp.minimum(low + 1, size - 1), share)
        return [(index, jnp.where(inside, weight / count, 0)) for index, weight in pairs]

    def step(sample: Array, total: Array) -> Array:
        for (y, p), (x, q) in itertools.product(
            taps(0, sample // columns), taps(1, sample % columns)
        ):
            at = image[:, None, None], y[:, :, None], x[:, None, :]
            total = visit(total, at, (p[:, :, None] * q[:, None, :])[..., None])
        return total

    return lax.fori_loop(jnp.int32(0), rows * columns, step, total)


def roi_align(x: Array, regions: Array, scale: float, height: int, width: int, *rest: Any) -> Array:
    pixels = jnp.moveaxis(widen(x), 1, -1)

    def gather(total: Array, at: tuple[Array, ...], weight: Array) -> Array:
        return total + jnp.where(weight != 0, pixels[at], 0) * weight

    zeros = jnp.zeros((len(regions), height, width, x.shape[1]), pixels.dtype)
    pooled = _over_samples(gather, zeros, x.shape, widen(regions), scale, (height, width), *rest)
    return jnp.moveaxis(pooled, -1, 1)


def roi_align_backward(grad: Array, regions: Array, scale: float, *rest: Any) -> Array:
    bins, shape, options = rest[:2], rest[2:6], rest[6:]
    grad = jnp.moveaxis(widen(grad), 1, -1)

    def scatter(total: Array, at: tuple[Array, ...], weight: Array) -> Array:
        return total.at[at].add(jnp.where(weight != 0, grad, 0) * weight)

    pixels = jnp.zeros((shape[0], *shape[2:], shape[1]), grad.dtype)
    if len(regions):
        pixels = _over_samples(scatter, pixels, shape, widen(regions), scale, bins, *options)
    return jnp.moveaxis(pixels, -1, 1)
