"""What the linear algebra lowerings share. A matrix is the last two axes of an array."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from hitorch._ops.checks import check
from hitorch._ops.dims import are_known
from hitorch._ops.narrow_mode import in_32_bits
from hitorch._ops.registry import aten, lowering

LinAlgError: type[Exception] = torch.linalg.LinAlgError

_FACTORED_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def linalg_lowering(op: Any, meta: Any = None, **options: Any) -> Callable[[Any], Any]:
    """Like `lowering`, in 32-bit mode, with the checks of dtypes that meta kernels leave out."""

    def checked_meta(*args: Any, **kwargs: Any) -> Any:
        first, *others = (each.dtype for each in args if isinstance(each, torch.Tensor))
        if first not in _FACTORED_DTYPES:
            # The CPU refuses before it computes, with a type that varies by operator and release.
            op(
                *(torch.zeros_like(a, device="cpu") if torch.is_tensor(a) else a for a in args),
                **kwargs,
            )
            raise NotImplementedError(f"{op} is not implemented for {first}. Use float32.")
        if any(each != first and (each.is_floating_point or each.is_complex) for each in others):
            raise RuntimeError(
                f"{op}: expected matrices of the same dtype, but got {[first, *others]}. "
                "Convert them to one dtype."
            )
        return (meta or op)(*args, **kwargs)

    def register(fn: Any) -> Any:
        lowering(op, meta=checked_meta, **options)(in_32_bits(fn))
        return fn

    return register


def adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def identity(shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.broadcast_to(jnp.eye(shape[-2], shape[-1], dtype=dtype), shape)


def with_batch(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, batch + x.shape[-2:])


def is_vector_rhs(a: Any, b: Any) -> bool:
    """PyTorch's rule for whether `b` in `a @ x = b` holds vectors or matrices."""
    return b.ndim == 1 or tuple(b.shape) == tuple(a.shape[:-1])


def each_matrix(kernel: Callable[..., Any], a: Array, *others: Array, **options: Any) -> Any:
    """One of JAX's LAPACK functions, of operands that have the batch of `a`.

    Given a batch, the CPU's kernel shares it out to XLA's threads, and blocks the one that it runs
    on. So a program would hang once as many such kernels run together as there are threads.
    """
    batch, whole = a.shape[:-2], functools.partial(kernel, **options)
    count = math.prod(batch)
    if are_known(count) and count <= 1:
        return whole(a, *others)

    def in_turn(*operands: Array) -> Any:
        rows = [each.reshape(count, *each.shape[len(batch) :]) for each in operands]
        results = lax.map(lambda row: whole(*row), rows)
        return jax.tree.map(lambda each: each.reshape(*batch, *each.shape[1:]), results)

    return lax.platform_dependent(a, *others, cpu=in_turn, default=whole)


def solve_triangular(a: Array, b: Array, *, left_side: bool = True, **options: bool) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = with_batch(a, batch), with_batch(b, batch)
    if b.size == 0:
        return b
    return each_matrix(lax.linalg.triangular_solve, a, b, left_side=left_side, **options)


def first_position(flags: Array) -> Array:
    """LAPACK's `info`: where the last axis is first true, counting from 1, or else 0."""
    if flags.shape[-1] == 0:
        return jnp.zeros(flags.shape[:-1], jnp.int32)
    return jnp.where(flags.any(-1), lax.argmax(flags, flags.ndim - 1, jnp.int32) + 1, 0)


def check_info(info: Array, name: str) -> None:
    if "cholesky" in name:
        cause = (
            "The factorization could not be completed because the input is not positive-definite"
        )
    else:
        cause = "The operation could not be completed because the input matrix is singular"
    error = RuntimeError if "lu_factor" in name or "ldl_factor" in name else LinAlgError
    check(info == 0, error, f"{name}: {cause}. The `_ex` form reports this without raising.")


@lowering(aten._linalg_check_errors.default, meta=lambda *args, **kwargs: ())
def check_errors(info: Array, name: str, *, is_matrix: bool) -> tuple[()]:
    check_info(info, name)
    return ()


@linalg_lowering(aten.linalg_solve_triangular.default)
def linalg_solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool
) -> Array:
    return solve_triangular(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@linalg_lowering(aten.triangular_solve.default)
def triangular_solve(
    b: Array, a: Array, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Array, Array]:
    x = solve_triangular(a, b, lower=not upper, transpose_a=transpose, unit_diagonal=unitriangular)
    return x, with_batch(a, x.shape[:-2])
