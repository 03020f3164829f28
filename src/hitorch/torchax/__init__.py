"""torchax's interface on the jax device: `from hitorch import torchax`.

Importing this package gives device tensors torchax's methods, such as `jax()`.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import jax

from hitorch.torchax import config, interop, tensor
from hitorch.torchax._compile import CompileOptions, compile
from hitorch.torchax._environment import default_env
from hitorch.torchax._modules import JittableModule, extract_jax
from hitorch.torchax.checkpoint import load_checkpoint, save_checkpoint

# The last release of torchax whose programs run here.
VERSION = "0.0.13"

__all__ = [
    "VERSION",
    "CompileOptions",
    "JittableModule",
    "compile",
    "config",
    "default_env",
    "disable_globally",
    "disable_temporarily",
    "enable_accuracy_mode",
    "enable_globally",
    "enable_performance_mode",
    "extract_jax",
    "interop",
    "jax_device",
    "load_checkpoint",
    "save_checkpoint",
    "tensor",
]

_SUBMODULES = (
    "amp",
    "distributed",
    "export",
    "flax",
    "mesh_util",
    "ops",
    "tf_integration",
    "train",
)


def __getattr__(name: str) -> object:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'hitorch.torchax' has no attribute {name!r}")
    return importlib.import_module(f"hitorch.torchax.{name}")


def enable_globally() -> None:
    """Put the default environment's configuration in force. The device works without it."""
    default_env().enable_torch_modes()


def disable_globally() -> None:
    default_env().disable_torch_modes()


@contextlib.contextmanager
def disable_temporarily() -> Iterator[None]:
    was_enabled = default_env().enabled
    disable_globally()
    try:
        yield
    finally:
        if was_enabled:
            enable_globally()


def enable_accuracy_mode() -> None:
    """Give JAX code 64-bit types and exact products. torch code has both in either mode."""
    _set_mode(is_accurate=True)


def enable_performance_mode() -> None:
    """Give JAX code its defaults: 32-bit types and the platform's quickest products."""
    _set_mode(is_accurate=False)


def _set_mode(is_accurate: bool) -> None:
    jax.config.update("jax_enable_x64", is_accurate)
    jax.config.update("jax_default_matmul_precision", "highest" if is_accurate else "default")
    default_env().config.internal_respect_torch_return_dtypes = is_accurate


@contextlib.contextmanager
def jax_device(target_device: str, env: Any = None) -> Iterator[None]:
    """Make a platform, such as "cpu", JAX's default for the values that are made in the block."""
    with jax.default_device(jax.local_devices(backend=target_device)[0]):
        yield
