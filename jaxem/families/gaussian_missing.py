"""Gaussian kernels that integrate missing cells out (Little and Rubin, 2002).

Whitened, a row is standard normal, and its missing cells let it move in the span of their columns of the
whitening matrix. Given the observed cells, its mean is the point nearest the origin, and its covariance is the
projector onto that span. The statistics are the expectations of those of complete rows.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.control import any_lane
from jaxem.core.kernel import Kernel, Stats
from jaxem.core.pytree import Node
from jaxem.families.gaussian_kernels import CentredKernel
from jaxem.families.gaussian_params import GaussianParams

MOST_TABULATED = 10  # columns, and so 1,024 patterns

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class Conditioned(Node):
    """A tile's rows, given their observed cells.

    Attributes:
        z: (k, d, t) whitened conditional means.
        log_normalizer: (k, t) the log density of the observed cells at their mean.
        hidden: (d, t) which cells are missing.
        spread: The conditional covariances, in the form that suits the kernel.
    """

    z: Array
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
            log_normalizer = -(jnp.log(params.scale) + _HALF_LOG_TAU) @ (~hidden).astype(x.dtype)
            return Conditioned(offsets * whitening[:, :, None], log_normalizer, hidden, None)
        projector, log_normalizer = _projectors(self.complete, hidden)
        z = whitening @ offsets
        return Conditioned(z - _apply(projector, z), log_normalizer, hidden, projector)

    def distances(self, rows: Conditioned) -> Array:
        """(k, t) squared Mahalanobis distances of the observed cells."""
        return self.complete.distances(rows.z)

    def log_prob(self, rows: Conditioned) -> Array:
        return rows.log_normalizer - 0.5 * self.distances(rows)

    def sums(self, rows: Conditioned, q: Array, scaled: Array | None = None) -> Stats:
        """`scaled` weighs the conditional means in place of q, if the rows have their own precisions."""
        return self.complete.sums(rows.z, q if scaled is None else scaled) | {"unseen": self._unseen(rows, q)}

    def statistics(self, sums: Stats) -> Stats:
        stats = dict(sums)
        stats["second"] += self._spread(stats.pop("unseen"))
        return self.complete.statistics(stats)

    def noise(self) -> Array:
        return self.complete.noise()

    def _unseen(self, rows: Conditioned, q: Array) -> Array:
        """Sums from which `_spread` makes the total of the conditional covariances."""
        if rows.spread is None:
            return q @ rows.hidden.astype(q.dtype).T
        return jnp.sum(rows.spread * q[:, None, None], -1)

    def _spread(self, unseen: Array) -> Array:
        return unseen


class TabulatedKernel(MissingKernel):
    """Conditions once for each of the 2ᵈ patterns, and looks the rows up.

    Attributes:
        maps: (d, patterns, k, d) what each column's offset adds to z.
        projectors: (k, d, d, patterns).
        log_normalizers: (patterns, k).
    """

    maps: Array
    projectors: Array
    log_normalizers: Array

    @classmethod
    def of(cls, complete: CentredKernel) -> "TabulatedKernel":
        d = complete.whitening.shape[-1]
        hidden = jnp.asarray((np.arange(2**d) >> np.arange(d)[:, None]) & 1 == 1)
        projectors, log_normalizers = _projectors(complete, hidden)
        maps = complete.whitening.transpose(2, 0, 1)[:, None] - jnp.einsum(
            "kilp,klj->jpki", projectors, complete.whitening
        )
        return cls(complete, maps, projectors, log_normalizers.T)

    def view(self, x: Array) -> Conditioned:
        hidden, mean = jnp.isnan(x), self.complete.params.mean
        pattern = jnp.sum(jnp.where(hidden, 2 ** np.arange(len(x), dtype=np.int32)[:, None], 0), 0, dtype=jnp.int32)
        offsets = jnp.where(hidden[..., None], 0, jnp.where(hidden, 0, x)[..., None] - mean.T[:, None])
        terms = [_look_up(table, pattern) * offset[..., None] for table, offset in zip(self.maps, offsets, strict=True)]
        z = lax.optimization_barrier(sum(terms[1:], terms[0]))
        return Conditioned(z.transpose(1, 2, 0), _look_up(self.log_normalizers, pattern).T, hidden, pattern)

    def _unseen(self, rows: Conditioned, q: Array) -> Array:
        return jax.ops.segment_sum(q.T, rows.spread, len(self.log_normalizers), mode="promise_in_bounds")

    def _spread(self, unseen: Array) -> Array:
        return jnp.sum(self.projectors * unseen.T[:, None, None], -1)


def conditional_means(params: GaussianParams, x: Array, q: Array) -> Array:
    """(n, d) x with each NaN replaced by its conditional mean, averaged over (n, k) responsibilities."""
    kernel, (k, d) = MissingKernel(CentredKernel(params, params.whitening)), params.mean.shape

    def fill(row: tuple[Array, Array]) -> Array:
        means = params.mean + params.color(kernel.view(row[0][:, None]).z[..., 0])
        return jnp.where(jnp.isnan(row[0]), jnp.sum(row[1][:, None] * means, 0), row[0])

    width = k * d * (1 if params.slopes is None else d)
    return lax.map(fill, (x, q[:, :k]), batch_size=max(2**18 // width, 1))


def _look_up(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _apply(projector: Array, z: Array) -> Array:
    return jnp.sum(projector * z[:, :, None], 1)


def _projectors(kernel: CentredKernel, hidden: Array) -> tuple[Array, Array]:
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

    start = kernel.params.log_normalizer[:, None] + (_HALF_LOG_TAU - jnp.log(lengths)) @ hidden.astype(columns.dtype)
    empty = jnp.zeros_like(start, shape=(*columns.shape, hidden.shape[1]))
    return lax.fori_loop(1, len(hidden) + 1, visit, (empty, start))
