"""Convolution: direct, transposed and grouped, and its gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.dims import are_known
from hitorch._ops.layers.depthwise import (
    FEWEST_GRADIENT_CHANNELS,
    correlate_depthwise,
    depthwise_weight_gradient,
    is_depthwise,
)
from hitorch._ops.layers.spatial import Ints, all_but, along, empty_following, per_axis, require
from hitorch._ops.layers.windows import window_padding, window_places
from hitorch._ops.precision import float32_precisions
from hitorch._ops.promotion import is_floating, math_dtype, widen
from hitorch._ops.registry import aten, lowering
from hitorch._ops.sites import on_one_device

# How many times larger than the weight the patches of a convolution may be, and its widest window.
_MOST_PATCH_RATIO, _WIDEST_UNROLLED = 1, 7


class _Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @staticmethod
    def of(weight: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> "_Geometry":
        rank = weight.ndim - 2
        return _Geometry(
            per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups
        )


def _correlate(
    x: Array,
    window: Array,
    shape: Ints,
    before: Ints,
    *,
    stride: Ints,
    x_dilation: Ints,
    window_dilation: Ints,
    **options: Any,
) -> Array:
    """Pads `x` by `before`, and pads or crops its far ends so that the result has `shape`."""
    padding = []
    for axis, low in enumerate(before):
        present = (x.shape[2 + axis] - 1) * x_dilation[axis]
        reach = (window.shape[2 + axis] - 1) * window_dilation[axis]
        high = (shape[2 + axis] - 1) * stride[axis] + reach - present - low
        # With symbolic sizes, what a stride leaves over is not cropped: JAX wants a number here.
        padding.append((low, low if jax.export.is_symbolic_dim(high) else high))
    # XLA's partitioner takes a window that needs no sliding for a matrix product, and then splits
    # channels without regard to groups. One more row of results keeps it a convolution.
    is_grouped = max(options.get(f"{kind}_group_count", 1) for kind in ("feature", "batch")) > 1
    sides = zip(padding, x.shape[2:], window.shape[2:], strict=True)
    if is_grouped and all(pads == (0, 0) and width in (1, size) for pads, size, width in sides):
        padding[0] = 0, stride[0]
    precision, dtype = float32_precisions().convolution, math_dtype(x.dtype)

    def portable(x: Array, window: Array) -> list[Array]:
        result = lax.conv_general_dilated(
            x,
            window,
            stride,
            padding,
            x_dilation,
            window_dilation,
            precision=precision,
            preferred_element_type=dtype,
            **options,
        )
        return [lax.slice_in_dim(result, 0, shape[2], axis=2)]

    if "dimension_numbers" in options or not is_depthwise(
        x, window.shape, options["feature_group_count"]
    ):
        return portable(x, window)[0]
    depthwise = functools.partial(
        correlate_depthwise,
        shape=shape,
        padding=padding,
        stride=stride,
        x_dilation=x_dilation,
        window_dilation=window_dilation,
    )
    results = [ShapeDtypeStruct(tuple(shape), dtype)]
    return on_one_device(["cpu"], depthwise, portable, results, x, window)[0]


def _direct(x: Array, weight: Array, geometry: _Geometry, shape: Ints) -> Array:
    return _correlate(
        x,
        weight,
        shape,
        geometry.padding,
        stride=geometry.stride,
        x_dilation=[1] * (x.ndim - 2),
        window_dilation=geometry.dilation,
        feature_group_count=geometry.groups,
    )


def _as_product(x: Array, weight: Array, geometry: _Geometry, shape: Ints) -> Array:
    """`_direct`, as the product of the weight and a matrix of the input's patches."""
    window = weight.shape[2:]
    pads = window_padding(x.shape, shape, window, *geometry[:3])
    patches = jnp.pad(x.swapaxes(0, 1), pads)
    for axis in range(-1, -len(window) - 1, -1):
        sizes = shape[axis], window[axis], geometry.stride[axis], geometry.dilation[axis]
        patches = jnp.stack(window_places(patches, patches.ndim + axis, *sizes), 1)
    rows = weight.reshape(len(weight), -1)
    product = jnp.matmul(
        rows, patches.reshape(rows.shape[1], -1), preferred_element_type=math_dtype(x.dtype)
    )
    return product.reshape(shape[1], shape[0], *shape[2:]).swapaxes(0, 1)


def _is_mostly_weight(weight: Array, geometry: _Geometry, shape: Ints) -> bool:
    """XLA's CPU kernel wants the weight transposed, which then costs more than making patches."""
    return (
        geometry.groups == 1
        and are_known(*shape, *weight.shape)
        and is_floating(weight.dtype)
        and max(weight.shape[2:]) <= _WIDEST_UNROLLED
        and shape[0] * math.prod(shape[2:]) <= _MOST_PATCH_RATIO * shape[1]
    )


