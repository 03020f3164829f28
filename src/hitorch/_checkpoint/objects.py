"""Taking an object apart. Only another one of its class can put it together again."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from hitorch._values.types import HiType, components_of, is_registered, typeof


class Parts(NamedTuple):
    items: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]
    # What gives the parts their meaning, and so must be the same when they are loaded.
    signature: str | None = None


def _key(entry: Any) -> Any:
    return next(
        (getattr(entry, n) for n in ("key", "name", "idx") if hasattr(entry, n)), str(entry)
    )


def _dataclass_parts(value: Any) -> Parts:
    items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    def rebuild(children: list[Any]) -> Any:
        result = copy.copy(value)
        for name, child in zip(items, children, strict=True):
            object.__setattr__(result, name, child)
        return result

    return Parts(items, rebuild)


def _typed_parts(ty: HiType, value: Any) -> Parts:
    text = ty.str_short()
    if text == object.__repr__(ty):
        text = f"{type(ty).__name__}{getattr(ty, '__dict__', '')}"
    # An address would differ in the next process.
    signature = re.sub(r" at 0x[0-9a-fA-F]+", "", f"{text} of {list(ty.lo_ty())}")
    items = dict(enumerate(components_of(ty, value)))
    return Parts(items, lambda components: ty.raise_val(*components), signature)


def parts_of(value: Any) -> Parts | None:
    """The parts of a value of `hitorch.extend`, a JAX pytree node or a dataclass."""
    if is_registered(value) and isinstance(ty := typeof(value), HiType):
        return _typed_parts(ty, value)
    children, structure = jax.tree.flatten_with_path(value, lambda each: each is not value)
    if not children or children[0][1] is not value:
        items = {_key(path[0]): child for path, child in children}
        return Parts(items, functools.partial(jax.tree.unflatten, structure))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _dataclass_parts(value)
    return None
