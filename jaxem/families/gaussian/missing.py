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

from jaxem.data.rows import map_rows
from jaxem.families.gaussian.kernels import CentredKernel, condition_limit
from jaxem.families.gaussian.params import GaussianParams
from jaxem.numerics.control import any_lane
from jaxem.numerics.linalg import matmul, matvec, outer_rows, sum_rows
from jaxem.numerics.pytree import Node, Stats, epsilon
from jaxem.protocols.family import Kernel

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)

MOST_COLUMNS = 10  # and so 1,024 patterns

_FEW = 512  # rows, which do not repay the fast kernel's compilation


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
        hidden = jnp.isnan(x)
        return self.conditioned(jnp.where(hidden, 0, x) - self.complete.params.mean[:, :, None], hidden)

    def conditioned(self, offsets: Array, hidden: Array) -> Conditioned:
        """From (k, d, t) offsets from the means, of which the (d, t) `hidden` ones do not count."""
        params, whitening, offsets = self.complete.params, self.complete.whitening, jnp.where(hidden, 0, offsets)
        if params.slopes is None:
            log_normalizer = -(jnp.log(params.scale) + HALF_LOG_TAU) @ (~hidden).astype(offsets.dtype)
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

    def rounding_error(self) -> Array:
        return self.complete.rounding_error()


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


class PatternKernel(MissingKernel):
    """Solves with the correlations of each row's observed cells, written out so that it vectorises over rows.

    The view's `z` is the solution, and its moments are whitened after the pass. So are the
    conditional covariances, which depend only on a row's pattern: `spread` numbers it among the 2ᵈ.

    Attributes:
        unit: (k, d) standard deviations.
        factor: (k, d, d) the Cholesky factor of the `correlation`, which is (d, d, k).
        condition: (k,) by how much solving with the correlations magnifies rounding.
    """

    unit: Array
    factor: Array
    correlation: Array
    condition: Array

    @classmethod
    def of(cls, complete: CentredKernel, log_weights: Array) -> "PatternKernel":
        unit = jnp.sqrt(complete.params.variance)
        factor = complete.params.cholesky / unit[..., None]
        condition = jnp.sum(jnp.square(complete.whitening * unit[:, None]), (1, 2))
        condition = lax.stop_gradient(jnp.where(jnp.isneginf(log_weights), 0, condition))
        return cls(complete, unit, factor, matmul(factor, factor.mT).T, condition)

    def is_accurate(self, precise: bool) -> Array:
        return self.condition.max() <= condition_limit(self.unit.shape[1], self.unit.dtype, precise)

    def view(self, x: Array) -> Conditioned:
        hidden, mean, d = jnp.isnan(x), self.complete.params.mean, len(x)
        pattern = jnp.sum(jnp.where(hidden, 2 ** np.arange(d, dtype=np.int32)[:, None], 0), 0, dtype=jnp.int32)
        x = jnp.where(hidden, 0, x)
        offsets = [(x[j] - mean[:, j, None]) / self.unit[:, j, None] for j in range(d)]
        solution, distance, volume = _solve_known(self.correlation[..., None], offsets, ~hidden)
        log_normalizer = -(jnp.log(self.unit) + HALF_LOG_TAU) @ (~hidden).astype(x.dtype) - jnp.log(volume)
        return Conditioned(solution, jnp.minimum(distance, jnp.finfo(x.dtype).max), log_normalizer, hidden, pattern)

    def sums(self, rows: Conditioned, q: Array, scaled: Array | None = None) -> Stats:
        scaled = q if scaled is None else scaled
        weighted = scaled[:, None] * rows.z
        second = outer_rows(rows.z, rows.z, scaled)
        patterns = jax.ops.segment_sum(q.T, rows.spread, 2 ** len(rows.hidden), mode="promise_in_bounds")
        return {"count": sum_rows(scaled), "first": sum_rows(weighted), "second": second, "patterns": patterns}

    def statistics(self, sums: Stats) -> Stats:
        d, count = self.unit.shape[1], sums["count"]
        hidden = jnp.asarray((np.arange(2**d) >> np.arange(d)[:, None]) & 1 == 1)
        unseen = jnp.sum(hidden_projectors(self.complete, hidden)[0] * sums["patterns"].T[:, None, None], -1)
        return {
            "count": count,
            "first": matvec(self.factor.mT, sums["first"]),
            "second": matmul(matmul(self.factor.mT, sums["second"]), self.factor) + unseen,
            "error": count * epsilon(count) * self.condition,
        }

    def rounding_error(self) -> Array:
        return super().rounding_error() + epsilon(self.condition) * self.condition


def _solve_known(matrix: Array, right: list[Array], known: Array) -> tuple[Array, Array, Array]:
    """For the known cells of a correlation matrix: matrix⁻¹ · right, its product with `right`, and √determinant.

    Cholesky's method, in which a missing cell has an infinite pivot. Every stage ends in a division by an array of
    its own shape, because XLA stores such quotients, while it would work out products anew for each later stage.
    """
    columns: list[Array] = []
    roots: list[Array] = []
    forward: list[Array] = []
    solution: list[Array] = []

    def divide(value: Array, j: int) -> Array:
        shape = jnp.broadcast_shapes(value.shape, roots[j].shape)
        return value / jnp.where(known[j], jnp.broadcast_to(roots[j], shape), jnp.inf)

    for j, value in enumerate(right):
        earlier = [column[j - i - 1 :] for i, column in enumerate(columns)]
        roots.append(jnp.sqrt(jnp.where(known[j], matrix[j, j] - sum(column[0] ** 2 for column in earlier), 1)))
        columns.append(divide(matrix[j + 1 :, j] - sum(column[1:] * column[0] for column in earlier), j))
        forward.append(divide(value - sum(column[0] * u for column, u in zip(earlier, forward, strict=True)), j))
    for j in reversed(range(len(right))):
        solution.insert(0, divide(forward[j] - sum(columns[j][i] * a for i, a in enumerate(solution)), j))
    return jnp.stack(solution, 1), jnp.asarray(sum(u**2 for u in forward)), jnp.asarray(math.prod(roots))


def conditional_means(params: GaussianParams, x: Array, q: Array) -> Array:
    """(n, d) x with each NaN replaced by its conditional mean, averaged over (n, k) responsibilities."""
    complete, (k, d) = CentredKernel(params, params.whitening), params.mean.shape

    def careful(x: Array) -> Array:
        z = MissingKernel(complete).view(x).z
        return params.scale[..., None] * z if params.slopes is None else params.cholesky @ z

    def offsets(x: Array) -> Array:
        if params.slopes is None or d > MOST_COLUMNS or len(q) < _FEW:
            return careful(x)
        fast = PatternKernel.of(complete, jnp.zeros(k, x.dtype))
        spread = fast.unit[..., None] * fast.correlation.T
        return lax.cond(any_lane(~fast.is_accurate(precise=True)), careful, lambda x: spread @ fast.view(x).z, x)

    def fill(tile: tuple[Array, Array]) -> Array:
        x, q = tile
        return jnp.sum(q[:, None] * (params.mean[..., None] + offsets(x)), 0)

    return jnp.where(jnp.isnan(x), map_rows(fill, (x, q[:, :k]), k * d * (1 if params.slopes is None else d)), x)
