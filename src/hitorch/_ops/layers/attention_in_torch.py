"""The attention operators in torch operators, which run anywhere and can be differentiated."""

from typing import Any

import torch

Tensor = torch.Tensor


def _weights_in_torch(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    if mask is not None:
        is_bool = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -torch.inf) if is_bool else scores + mask
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _widened_and_ungrouped(query: Tensor, *shared: Tensor) -> list[Tensor]:
    if query.dim() > 2 and (group := query.shape[-3] // shared[0].shape[-3]) > 1:
        shared = tuple(each.repeat_interleave(group, -3) for each in shared)
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in (query, *shared)]


def attention_in_torch(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    mask, kept, dropout, is_causal, scale = options
    q, k, v = _widened_and_ungrouped(query, key, value)
    weights = _weights_in_torch(q, k, mask, is_causal, scale)
    return ((weights if kept is None else weights * kept / (1 - dropout)) @ v).to(query.dtype)


def attention_backward_in_torch(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> tuple[Tensor | None, ...]:
    mask, kept, dropout, is_causal, scale, wanted = options
    q, k, v = _widened_and_ungrouped(query, key, value)
    grad, weights = grad.to(q.dtype), _weights_in_torch(q, k, mask, is_causal, scale)
    survivors = weights if kept is None else weights * kept / (1 - dropout)
    pulls = survivors * (grad @ v.mT)
    grad_scores = pulls - weights * pulls.sum(-1, keepdim=True)

    def summed_over_group(full: Tensor, shared: Tensor) -> Tensor:
        return full.reshape(*shared.shape[:-2], -1, *shared.shape[-2:]).sum(-3).to(shared.dtype)

    return (
        (grad_scores @ k * scale).to(query.dtype) if wanted[0] else None,
        summed_over_group(grad_scores.mT @ q * scale, key) if wanted[1] else None,
        summed_over_group(survivors.mT @ grad, value) if wanted[2] else None,
        grad_scores.sum_to_size(mask.shape).to(mask.dtype) if wanted[3] else None,
    )
