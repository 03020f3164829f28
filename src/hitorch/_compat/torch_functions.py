"""Replacing one of torch's functions without torch noticing."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins


class Replacement:
    """Stands in for a function, and equals it.

    `__torch_function__` receives the original, and compares it with whatever is in `torch`. Dynamo
    and fx look functions up by their type and hash, and TorchScript by their identity.
    """

    def __init__(self, original: Any, call: Callable[..., Any], is_method: bool) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._call, self._is_method = original, call, is_method
        if (operator := torch.jit._builtins._find_builtin(original)) is not None:
            torch.jit._builtins._register_builtin(self, operator)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_bound = self._is_method and instance is not None
        return functools.partial(self._call, instance) if is_bound else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_method:
            return pkgutil.resolve_name, (f"torch:Tensor.{self.__name__}",)
        return self.__name__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._original.__class__
