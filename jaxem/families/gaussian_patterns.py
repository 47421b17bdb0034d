"""The fast kernel for missing cells among a few correlated columns."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.kernel import Stats
from jaxem.core.linalg import matmul, matvec
from jaxem.core.pytree import epsilon
from jaxem.core.row_sums import outer_rows, sum_rows
from jaxem.families.gaussian_kernels import CentredKernel, condition_limit
from jaxem.families.gaussian_missing import HALF_LOG_TAU, Conditioned, MissingKernel, hidden_projectors

MOST_COLUMNS = 10  # and so 1,024 patterns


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

    def noise(self) -> Array:
        return super().noise() + epsilon(self.condition) * self.condition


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
