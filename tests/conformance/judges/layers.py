"""Layers that draw random numbers. Given the same draws, both devices must agree."""

import copy
import math
from unittest import mock

import torch
import torch.nn.functional as F

from conformance.comparison import Wrong, require_close, tensors_in
from conformance.judges import judge

_dropout, _attention = F.dropout, F.scaled_dot_product_attention


@judge("nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d")
def fractional_pooling(trial):
    sample, x = copy.copy(trial.sample), trial.sample.input
    offsets = torch.rand(*x.shape[:2], x.dim() - 2).mul(0.99).to(x.dtype)
    sample.kwargs = {"_random_samples": offsets, **sample.kwargs}
    require_close(trial.run(sample, "jax"), trial.run(sample, "cpu"))
    if trial.mode != "gradients":
        # Whatever is drawn, the last window lies in the far corner.
        for actual, expected in zip(*map(tensors_in, (trial.actual, trial.expected)), strict=True):
            require_close(actual.flatten(2)[..., -1], expected.flatten(2)[..., -1])


def _identity_values(key):
    """Attention to these values returns its weights."""
    eye = torch.eye(key.shape[-2], dtype=key.dtype).to(key.device)
    return eye.expand(*key.shape[:-1], -1)


def _require_rate(kept, p):
    if abs(kept.sum() - kept.numel() * (1 - p)) > 5 * math.sqrt(kept.numel() * p * (1 - p)):
        raise Wrong(f"dropout of {p} keeps {kept.sum()} of {kept.numel()} weights")


@judge("nn.functional.scaled_dot_product_attention", "nn.functional.multi_head_attention_forward")
def attention_with_dropout(trial):
    """Find which weights the device drops, and have the CPU drop the same."""
    masks = []

    def share_mask(device, p, draw):
        if device.type == "cpu":
            return masks.pop(0) / (1 - p)
        state = torch.jax.get_rng_state()
        masks.append(draw().cpu() != 0)
        torch.jax.set_rng_state(state)
        _require_rate(masks[-1], p)

    def dropout(x, p):
        factors = share_mask(x.device, p, lambda: _dropout(torch.ones_like(x), p))
        return _dropout(x, p) if factors is None else (x * factors).to(x.dtype)

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if dropout_p == 0:
            return _attention(q, k, v, attn_mask, 0.0, is_causal, **options)
        blank = torch.zeros_like(q), torch.zeros_like(k), _identity_values(k)
        factors = share_mask(
            q.device, dropout_p, lambda: _attention(*blank, None, dropout_p, **options)
        )
        if factors is None:
            return _attention(q, k, v, attn_mask, dropout_p, is_causal, **options)
        wide = [each.double() for each in (q, k, _identity_values(k))]
        weights = _attention(
            *wide, None if attn_mask is None else attn_mask.double(), 0.0, is_causal, **options
        )
        if options.get("enable_gqa"):
            v = v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)
        return (weights * factors @ v.double()).to(v.dtype)

    with mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attention):
        trial.run(trial.sample, "jax")
        expected = trial.run(trial.sample, "cpu")
    require_close(trial.actual, expected, loose=trial.mode == "gradients")
