"""The LU factorization, and the solvers, inverses and determinants built on it.

Pivots count from 1, as in LAPACK.
"""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.checks import check
from hitorch._ops.linalg.matrices import (
    adjoint,
    check_info,
    diagonal,
    each_matrix,
    first_position,
    identity,
    is_vector_rhs,
    linalg_lowering,
    solve_triangular,
    with_batch,
)
from hitorch._ops.registry import aten


def _factor(a: Array, pivot: bool = True) -> tuple[Array, Array, Array]:
    if not pivot:
        raise RuntimeError(
            "linalg.lu_factor: LU without pivoting is not implemented on the jax device, "
            "as on the CPU. Pass pivot=True."
        )
    if a.size == 0:
        lu, pivots = a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), jnp.int32)
    else:
        lu, pivots, _ = each_matrix(lax.linalg.lu, a)
    return lu, pivots + 1, first_position(diagonal(lu) == 0)


def _row_order(pivots: Array, rows: int) -> Array:
    if pivots.size == 0:
        return jnp.broadcast_to(jnp.arange(rows), (*pivots.shape[:-1], rows))
    return lax.linalg.lu_pivots_to_permutation(pivots - 1, rows)


def _checked(pivots: Array, rows: int, name: str) -> Array:
    check(
        (pivots >= 1) & (pivots <= rows),
        RuntimeError,
        f"{name}: pivots must lie between 1 and {rows}. Pass those of torch.linalg.lu_factor.",
    )
    return jnp.clip(pivots, 1, rows)


def _take_rows(x: Array, order: Array) -> Array:
    order = jnp.broadcast_to(order, x.shape[:-1])
    return jnp.take_along_axis(x, order[..., None], axis=-2, mode="promise_in_bounds")


def _solve(lu: Array, pivots: Array, b: Array, left: bool = True, flip: bool = False) -> Array:
    """Solve with the factored matrix, or with its adjoint if `flip`."""
    if not left:
        return adjoint(_solve(lu, pivots, adjoint(b), flip=not flip))
    b = with_batch(b, jnp.broadcast_shapes(lu.shape[:-2], b.shape[:-2]))
    if b.size == 0:
        return b
    order = _row_order(pivots, lu.shape[-1])
    if not flip:
        x = solve_triangular(lu, _take_rows(b, order), lower=True, unit_diagonal=True)
        return solve_triangular(lu, x, lower=False)
    x = solve_triangular(adjoint(lu), b, lower=True)
    x = solve_triangular(adjoint(lu), x, lower=False, unit_diagonal=True)
    return _take_rows(x, jnp.argsort(order, axis=-1))


def _permutation_matrix(pivots: Array, rows: int) -> Array:
    return jnp.arange(rows)[:, None] == _row_order(pivots, rows)[..., None, :]


def _triangles(lu: Array) -> tuple[Array, Array]:
    rank = min(lu.shape[-2:])
    lower = lu[..., :rank]
    return jnp.tril(lower, -1) + identity(lower.shape, lu.dtype), jnp.triu(lu[..., :rank, :])


def _parity(pivots: Array) -> Array:
    swaps = (pivots != jnp.arange(1, pivots.shape[-1] + 1)).sum(-1, dtype=jnp.int32)
    return 1 - 2 * (swaps & 1)


@linalg_lowering(aten.linalg_lu_factor_ex.default, probe=False)
def lu_factor_ex(a: Array, *, pivot: bool, check_errors: bool) -> tuple[Array, Array, Array]:
    lu, pivots, info = _factor(a, pivot)
    if check_errors:
        check_info(info, "torch.linalg.lu_factor_ex")
    return lu, pivots, info


@linalg_lowering(aten.linalg_lu.default)
def linalg_lu(a: Array, *, pivot: bool) -> tuple[Array, Array, Array]:
    lu, pivots, _ = _factor(a, pivot)
    return _permutation_matrix(pivots, a.shape[-2]), *_triangles(lu)


@linalg_lowering(aten.lu_unpack.default)
def lu_unpack(
    lu: Array, pivots: Array, unpack_data: bool, unpack_pivots: bool
) -> tuple[Array | None, ...]:
    rows = lu.shape[-2]
    permutation = None
    if unpack_pivots:
        permutation = _permutation_matrix(_checked(pivots, rows, "lu_unpack"), rows)
    return permutation, *(_triangles(lu) if unpack_data else (None, None))


@linalg_lowering(aten.linalg_lu_solve.default)
def lu_solve(lu: Array, pivots: Array, b: Array, *, left: bool, adjoint: bool) -> Array:
    return _solve(lu, _checked(pivots, lu.shape[-1], "linalg.lu_solve"), b, left, adjoint)


@linalg_lowering(aten._linalg_solve_ex.default, probe=False)
def solve_ex(
    a: Array, b: Array, *, left: bool, check_errors: bool, out: tuple[ShapeDtypeStruct, ...]
) -> tuple[Array, ...]:
    lu, pivots, info = _factor(a)
    if check_errors:
        check_info(info, "torch.linalg.solve_ex")
    x = _solve(lu, pivots, b[..., None] if is_vector_rhs(a, b) else b, left)
    return x.reshape(out[0].shape), lu, pivots, info


@linalg_lowering(aten.linalg_inv_ex.default, probe=False)
def inv_ex(a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    lu, pivots, info = _factor(a)
    if check_errors:
        check_info(info, "linalg.inv_ex")
    return _solve(lu, pivots, identity(a.shape, a.dtype)), info


@linalg_lowering(aten._linalg_det.default)
def det(a: Array) -> tuple[Array, Array, Array]:
    lu, pivots, _ = _factor(a)
    return diagonal(lu).prod(-1) * _parity(pivots).astype(a.dtype), lu, pivots


@linalg_lowering(aten._linalg_slogdet.default)
def slogdet(a: Array) -> tuple[Array, Array, Array, Array]:
    lu, pivots, _ = _factor(a)
    values = diagonal(lu)
    # PyTorch's sign of a real NaN is 0.
    signs = jnp.sign(values if jnp.iscomplexobj(a) else jnp.where(jnp.isnan(values), 0, values))
    sign = signs.prod(-1) * _parity(pivots).astype(a.dtype)
    return sign, jnp.log(jnp.abs(values)).sum(-1), lu, pivots
