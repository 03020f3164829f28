"""Operators of hitorch's own: the fixed-shape steps of kernels whose shapes depend on data."""

from typing import Any

import torch

_LIBRARY = torch.library.Library("hitorch", "FRAGMENT")


def define_step(schema: str) -> Any:
    """A new operator. Its lowering needs a `meta`, and kernels call it through `lowered`."""
    return getattr(torch.ops.hitorch, _LIBRARY.define(schema)).default
