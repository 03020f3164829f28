"""torch's own transforms, which a custom `autograd.Function` cannot serve."""

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

_PYTHON_KEY = torch._C.DispatchKey.Python
outside_torch_func = temporarily_clear_interpreter_stack


def is_legacy_batched(tensor: torch.Tensor) -> bool:
    """Batched by autograd itself, as for `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_wrapped_by_torch_func(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_transformed(*tensors: torch.Tensor) -> bool:
    """Under torch.func, batched by autograd, given a tangent, or of a dispatching subclass."""
    return torch._C._are_functorch_transforms_active() or any(
        is_wrapped_by_torch_func(each)
        or is_legacy_batched(each)
        or torch._C._dispatch_keys(each).has(_PYTHON_KEY)
        or forward_ad.unpack_dual(each).tangent is not None
        for each in tensors
    )
