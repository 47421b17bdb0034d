"""The work on a tile of rows that were seen through known noise: each row's own, or one for all."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.second_order import NormalSecondOrder
from jaxem.numerics.linalg import diagonal, matmul, matvec, sum_rows
from jaxem.numerics.packed import border, pack, sweep, unpack
from jaxem.numerics.pytree import Node, Stats, Tree, epsilon
from jaxem.protocols.family import Kernel

Observed = tuple[Array, ...]
"""`(x, noise)` or `(x, noise, projection)`."""


class _Solved(Node):
    """For offsets r with covariance T, taken back through the projection: T⁻¹ r (d, k, t) and packed T⁻¹ (.., k, t)."""

    pull: Array
    precision: Array
    log_prob: Array


class NoisyKernel(Kernel):
    """Inverts each row's own covariance, R Σ Rᵀ + noise, with the rows on the last axis."""

    params: GaussianParams
    covariance: Array

    def view(self, x: Observed) -> _Solved:
        values, noise, *projection = x
        p, mean, spread = len(values), self.params.mean.T[..., None], self.covariance.transpose(1, 2, 0)[..., None]
        known, (i, j) = ~jnp.isnan(values), np.tril_indices(p)
        present, identity = known.astype(values.dtype), (i == j).astype(values.dtype)[:, None]
        # A missing cell becomes a standard normal one at 0, and is taken out again below.
        noise = jnp.where(known[i] & known[j], pack(noise) if noise.ndim == 3 else identity * noise[i], identity)
        own, shared = border(noise, jnp.where(known, values, 0))[:, None], border(pack(spread), -mean)
        if projection:
            forward = jnp.where(known[:, None], projection[0], 0)
            padded = jnp.pad(forward, [(0, 1), (0, 1), (0, 0)]).at[-1, -1].set(1)  # takes the mean along
            shared = _congruent(padded, unpack(shared, len(mean) + 1))
        used = border(present[i] * present[j], present)[:, None]
        total = used * shared + own
        floor = epsilon(values) * total[np.flatnonzero(i == j)]
        precision, pull, distance, log_determinant = sweep(total, floor)
        constant = jnp.log(2 * jnp.pi).astype(values.dtype) * present.sum(0)
        distance, precision = jnp.minimum(distance, jnp.finfo(values.dtype).max), precision * used[: len(i)]
        if projection:
            back = forward.swapaxes(0, 1)
            pull, precision = _transform(back, pull), _congruent(back, unpack(precision, p))
        return _Solved(pull, precision, -0.5 * (constant + log_determinant + distance))

    def log_prob(self, x: _Solved) -> Array:
        return x.log_prob

    def sums(self, x: _Solved, q: Array) -> Stats:
        i, j = np.tril_indices(len(x.pull))
        excess = sum_rows(q * (x.pull[i] * x.pull[j] - x.precision))
        return {"count": sum_rows(q), "first": sum_rows(q * x.pull).T, "excess": unpack(excess, len(x.pull)).T}

    def statistics(self, sums: Stats) -> Stats:
        """Whitened by L, the noiseless row has mean Lᵀ T⁻¹ r and covariance I − Lᵀ T⁻¹ L."""
        factor, count = self.params.cholesky, sums["count"]
        identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
        second = count[:, None, None] * identity + matmul(matmul(factor.mT, sums["excess"]), factor)
        return {
            "count": count,
            "first": matvec(factor.mT, sums["first"]),
            "second": diagonal(second) if self.params.slopes is None else second,
            "error": 4 * epsilon(count) * count,
        }

    def rounding_error(self) -> Array:
        p, eps = self.params, epsilon(self.covariance)
        # The noise hides how thin a component is, unless it is thinner still.
        thinness = jnp.minimum(p.variance / p.scale**2, eps**-0.5)
        return eps * jnp.sum(jnp.abs(jnp.log(p.variance)) + thinness, -1)

    def latent_mean(self, x: _Solved, q: Array) -> Array:
        offsets = matmul(self.covariance, x.pull.swapaxes(0, 1))
        return jnp.sum(q[:, None] * (self.params.mean[..., None] + offsets), 0)


class SharedNoiseKernel(Kernel):
    """With one noise and projection the rows are normal, so each component's covariance is factored once.

    Attributes:
        normal: The rows' kernel, which whitens them to z.
        seen: The rows' parameters.
        gain: (k, d, p). Whitened, the noiseless row has mean gain · z and covariance I − gain · gainᵀ.
    """

    normal: Kernel
    params: GaussianParams
    seen: GaussianParams
    gain: Array

    def view(self, x: Observed) -> Tree:
        return self.normal.view(x[0])

    def log_prob(self, x: Tree) -> Array:
        return self.normal.log_prob(x)

    def log_joint(self, x: Tree, log_weights: Array) -> Array:
        return self.normal.log_joint(x, log_weights)

    def sums(self, x: Tree, q: Array) -> Tree:
        return self.normal.sums(x, q)

    def statistics(self, sums: Tree) -> Stats:
        stats, (_, d, p) = self.normal.statistics(sums), self.gain.shape
        count = stats["count"][:, None, None]
        excess = stats["second"] - count * jnp.eye(p, dtype=count.dtype)
        second = count * jnp.eye(d, dtype=count.dtype) + matmul(matmul(self.gain, excess), self.gain.mT)
        return {
            "count": stats["count"],
            "first": matvec(self.gain, stats["first"]),
            "second": diagonal(second) if self.params.slopes is None else second,
            "error": stats["error"] + 4 * epsilon(count) * stats["count"],
        }

    def rounding_error(self) -> Array:
        return self.normal.rounding_error() + epsilon(self.gain) * jnp.sum(self.seen.variance / self.seen.scale**2, -1)

    def latent_mean(self, z: Array, q: Array) -> Array:
        filters = jnp.moveaxis(matmul(self.params.cholesky, self.gain), 0, 1)
        return self.params.mean.T @ q + lax.collapse(filters, 1, 3) @ lax.collapse(q[:, None] * z, 0, 2)


class NoisySecondOrder(NormalSecondOrder):
    """The noise can correlate any two columns, so `about` has slopes even if the structure has none."""

    def whitened(self, view: _Solved) -> tuple[Array, Array]:
        factor, (i, j) = self.about.cholesky.mT, self.pairs
        left, right = factor[:, i], factor[:, j]
        congruence = left[..., i] * right[..., j] + jnp.where(i == j, 0, left[..., j] * right[..., i])
        return factor @ view.pull.swapaxes(0, 1), congruence @ view.precision.swapaxes(0, 1)


def _transform(matrix: Array, vectors: Array) -> Array:
    """(a, b, t) matrices times (b, ..., k, t) vectors."""
    return jnp.sum(matrix.reshape(*matrix.shape[:2], *[1] * (vectors.ndim - 2), -1) * vectors, 1)


def _congruent(matrix: Array, symmetric: Array) -> Array:
    """Packed matrix · symmetric · matrixᵀ."""
    return pack(_transform(matrix, _transform(matrix, symmetric).swapaxes(0, 1)))
