"""The checks in C++ with which Dynamo notices changes. They are quicker than any in Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
# Under a mode, such as that of a default device, each attribute would be read through Python.
without_torch_functions = torch._C.DisableTorchFunction


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether tensors have the types, dtypes, shapes, strides and `requires_grad` of these.

    It also says no for a tensor that is given twice, and under other modes, such as autocast.
    """
    return _guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(each.shape) for each in tensors],
        dynamic_dims_strides=[list(each.stride()) for each in tensors],
    ).check


@functools.cache
def dict_version_reader() -> Callable[[dict[Any, Any]], int] | None:
    """Gives a number that changes when a dict does, if this Python reports every change."""

    class Probe:
        count = 0

    probe = Probe()
    attributes = vars(probe)
    # Often enough for the interpreter to specialize the store.
    for count in range(200):
        before = _guards.dict_version(attributes)
        probe.count = count
        if _guards.dict_version(attributes) == before:
            return None
    return _guards.dict_version
