"""The methods of a tensor that assume something of its device which this one lacks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hitorch._backend import torch_module
from hitorch._tensor.tensors import buffer_of, on_device
from hitorch._tensor.tracing import ACTIVE


def on_own_device(construct: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(construct)
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not on_device(tensor):
            return construct(tensor, *args, **kwargs)
        with torch_module.device(tensor.device):
            return construct(tensor, *args, **kwargs)

    return method


def formatting_on_host(format_values: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(format_values)
    def wrapper(tensor: torch.Tensor, indent: int) -> str:
        if not on_device(tensor):
            return format_values(tensor, indent)
        if ACTIVE.trace is not None:
            return f"<traced, shape {list(tensor.shape)}>"
        placement = buffer_of(tensor).placement
        if placement and placement.sharding.spec and not placement.sharding.is_fully_addressable:
            # Fetching the values would wait for ever if only one process prints.
            return f"<sharded across processes, shape {list(tensor.shape)}>"
        return format_values(tensor.cpu(), indent)

    return wrapper
