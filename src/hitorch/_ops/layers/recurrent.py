"""The gates of LSTM and GRU cells. torch multiplies by the weights and loops over time.

The CPU has no such kernels. A workspace carries what the backward pass needs.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from hitorch._ops.layers.spatial import require
from hitorch._ops.promotion import widen
from hitorch._ops.registry import aten, lowering

Tensor = torch.Tensor


def _biased(gates: Array, bias: Array | None) -> Array:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _check_cell(name: str, count: int, gates: Tensor, hidden: Tensor, *rest: Any) -> None:
    state, *biases = rest
    require(
        all(bias is None or bias.shape == gates.shape[1:] for bias in biases),
        f"{name}: each bias must have the shape {list(gates.shape[1:])}.",
    )
    require(
        state.dim() == 2 and gates.shape == hidden.shape == (len(state), count * state.shape[1]),
        f"{name}: gates of shapes {list(gates.shape)} and {list(hidden.shape)} do not fit "
        f"a state of shape {list(state.shape)}.",
    )


def _lstm_meta(gates: Tensor, hidden: Tensor, cell: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    _check_cell("lstm_cell", 4, gates, hidden, cell, *biases)
    return cell.new_empty(cell.shape), cell.new_empty(cell.shape), gates.new_empty(gates.shape)


@lowering(aten._thnn_fused_lstm_cell.default, meta=_lstm_meta, probe=False)
def lstm_cell(
    gates: Array, hidden: Array, cell: Array, bias: Array | None, hidden_bias: Array | None
) -> tuple[Array, ...]:
    admit, keep, fresh, emit = jnp.split(_biased(gates, bias) + _biased(hidden, hidden_bias), 4, 1)
    admit, keep, emit = map(lax.logistic, (admit, keep, emit))
    fresh = lax.tanh(fresh)
    cell = keep * widen(cell) + admit * fresh
    return emit * lax.tanh(cell), cell, jnp.concatenate([admit, keep, fresh, emit], 1)


def _lstm_backward_meta(
    grad_hidden: Any, grad_cell: Any, old: Tensor, new: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    bias = workspace.new_empty(workspace.shape[1]) if has_bias else None
    return workspace.new_empty(workspace.shape), old.new_empty(old.shape), bias


@lowering(aten._thnn_fused_lstm_cell_backward_impl.default, meta=_lstm_backward_meta, probe=False)
def lstm_cell_backward(
    grad_hidden: Array | None,
    grad_cell: Array | None,
    old: Array,
    new: Array,
    workspace: Array,
    has_bias: bool,
) -> tuple[Array, ...]:
    admit, keep, fresh, emit = jnp.split(widen(workspace), 4, 1)
    squashed = lax.tanh(widen(new))
    from_hidden = 0 if grad_hidden is None else widen(grad_hidden)
    total = from_hidden * emit * (1 - squashed**2) + (0 if grad_cell is None else widen(grad_cell))
    parts = [
        total * fresh * admit * (1 - admit),
        total * widen(old) * keep * (1 - keep),
        total * admit * (1 - fresh**2),
        from_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = jnp.concatenate(parts, 1)
    return grad_gates, total * keep, grad_gates.sum(0)


def _gru_meta(gates: Tensor, hidden: Tensor, state: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    _check_cell("gru_cell", 3, gates, hidden, state, *biases)
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


@lowering(aten._thnn_fused_gru_cell.default, meta=_gru_meta, probe=False)
def gru_cell(
    gates: Array, hidden: Array, state: Array, bias: Array | None, hidden_bias: Array | None
) -> tuple[Array, ...]:
    state = widen(state)
    reset, keep, fresh = jnp.split(_biased(gates, bias), 3, 1)
    hidden_reset, hidden_keep, recalled = jnp.split(_biased(hidden, hidden_bias), 3, 1)
    reset, keep = lax.logistic(reset + hidden_reset), lax.logistic(keep + hidden_keep)
    fresh = lax.tanh(fresh + reset * recalled)
    workspace = jnp.concatenate([reset, keep, fresh, state, recalled], 1)
    return fresh + keep * (state - fresh), workspace


def _gru_backward_meta(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Any, ...]:
    gates = grad.new_empty(len(grad), 3 * grad.shape[1])
    bias = gates.new_empty(gates.shape[1]) if has_bias else None
    return gates, gates, grad.new_empty(grad.shape), bias, bias


@lowering(aten._thnn_fused_gru_cell_backward.default, meta=_gru_backward_meta, probe=False)
def gru_cell_backward(grad: Array, workspace: Array, has_bias: bool) -> tuple[Array, ...]:
    grad = widen(grad)
    reset, keep, fresh, state, recalled = jnp.split(widen(workspace), 5, 1)
    grad_keep = grad * (state - fresh) * keep * (1 - keep)
    grad_fresh = grad * (1 - keep) * (1 - fresh**2)
    grad_reset = grad_fresh * recalled * reset * (1 - reset)
    gates = jnp.concatenate([grad_reset, grad_keep, grad_fresh], 1)
    hidden = jnp.concatenate([grad_reset, grad_keep, grad_fresh * reset], 1)
    return gates, hidden, grad * keep, gates.sum(0), hidden.sum(0)
