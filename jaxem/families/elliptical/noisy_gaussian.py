"""Normal components seen through known noise: extreme deconvolution."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.arrays import as_arrays, as_unrounded
from jaxem.data.rows import map_rows
from jaxem.families.elliptical.noisy_kernels import NoisyKernel, NoisySecondOrder, Observed, SharedNoiseKernel
from jaxem.families.gaussian.family import Elliptical, Gaussian, normal_offsets
from jaxem.families.gaussian.kernels import CentredKernel
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import NormalParams
from jaxem.families.gaussian.values import column_moments
from jaxem.numerics.checks import Faults, any_in_row, as_matrix
from jaxem.numerics.control import is_concrete
from jaxem.numerics.linalg import diagonal, diagonal_matrix, ldl, matmul, matvec
from jaxem.numerics.pytree import Tree, cast, epsilon
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Family, Kernel


class NoisyGaussian(Elliptical):
    """Normal components of v, fitted to x = R · v + e with known noise e ~ N(0, N) (Bovy, Hogg and Roweis, 2011).

    The observations are `(x, noise)` or `(x, noise, projection)`: x is (n, p); noise is (n, p, p) covariances or
    (n, p) variances; and the projection R is (n, p, d). Either may leave out the axis n, or give it length 1, to serve
    all rows; and the noise may be one variance. The values `mean` (k, d) and `covariance` (k, d, d) are those of v.
    The options are those of `Gaussian`.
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

    def read(self, x: Any) -> Any:
        rows, shared = _shared_parts(x)
        if not any(part is not None for part in shared):
            return x
        return x[0], *(own if part is None else _for_each(part, rows) for own, part in zip(x[1:], shared, strict=True))

    def absorb(self, x: Any) -> tuple[Family, Any]:
        shared = _shared_parts(x)[1]
        if self.missing or not shared or any(part is None for part in shared):  # gaps give each row its own matrix
            return self, x
        return SharedNoise.of(self, as_arrays(shared, "noise")), x[:1]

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

    def marginals(self, params: NormalParams, given: Any) -> Marginals:
        given, p = _as_given(given, params.mean.shape[1])
        row = tuple(part[0] for part in _conditions(tuple(part[None] for part in given), 1, p, params.mean.dtype))
        mean, covariance = _seen_moments(params.plain, *row)
        law = Marginals.normal(mean, diagonal(covariance), covariance)
        return law.replace(observation=lambda x: (x, *row), outcome=lambda rows: rows[0])

    def sample(self, params: NormalParams, z: Array, key: Array, given: Any) -> Observed:
        signal, error = jax.random.split(key)
        values = params.mean[z] + normal_offsets(params.plain, z, signal)
        given, p = _as_given(given, values.shape[1])
        noise, *projection = self.observe(self.read((jnp.zeros((len(z), p)), *given)), values.dtype)[1:]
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
            signal = kernel.latent_mean(kernel.view(tile), q)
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


class SharedNoise(NoisyGaussian):
    """What `absorb` returns. It holds the noise and the projection of all rows, so its observations are `(x,)`."""

    _: dataclasses.KW_ONLY
    shared: Observed

    @classmethod
    def of(cls, family: NoisyGaussian, shared: Observed) -> "SharedNoise":
        absorbed = object.__new__(cls)  # the options have been checked
        absorbed._set(**vars(family), shared=shared)
        return absorbed

    def _whole(self, x: Observed) -> Observed:
        return x[0], *(_for_each(part, x[0].shape[:1]) for part in cast(self.shared, x[0].dtype))

    def kernel(self, params: NormalParams) -> SharedNoiseKernel:
        params = params.plain
        noise, *projection = cast(self.shared, params.mean.dtype)
        mean, covariance = _seen_moments(params, noise, *projection)
        floor = lax.stop_gradient(epsilon(mean) * diagonal(covariance))
        lower, pivots = ldl(covariance, floor)
        seen = GaussianParams(mean, 0.5 * jnp.log(jnp.maximum(pivots, floor)), lower)
        whitening = seen.whitening
        gain = matmul(whitening, matmul(projection[0], params.cholesky) if projection else params.cholesky).mT
        return SharedNoiseKernel(CentredKernel(seen, whitening), params, seen, gain)

    def fast_kernel(self, params: NormalParams, log_weights: Array, precise: bool) -> Any:
        kernel = self.kernel(params)
        offer = Gaussian().fast_kernel(kernel.seen, log_weights, precise)
        return None if offer is None else (kernel.replace(normal=offer[0]), offer[1])

    def second_order(self, params: NormalParams) -> Any:
        return None

    def width(self, x: Observed, k: int) -> int:
        return max(Gaussian().width(x[0], k), k * x[0].shape[1])

    def observe(self, x: Any, dtype: Any) -> Observed:
        return (as_matrix(x[0], dtype, "NoisyGaussian"),)

    def faults(self, x: Observed) -> Faults:
        shared = super().faults(self._whole((jnp.zeros_like(x[0][:1]),)))
        own = Elliptical.faults(self, x[0])
        return {cause: jnp.broadcast_to(mask, len(x[0])) for cause, mask in (shared | own).items()}

    def points(self, x: Observed) -> Array:
        return super().points(self._whole(x))

    def blank(self, x: Observed, weights: Array, k: int, key: Array) -> NormalParams:
        return super().blank(self._whole(x), weights, k, key)


