"""Gamma distributions on positive numbers."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families import draws
from jaxem.families.columnwise.base import LEAST, POSITIVE, column_means
from jaxem.families.columnwise.cells import Arrays, CoupledFamily
from jaxem.numerics.incomplete import gamma_tails
from jaxem.numerics.pytree import Params, epsilon
from jaxem.numerics.special import digamma_gap, ratio_deviance, remainder, trigamma_gap, with_slope
from jaxem.priors import scalar
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate


class GammaParams(Params):
    log_shape: Array
    log_rate: Array

    value_names = ("shape", "rate")

    @property
    def shape(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_shape)

    @property
    def rate(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_rate)

    @property
    def log_mean(self) -> Array:
        return self.log_shape - self.log_rate


class Gamma(CoupledFamily):
    """p(x) = rate^shape · x^(shape − 1) · exp(−rate · x) / Γ(shape) in each column.

    The values are `shape` and `rate` (k, d). The prior, `priors.Gamma`, is on the rate.
    """

    params_type = GammaParams
    domains: ClassVar = {"shape": POSITIVE, "rate": POSITIVE}
    prior_types = (scalar.Gamma,)
    support = "positive"

    def in_support(self, x: Array) -> Array:
        return x > 0

    def features(self, x: Array) -> Arrays:
        return [x, jnp.log(x)]

    def natural(self, params: GammaParams) -> tuple[Array, Arrays]:
        return _peak(params) + params.shape * (1 - params.log_mean), [-params.rate, params.shape - 1]

    def cell_log_prob(self, params: GammaParams, x: Array) -> Array:
        return _peak(params) - params.shape * self.moments(params, x)[1] - jnp.log(x)

    def moments(self, params: GammaParams, x: Array) -> Arrays:
        ratio = x * jnp.exp(-params.log_mean)
        return [ratio, ratio_deviance(ratio)]

    def centre(self, params: GammaParams, weight: Array, sums: Arrays) -> Arrays:
        ratio = sums[0] * jnp.exp(-params.log_mean)
        return [ratio, (ratio - weight) - (sums[1] - weight * params.log_mean)]

    def solve(self, about: GammaParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        """Newton's method on the shape, with the rate profiled out, from closed-form approximations."""
        eps, shape = epsilon(weight), about.shape.shape
        rate_free, shape_free = self.is_free("rate", shape), self.is_free("shape", shape)
        log_ratio, off = jnp.log(jnp.maximum(means[0], eps**4)), ratio_deviance(means[0])
        # The log of the mean less the mean of the logs.
        spread = jnp.maximum(means[1] - off, lax.stop_gradient(8 * eps * means[1]) + eps / 64)
        extra = shrink = jnp.zeros_like(spread)
        if prior is not None:
            extra = (prior.shape - 1) / weight
            shrink = jnp.logaddexp(0, jnp.log(prior.rate / weight) - about.log_mean - log_ratio)

        def tilt(log_shape: Array) -> Array:
            """log(rate · mean / shape) at the best rate for this shape."""
            pull = 0.0 if prior is None else jnp.log1p(jnp.maximum(extra * jnp.exp(-log_shape), eps - 1)) - shrink
            return jnp.where(rate_free, pull, about.log_shape + log_ratio - log_shape)

        def newton(_: int, log_shape: Array) -> Array:
            score, slope = with_slope(lambda s: digamma_gap(jnp.exp(s)) - spread + tilt(s), log_shape)
            return log_shape + jnp.clip(score / jnp.maximum(-slope, LEAST * eps), -2, 2)

        s, digamma = spread + shrink, about.log_shape + log_ratio - spread
        free_start = (3 - s + jnp.sqrt((s - 3) ** 2 + 24 * s)) / (12 * s)
        free_start += jnp.maximum(extra, 0) / jnp.expm1(jnp.minimum(s, 60))
        held_start = jnp.where(digamma > -2.2, jnp.exp(digamma) + 0.5, -1 / (digamma + np.euler_gamma))
        start = lax.stop_gradient(jnp.log(jnp.where(rate_free, free_start, held_start)))
        best, cap = lax.fori_loop(0, 6, newton, start), math.log(8 / eps)
        # The statistics cannot resolve a density that is very much narrower than the anchor's.
        reach = lax.stop_gradient(jnp.minimum(jnp.maximum(about.log_shape, 0) - 0.4 * math.log(eps), cap))
        log_shape = jnp.where(shape_free, jnp.minimum(best, reach), about.log_shape)
        log_rate = about.log_rate + ((log_shape - about.log_shape) - log_ratio + tilt(log_shape))
        rough = (log_shape > about.log_shape + 4) | (off * jnp.exp(log_shape) > 64)
        return Estimate(GammaParams(log_shape, log_rate), shape_free & (log_shape >= cap), rough)

    def measured(self, x: Array) -> Array:
        return x

    def no_narrower(self, params: GammaParams, least: Array) -> tuple[GammaParams, Array]:
        """The variance is mean² / shape, and the best mean does not depend on the shape."""
        excess = jnp.maximum(params.log_shape + jnp.log(least) - 2 * params.log_mean, 0)
        excess = jnp.where(self.is_free("shape", excess.shape) & self.is_free("rate", excess.shape), excess, 0)
        return GammaParams(params.log_shape - excess, params.log_rate - excess), excess > 0

    def cell_log_prior(self, prior: scalar.Gamma, params: GammaParams) -> Array:
        return prior.log_prob(params.log_rate)

    def expectation(self, params: GammaParams) -> Array:
        return jnp.exp(params.log_mean)

    def fisher(self, params: GammaParams) -> tuple[Array, Array, Array, Array]:
        zeros = jnp.zeros_like(params.shape)
        return params.shape, trigamma_gap(params.shape), zeros, zeros

    def marginals(self, params: GammaParams, given: None) -> Marginals:
        mean, shape = self.expectation(params), params.shape
        return Marginals.continuous(mean, mean * (mean / shape), lambda x: gamma_tails(shape, x / mean * shape)[0], 0.0)

    def sample(self, params: GammaParams, z: Array, key: Array, given: None) -> Array:
        x = self.expectation(params)[z] * jnp.exp(draws.log_gamma_ratio(key, params.shape[z]))
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> GammaParams:
        mean = column_means(x, weights, k)
        return GammaParams(jnp.zeros_like(mean), -jnp.log(jnp.where(mean > 0, mean, 1)))

    def points(self, x: Array) -> Array:
        return jnp.log(x)


def _peak(params: GammaParams) -> Array:
    """The log density of log x at its mode."""
    return params.log_shape - remainder(params.shape)
