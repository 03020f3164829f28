"""The specs of torch's pytrees, whose children have moved from an attribute to a method."""

from typing import Any


def spec_children(spec: Any) -> list[Any]:
    return spec.children() if hasattr(spec, "children") else spec.children_specs
