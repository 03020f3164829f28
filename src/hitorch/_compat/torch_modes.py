"""The private names with which autocast, debugging and custom operators reach into dispatch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._library.custom_ops
import torch.utils._python_dispatch

from hitorch._compat.torch_dispatch import OpOverload, has_kernel

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode

_Key: Any = torch._C.DispatchKey
_KeySet: Any = torch._C.DispatchKeySet
_AUTOCAST = _KeySet(_Key.AutocastPrivateUse1)


def below_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def operator_of(definition: Any) -> Any:
    """The operator behind the result of `torch.library.custom_op`. Anything else is kept."""
    is_definition = isinstance(definition, torch.library.CustomOpDef)
    return definition._opoverload if is_definition else definition


def has_fake_kernel(op: OpOverload) -> bool:
    """`custom_op` always registers a meta kernel, which raises if the user supplied none."""
    definition = torch._library.custom_ops._maybe_get_opdef(op)
    return has_kernel(op, "Meta") if definition is None else definition._abstract_fn is not None
