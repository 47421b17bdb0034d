"""Gaussian log densities and moments of a tile.

Both kernels give the same statistics, of z = whitening · (x − mean) at the anchor:

    count   (k,)                 Σ q
    first   (k, d)               Σ q z
    second  (k, d, d) or (k, d)  Σ q z zᵀ, or its diagonal
    error   (k,)                 the rounding error of `second`, beyond its own last digits

Whitened moments keep a thin cluster's short axes, which a raw scatter matrix would round away.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.gaussian.params import GaussianParams
from jaxem.numerics.linalg import matmul, tile_product
from jaxem.numerics.pytree import Stats, epsilon
from jaxem.protocols.family import Kernel, LinearKernel


def condition_limit(d: int, dtype: Any, precise: bool) -> float:
    """How far a fast kernel may magnify rounding."""
    return 2 * d**0.5 * epsilon(dtype) ** -0.4 / (32 if precise else 1)


@jax.custom_jvp
def _whiten(whitening: Array, mean: Array, x: Array) -> Array:
    return tile_product(whitening, x - mean)


@_whiten.defjvp
def _whiten_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    def split(whitening: Array, mean: Array, x: Array) -> Array:
        """The last term is 0. It carries the mean's derivative, which would otherwise take a product for each row."""
        held = lax.stop_gradient(mean)
        return tile_product(whitening, x - held) - tile_product(whitening, mean - held)

    return jax.jvp(split, primals, tangents)


class CentredKernel(Kernel):
    """Subtracts each component's own mean first, so nothing cancels."""

    params: GaussianParams
    whitening: Array

    def view(self, x: Array) -> Array:
        """(k, d, t) whitened offsets."""
        mean = self.params.mean[:, :, None]
        if self.whitening.ndim == 2:
            return (x - mean) * self.whitening[:, :, None]
        return _whiten(self.whitening, mean, x)

    def distances(self, z: Array) -> Array:
        """(k, t) squared Mahalanobis distances."""
        return jnp.minimum(jnp.sum(jnp.square(z), 1), jnp.finfo(z.dtype).max)

    def log_prob(self, z: Array) -> Array:
        return self.params.log_normalizer[:, None] - 0.5 * self.distances(z)

    def sums(self, z: Array, q: Array) -> Stats:
        # As matrix products, which read z once. A weighted copy of it and a reduction would take three passes.
        def total(terms: Array) -> Array:
            return (terms @ q[..., None])[..., 0]

        if self.whitening.ndim == 2:  # the square of a far row's offset may overflow, where q is 0
            second = total(jnp.minimum(jnp.square(z), jnp.finfo(z.dtype).max))
        else:
            second = (q[:, None] * z) @ z.mT
        return {"count": q.sum(-1), "first": total(z), "second": second}

    def statistics(self, sums: Stats) -> Stats:
        return sums | {"error": jnp.zeros_like(sums["count"])}

    def rounding_error(self) -> Array:
        p, eps = self.params, epsilon(self.params.mean)
        rounded_mean = jnp.square(eps * p.mean / p.scale)
        return jnp.sum(eps * (jnp.abs(p.log_scale) + jnp.sqrt(p.variance) / p.scale) + rounded_mean, -1)


