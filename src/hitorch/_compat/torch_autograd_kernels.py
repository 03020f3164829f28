"""torch's generated autograd kernels, which a kernel that stands in front of them must reach."""

from collections.abc import Callable
from typing import Any

import torch

from hitorch._compat.torch_dispatch import OpOverload


def autograd_kernel(op: OpOverload) -> Callable[..., Any]:
    keys: Any = torch._C.DispatchKey
    return lambda *args, **kwargs: op._op_dk(keys.Autograd, *args, **kwargs)
