"""Nests that JAX's pytrees do not know: torch's own, and plain objects that hold tensors."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import torch

from hitorch._compat.torch_autograd import torch_container
from hitorch._values.types import is_registered

_NEVER_OPENED = (
    torch.nn.Module,
    torch.Generator,
    torch.SymInt,
    torch.SymFloat,
    type,
    types.ModuleType,
    types.FunctionType,
)


class Same:
    """Makes a static part comparable and hashable, whatever it is."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.value == other.value) is True

    def __repr__(self) -> str:
        return repr(self.value)


def is_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor | jax.Array | jax.core.Tracer) or is_registered(value)


def _holds_data(value: Any, seen: frozenset[int] = frozenset()) -> bool:
    for leaf in jax.tree.leaves(value, is_leaf=is_data):
        if is_data(leaf):
            return True
        if id(leaf) not in seen and any(
            _holds_data(each, seen | {id(leaf)}) for each in _attributes(leaf).values()
        ):
            return True
    return False


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, _NEVER_OPENED) or callable(value):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    slots = getattr(type(value), "__dataclass_fields__", ())
    return found | {name: getattr(value, name) for name in slots if name not in found}


def _open(value: Any) -> tuple[list[Any], Any]:
    if (known := torch_container(type(value))) is not None:
        children, context = known.flatten_fn(value)
        return list(children), Same(context)
    attributes = _attributes(value)
    # JAX puts stand-ins of its own among the leaves, and expects the same structure.
    names = vars(value).get("_hitorch_children") if hasattr(value, "__dict__") else None
    names = names or tuple(name for name, each in attributes.items() if _holds_data(each))
    rest = {k: Same(v) for k, v in attributes.items() if k not in (*names, "_hitorch_children")}
    return [attributes[name] for name in names], (names, tuple(rest.items()))


def _close(cls: type, static: Any, children: Any) -> Any:
    if (known := torch_container(cls)) is not None:
        return known.unflatten_fn(list(children), copy.copy(static.value))
    value: Any = object.__new__(cls)
    names, rest = static
    for name, each in (*zip(names, children, strict=True), *((k, v.value) for k, v in rest)):
        object.__setattr__(value, name, each)
    if hasattr(value, "__dict__") and not all(map(_holds_data, children)):
        vars(value)["_hitorch_children"] = names
    return value


def is_container(leaf: Any) -> bool:
    """For what JAX takes to be a leaf: whether there is more to it."""
    if is_data(leaf) or isinstance(leaf, torch.Size):
        return False
    if torch_container(type(leaf)) is not None:
        return True
    return any(map(_holds_data, _attributes(leaf).values()))


@jax.tree_util.register_pytree_node_class
class _Opened:
    """Stands for such a container in a pytree, and leaves JAX's registry as it is."""

    def __init__(self, cls: type, static: Any, children: Any) -> None:
        self.cls, self.static, self.children = cls, static, children

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.children, (self.cls, self.static)

    @staticmethod
    def tree_unflatten(description: Any, children: Any) -> Any:
        cls, static = description
        return _close(cls, static, children)


def flatten_nest(nest: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, which opens these containers too."""
    leaves, treedef = jax.tree.flatten(nest, is_leaf=is_registered)
    if not any(map(is_container, leaves)):
        return leaves, treedef
    found, parts = [], []
    for leaf in leaves:
        inner, part = [leaf], jax.tree.structure(0)
        if is_container(leaf):
            children, static = _open(leaf)
            inner, part = flatten_nest(_Opened(type(leaf), static, children))
        found += inner
        parts.append(part)
    return found, _substitute(treedef, iter(parts))


def _substitute(treedef: Any, parts: Any) -> Any:
    if treedef.node_data() is None:
        return next(parts)
    children = [_substitute(child, parts) for child in treedef.children()]
    registry = jax.tree_util.default_registry
    return type(treedef).from_node_data_and_children(registry, treedef.node_data(), children)


def map_nest(fn: Callable[[Any], Any], nest: Any) -> Any:
    leaves, treedef = flatten_nest(nest)
    return _in_order_of(nest, treedef.unflatten(map(fn, leaves)))


def _in_order_of(old: Any, new: Any) -> Any:
    """JAX sorts the keys of a dict, and torch code relies on their order."""
    if type(old) is dict:
        return {key: _in_order_of(item, new[key]) for key, item in old.items()}
    if type(old) in (list, tuple):
        return type(old)(map(_in_order_of, old, new))
    return new


def introduce_to_jax(nest: Any) -> None:
    """Register the containers in `nest`, which JAX could otherwise neither take nor return."""
    for leaf in jax.tree.leaves(nest, is_leaf=is_registered):
        if is_container(leaf):
            if jax.tree_util.all_leaves([leaf]):
                cls = type(leaf)
                jax.tree_util.register_pytree_node(cls, _open, functools.partial(_close, cls))
            introduce_to_jax(_open(leaf)[0])
