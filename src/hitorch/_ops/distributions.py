"""Distributions that are sampled by rejection, and their reparameterized gradients.

All compute in float64, as their acceptance tests subtract large logarithms.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hitorch._ops.checks import check
from hitorch._ops.promotion import cast
from hitorch._ops.registry import aten, lowering
from hitorch._ops.sampling import open_uniform

# The rate from which transformed rejection is valid.
_LARGE_RATE = 10.0


def _first_accepted(
    key: Array, wanted: Array, propose: Callable[[Array, Array], tuple[Array, Array]]
) -> Array:
    """`propose` maps two uniform arrays to candidates, and to which of them it accepts."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, pending, values = state
        uniforms = open_uniform(jax.random.fold_in(key, number), (2, *wanted.shape))
        candidates, accepted = propose(*uniforms)
        return number + 1, pending & ~accepted, jnp.where(pending, candidates, values)

    start = jnp.uint32(0), wanted, jnp.zeros(wanted.shape, np.float64)
    return lax.while_loop(lambda state: state[1].any(), attempt, start)[2]


def _log_gamma_samples(key: Array, alpha: Array) -> Array:
    """By Marsaglia and Tsang. Logarithms keep the samples for a small `alpha` apart from zero."""
    alpha = cast(alpha, np.float64)
    key, boost_key = jax.random.split(key)
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        z = np.sqrt(2) * lax.erf_inv(2 * u - 1)
        log_cube = 3 * jnp.log1p(z * lax.rsqrt(9 * d))
        return jnp.log(d) + log_cube, jnp.log(v) < z * z / 2 + d * (log_cube - jnp.expm1(log_cube))

    is_regular = (alpha > 0) & (alpha < np.inf)
    samples = _first_accepted(key, is_regular, propose)
    boost = jnp.where(alpha < 1, jnp.log(open_uniform(boost_key, alpha.shape)) / alpha, 0)
    return jnp.where(is_regular, samples + boost, jnp.log(alpha))


@lowering(aten._standard_gamma.default, any_size=True)
def standard_gamma(alpha: Array, *, key: Array) -> Array:
    return jnp.maximum(jnp.exp(_log_gamma_samples(key, alpha)), float(jnp.finfo(alpha.dtype).tiny))


@lowering(aten._standard_gamma_grad.default)
def standard_gamma_grad(alpha: Array, sample: Array) -> Array:
    alpha, sample = jnp.broadcast_arrays(cast(alpha, np.float64), cast(sample, np.float64))
    return lax.random_gamma_grad(alpha, sample)


@lowering(aten._sample_dirichlet.default, any_size=True)
def dirichlet(alpha: Array, *, key: Array) -> Array:
    limits = jnp.finfo(alpha.dtype)
    shares = jax.nn.softmax(jnp.atleast_1d(_log_gamma_samples(key, alpha)))
    return jnp.clip(shares, float(limits.tiny), 1 - float(limits.epsneg)).reshape(alpha.shape)


@lowering(aten._dirichlet_grad.default)
def dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """-(d/dalpha cdf) / pdf / (1 - x) of a beta distribution, by a central difference."""
    x, alpha, total = jnp.broadcast_arrays(*(cast(each, np.float64) for each in (x, alpha, total)))
    beta, step = total - alpha, 1e-4 * jnp.minimum(alpha, jnp.sqrt(alpha))
    shifted = jnp.stack([alpha - step, alpha + step])
    # The smaller tail has the more digits.
    is_low = x < (alpha + 1) / (total + 2)
    tails = lax.betainc(
        jnp.where(is_low, shifted, beta),
        jnp.where(is_low, beta, shifted),
        jnp.broadcast_to(jnp.where(is_low, x, 1 - x), shifted.shape),
    )
    slope = jnp.abs(tails[0] - tails[1]) / (2 * step)
    log_norm = lax.lgamma(alpha) + lax.lgamma(beta) - lax.lgamma(total)
    return jnp.exp(jnp.log(slope) + log_norm - (alpha - 1) * jnp.log(x) - beta * jnp.log1p(-x))


def _poisson_by_inversion(u: Array, rate: Array) -> Array:
    def add_term(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, term, below = state
        term = term * rate / k
        return count + (u > below), term, below + term

    # The chance of 64 or more is below 1e-29 for these rates.
    return lax.fori_loop(1, 64, add_term, (jnp.zeros_like(u), jnp.exp(-rate), jnp.exp(-rate)))[0]


@lowering(aten.poisson.default, any_size=True)
def poisson(rate: Array, *, key: Array) -> Array:
    """Large rates use Hörmann's transformed rejection, with the constants of that paper."""
    rate = cast(rate, np.float64)
    check(rate >= 0, RuntimeError, "invalid Poisson rate, expected rate to be non-negative")
    key, inversion_key = jax.random.split(key)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        margin = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
        height = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b))
        is_sure = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        is_possible = (k >= 0) & ((margin >= 0.013) | (v <= margin))
        return k, is_sure | (is_possible & (height <= k * jnp.log(rate) - rate - lax.lgamma(k + 1)))

    large = _first_accepted(key, (rate >= _LARGE_RATE) & (rate < np.inf), propose)
    small = _poisson_by_inversion(open_uniform(inversion_key, rate.shape), rate)
    return jnp.where(rate < _LARGE_RATE, small, jnp.where(rate < np.inf, large, rate))


@lowering(aten.binomial.default, any_size=True)
def binomial(count: Array, p: Array, *, key: Array) -> Array:
    count, p = jnp.broadcast_arrays(cast(count, np.float64), cast(p, np.float64))
    samples = jax.random.binomial(key, count, jnp.clip(p, 0, 1), dtype=np.float64)
    return jnp.where((count <= 0) | (p <= 0), 0, jnp.where(p >= 1, count, samples))
