"""Least squares. The `gels` driver uses QR, and those that allow any rank use the SVD."""

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.checks import check
from hitorch._ops.linalg.matrices import (
    LinAlgError,
    adjoint,
    diagonal,
    each_matrix,
    is_vector_rhs,
    linalg_lowering,
    solve_triangular,
)
from hitorch._ops.linalg.spectral import singular_value_decomposition
from hitorch._ops.registry import aten

SVD_DRIVERS = ("gelsd", "gelss")
_DRIVERS = ("gels", "gelsy", *SVD_DRIVERS)


def driver_name(driver: str | None) -> str:
    return "gelsy" if driver is None else driver.lower()


def _meta(
    a: torch.Tensor, b: torch.Tensor, rcond: float | None, *, driver: str | None
) -> tuple[torch.Tensor, ...]:
    """The results for a matrix of full rank."""
    driver = driver_name(driver)
    vectors = is_vector_rhs(a, b)
    sides = b.unsqueeze(-1) if vectors else b
    fits = a.ndim >= 2 and b.ndim >= 1 and 0 <= a.ndim - b.ndim <= 1 and a.dtype == b.dtype
    if not fits or driver not in _DRIVERS or a.shape[-2] != sides.shape[-2]:
        raise RuntimeError(
            "torch.linalg.lstsq: expected matrices and right-hand sides of one dtype with equally "
            f"many rows, and a driver among {_DRIVERS}, but got {a.dtype}{list(a.shape)}, "
            f"{b.dtype}{list(b.shape)} and {driver!r}."
        )
    (rows, columns), count = a.shape[-2:], sides.shape[-1]
    batch, real = torch.broadcast_shapes(a.shape[:-2], sides.shape[:-2]), a.dtype.to_real()
    solution = a.new_empty((*batch, count, columns)).mT
    has_residuals = rows > columns and driver != "gelsy"
    spectrum = (*a.shape[:-2], min(rows, columns)) if driver in SVD_DRIVERS else (0,)
    return (
        solution.squeeze(-1) if vectors else solution,
        a.new_empty((*batch, count) if has_residuals else (0,), dtype=real),
        a.new_empty((0,) if driver == "gels" else a.shape[:-2], dtype=torch.int64),
        a.new_empty(spectrum, dtype=real),
    )


def _by_qr(a: Array, b: Array) -> Array:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = each_matrix(lax.linalg.qr, a if is_tall else adjoint(a), full_matrices=False)
    # LAPACK answers a matrix of zeros with zeros.
    is_zero = (a == 0).all((-2, -1), keepdims=True)
    check(
        (diagonal(r) != 0) | is_zero[..., 0],
        LinAlgError,
        "torch.linalg.lstsq: The least squares solution could not be computed because the input "
        "matrix does not have full rank. Use the driver 'gelsd'.",
    )
    if is_tall:
        return jnp.where(is_zero, 0, solve_triangular(r, adjoint(q) @ b, lower=False))
    return jnp.where(is_zero, 0, q @ solve_triangular(adjoint(r), b, lower=True))


def _by_svd(a: Array, b: Array, rcond: float | None) -> tuple[Array, Array, Array]:
    u, s, vh = singular_value_decomposition(a, "torch.linalg.lstsq")
    epsilon = float(jnp.finfo(s.dtype).eps)
    if rcond is None:
        rcond = epsilon * max(a.shape[-2:])
    dropped = s <= (epsilon if rcond < 0 else rcond) * s[..., :1]
    inverse = jnp.where(dropped, 0, 1 / s)
    return adjoint(vh) @ (inverse[..., None] * (adjoint(u) @ b)), (~dropped).sum(-1), s


@linalg_lowering(aten.linalg_lstsq.default, meta=_meta)
def lstsq(
    a: Array,
    b: Array,
    rcond: float | None,
    *,
    driver: str | None,
    out: tuple[ShapeDtypeStruct, ...],
) -> tuple[Array | None, ...]:
    b = b[..., None] if is_vector_rhs(a, b) else b
    rank, spectrum = jnp.zeros(a.shape[:-2], jnp.int32), None
    if a.size == 0:
        x = adjoint(a) @ b
    elif driver_name(driver) == "gels":
        x = _by_qr(a, b)
    else:
        x, rank, spectrum = _by_svd(a, b, rcond)
    residuals = jnp.square(jnp.abs(a @ x - b)).sum(-2)
    return x.reshape(out[0].shape), residuals, rank, spectrum
