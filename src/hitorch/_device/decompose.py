"""Running a function written with torch operators as if it were a lowering."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from hitorch._compat.torch_dispatch import OpOverload, unobserved
from hitorch._device import host
from hitorch._device.inference import call_by_name, map_leaves, numbers_to_tensors
from hitorch._device.layout import contiguous_strides
from hitorch._device.tensors import (
    DEVICE,
    empty_tensor,
    on_device,
    tensor_from_array,
    traced_value,
)
from hitorch._device.tracing import Trace, tracing
from hitorch._dtypes import torch_dtype
from hitorch._errors import UnsupportedOperator


class _DecompositionTrace(Trace):
    is_within_operator = True

    def __init__(self, op: OpOverload, key: jax.Array | None) -> None:
        self._op, self._key, self._draws = op, key, 0

    def host_tensor(self, tensor: torch.Tensor) -> Any:
        return host.to_numpy(tensor)

    def random_word(self, generator: torch.Generator) -> Any:
        if self._key is None:
            raise UnsupportedOperator(f"{self._op} is not known to draw random numbers")
        self._draws += 1
        return jax.random.bits(jax.random.fold_in(self._key, self._draws), (), np.uint64)

    def needs_value(self, action: str) -> Exception:
        return UnsupportedOperator(f"its decomposition depends on the data ({action})")


class _InProgress(threading.local):
    ops: tuple[OpOverload, ...] = ()


_in_progress = _InProgress()
# A decomposition may call its own operator on simpler arguments, but not without end.
_MOST_RECURSIONS = 4


def _to_tensor(value: Any) -> Any:
    """Every tensor of a decomposition is on `jax:0`. Its plan knows the real device."""
    if isinstance(value, torch.device) and value.type == DEVICE.type:
        return DEVICE
    if isinstance(value, jax.ShapeDtypeStruct):
        return empty_tensor(torch_dtype(value.dtype), value.shape, contiguous_strides(value.shape))
    return tensor_from_array(value, 0) if isinstance(value, jax.Array) else value


def _to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return traced_value(value) if on_device(value) else host.to_numpy(value)


def run_decomposition(
    op: OpOverload, fn: Callable[..., Any], arguments: Mapping[str, Any], key: jax.Array | None
) -> Any:
    outer = _in_progress.ops
    if outer.count(op) >= _MOST_RECURSIONS:
        raise UnsupportedOperator("its decomposition leads back to itself")
    _in_progress.ops = (*outer, op)
    try:
        with tracing(_DecompositionTrace(op, key)), unobserved():
            tensors = {name: map_leaves(_to_tensor, value) for name, value in arguments.items()}
            if "generator" in tensors:
                tensors["generator"] = None
            results = call_by_name(fn, op, numbers_to_tensors(op, tensors, DEVICE))
            return map_leaves(_to_array, results)
    finally:
        _in_progress.ops = outer
