"""Pieces of log densities that keep their digits for large counts and shapes.

A density such as x log λ − λ − log x! is a small difference of large terms. Split into a `deviance` and
Stirling's remainder it has none (Loader, 2000).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_DIGAMMA = tuple((2 * j + 1) * term for j, term in enumerate(_STIRLING))


def ratio_deviance(ratio: Array) -> Array:
    """r − 1 − log r, which is at least 0. Both terms see one rounded r, so its error cancels."""
    limits = jnp.finfo(ratio.dtype)
    ratio = jnp.clip(ratio, limits.tiny, limits.max)
    return (ratio - 1) - jnp.log(ratio)


def offset_deviance(offset: Array, ratio: Array) -> Array:
    """`ratio_deviance` of ratio = 1 + offset, to full relative precision however small the offset."""
    near = jnp.abs(offset) < 0.1
    small = jnp.where(near, offset, 0)
    half = small / (2 + small)  # log(1 + offset) = 2 artanh(half)
    series = half * (small - 2 * half**2 * polynomial((1 / 3, 1 / 5, 1 / 7, 1 / 9, 1 / 11), half**2))
    return jnp.where(near, series, ratio_deviance(ratio))


def deviance(x: Array, mean: Array) -> Array:
    """x log(x / mean) + mean − x, for x ≥ 0."""
    safe = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, safe * ratio_deviance(mean / safe), mean)


def stirling_series(inverse: Array) -> Array:
    """log Γ(a) less Stirling's formula, for a large a = 1 / inverse."""
    return inverse * polynomial(_STIRLING, inverse**2)


def remainder(z: Array) -> Array:
    """log z! − (z log z − z), for z ≥ 0. It is 0 at 0 and tends to log(2πz) / 2."""
    shift = _shift(z)
    safe = jnp.where(z > 0, z, 1)
    inverse = 1 / (safe + shift)
    factors = math.prod((1 - j * inverse for j in range(1, shift)), start=jnp.sqrt(inverse / (2 * math.pi)))
    return jnp.where(z > 0, (safe * jnp.log1p(shift / safe) - shift) + stirling_series(inverse) - jnp.log(factors), 0)


def whole_remainder(n: Array, inverse: Array) -> Array:
    """`remainder` of whole numbers n = 1 / inverse from 1 on, in half the time. It has no derivative by n."""
    series = 0.5 * jnp.log(2 * math.pi * n) + stirling_series(inverse)
    for j in range(1, _shift(n)):
        series = jnp.where(n == j, math.lgamma(j + 1) - j * math.log(j) + j, series)
    return series


def log_factorial(z: Array) -> Array:
    return remainder(z) + xlogy(z, jnp.where(z > 0, z, 1)) - z


def digamma_gap(a: Array) -> Array:
    """log a − ψ(a), which tends to 1 / 2a."""
    return 0.5 / a + digamma_tail(a)


def digamma_tail(a: Array) -> Array:
    """log a − ψ(a) − 1 / 2a, which tends to 1 / 12a²."""
    shift = _shift(a)
    near = a < shift
    small = jnp.where(near, a, 1)
    inverse = 1 / jnp.where(near, a + shift, a)
    steps = sum(1 / (small + j) for j in range(1, shift)) + 0.5 * (1 / small + inverse) - jnp.log1p(shift / small)
    return inverse**2 * polynomial(_DIGAMMA, inverse**2) + jnp.where(near, steps, 0)


def trigamma_gap(a: Array) -> Array:
    """a² ψ′(a) − a, which falls from 1 to 1 / 2."""
    return -a * with_slope(digamma_gap, a)[1] * a


def with_slope(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """An elementwise function and its derivative."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Σ coefficients[i] · xⁱ, by Horner's rule."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _shift(like: Array) -> int:
    """From here on, Stirling's series is exact in this type."""
    return 9 if like.dtype == jnp.float64 else 3