class ExpandedKernel(LinearKernel):
    """Expands the square about one centre for all components, which makes a pass two matrix products.

    Attributes:
        centre, unit: (d,). The features are 1, y and the products y_i y_j, for y = (x − centre) / unit.
        whitening, offset: z = whitening · y − offset.
        condition: (k,) the size of the terms that cancel in the expanded square.
        shares: (k,) the components' weights.
    """

    centre: Array
    unit: Array
    whitening: Array
    offset: Array
    condition: Array
    shares: Array

    @classmethod
    def of(cls, params: GaussianParams, log_weights: Array) -> "ExpandedKernel":
        weights = lax.stop_gradient(jnp.exp(log_weights))[:, None]
        centre = lax.stop_gradient(jnp.sum(weights * params.mean, 0) / weights.sum())
        unit = lax.stop_gradient(jnp.where(weights > 0, params.scale, 0).max(0))
        mean, variance = (params.mean - centre) / unit, params.variance / unit**2
        if params.slopes is None:
            whitening = params.whitening * unit
            offset, precision = whitening * mean, whitening**2
            linear, quadratic = whitening * offset, -0.5 * precision
        else:
            whitening = params.whitening * unit
            offset = jnp.sum(whitening * mean[:, None], -1)
            precision, linear = jnp.sum(whitening**2, 1), jnp.sum(whitening * offset[:, :, None], 1)
            i, j = np.triu_indices(mean.shape[1])
            quadratic = matmul(whitening.mT, whitening)[:, i, j] * np.where(i == j, -0.5, -1).astype(mean.dtype)
        constant = params.log_normalizer - 0.5 * jnp.sum(offset**2, -1)
        coefficients = jnp.concatenate([constant[:, None], linear, quadratic], 1)
        condition = jnp.where(jnp.isneginf(log_weights), 0, jnp.sum(precision * (mean**2 + variance), -1))
        return cls(coefficients, centre, unit, whitening, offset, lax.stop_gradient(condition), weights[:, 0])

    def is_accurate(self, precise: bool) -> Array:
        """Whether the cancellation is harmless: to responsibilities and moments, or even to log densities."""
        # A small component's error touches only its own rows.
        condition = self.condition if precise else self.condition * jnp.clip(jnp.sqrt(4 * self.shares), 0.1, 1)
        return condition.max() <= condition_limit(len(self.centre), self.centre.dtype, precise)

    def view(self, x: Array) -> Array:
        d = len(x)
        y = (x - self.centre[:, None]) * (1 / self.unit[:, None])
        # The gather below is quicker, except under `vmap`, and that runs only small problems in batches.
        if d == 1 or (d <= 4 and x.shape[1] <= 2048 and len(self.shares) <= 16):
            products = [y * y] if self.whitening.ndim == 2 else [y[i] * y[i:] for i in range(d)]
            return jnp.concatenate([jnp.ones_like(y[:1]), y, *products])
        if self.whitening.ndim == 2:
            i, j = np.r_[np.zeros(d + 1, int), 1 : d + 1], np.r_[0 : d + 1, 1 : d + 1]
        else:
            i, j = np.triu_indices(d + 1)
        # Without the barrier XLA would work out y anew for every product.
        y = lax.optimization_barrier(jnp.concatenate([jnp.ones_like(y[:1]), y]))
        return y[i] * y[j]

    def distances(self, features: Array) -> Array:
        """(k, t) squared Mahalanobis distances."""
        constant = -0.5 * jnp.sum(self.offset**2, -1, keepdims=True)
        coefficients = jnp.where(jnp.arange(len(features)) == 0, constant, self.coefficients)
        return jnp.maximum((-2 * coefficients) @ features, 0)

    def statistics(self, sums: Array) -> Stats:
        d = len(self.centre)
        count, linear, quadratic = sums[0], sums[1 : d + 1].T, sums[d + 1 :].T
        if self.whitening.ndim == 2:
            linear, quadratic = linear * self.whitening, quadratic * self.whitening**2
            first = linear - count[:, None] * self.offset
            second = quadratic - (linear + first) * self.offset
        else:
            position = np.zeros((d, d), int)
            position[np.triu_indices(d)] = np.arange(quadratic.shape[1])
            quadratic = quadratic[:, np.maximum(position, position.T)]
            linear = jnp.sum(self.whitening * linear[:, None], -1)
            first = linear - count[:, None] * self.offset
            second = matmul(matmul(self.whitening, quadratic), self.whitening.mT)
            second -= linear[:, :, None] * self.offset[:, None] + self.offset[:, :, None] * first[:, None]
        return {"count": count, "first": first, "second": second, "error": count * self.rounding_error()}

    def rounding_error(self) -> Array:
        return epsilon(self.centre) * self.condition
