"""What the `auto` engine runs on CPU tensors, for operators that have no CPU kernel to suit."""

import functools
from typing import Any

import jax
import torch

from hitorch._compat.torch_dispatch import OpOverload
from hitorch._dispatch.routing import lowered
from hitorch._ops.factories import INTEGER_RANGE
from hitorch._ops.layers.attention import ATTENTION, ATTENTION_BACKWARD
from hitorch._ops.layers.attention_in_torch import attention_backward_in_torch, attention_in_torch
from hitorch._ops.masks import ASSIGN_SELECTED
from hitorch._ops.registry import aten
from hitorch._runtime.aten import Declined, host_kernel
from hitorch._tensor.tensors import buffer_of, empty_tensor

Tensor = torch.Tensor

_FEWEST_DRAWS = 1024
_FEWEST_CHANNELS = 16


@host_kernel(INTEGER_RANGE)
def integer_range(start: int, step: int, length: int) -> Tensor:
    return torch.arange(start, start + step * length, step, device="cpu")


@host_kernel(ASSIGN_SELECTED)
def assign_selected(
    x: Tensor, dim: int, mask: Tensor, values: Tensor, count: int | None, accumulate: bool
) -> Tensor:
    if count is not None:
        values = values.narrow(dim + mask.dim() - x.dim() - 1, 0, count)
    return aten.index_put_(x, [*[None] * dim, mask.bool()], values.to(x.dtype), accumulate)


@host_kernel(aten.addbmm_.default)
def add_summed_products(x: Tensor, first: Tensor, second: Tensor, **factors: Any) -> Tensor:
    """The CPU would resize an `x` of another shape, which the device tensor would not follow."""
    if x.shape != (*first.shape[1:2], *second.shape[2:]):
        raise Declined
    return x.addbmm_(first, second, **factors)


@host_kernel(aten._embedding_bag.default)
def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *args: Any) -> Any:
    """The CPU may leave out the bag of each index, which the backward lowering needs."""
    result, bags, *rest = aten._embedding_bag.default(weight, indices, offsets, *args)
    if bags.numel() != indices.numel():
        positions = torch.arange(indices.numel(), dtype=offsets.dtype, device="cpu")
        bags = (torch.bucketize(positions, offsets, right=True) - 1).to(bags.dtype)
    return result, bags, *rest


@host_kernel(aten.max_pool2d_with_indices.default)
def max_pool(x: Tensor, *options: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """The CPU vectorizes over channels only, and only where those are last."""
    pool = aten.max_pool2d_with_indices.default
    if x.dim() != 4 or x.shape[1] < _FEWEST_CHANNELS or not x.is_contiguous():
        return pool(x, *options, **keywords)
    results = pool(x.contiguous(memory_format=torch.channels_last), *options, **keywords)
    return tuple(each.contiguous() for each in results)


def _draw(op: OpOverload, like: Tensor, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    """What the lowering of `op` would fill a tensor with, from a program that many shapes share.

    Each element's bits depend on its position alone, so a longer vector starts with the same.
    """
    config: Any = jax.config
    if dtype.is_complex or not config.jax_threefry_partitionable:
        raise Declined
    count = max(like.numel(), _FEWEST_DRAWS)
    unit = 1 << (count.bit_length() - 2)
    vector = empty_tensor(dtype, (-(-count // unit) * unit,), (1,))
    lowered(op).run_lowering((vector, *args), kwargs, only_in_xla=True)
    return buffer_of(vector).read_host()[: like.numel()].view(like.shape)


def _fill_randomly(op: OpOverload, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return target.copy_(_draw(op, target, target.dtype, *args, **kwargs))


for _op in (
    aten.bernoulli_.float,
    aten.exponential_.default,
    aten.normal_.default,
    aten.random_.to,
    getattr(aten.random_, "from"),
    aten.uniform_.default,
):
    host_kernel(_op)(functools.partial(_fill_randomly, _op))


@host_kernel(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or not (x.is_floating_point() and 0 <= p < 1):
        raise Declined
    kept = torch.empty_like(x, dtype=torch.bool)
    kept.copy_(_draw(aten.bernoulli_.float, x, torch.bool, 1 - p))
    return dropout_backward(x, kept, 1 / (1 - p)), kept


@host_kernel(aten.native_dropout_backward.default)
def dropout_backward(grad: Tensor, kept: Tensor, scale: float) -> Tensor:
    if not (grad.is_floating_point() and kept.dtype == torch.bool and kept.shape == grad.shape):
        return aten.native_dropout_backward(grad, kept, scale)
    # The CPU converts bytes several times faster than booleans.
    return torch.empty_like(grad).copy_(kept.view(torch.uint8)).mul_(grad).mul_(scale)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> bool:
    mask, kept = options[:2]
    return (
        kept is None
        and query.dim() == 4
        and query.shape[-1] == value.shape[-1]
        and query.shape[1] == key.shape[1]
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or mask.dim() in (2, 4))
    )


def _flash(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    """The result, the log-sum-exp of the scores, and the keywords of both of the CPU's kernels."""
    mask, _, _, is_causal, scale = options
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    keywords = {"attn_mask": mask, "scale": scale}
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    return *forward(query, key, value, 0.0, is_causal, **keywords), keywords


@host_kernel(ATTENTION)
def attention(*arguments: Any) -> Tensor:
    return _flash(*arguments)[0] if _suits_flash(*arguments) else attention_in_torch(*arguments)


@host_kernel(ATTENTION_BACKWARD)
def attention_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *inputs, wanted = arguments
    if wanted[3] or not _suits_flash(*inputs):
        return attention_backward_in_torch(grad, *arguments)
    result, normalizer, keywords = _flash(*inputs)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    grads = backward(grad, *inputs[:3], result, normalizer, 0.0, inputs[6], **keywords)
    return *(each if wanted[n] else None for n, each in enumerate(grads)), None
