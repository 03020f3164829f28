"""Values that JSON holds in the manifest itself. Their types are a fixed list."""

import math
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

TORCH_DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype)
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _numpy_scalar(value: list[str]) -> Any:
    dtype = np.dtype(value[0])
    return np.frombuffer(bytes.fromhex(value[1]), dtype)[0] if dtype.itemsize else dtype.type()


def _describe_numpy_scalar(value: Any) -> list[str]:
    dtype = value.dtype
    return [dtype.str if dtype.kind in "SU" else dtype.name, value.tobytes().hex()]


# For each name in the manifest: the type, and the functions to JSON and back.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, repr, complex),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, dtype_name, TORCH_DTYPES.__getitem__),
    "float": (float, repr, float),
    "numpy_scalar": (np.generic, _describe_numpy_scalar, _numpy_scalar),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda bounds: range(*bounds)),
    "size": (torch.Size, list, torch.Size),
}


def is_literal(value: Any) -> bool:
    """Whether JSON gives this value back as it is."""
    kind = type(value)
    return value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value))


def encode_value(value: Any) -> dict[str, Any] | None:
    """A subclass, such as an enumeration, is not taken: it would come back as something else."""
    is_numpy = isinstance(value, np.generic) and not isinstance(value, np.void)
    kind = np.generic if is_numpy else type(value)
    for name, (each, encode, _) in _CODECS.items():
        if kind is each:
            return {"type": name, "value": encode(value)}
    return None


def is_encoded_value(node: dict[str, Any]) -> bool:
    return node["type"] in _CODECS


def decode_value(node: dict[str, Any]) -> Any:
    return _CODECS[node["type"]][2](node["value"])
