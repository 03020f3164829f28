"""Assertions on values, which a compiled program checks as it runs."""

import torch
from jax import Array

from hitorch._ops.checks import check
from hitorch._ops.registry import aten, lowering


def _meta(condition: torch.Tensor, *_: str) -> tuple[()]:
    if condition.numel() != 1:
        raise RuntimeError(
            f"Boolean value of Tensor with {condition.numel()} values is ambiguous. Reduce it "
            "with .all() or .any()."
        )
    return ()


@lowering(aten._assert_async.default, aten._assert_async.msg, meta=_meta, probe=False)
def assert_true(condition: Array, message: str = "") -> tuple[()]:
    check(
        condition != 0,
        RuntimeError,
        message or "Expected Tensor with single nonzero value, but got zero",
    )
    return ()
