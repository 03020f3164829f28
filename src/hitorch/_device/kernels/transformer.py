"""Keeping nn.TransformerEncoder from packing a padded batch into a nested tensor."""

from typing import NoReturn

import torch

from hitorch._device.dispatch import kernel
from hitorch._errors import UnsupportedOperator
from hitorch._ops.registry import aten


@kernel(aten._nested_tensor_from_mask_left_aligned.default)
def can_be_nested(batch: torch.Tensor, mask: torch.Tensor) -> bool:
    """Told no, the encoder passes the mask to its layers."""
    return False


@kernel(aten._nested_tensor_from_mask.default)
def refuse_nesting(batch: torch.Tensor, mask: torch.Tensor, mask_check: bool = True) -> NoReturn:
    raise UnsupportedOperator(
        "aten._nested_tensor_from_mask: the jax device has no nested tensors. Construct "
        "nn.TransformerEncoder with enable_nested_tensor=False, or leave mask_check at True."
    )
