"""The fused operators that torch.nn's attention and encoder layers call for inference."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from hitorch._ops.layers.normalization import layer_norm
from hitorch._ops.layers.spatial import require
from hitorch._ops.promotion import math_dtype, widen
from hitorch._ops.registry import aten, lowering

Tensor = torch.Tensor
_KEY_PADDING_MASK = 1


def _product(subscripts: str, x: Array, y: Array) -> Array:
    """In the dtype of `y`, which may be narrow, with a wide sum."""
    return jnp.einsum(subscripts, x.astype(y.dtype), y, preferred_element_type=math_dtype(y.dtype))


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    return _product("bti,oi->bto", x, weight) + widen(bias)


def _attention_meta(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    require(
        query.dim() == 3
        and query.shape == key.shape == value.shape
        and query.shape[2] == width
        and width % heads == 0
        and query.dtype == rest[0].dtype,
        f"Multi-head attention needs queries, keys and values of one shape [batch, length, {width}]"
        f" and dtype {rest[0].dtype}, but got {query.dtype} {list(query.shape)}.",
    )
    batch, length, _ = query.shape
    need_weights, average = rest[5:7]
    shape = (batch, length, length) if average else (batch, heads, length, length)
    weights = query.new_empty(shape) if need_weights and query.numel() else None
    return query.new_empty(query.shape), weights


@lowering(aten._native_multi_head_attention.default, meta=_attention_meta)
def multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    width: int,
    heads: int,
    in_weight: Array,
    in_bias: Array,
    out_weight: Array,
    out_bias: Array,
    mask: Array | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> tuple[Array, Array]:
    parts = zip((query, key, value), jnp.split(in_weight, 3), jnp.split(in_bias, 3), strict=True)
    split = *query.shape[:2], heads, width // heads
    q, k, v = (_linear(*part).astype(query.dtype).reshape(split) for part in parts)
    scores = _product("bqhd,bkhd->bhqk", q, k) / math.sqrt(width // heads)
    if mask is not None:
        if mask.ndim == 2 and mask_type == _KEY_PADDING_MASK:
            mask = mask[:, None, None]
        # The CPU kernel reads a floating mask as boolean, and does not add it.
        scores = jnp.where(mask != 0, -jnp.inf, scores)
    weights = jax.nn.softmax(scores)
    mixed = _product("bhqk,bkhd->bqhd", weights, v).reshape(query.shape)
    return _linear(mixed, out_weight, out_bias), weights.mean(1) if average else weights


def _encoder_layer_meta(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    return _attention_meta(x, x, x, width, heads, *rest[:4], None, False, False)[0]


@lowering(aten._transformer_encoder_layer_fwd.default, meta=_encoder_layer_meta)
def encoder_layer(x: Array, width: int, heads: int, *rest: Any) -> Array:
    projections, (use_gelu, norm_first, eps), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    norms, expand, contract = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]

    def attend(y: Array) -> Array:
        y = y.astype(x.dtype)
        options: Any = *projections, mask, False, False, mask_type
        return multi_head_attention(y, y, y, width, heads, *options)[0]

    def feed_forward(y: Array) -> Array:
        y = _linear(y, *expand)
        return _linear(jax.nn.gelu(y, approximate=False) if use_gelu else jax.nn.relu(y), *contract)

    stream = widen(x)
    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            stream = stream + block(layer_norm(stream, [width], weight, bias, eps)[0])
        else:
            stream = layer_norm(stream + block(stream), [width], weight, bias, eps)[0]
    return stream
