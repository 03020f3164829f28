"""A convolution with a group for each channel, as a sum over the places of its window.

XLA's CPU kernels take the groups one at a time, which is eight times slower. For the weight's
gradient, they multiply every channel by every other.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hitorch._ops.dims import are_known
from hitorch._ops.fusion import stored, sum_of_products
from hitorch._ops.layers.spatial import Ints
from hitorch._ops.layers.windows import window_padding
from hitorch._ops.promotion import is_floating, widen

_MOST_PLACES, _FEWEST_CHANNELS = 49, 8
# Below this, XLA's kernel for the weight's gradient is as fast, for all that it wastes.
FEWEST_GRADIENT_CHANNELS = 128


def is_depthwise(x: Array, weight_shape: Ints, groups: int) -> bool:
    return (
        are_known(*x.shape, *weight_shape)
        and is_floating(x.dtype)
        and x.shape[1] == weight_shape[0] == groups >= _FEWEST_CHANNELS
        and math.prod(weight_shape[2:]) <= _MOST_PLACES
    )


def _places(
    x: Array,
    pads: Sequence[tuple[int, int, int]],
    window: Ints,
    positions: Ints,
    stride: Ints,
    dilation: Ints,
) -> list[Array]:
    """For each place in the window, what the window has there at each of its positions.

    The channels go last, so that the CPU's vectors run along them whatever the stride.
    """
    x = jnp.moveaxis(widen(x), 1, -1)
    x = stored(lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)]))
    places = []
    for place in np.ndindex(*window):
        sides = zip(np.multiply(place, dilation), positions, stride, strict=True)
        places.append(x[:, *(slice(at, at + (n - 1) * step + 1, step) for at, n, step in sides)])
    return places


def correlate_depthwise(
    x: Array,
    window: Array,
    *,
    shape: Ints,
    padding: Sequence[tuple[int, int]],
    stride: Ints,
    x_dilation: Ints,
    window_dilation: Ints,
) -> list[Array]:
    pads = [(*pair, gap - 1) for pair, gap in zip(padding, x_dilation, strict=True)]
    places = _places(x, pads, window.shape[2:], shape[2:], stride, window_dilation)
    weights = stored(widen(window).reshape(len(window), -1).T)
    return [jnp.moveaxis(sum_of_products(places, list(weights)), -1, 1)]


def depthwise_weight_gradient(
    x: Array, grad: Array, *, shape: Ints, padding: Ints, stride: Ints, dilation: Ints
) -> list[Array]:
    pads = window_padding(x.shape, grad.shape, shape[2:], stride, padding, dilation)[2:]
    places = _places(x, [(*each, 0) for each in pads], shape[2:], grad.shape[2:], stride, dilation)
    grad = stored(jnp.moveaxis(widen(grad), 1, -1))
    sums = [(each * grad).reshape(-1, shape[0]).sum(0) for each in places]
    return [jnp.stack(sums, 1).reshape(shape)]
