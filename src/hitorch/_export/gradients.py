"""Giving a JAX function of arrays a backward rule that is told which gradients are wanted."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from hitorch._ops.promotion import is_inexact

# Takes the inputs, the positions of those that need a gradient, and a cotangent or None for each
# result. Returns a gradient or None for each of those positions.
Backward = Callable[[Sequence[Any], tuple[int, ...], Sequence[Any]], Sequence[Any]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A Python value that passes through JAX's transformations."""

    value: Any


def with_backward(forward: Callable[..., Any], backward: Backward, arrays: Sequence[Any]) -> Any:
    """`forward(*arrays)`. The cotangents are those of the leaves of its result."""
    call = jax.custom_vjp(lambda *arrays: forward(*arrays))

    def run_forward(*primals: Any) -> Any:
        values = [each.value for each in primals]
        wanted = [n for n, each in enumerate(primals) if each.perturbed]
        return call(*values), (values, Static(tuple(n for n in wanted if _can_vary(values[n]))))

    def run_backward(residuals: Any, cotangents: Any) -> tuple[Any, ...]:
        values, wanted = residuals[0], residuals[1].value
        given = [each if _can_vary(each) else None for each in jax.tree.leaves(cotangents)]
        found: dict[int, Any] = {}
        if wanted and any(each is not None for each in given):
            found = dict(zip(wanted, backward(values, wanted, given), strict=True))
        return tuple(found.get(n) for n in range(len(values)))

    call.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return call(*arrays)


def _can_vary(value: Any) -> bool:
    return not isinstance(value, SymbolicZero) and is_inexact(value.dtype)
