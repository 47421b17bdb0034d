"""Gaussian kernels that integrate missing cells out (Little and Rubin, 2002).

Whitened, a row is standard normal, and its missing cells let it move in the span of their columns of the
whitening matrix. Given the observed cells, its mean is the point nearest the origin, and its covariance is the
projector onto that span. The statistics are the expectations of those of complete rows.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.control import any_lane
from jaxem.core.kernel import Kernel, Stats
from jaxem.core.pytree import Node
from jaxem.families.gaussian_kernels import CentredKernel

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class Conditioned(Node):
    """A tile's rows, given their observed cells.

    Attributes:
        z: (k, d, t) whitened conditional means, or what the kernel turns into them.
        distance: (k, t) squared Mahalanobis distances of the observed cells.
        log_normalizer: (k, t) the log density of the observed cells at their mean.
        hidden: (d, t) which cells are missing.
        spread: The conditional covariances, in the form that suits the kernel.
    """

    z: Array
    distance: Array
    log_normalizer: Array
    hidden: Array
    spread: Any


class MissingKernel(Kernel):
    """Conditions row by row, in time that grows with the number of cells missing."""

    complete: CentredKernel

    def view(self, x: Array) -> Conditioned:
        hidden, params, whitening = jnp.isnan(x), self.complete.params, self.complete.whitening
        offsets = jnp.where(hidden, 0, jnp.where(hidden, 0, x) - params.mean[:, :, None])
        if params.slopes is None:
            log_normalizer = -(jnp.log(params.scale) + HALF_LOG_TAU) @ (~hidden).astype(x.dtype)
            z = offsets * whitening[:, :, None]
            return Conditioned(z, self.complete.distances(z), log_normalizer, hidden, None)
        projector, log_normalizer = hidden_projectors(self.complete, hidden)
        z = whitening @ offsets
        z -= _apply(projector, z)
        return Conditioned(z, self.complete.distances(z), log_normalizer, hidden, projector)

    def distances(self, rows: Conditioned) -> Array:
        return rows.distance

    def log_prob(self, rows: Conditioned) -> Array:
        return rows.log_normalizer - 0.5 * rows.distance

    def sums(self, rows: Conditioned, q: Array, scaled: Array | None = None) -> Stats:
        """`scaled` weighs the conditional means in place of q, if the rows have their own precisions."""
        if rows.spread is None:
            unseen = q @ rows.hidden.astype(q.dtype).T
        else:
            unseen = jnp.sum(rows.spread * q[:, None, None], -1)
        sums = self.complete.sums(rows.z, q if scaled is None else scaled)
        return sums | {"second": sums["second"] + unseen}

    def statistics(self, sums: Stats) -> Stats:
        return self.complete.statistics(sums)

    def noise(self) -> Array:
        return self.complete.noise()


def _apply(projector: Array, z: Array) -> Array:
    return jnp.sum(projector * z[:, :, None], 1)


def hidden_projectors(kernel: CentredKernel, hidden: Array) -> tuple[Array, Array]:
    """(k, d, d, t) projectors onto the hidden directions, by Gram-Schmidt, and (k, t) log normalisers."""
    lengths = jnp.sqrt(jnp.sum(kernel.whitening**2, 1))
    columns, turn = kernel.whitening / lengths[:, None], jnp.where(hidden, jnp.cumsum(hidden, 0), 0)

    def add_cell(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        projector, log_normalizer = carry
        cell = turn == number
        direction = columns @ cell.astype(columns.dtype)
        for _ in range(2):  # once leaves too much behind if the columns are nearly parallel
            direction -= _apply(projector, direction)
        square = jnp.where(cell.any(0), jnp.sum(direction**2, 1), 1)
        direction *= lax.rsqrt(square)[:, None]
        return projector + direction[:, :, None] * direction[:, None], log_normalizer - 0.5 * jnp.log(square)

    def visit(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.cond(any_lane(number <= turn.max()), add_cell, lambda _, carry: carry, number, carry)

    start = kernel.params.log_normalizer[:, None] + (HALF_LOG_TAU - jnp.log(lengths)) @ hidden.astype(columns.dtype)
    empty = jnp.zeros_like(start, shape=(*columns.shape, hidden.shape[1]))
    return lax.fori_loop(1, len(hidden) + 1, visit, (empty, start))
