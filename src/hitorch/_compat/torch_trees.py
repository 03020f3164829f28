"""torch's pytrees, which order the inputs and outputs of an exported program."""

from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves"]
