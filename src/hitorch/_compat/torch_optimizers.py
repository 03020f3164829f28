"""The step of `Optimizer.load_state_dict` that moves each tensor, which has no public hook."""

from collections.abc import Callable
from typing import Any

import torch


def wrap_state_loader(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function from `(parameter, value, id, groups, key)` to the state to keep."""
    optimizer: Any = torch.optim.Optimizer
    loader = wrap(optimizer._process_value_according_to_param_policy)
    optimizer._process_value_according_to_param_policy = staticmethod(loader)