def _seen_moments(params: GaussianParams, noise: Array, projection: Array | None = None) -> tuple[Array, Array]:
    """The (k, p) means and (k, p, p) covariances of a row with this noise and projection."""
    mean, factor = params.mean, params.cholesky
    if projection is not None:
        if projection.shape[1] != mean.shape[1]:
            raise ValueError(f"The projection needs {mean.shape[1]} columns, but has shape {projection.shape}.")
        mean, factor = matvec(projection, mean), matmul(projection, factor)
    return mean, matmul(factor, factor.mT) + (noise if noise.ndim == 2 else diagonal_matrix(noise))


def _as_given(given: Any, d: int) -> tuple[Observed, int]:
    """What a row is drawn with, as a tuple, and the number of the row's columns."""
    if given is None:
        raise ValueError("NoisyGaussian needs given=noise or (noise, projection). With given=0 it gives v itself.")
    given = given if isinstance(given, tuple) else (given,)
    return given, given[1].shape[-2] if len(given) == 2 and given[1].ndim > 1 else d


def _for_each(part: Any, rows: tuple[int, ...]) -> Any:
    return (jnp if isinstance(part, Array) else np).broadcast_to(part, rows + part.shape)


def _shared_parts(x: Any) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The shape of the rows of a user's tuple, and each part after the first: without row axes, or None if it has them.

    Parts of a wrong shape count as having them, so that `observe` names the fault.
    """
    if not isinstance(x, tuple) or len(x) not in (2, 3) or not (shape := np.shape(x[0])):
        return (), ()
    rows, p = (shape, 1) if len(shape) == 1 else (shape[:-1], shape[-1])
    noise, *projection = (as_unrounded(part, "noise") for part in x[1:])
    if noise.shape in ((*rows, p), (*rows, p, p)) or (p == 1 and noise.shape == rows):
        _refuse_ambiguous(noise)
        noise = None
    elif noise.shape in ((), (p,), (1, p)):
        noise = _for_each(noise, (p,)) if noise.ndim == 0 else noise.reshape(p)
    else:
        noise = noise.reshape(p, p) if noise.shape in ((p, p), (1, p, p)) else None
    fits = [part.shape[:-1] in ((p,), (1, p)) for part in projection]
    return rows, (noise, *(part.reshape(p, -1) if fit else None for part, fit in zip(projection, fits, strict=True)))


def _refuse_ambiguous(noise: Any) -> None:
    """With as many rows as columns, the rows' variances have the shape of one covariance matrix."""
    if noise.ndim == 2 and len(noise) == noise.shape[1] > 1 and is_concrete(noise):
        matrix = np.asarray(noise)
        if np.allclose(matrix, matrix.T, atol=0) and (spectrum := np.linalg.eigvalsh(matrix))[0] > 1e-6 * spectrum[-1]:
            raise ValueError(
                f"With {len(noise)} rows and columns, a noise of shape {noise.shape} may be one covariance or each "
                "row's variances. For the first pass noise[None], and for the second an (n, p, p) array."
            )


def _conditions(given: tuple[Array, ...], n: int, p: int, dtype: Any) -> Observed:
    """The noise, and the projection if there is one, in their standard shapes."""
    noise, *projection = (part.astype(dtype) for part in given)
    noise = jnp.tile(noise[:, None], p) if noise.shape == (n,) else noise
    if noise.shape not in ((n, p), (n, p, p)):
        raise ValueError(
            f"noise must have shape {(n, p, p)}, or {(n, p)} for variances, but has {noise.shape}. "
            f"For all rows it is {(p, p)}, {(p,)} or one number."
        )
    if projection and (projection[0].ndim != 3 or projection[0].shape[:2] != (n, p)):
        raise ValueError(f"projection must have shape ({n}, {p}, d) or ({p}, d), not {projection[0].shape}.")
    return noise, *projection
