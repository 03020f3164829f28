"""Moving values between CPU tensors, NumPy and JAX."""

import contextlib
import functools
import os
from typing import Any

import jax
import numpy as np
import torch

from hitorch._compat.jax_compiler import put_on_default_device
from hitorch._compat.jax_runtime import (
    SingleDeviceSharding,
    backend_is_initialized,
    live_arrays,
    outside_jax_traces,
)
from hitorch._compat.torch_dispatch import unobserved
from hitorch._dtypes import jax_dtype
from hitorch._tensor.deferred import finish_all
from hitorch._tensor.layout import Layout
from hitorch._tensor.memory import reraise
from hitorch._tensor.meshes import Placement, from_host, to_host
from hitorch._tensor.ordinals import sharding_at

# NumPy knows bfloat16 and the float8 types only through ml_dtypes, which torch does not.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}


class Process:
    # XLA's threads do not survive a fork, so a child of a process that used JAX must not call
    # it. DataLoader workers are such children: they compute on the CPU and hold NumPy arrays.
    lost_jax = False
    platform = ""


def numpy_view(tensor: torch.Tensor) -> np.ndarray:
    """An array over the memory of a CPU tensor."""
    with unobserved():
        dtype = jax_dtype(tensor.dtype)
        if tensor.is_floating_point() and dtype.itemsize in _INTEGER_OF_SIZE:
            tensor = tensor.view(_INTEGER_OF_SIZE[dtype.itemsize])
        return tensor.numpy().view(dtype)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A private copy of a CPU tensor. JAX reads its inputs later, and may keep their memory."""
    # Cloning first also spares the caller's storage, which NumPy would make unresizable.
    return numpy_view(tensor.detach().clone(memory_format=torch.contiguous_format))


def upload(array: np.ndarray, device: int = 0, placement: Placement | None = None) -> Any:
    if Process.lost_jax:
        return array
    try:
        if placement is not None:
            return from_host(array, placement.sharding)
        if not device:
            return put_on_default_device(array)
        with jax.enable_x64(True), outside_jax_traces():
            return jax.device_put(array, sharding_at(device))
    except jax.errors.JaxRuntimeError as error:
        reraise(error)


@functools.cache
def shares_memory() -> bool:
    """Whether the device's memory is the host's."""
    return (Process.platform or jax.default_backend()) == "cpu"


def _empty(layout: Layout) -> torch.Tensor:
    # An inference tensor could not be written to once inference mode has ended.
    with torch.inference_mode(False):
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")


def private_copy(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    with unobserved():
        return _empty(layout).copy_(values)


def download(array: Any) -> np.ndarray:
    """The values of an array, read-only and possibly in its own memory."""
    if Process.lost_jax and not (shares_memory() or isinstance(array, np.ndarray)):
        raise RuntimeError(
            f"A forked process cannot read a tensor that its parent put on the {Process.platform}. "
            "Keep the dataset on the CPU, or use the 'spawn' start method."
        )
    try:
        return to_host(array)
    except jax.errors.JaxRuntimeError as error:
        reraise(error)


def as_cpu_tensor(array: Any, layout: Layout) -> torch.Tensor:
    """An array, or zeros for None, in this layout. The tensor may share the array's memory."""
    with unobserved():
        if type(getattr(array, "sharding", None)) is SingleDeviceSharding and shares_memory():
            try:
                memory = torch.from_dlpack(array)
            except jax.errors.JaxRuntimeError as error:
                reraise(error)
            return memory if memory.stride() == layout.strides else private_copy(memory, layout)
        if array is None:
            return _empty(layout).zero_()
        memory = _empty(layout)
        if layout.nbytes:
            np.copyto(numpy_view(memory), download(array))
        return memory


def synchronize() -> None:
    """Run all work that the device has been given, and wait for it."""
    if backend_is_initialized() and not Process.lost_jax:
        finish_all("the program synchronized")
        for array in live_arrays():
            # An array that failed raises where it is read. It would else fail every later wait.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                array.block_until_ready()


def _before_fork() -> None:
    if backend_is_initialized() and not Process.lost_jax:
        Process.platform = jax.default_backend()
        synchronize()


def _after_fork_in_child() -> None:
    Process.lost_jax = bool(Process.platform)


def watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
