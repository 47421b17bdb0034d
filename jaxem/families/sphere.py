"""The distribution of the gap 1 − cos θ between a von Mises–Fisher draw and its mean direction."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(56)
_REACH = 12  # standard deviations on each side of the mode


def unit(vectors: Array, axis: int = -1) -> Array:
    """Scaled to length 1. A zero vector becomes the first axis."""
    squares = jnp.sum(vectors**2, axis, keepdims=True)
    first = lax.broadcasted_iota(jnp.int32, vectors.shape, axis % vectors.ndim) == 0
    return jnp.where(squares == 0, first, vectors / jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def gap_moments(kappa: Array, d: int) -> tuple[Array, Array, Array]:
    """The log density at the mean direction, and the gap's mean and variance.

    They are integrals of exp(−κ (1 − cos θ)) · sin^(d − 2) θ, taken by quadrature around its mode. Unlike ratios
    of Bessel functions, this neither cancels for large κ nor overflows for large d.
    """
    power, still = d - 2, jnp.maximum(lax.stop_gradient(kappa), 1e-6)[..., None]
    half = (power + jnp.hypot(power, 2 * still)) / 2
    mode = jnp.arctan2(jnp.sqrt(power / half), still / half)
    reach = _REACH * lax.rsqrt(still * (still / half) + half)
    low, high = jnp.maximum(mode - reach, 0), jnp.minimum(mode + reach, math.pi)
    angles = low + (high - low) * ((_NODES + 1) / 2).astype(kappa.dtype)
    gaps = 2 * jnp.sin(angles / 2) ** 2
    logs = jnp.log((high - low) * (_WEIGHTS / 2).astype(kappa.dtype)) + power * jnp.log(jnp.sin(angles))
    logs -= kappa[..., None] * gaps
    shares = jax.nn.softmax(logs)
    mean = jnp.sum(shares * gaps, -1)
    log_equator = math.log(2) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)
    return -jax.nn.logsumexp(logs, -1) - log_equator, mean, jnp.sum(shares * (gaps - mean[..., None]) ** 2, -1)


def draw_gaps(key: Array, kappa: Array, d: int) -> Array:
    """One gap for each κ, by the rejection sampler of Wood (1994), rewritten in gaps so that it does not cancel."""
    b = (d - 1) / (2 * kappa + jnp.hypot(2 * kappa, d - 1))
    peak = 2 * b / (1 + b)

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, first, second = jax.random.split(state[0], 3)
        z = jax.random.beta(first, (d - 1) / 2, (d - 1) / 2, kappa.shape, kappa.dtype)
        gaps = 2 * b * z / (1 - z + b * z)
        log_odds = kappa * (peak - gaps) + (d - 1) * jnp.log((1 + (1 - peak) * gaps / peak) / (2 - peak))
        rejected = log_odds < -jax.random.exponential(second, kappa.shape, kappa.dtype)
        return key, jnp.where((state[1] < 0) & ~rejected, gaps, state[1])

    return lax.while_loop(lambda state: jnp.any(state[1] < 0), propose, (key, -jnp.ones_like(kappa)))[1]
