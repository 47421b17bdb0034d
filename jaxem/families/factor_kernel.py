"""The parameters of factor analysers, and their work on a tile.

In units of the noise a row is y = A f + e, with standard normal factors f and errors e. The statistics are
those of a regression of each column's e on g = (1, f), so nothing cancels however small the noise is:

    count    (k,)                   Σ q
    gram     (k, 1 or d + 1, r + 1, r + 1)  Σ q E[g gᵀ] over the rows that have each column, and last over all
    cross    (k, d, r + 1)          Σ q E[e g]
    squares  (k, d)                 Σ q E[e²]
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.kernel import Kernel, Stats
from jaxem.core.linalg import diagonal, diagonal_matrix, invert_unit_lower, matmul, matvec
from jaxem.core.pytree import Node, Params, epsilon, static
from jaxem.core.row_sums import outer_rows, sum_rows
from jaxem.families.gaussian_linalg import triangular
from jaxem.families.packed import solve_rows


class FactorParams(Params):
    """Attributes:
    mean: (k, d).
    loadings: (k, d, rank).
    log_scale: (k, d or 1) log standard deviation of the noise.
    """

    mean: Array
    loadings: Array
    log_scale: Array

    value_names = ("mean", "loadings", "noise")

    @property
    def scale(self) -> Array:
        """(k, d) standard deviation of the noise."""
        return jnp.broadcast_to(jnp.exp(self.log_scale), self.mean.shape)

    @property
    def noise(self) -> Array:
        """(k, d) variance of the noise."""
        return self.scale**2

    @property
    def variance(self) -> Array:
        """(k, d) diagonal of the covariance."""
        return self.noise + jnp.sum(self.loadings**2, -1)

    @property
    def covariance(self) -> Array:
        """(k, d, d). A fit never forms it."""
        return matmul(self.loadings, self.loadings.mT) + diagonal_matrix(self.noise)


class Scores(Node):
    """A tile's rows, explained by their factors.

    Attributes:
        factors: (k, r, t) posterior means.
        errors: (k, d, t) what those leave, in units of the noise.
        log_normalizer: (k, t or 1).
        known, spread: If cells can be missing: (d, t) which are not, and the (r, r, k, t) posterior covariances.
    """

    factors: Array
    errors: Array
    log_normalizer: Array
    known: Any = None
    spread: Any = None


class FactorKernel(Kernel):
    """Attributes:
    loadings: (k, d, r) A.
    root: (k, r, r) with rootᵀ · root = (I + Aᵀ A)⁻¹, the posterior covariance of a complete row's factors.
    """

    params: FactorParams
    loadings: Array
    root: Array
    missing: bool = static()

    @classmethod
    def of(cls, params: FactorParams, missing: bool) -> "FactorKernel":
        loadings, (k, _, r) = params.loadings / params.scale[..., None], params.loadings.shape
        identity = jnp.broadcast_to(jnp.eye(r, dtype=loadings.dtype), (k, r, r))
        lower, pivots = triangular(jnp.concatenate([loadings.mT, identity], -1))
        return cls(params, loadings, invert_unit_lower(lower) / jnp.sqrt(pivots)[..., None], missing)

    def view(self, x: Array) -> Scores:
        a, mean, scale = self.loadings, self.params.mean[..., None], self.params.scale
        log_widths = jnp.log(scale) + 0.5 * math.log(2 * math.pi)
        if not self.missing:
            y = (x - mean) * (1 / scale[..., None])
            factors = matmul(self.root.mT, matmul(self.root, a.mT)) @ y
            log_normalizer = jnp.log(diagonal(self.root)).sum(1) - log_widths.sum(1)
            return Scores(factors, y - matmul(a, factors), log_normalizer[:, None])
        known = (~jnp.isnan(x)).astype(x.dtype)
        y = (jnp.where(known > 0, x, 0) - mean) * known / scale[..., None]
        identity = jnp.eye(a.shape[-1], dtype=x.dtype)[..., None, None]
        precision = identity + (a.mT[:, :, None] * a.mT[:, None]).transpose(1, 2, 0, 3) @ known
        spread, factors, log_determinant = solve_rows(precision, (a.mT @ y).swapaxes(0, 1), 0.5)
        factors = factors.swapaxes(0, 1)
        return Scores(
            factors, (y - matmul(a, factors)) * known, -log_widths @ known - log_determinant / 2, known, spread
        )

    def log_prob(self, x: Scores) -> Array:
        distance = jnp.sum(x.errors**2, 1) + jnp.sum(x.factors**2, 1)
        return x.log_normalizer - 0.5 * jnp.minimum(distance, jnp.finfo(distance.dtype).max)

    def sums(self, x: Scores, q: Array) -> Stats:
        g = jnp.concatenate([jnp.ones_like(x.factors[:, :1]), x.factors], 1)
        sums = {"count": q.sum(1), "cross": outer_rows(x.errors, g, q), "squares": sum_rows(q[:, None] * x.errors**2)}
        if not self.missing:
            return sums | {"gram": outer_rows(g, g, q)[:, None]}
        known = jnp.concatenate([x.known, jnp.ones_like(x.known[:1])])
        gram = jnp.einsum("kabt,jt->kjab", (q[:, None] * g)[:, :, None] * g[:, None], known)
        return sums | {"gram": gram, "spread": jnp.einsum("abkt,jt->kjab", q * x.spread, known)}

    def statistics(self, sums: Stats) -> Stats:
        count, d = sums["count"], self.loadings.shape[1]
        spread = sums["spread"] if self.missing else (count[:, None, None] * matmul(self.root.mT, self.root))[:, None]
        unsure = matvec(spread[:, :d], self.loadings) if self.missing else matmul(self.loadings, spread[:, 0])
        return {
            "count": count,
            "gram": sums["gram"] + jnp.pad(spread, ((0, 0), (0, 0), (1, 0), (1, 0))),
            "cross": sums["cross"] - jnp.pad(unsure, ((0, 0), (0, 0), (1, 0))),
            "squares": sums["squares"] + jnp.sum(unsure * self.loadings, -1),
        }

    def noise(self) -> Array:
        p, eps = self.params, epsilon(self.root)
        conditioning = jnp.sum(jnp.sum(self.loadings**2, 1) * jnp.sum(self.root**2, 1), 1)
        cells = eps * (jnp.abs(p.log_scale) + jnp.sqrt(p.variance) / p.scale) + jnp.square(eps * p.mean / p.scale)
        return cells.sum(1) + eps * conditioning * self.missing
