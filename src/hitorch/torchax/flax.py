"""A Flax module as a torch module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hitorch.flax import FlaxModule

__all__ = ["FlaxNNModule"]


class FlaxNNModule(torch.nn.Module):
    """`hitorch.flax.FlaxModule`, with the parameter names that torchax gives."""

    def __init__(
        self,
        env: Any,
        flax_module: Any,
        sample_args: Sequence[Any],
        sample_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._params = FlaxModule(flax_module, *sample_args, **(sample_kwargs or {}))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._params(*args, **kwargs)
