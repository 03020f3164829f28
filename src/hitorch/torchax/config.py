"""torchax's options."""

import dataclasses
import weakref
from typing import Any

__all__ = ["Configuration"]

# The environments that may have to follow a change to their configuration.
OBSERVERS: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclasses.dataclass
class Configuration:
    """Four of these act, while their environment is enabled.

    `debug_print_each_op` and `debug_print_each_op_operands` turn on `hitorch.debug.trace_ops`,
    `debug_accuracy_for_each_op` turns on `hitorch.debug.check_against_cpu`, and
    `treat_cuda_as_jax_device` reads "cuda" as "jax". The others worked round limits that the
    device does not have, and have no effect.
    """

    debug_print_each_op: bool = False
    debug_accuracy_for_each_op: bool = False
    debug_mixed_tensor: bool = False
    debug_print_each_op_operands: bool = False
    use_int32_for_index: bool = False
    allow_mixed_math_with_scalar_tensor: bool = True
    force_materialize_views: bool = False
    use_dlpack_for_data_conversion: bool = False
    treat_cuda_as_jax_device: bool = True
    internal_respect_torch_return_dtypes: bool = False
    use_tpu_flash_attention: bool = False
    shmap_flash_attention: bool = False
    use_torch_native_for_cpu_tensor: bool = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for environment in list(OBSERVERS):
            if environment.config is self:
                environment.config = self
