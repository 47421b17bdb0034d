"""The regularised incomplete gamma and beta functions, which are the cdfs of most families.

Unlike JAX's, these keep their digits in float32 for large shapes, and have derivatives by every argument. Each tail is
a density times a continued fraction whose terms do not cancel (DiDonato and Morris, 1992).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxem.numerics.pytree import epsilon
from jaxem.numerics.special import offset_deviance, remainder

Tails = tuple[Array, Array]
"""The probabilities below and above a point. The smaller one has full relative precision."""


def gamma_tails(a: Array, x: Array) -> Tails:
    """Of a gamma distribution with shape a and rate 1, at x > 0."""
    a, x = jnp.broadcast_arrays(_bounded(a), _bounded(x))
    density = a * jnp.exp(-remainder(a) - a * offset_deviance((x - a) / a, x / a))  # of log x
    return _tails(_is_below(a, x), density * _gamma_fraction(a, x))


def beta_tails(a: Array, b: Array, x: Array, y: Array) -> Tails:
    """Of a beta distribution, at 0 < x < 1. The caller gives y = 1 − x, since it may know that more exactly."""
    a, b, x, y = jnp.broadcast_arrays(_bounded(a), _bounded(b), x, y)
    total, gap = a + b, a * y - b * x
    misfit = a * offset_deviance(-gap / a, x * total / a) + b * offset_deviance(gap / b, y * total / b)
    remainders = remainder(jnp.stack([total, a, b]))
    density = a * (b / total) * jnp.exp(remainders[0] - remainders[1] - remainders[2] - misfit)  # of logit x
    below = x * (b + 1) < y * (a + 1)
    ordered = (jnp.where(below, first, second) for first, second in ((a, b), (b, a), (x, y), (y, x)))
    return _tails(below, density * _beta_fraction(*ordered))


def _bounded(value: Array) -> Array:
    """Held where the product of two cannot overflow."""
    return jnp.minimum(value, math.sqrt(jnp.finfo(value.dtype).max) / 4)


def _tails(is_lower: Array, tail: Array) -> Tails:
    tail = jnp.minimum(tail, 1)
    return jnp.where(is_lower, tail, 1 - tail), jnp.where(is_lower, 1 - tail, tail)


def _is_below(a: Array, x: Array) -> Array:
    return x - a < 1


def _reversible(function: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function with a loop of unknown length, made differentiable in reverse mode too."""
    wrapped = jax.custom_jvp(function)

    def change(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        def slope(j: int) -> Array:
            return jax.jvp(lambda v: function(*primals[:j], v, *primals[j + 1 :]), (primals[j],), (ones,))[1]

        ones = jnp.ones_like(primals[0])
        terms = [slope(j) * step for j, step in enumerate(tangents) if not isinstance(step, SymbolicZero)]
        return wrapped(*primals), functools.reduce(jnp.add, terms)

    wrapped.defjvp(change, symbolic_zeros=True)
    return wrapped


def _fraction(first: Array, terms: Callable[[Array], tuple[Array, Array]], size: Array) -> Array:
    """1 / (first + α₁ / (β₁ + α₂ / (β₂ + ...))), from the last term back, for `terms(n)` = (αₙ, βₙ).

    Convergence is slowest near the mean, where n terms gain about 4√n nats for a small shape, and
    4/3 · √(n³ / size) for a large one. A test of convergence would stop at a term that is 0, whose derivative is not.
    """
    nats = 2 - math.log(epsilon(first))
    largest = jnp.nan_to_num(lax.stop_gradient(size)).max(initial=0)
    count = ((nats / 4) ** 2 + jnp.cbrt((0.75 * nats) ** 2 * jnp.minimum(largest, 1e13))).astype(jnp.int32) + 4

    def step(done: Array, rest: Array) -> Array:
        numerator, denominator = terms((count - done).astype(first.dtype))
        return numerator / (denominator + rest)

    return 1 / (first + lax.fori_loop(jnp.int32(0), count, step, jnp.zeros_like(first)))


@_reversible
def _beta_fraction(a: Array, b: Array, x: Array, y: Array) -> Array:
    gap = a * y - b * x

    def terms(n: Array) -> tuple[Array, Array]:
        w = n * ((b - n) * x / (a + (2 * n - 1)))
        numerator = w * ((a + (n - 1)) / (a + (2 * n - 1))) * ((a + b + (n - 1)) * x)
        return numerator, n + w + (a + n) / (a + (2 * n + 1)) * (gap + 1 + n * (1 + y))

    size = jnp.minimum(jnp.minimum(a, b), (a + b) * jnp.minimum(x, y))
    return _fraction(a / (a + 1) * (gap + 1), terms, size)


@_reversible
def _gamma_fraction(a: Array, x: Array) -> Array:
    """The limits of `_beta_fraction` as one shape grows: for the lower tail, and for the upper."""
    below, gap = _is_below(a, x), jnp.where(_is_below(a, x), a - x, x - a)

    def terms(n: Array) -> tuple[Array, Array]:
        w = n * (jnp.where(below, x, 0) / (a + (2 * n - 1)))
        numerator = jnp.where(below, w * ((a + (n - 1)) / (a + (2 * n - 1))) * x, n * (a - n))
        last = gap + (2 * n + 1)
        return numerator, jnp.where(below, n + w + (a + n) / (a + (2 * n + 1)) * last, last)

    return _fraction(jnp.where(below, a / (a + 1), 1) * (gap + 1), terms, jnp.minimum(a, x))