def _transposed(x: Array, weight: Array, geometry: _Geometry, shape: Ints) -> Array:
    window = weight.shape[2:]
    grouped = weight.reshape(geometry.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    swapped = grouped.reshape(shape[1], -1, *window)
    sides = zip(window, geometry.dilation, geometry.padding, strict=True)
    return _correlate(
        x,
        lax.rev(swapped, range(2, x.ndim)),
        shape,
        [(size - 1) * dilation - padding for size, dilation, padding in sides],
        stride=[1] * len(window),
        x_dilation=geometry.stride,
        window_dilation=geometry.dilation,
        feature_group_count=geometry.groups,
    )


def _weight_gradient(x: Array, grad: Array, geometry: _Geometry, shape: Ints) -> Array:
    """Of a direct convolution."""

    def portable(x: Array, grad: Array) -> list[Array]:
        return [_slide_gradient(x, grad, geometry, shape)]

    if geometry.groups < FEWEST_GRADIENT_CHANNELS or not is_depthwise(x, shape, geometry.groups):
        return portable(x, grad)[0]
    depthwise = functools.partial(
        depthwise_weight_gradient,
        shape=shape,
        padding=geometry.padding,
        stride=geometry.stride,
        dilation=geometry.dilation,
    )
    results = [ShapeDtypeStruct(tuple(shape), math_dtype(x.dtype))]
    return on_one_device(["cpu"], depthwise, portable, results, x, grad)[0]


def _slide_gradient(x: Array, grad: Array, geometry: _Geometry, shape: Ints) -> Array:
    """`grad` slides over `x`, and the batch is what is summed."""
    groups, swapped = geometry.groups, (1, 0, *range(2, x.ndim))
    correlate = functools.partial(
        _correlate,
        window=grad,
        shape=shape,
        before=geometry.padding,
        stride=geometry.dilation,
        x_dilation=[1] * (x.ndim - 2),
        window_dilation=geometry.stride,
        dimension_numbers=lax.ConvDimensionNumbers(swapped, swapped, swapped),
    )

    def grouped_by_batch(x: Array) -> Array:
        return correlate(x, batch_group_count=groups)

    def grouped_by_feature(x: Array) -> Array:
        """XLA's CPU backend has a fast kernel for this form alone."""
        stacked = x.reshape(len(x), groups, -1, *x.shape[2:]).swapaxes(0, 1)
        return correlate(stacked.reshape(-1, *stacked.shape[2:]), feature_group_count=groups)

    if groups in (1, x.shape[1]):
        return grouped_by_batch(x)
    return lax.platform_dependent(x, cpu=grouped_by_feature, default=grouped_by_batch)


def _convolution_meta(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any
) -> torch.Tensor:
    transposed, groups = options[3], options[5]
    shape = aten.convolution(x, weight, bias, *options[:6]).shape
    require(
        x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype) and not x.is_complex(),
        "convolution: the input, the weight and the bias must have one real dtype.",
    )
    require(
        x.dim() == weight.dim()
        and x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups)
        and weight.shape[0] % groups == 0
        and (bias is None or bias.shape == shape[1:2]),
        f"convolution: a weight of shape {list(weight.shape)} in {groups} groups does not fit "
        f"the bias or an input of shape {list(x.shape)}.",
    )
    return empty_following(shape, x, weight)


@lowering(aten.convolution.default, aten._convolution.default, meta=_convolution_meta)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *cudnn_options: bool,
    out: ShapeDtypeStruct,
) -> Array:
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    if x.size == 0:
        result = jnp.zeros(out.shape, out.dtype)
    elif not transposed and _is_mostly_weight(weight, geometry, out.shape):
        on_cpu, elsewhere = (
            functools.partial(each, geometry=geometry, shape=out.shape)
            for each in (_as_product, _direct)
        )
        result = lax.platform_dependent(x, weight, cpu=on_cpu, default=elsewhere)
    else:
        result = (_transposed if transposed else _direct)(x, weight, geometry, out.shape)
    return result if bias is None else result + along(widen(bias), 1, x.ndim)


def _backward_meta(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias_shape: Any, *options: Any
) -> tuple[torch.Tensor | None, ...]:
    transposed, groups, wanted = options[3], options[5], options[6]
    require(
        grad.shape == _convolution_meta(x, weight, None, *options).shape and grad.dtype == x.dtype,
        "convolution_backward: the gradient must have the shape and dtype of the output.",
    )
    results = (
        empty_following(x.shape, x, weight),
        empty_following(weight.shape, x, weight),
        grad.new_empty(weight.shape[1] * groups if transposed else weight.shape[0]),
    )
    return tuple(each if keep else None for each, keep in zip(results, wanted, strict=True))


@lowering(aten.convolution_backward.default, meta=_backward_meta)
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
    *,
    out: Sequence[ShapeDtypeStruct | None],
) -> Sequence[Array | None]:
    if x.size == 0 or grad.size == 0:
        return [None if each is None else jnp.zeros(each.shape, each.dtype) for each in out]
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    adjoint, pair = (_direct, (grad, x)) if transposed else (_transposed, (x, grad))
    return (
        adjoint(grad, weight, geometry, x.shape) if wanted[0] else None,
        _weight_gradient(*pair, geometry, weight.shape) if wanted[1] else None,
        widen(grad).sum(all_but(1, grad.ndim)) if wanted[2] else None,
    )
