"""The values of tensors as arrays of the same dtype."""

from typing import Any

import numpy as np
import torch

from hitorch._compat.torch_dispatch import unobserved
from hitorch._device import host
from hitorch._device.tensors import buffer_of, concrete_array, on_device, traced_value, view_of
from hitorch._device.tracing import ACTIVE


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    with unobserved():
        return host.to_numpy(tensor.detach().cpu().resolve_conj().resolve_neg())


def to_array(tensor: torch.Tensor) -> Any:
    """Later writes to the tensor do not change it."""
    if not on_device(tensor):
        return host.upload(to_numpy(tensor))
    if ACTIVE.trace is not None:
        return traced_value(tensor)
    if not view_of(tensor, buffer_of(tensor))[0].is_whole_array:
        with unobserved():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
    return concrete_array(buffer_of(tensor))
