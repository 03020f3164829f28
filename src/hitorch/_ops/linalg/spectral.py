"""Eigenvalues, singular values and the matrix exponential."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from hitorch._compat import jax_runtime
from hitorch._errors import UnsupportedOperator
from hitorch._ops.checks import check
from hitorch._ops.linalg.matrices import LinAlgError, each_matrix, identity, linalg_lowering
from hitorch._ops.narrow_mode import in_32_bits
from hitorch._ops.promotion import widen
from hitorch._ops.registry import aten, lowering


def _finite_only(a: Array) -> tuple[Array, Array]:
    """Zeros in place of matrices on which LAPACK may never stop, and which ones are kept."""
    finite = jnp.isfinite(a).all((-2, -1))
    return jnp.where(finite[..., None, None], a, 0), finite


def _nan_unless(kept: Array, x: Array) -> Array:
    return jnp.where(jnp.expand_dims(kept, range(kept.ndim, x.ndim)), x, jnp.nan)


def _check_convergence(values: Array, name: str) -> None:
    check(
        ~jnp.isnan(values),
        LinAlgError,
        f"{name}: The algorithm failed to converge because the input matrix is ill-conditioned "
        "or contained non-finite values. Check the input with torch.isfinite.",
    )


def singular_value_decomposition(
    a: Array, name: str, full_matrices: bool = False, compute_uv: bool = True
) -> tuple[Any, Array, Any]:
    _check_convergence(a, name)
    a, finite = _finite_only(a)
    if compute_uv:
        u, s, vh = each_matrix(lax.linalg.svd, a, full_matrices=full_matrices, compute_uv=True)
        u, vh = _nan_unless(finite, u), _nan_unless(finite, vh)
    else:
        u, s, vh = None, each_matrix(lax.linalg.svd, a, full_matrices=False, compute_uv=False), None
    _check_convergence(s, name)
    return u, _nan_unless(finite, s), vh


@linalg_lowering(aten._linalg_svd.default)
def svd(
    a: Array, full: bool, compute_uv: bool, *, driver: str | None, out: tuple[ShapeDtypeStruct, ...]
) -> tuple[Array | None, ...]:
    if a.size == 0:
        return identity(out[0].shape, a.dtype), None, identity(out[2].shape, a.dtype)
    return singular_value_decomposition(a, "linalg.svd", full, compute_uv)


@linalg_lowering(aten._linalg_eigh.default)
def eigh(a: Array, triangle: str, compute_v: bool) -> tuple[Array, Array]:
    lower = triangle.upper() == "L"
    a, finite = _finite_only(jnp.tril(a) if lower else jnp.triu(a))
    vectors, values = each_matrix(lax.linalg.eigh, a, lower=lower, symmetrize_input=False)
    values = _nan_unless(finite, values)
    # LAPACK does not iterate on smaller matrices, so there it returns NaN and cannot fail.
    if a.shape[-1] > 2:
        _check_convergence(values, "linalg.eigh")
    return values, _nan_unless(finite, vectors)


def _eig(a: Array, with_vectors: bool) -> list[Array]:
    if jax_runtime.default_platform() == "tpu":
        raise UnsupportedOperator("XLA finds a general matrix's eigenvalues only on a CPU or GPU.")
    a, finite = _finite_only(a)
    check(finite, RuntimeError, "torch.linalg.eig: input tensor should not contain infs or NaNs.")
    results = each_matrix(
        lax.linalg.eig, a, compute_left_eigenvectors=False, compute_right_eigenvectors=with_vectors
    )
    _check_convergence(results[0], "torch.linalg.eig")
    return list(results)


@linalg_lowering(aten.linalg_eig.default)
def eig(a: Array) -> list[Array]:
    return _eig(a, with_vectors=True)


@linalg_lowering(aten._linalg_eigvals.default)
def eigvals(a: Array) -> Array:
    return _eig(a, with_vectors=False)[0]


def _taylor_exp(a: Array) -> Array:
    """Twenty terms, in seven products. That is exact in float64 for norms up to 1."""
    square = a @ a
    powers, fourth = [identity(a.shape, a.dtype), a, square, square @ a], square @ square

    def four_terms(start: int) -> Any:
        return sum(power * (1 / math.factorial(start + n)) for n, power in enumerate(powers))

    total = four_terms(16)
    for start in (12, 8, 4, 0):
        total = four_terms(start) + fourth @ total
    return total


@lowering(aten.linalg_matrix_exp.default)
@in_32_bits
def matrix_exp(a: Array) -> Array:
    """By scaling and squaring. JAX's `expm` gives NaN beyond a fixed number of squarings."""
    a = widen(a)
    if a.shape[-1] == 1:
        return jnp.exp(a)
    norm = jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    finite = jnp.isfinite(norm)
    # Each squaring doubles the rounding error, and in float32 the series is exact up to 3.
    reach = 3 if norm.dtype == jnp.float32 else 1
    squarings = jnp.where(finite, jnp.maximum(jnp.frexp(norm / reach)[1], 0), 0)
    start = _taylor_exp(a * jnp.ldexp(jnp.ones_like(norm), -squarings))
    result = lax.fori_loop(
        jnp.int32(0), squarings.max(), lambda n, x: jnp.where(n < squarings, x @ x, x), start
    )
    return jnp.where(finite, result, jnp.nan)
