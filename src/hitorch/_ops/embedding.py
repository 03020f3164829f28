"""Embedding tables."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hitorch._ops.checks import checked_index
from hitorch._ops.indexing import read_at, write_at
from hitorch._ops.promotion import cast, widen
from hitorch._ops.registry import aten, lowering


@lowering(aten.embedding.default, host=["indices"])
def embedding(weight: Array, indices: Array, *_: object) -> Array:
    return read_at(weight, checked_index(indices, len(weight), "embedding", IndexError))


@lowering(aten.embedding_dense_backward.default, host=["indices"])
def embedding_backward(
    grad: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    rows, indices = widen(grad).reshape(indices.size, grad.shape[-1]), indices.ravel()
    if scale_grad_by_freq:
        counts = write_at(jnp.zeros(num_weights, np.int32), indices, 1, "add")
        rows = rows / cast(read_at(counts, indices), rows.dtype)[:, None]
    if padding_idx >= 0:
        indices = jnp.where(indices == padding_idx, num_weights, indices)
    return write_at(jnp.zeros((num_weights, rows.shape[1]), rows.dtype), indices, rows, "add")


@lowering(aten.embedding_renorm_.default, host=["indices"])
def renormalize(weight: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    indices = checked_index(indices.ravel(), len(weight), "embedding", IndexError, wrap=True)
    rows = widen(read_at(weight, indices))
    norms = jnp.linalg.norm(rows, norm_type, axis=1, keepdims=True)
    scaled = jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return write_at(weight, indices, scaled)
