"""Linear dynamics that switch among k regimes: their paths, and the distribution of their future."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics.linalg import each_matrix, matmul, matvec
from jaxem.numerics.pytree import Node

_NEGLIGIBLE = 1e-18  # a weight whose square, which derivatives divide by, would underflow
_AGEING = 6 * (1.0,) + 4 * (0.5,) + 4 * (0.25,)
"""The chance that a path moves on to the next class at each step of its stay in a regime. See `Dynamics.project`.

Half as many classes triple the error of the cdf after a jump in the level, and twice as many gain little.
"""


class Dynamics(Node):
    """x = intercept + coefficients · past + factor · standard normal noise, in each regime.

    A `past` (p,) holds the last p / d steps, the latest first.

    Attributes:
        intercept: (k, d).
        coefficients: (k, d, p).
        factor: (k, d, d) lower triangular.
    """

    intercept: Array
    coefficients: Array
    factor: Array

    def at_rest(self) -> Array:
        """(k, p) the past that each regime would keep without noise; zeros if there is none, as for a random walk."""
        k, d, p = self.coefficients.shape
        pull = jnp.eye(d, dtype=self.factor.dtype)[None] - self.coefficients.reshape(k, d, p // d, d).sum(2)
        level = each_matrix(jnp.linalg.solve, pull, self.intercept)
        return jnp.tile(jnp.where(jnp.isfinite(level).all(1, keepdims=True), level, 0), (1, p // d))

    def simulate(self, past: Array, z: Array, key: Array, kept: Array | None = None) -> Array:
        """(n, t, d) paths from (n, p) pasts through (n, t) regimes. Cells of `kept` that are not NaN are not drawn."""
        noise = jax.random.normal(key, (*z.T.shape, self.intercept.shape[1]), self.intercept.dtype)

        def advance(past: Array, step: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            z, noise, kept = step
            x = self.intercept[z] + matvec(self.coefficients[z], past) + matvec(self.factor[z], noise)
            x = x if kept is None else jnp.where(jnp.isnan(kept), x, kept)
            return _pushed(x, past), x

        return lax.scan(advance, past, (z.T, noise, None if kept is None else kept.swapaxes(0, 1)))[1].swapaxes(0, 1)

    def project(self, past: Array, states: Array, transitions: Array) -> tuple[Array, Array, Array]:
        """Each coming step as a mixture of normals: (steps, m) weights, (steps, m, d) means and their covariances.

        The exact mixture has a normal for every path of regimes. Here the paths are pooled by their present regime
        and by about how long they have been in it, and each pool keeps its mean and covariance, as in Kim's (1994)
        filter. So the mixture's own mean and covariance are exact. The paths that never switch have the last class
        to themselves.

        Args:
            states: (k,) the probabilities of the regimes at the last step.
            transitions: (steps, k, k) probabilities.
        """
        (k, d, p), dtype = self.coefficients.shape, past.dtype
        ageing = np.array([*_AGEING[: len(transitions) - 1], 0.0, 0.0])
        ages = len(ageing)
        stay, switch = np.diag(1 - ageing) + np.diag(ageing[:-1], 1), np.eye(ages)[[0] * ages]
        moves = jnp.asarray(np.where(np.eye(k, dtype=bool)[:, None, :, None], stay[:, None], switch[:, None]), dtype)
        # About the last step, so that an offset does not swamp the differences between the pools.
        origin = jnp.tile(past[:d], p // d)
        drift = self.intercept + matvec(self.coefficients, origin) - past[None, :d]
        drift, coefficients, noise = (
            jnp.repeat(part, ages, 0) for part in (drift, self.coefficients, matmul(self.factor, self.factor.mT))
        )
        shift = jnp.broadcast_to(jnp.eye(p - d, p, dtype=dtype), (k * ages, p - d, p))
        companion = jnp.concatenate([coefficients, shift], 1)

        def advance(pools: tuple[Array, ...], transition: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
            weights, means, covariances = pools
            flow = (weights[:, None] * (transition[:, None, :, None] * moves).reshape(k * ages, -1)).T
            weights = flow.sum(1)
            shares = flow / jnp.where(weights > _NEGLIGIBLE, weights, 1)[:, None]
            pooled = shares @ means
            offsets = means[None] - pooled[:, None]
            covariances = jnp.tensordot(shares, covariances, 1) + (shares[:, :, None] * offsets).mT @ offsets
            means = _pushed(drift + matvec(coefficients, pooled), pooled)
            covariances = matmul(matmul(companion, covariances), companion.mT).at[:, :d, :d].add(noise)
            return (weights, means, covariances), (weights, past[None, :d] + means[:, :d], covariances[:, :d, :d])

        weights = jnp.pad(states[:, None], [(0, 0), (ages - 1, 0)]).reshape(-1)
        start: tuple[Array, ...] = (
            weights,
            jnp.broadcast_to(past - origin, (k * ages, p)),
            jnp.zeros((k * ages, p, p), dtype),
        )
        return lax.scan(advance, start, transitions)[1]  # type: ignore[return-value]


def _pushed(x: Array, past: Array) -> Array:
    """The past after one more step."""
    return jnp.concatenate([x, past[..., : -x.shape[-1]]], -1)
