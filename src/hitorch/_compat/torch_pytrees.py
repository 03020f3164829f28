"""The specs of torch's pytrees, whose children have moved from an attribute to a method."""

from typing import Any

from torch.utils import _pytree

tree_leaves = _pytree.tree_leaves


def spec_children(spec: Any) -> list[Any]:
    return spec.children() if hasattr(spec, "children") else spec.children_specs
