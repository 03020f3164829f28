"""The grouped matrix product of mixture-of-experts layers.

`ends` divides one axis of each 2-d operand into groups. What lies past the last end is zero in
the result, where the CPU leaves it uninitialized.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.checks import check
from hitorch._ops.matmul import product
from hitorch._ops.registry import aten, lowering

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_GROUPED_CONTRACTION = lax.RaggedDotDimensionNumbers(
    dot_dimension_numbers=(((1,), (0,)), ((), ())),
    lhs_ragged_dimensions=[1],
    rhs_group_dimensions=[],
)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(f"_grouped_mm: {problem}.")


def _meta(a: torch.Tensor, b: torch.Tensor, ends: Any, bias: Any, out_dtype: Any) -> torch.Tensor:
    """torch's meta kernel has the limits of its CUDA kernel: bfloat16 only, and aligned rows."""
    _require(a.dtype == b.dtype and a.dtype in _DTYPES, f"expected one dtype among {_DTYPES}")
    _require(out_dtype in (None, a.dtype), "the output dtype must match that of the matrices")
    _require(a.ndim in (2, 3) and b.ndim in (2, 3), "the matrices have to be 2-d or 3-d")
    _require(a.shape[-1] == b.shape[-2], "the contraction dimensions must match")
    _require(bias is None, "a bias is not supported, so add it afterwards")
    batches = [each.shape[0] for each in (a, b) if each.ndim == 3]
    _require((ends is None) == (len(batches) == 2), "pass offsets exactly if a matrix is 2-d")
    if ends is not None:
        _require(ends.ndim == 1 and ends.dtype == torch.int32, "offsets have to be 1-d and int32")
        batches.append(ends.shape[0])
    _require(len(set(batches)) == 1, "the numbers of groups have to match")
    return a.new_empty((*batches[: a.ndim == b.ndim], a.shape[-2], b.shape[-1]))


@lowering(aten._grouped_mm.default, meta=_meta, probe=False)
def grouped_mm(
    a: Array, b: Array, ends: Array | None, bias: None, out_dtype: Any, *, out: ShapeDtypeStruct
) -> Array:
    if a.size == 0 or b.size == 0:
        return jnp.zeros(out.shape, out.dtype)
    if ends is None:
        return product(a, b)
    check(
        jnp.diff(ends, prepend=0) >= 0,
        RuntimeError,
        "_grouped_mm: offsets must not be negative or decrease. Pass the running sum of the sizes.",
    )
    length = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]
    sizes = jnp.diff(jnp.minimum(ends, length), prepend=0).astype(jnp.int32)
    # XLA accumulates bfloat16 in float32 unasked, and on the CPU, before JAX 0.12, it fails on a
    # transposed product that it is asked to widen.
    accumulator = None if a.dtype == jnp.bfloat16 else jnp.float32
    options: dict[str, Any] = {"preferred_element_type": accumulator}
    if b.ndim == 3:
        return lax.ragged_dot(a, b, sizes, **options)
    if a.ndim == 3:
        return lax.ragged_dot(b.T, a.mT, sizes, **options).T
    return lax.ragged_dot_general(a, b, sizes, _GROUPED_CONTRACTION, **options)
