"""The inverse of a distribution function."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def invert_cdf(cdf: Callable[[Array], Array], p: Array) -> Array:
    """The least float at which an elementwise, non-decreasing function reaches p.

    Floats are ordered as their bits are, so bisection on the bits needs no bracket and no tolerance, and lands exactly
    on a jump. Derivatives are those of the implicit function, and 0 where `cdf` is flat.
    """
    limits = jnp.finfo(p.dtype)
    integer = np.dtype(f"int{limits.bits}")
    infinity = np.array(np.inf, p.dtype).view(integer)

    def as_float(rank: Array) -> Array:
        size = lax.bitcast_convert_type(jnp.abs(rank), p.dtype)
        return jnp.where(size < limits.tiny, 0, jnp.where(rank < 0, -size, size))

    def bisect(excess: Callable[[Array], Array], start: Array) -> Array:
        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = (low >> 1) + (high >> 1) + (low & high & 1)  # their sum may overflow
            reached = excess(as_float(middle)) >= 0
            return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

        top = jnp.full_like(start, infinity, integer)
        return as_float(lax.fori_loop(0, limits.bits, halve, (-top, top))[1])

    def divide(times_density: Callable[[Array], Array], change: Array) -> Array:
        density = times_density(jnp.ones_like(p))
        return change * jnp.where(density > 0, 1 / jnp.where(density > 0, density, 1), 0)

    return lax.custom_root(lambda x: cdf(x) - p, jnp.zeros_like(p), bisect, divide)
