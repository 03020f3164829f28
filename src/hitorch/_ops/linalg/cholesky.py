"""The Cholesky factorization and its solvers."""

import jax.numpy as jnp
from jax import Array, lax

from hitorch._ops.checks import check
from hitorch._ops.linalg.matrices import (
    LinAlgError,
    adjoint,
    check_info,
    diagonal,
    each_matrix,
    identity,
    linalg_lowering,
    solve_triangular,
)
from hitorch._ops.registry import aten


def _by_columns(a: Array) -> tuple[Array, Array]:
    """The factor up to the first leading minor that is not positive, and that minor's order."""
    rows = jnp.arange(a.shape[-1])

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, info = state
        done = jnp.where(rows < k, factor, 0)
        column = factor[..., k] - (done * jnp.conj(done[..., k, :])[..., None, :]).sum(-1)
        pivot = jnp.real(column[..., k])
        info = jnp.where((info == 0) & ~(pivot > 0), (k + 1).astype(info.dtype), info)
        root = jnp.sqrt(pivot)[..., None]
        column = jnp.where(rows > k, column / root, jnp.where(rows == k, root, 0))
        column = jnp.where(info[..., None] == 0, column, factor[..., k])
        return factor.at[..., k].set(column), info

    return lax.fori_loop(0, a.shape[-1], step, (jnp.tril(a), jnp.zeros(a.shape[:-2], jnp.int32)))


def _factor(a: Array, upper: bool) -> tuple[Array, Array]:
    success = jnp.zeros(a.shape[:-2], jnp.int32)
    if a.size == 0:
        return a, success
    a = adjoint(a) if upper else a
    fast = each_matrix(lax.linalg.cholesky, a, symmetrize_input=False)
    # JAX reports a failure with NaN, and not where it happened.
    factor, info = lax.cond(jnp.isnan(fast).any(), lambda: _by_columns(a), lambda: (fast, success))
    return adjoint(factor) if upper else factor, info


@linalg_lowering(aten.linalg_cholesky_ex.default, probe=False)
def cholesky_ex(a: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    factor, info = _factor(a, upper)
    if check_errors:
        check_info(info, "linalg.cholesky_ex")
    return factor, info


def cholesky(a: Array, upper: bool) -> Array:
    factor, info = _factor(a, upper)
    check_info(info, "cholesky")
    return factor


if hasattr(aten, "cholesky"):  # torch 2.16 has dropped it
    linalg_lowering(aten.cholesky.default, probe=False)(cholesky)


@linalg_lowering(aten.cholesky_solve.default)
def cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    factor = adjoint(factor) if upper else factor
    halfway = solve_triangular(factor, b, lower=True)
    return solve_triangular(factor, halfway, lower=True, transpose_a=True, conjugate_a=True)


@linalg_lowering(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Array, upper: bool) -> Array:
    check(
        diagonal(factor) != 0,
        LinAlgError,
        "cholesky_inverse: A diagonal element is zero, so the input matrix is singular. "
        "Pass the factor of a positive-definite matrix.",
    )
    factor = adjoint(factor) if upper else factor
    inverse = solve_triangular(factor, identity(factor.shape, factor.dtype), lower=True)
    return adjoint(inverse) @ inverse
