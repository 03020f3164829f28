"""Mixed precision."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

__all__ = ["autocast"]


@contextlib.contextmanager
def autocast(device: Any, dtype: torch.dtype = torch.bfloat16, env: Any = None) -> Iterator[None]:
    """`torch.autocast("jax", dtype)`, whichever `device` is named."""
    with torch.autocast("jax", dtype):
        yield
