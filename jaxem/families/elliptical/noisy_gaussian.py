"""Normal components seen through known noise: extreme deconvolution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.rows import map_rows
from jaxem.families.gaussian.family import Elliptical, normal_offsets
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.second_order import NormalSecondOrder
from jaxem.families.gaussian.structures import NormalParams
from jaxem.families.gaussian.values import column_moments
from jaxem.numerics.checks import Faults, any_in_row, as_matrix
from jaxem.numerics.linalg import diagonal, diagonal_matrix, ldl, matmul, matvec, sum_rows
from jaxem.numerics.packed import border, pack, sweep, unpack
from jaxem.numerics.pytree import Node, Stats, Tree, epsilon
from jaxem.protocols.family import Family, Kernel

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


class NoisyGaussian(Elliptical):
    """Normal components of v, fitted to x = R · v + e with known noise e ~ N(0, N) (Bovy, Hogg and Roweis, 2011).

    The observations are `(x, noise)` or `(x, noise, projection)`: x is (n, p); noise is (n, p, p) covariances or
    (n, p) variances; and the projection R is (n, p, d). The values `mean` (k, d) and `covariance` (k, d, d) are
    those of v. The options are those of `Gaussian`.
    """

    def kernel(self, params: NormalParams) -> Kernel:
        return NoisyKernel(params.plain, params.covariance)

    def fast_kernel(self, params: NormalParams, log_weights: Array, precise: bool) -> None:
        return None

    def second_order(self, params: NormalParams) -> NoisySecondOrder:
        plain = params.plain
        return NoisySecondOrder(plain.replace(slopes=jnp.zeros_like(plain.cholesky)) if plain.slopes is None else plain)

    def width(self, x: Observed, k: int) -> int:
        p, d = x[0].shape[1], x[-1].shape[-1]
        return 8 * k * max(p, d) ** 2 * (max(p, d) if len(x) == 3 else 4)

    def observe(self, x: Any, dtype: Any) -> Observed:
        if not isinstance(x, tuple) or len(x) not in (2, 3):
            raise ValueError("NoisyGaussian needs a tuple (x, noise) or (x, noise, projection) as its observations.")
        values = as_matrix(x[0], dtype, "NoisyGaussian")
        return values, *_conditions(x[1:], len(values), values.shape[1], dtype)

    def faults(self, x: Observed) -> Faults:
        values, noise, *projection = x
        known = ~jnp.isnan(values)
        noise = jnp.where(known if noise.ndim == 2 else known[:, None] & known[..., None], noise, 0)
        used = (noise, *(jnp.where(known[..., None], matrix, 0) for matrix in projection))
        variance = noise if noise.ndim == 2 else diagonal(noise)
        improper = jnp.any(variance < 0, 1)
        if noise.ndim == 3:
            slack = 1e-4 * variance
            skew = jnp.abs(noise - noise.mT) > jnp.sqrt(slack)[:, None] * jnp.sqrt(slack)[..., None]
            exact = (variance == 0) & jnp.any(noise != 0, -1)
            improper |= skew.any((1, 2)) | jnp.any(exact | (ldl(noise + diagonal_matrix(slack))[1] < 0), 1)
        faults = {
            "has a noise or projection that is not finite": any_in_row(lambda cells: ~jnp.isfinite(cells), used),
            "has a noise that is no covariance: it is negative in some direction, or not symmetric": improper,
        }
        if projection:
            blind = known & (variance == 0) & jnp.all(used[1] == 0, -1)
            faults["has a cell with no noise whose row of the projection is all 0"] = blind.any(1)
        return super().faults(values) | faults

    def measured(self, x: Observed) -> None:
        """The known noise keeps the likelihood bounded, and the noiseless rows are not what was recorded."""

    def spread(self, params: NormalParams) -> None:
        return None

    def given(self, x: Observed) -> Tree:
        return x[1] if len(x) == 2 else x[1:]

    def sample(self, params: NormalParams, z: Array, key: Array, given: Any) -> Observed:
        if given is None:
            raise ValueError(
                "NoisyGaussian samples with given=noise or (noise, projection). Zero noise gives v itself."
            )
        signal, error = jax.random.split(key)
        values = params.mean[z] + normal_offsets(params.plain, z, signal)
        given = given if isinstance(given, tuple) else (given,)
        p = given[1].shape[-2] if len(given) == 2 else values.shape[1]
        noise, *projection = _conditions(given, len(z), p, values.dtype)
        draws = jax.random.normal(error, (len(z), p), values.dtype)
        if noise.ndim == 2:
            errors = jnp.sqrt(noise) * draws
        else:
            lower, pivots = ldl(noise)
            errors = matvec(lower, jnp.sqrt(jnp.maximum(pivots, 0)) * draws)
        return (matvec(projection[0], values) if projection else values) + errors, noise, *projection

    def impute(self, params: NormalParams, x: Observed, q: Array) -> Observed:
        """A missing cell gets the conditional mean of its noiseless value."""
        kernel, k = NoisyKernel(params.plain, params.covariance), len(params.mean)

        def fill(both: tuple[Array, Observed]) -> Array:
            q, tile = both
            offsets = matmul(kernel.covariance, kernel.view(tile).pull.swapaxes(0, 1))
            signal = jnp.sum(q[:, None] * (params.mean[..., None] + offsets), 0)
            return jnp.sum(tile[2] * signal, 1) if len(tile) == 3 else signal

        return jnp.where(jnp.isnan(x[0]), map_rows(fill, (q[:, :k], x), self.width(x, k) // 8), x[0]), *x[1:]

    def condition(self, params: NormalParams, x: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        raise ValueError(
            "NoisyGaussian cannot be conditioned on columns. To condition on noiseless values, "
            "use the same parameters with Gaussian."
        )

    def points(self, x: Observed) -> Array:
        """The rows, roughly taken back through their projections."""
        if len(x) == 2:
            return x[0]
        known = ~jnp.isnan(x[0])
        projection = jnp.where(known[..., None], x[2], 0)
        weight = jnp.sum(projection**2, 1)
        back = matvec(projection.mT, jnp.where(known, x[0], 0))
        seen = weight > 0.25 * (weight.sum(0) / jnp.maximum(jnp.sum(weight > 0, 0, dtype=weight.dtype), 1))
        return jnp.where(seen, back / jnp.where(seen, weight, 1), jnp.nan)

    def blank(self, x: Observed, weights: Array, k: int, key: Array) -> NormalParams:
        return self._blank(*column_moments(self.points(x), weights, self.missing or len(x) == 3), k)


def _conditions(given: tuple[Array, ...], n: int, p: int, dtype: Any) -> Observed:
    """The noise, and the projection if there is one, in their standard shapes."""
    noise, *projection = (part.astype(dtype) for part in given)
    noise = noise[:, None] if noise.ndim == 1 else noise
    if noise.shape not in ((n, p), (n, p, p)):
        raise ValueError(f"noise must have shape {(n, p, p)}, or {(n, p)} for variances, but has {noise.shape}.")
    if projection and (projection[0].ndim != 3 or projection[0].shape[:2] != (n, p)):
        raise ValueError(f"projection must have shape ({n}, {p}, d), but has shape {projection[0].shape}.")
    return noise, *projection
