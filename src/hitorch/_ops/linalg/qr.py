"""The QR factorization and products of Householder reflectors."""

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from hitorch._ops.linalg.matrices import (
    adjoint,
    each_matrix,
    identity,
    linalg_lowering,
    solve_triangular,
)
from hitorch._ops.registry import aten


@linalg_lowering(aten.linalg_qr.default)
def qr(a: Array, mode: str, *, out: tuple[ShapeDtypeStruct, ...]) -> tuple[Array | None, ...]:
    if a.size == 0:
        return identity(out[0].shape, a.dtype), None
    if mode == "r":
        return None, jnp.triu(geqrf(a)[0][..., : min(a.shape[-2:]), :])
    return tuple(each_matrix(lax.linalg.qr, a, full_matrices=mode == "complete"))


def _geqrf_meta(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if a.ndim < 2:
        raise RuntimeError("torch.geqrf: input must have at least 2 dimensions.")
    return a.new_empty(a.mT.shape).mT, a.new_empty((*a.shape[:-2], min(a.shape[-2:])))


@linalg_lowering(aten.geqrf.default, meta=_geqrf_meta)
def geqrf(a: Array) -> tuple[Array, Array]:
    transposed, scales = each_matrix(jnp.linalg.qr, a, mode="raw")
    return transposed.mT, scales


@linalg_lowering(aten.linalg_householder_product.default)
def householder_product(reflectors: Array, scales: Array) -> Array:
    if scales.size == 0:
        return identity(reflectors.shape, reflectors.dtype)
    return each_matrix(lax.linalg.householder_product, reflectors, scales)


@linalg_lowering(aten.ormqr.default)
def ormqr(reflectors: Array, scales: Array, other: Array, left: bool, transpose: bool) -> Array:
    """Applies the reflectors as `1 - V T V^H`, which is far smaller than a tall matrix's Q."""
    if scales.size == 0:
        return other
    v = reflectors[..., : scales.shape[-1]]
    v = jnp.tril(v, -1) + identity(v.shape, v.dtype)
    overlaps = scales[..., None] * (adjoint(v) @ v)
    scaling = scales[..., None] * identity(overlaps.shape, v.dtype)
    t = solve_triangular(overlaps, scaling, lower=False, unit_diagonal=True)
    t = adjoint(t) if transpose else t
    return other - (v @ (t @ (adjoint(v) @ other)) if left else other @ v @ t @ adjoint(v))
