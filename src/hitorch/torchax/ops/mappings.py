"""Copies between CPU tensors and arrays, and the names of dtypes."""

from typing import Any

import jax
import numpy as np
import torch

from hitorch._dtypes import jax_dtype, torch_dtype
from hitorch.torchax._arrays import copy_to_cpu, copy_to_jax

__all__ = ["j2t", "j2t_dtype", "t2j", "t2j_dtype"]


def t2j(t: torch.Tensor, use_dlpack: bool = True) -> jax.Array:
    return copy_to_jax(t)


def j2t(x: jax.Array, use_dlpack: bool = True) -> torch.Tensor:
    return copy_to_cpu(x)


def t2j_dtype(dtype: torch.dtype | None) -> np.dtype | None:
    return None if dtype is None else jax_dtype(dtype)


def j2t_dtype(dtype: Any) -> torch.dtype | None:
    return None if dtype is None else torch_dtype(dtype)
