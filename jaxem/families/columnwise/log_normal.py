"""Positive numbers whose logs are normal."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr

from jaxem.families.columnwise.base import POSITIVE, REAL, column_means
from jaxem.families.columnwise.cells import Arrays, CellFamily
from jaxem.numerics.pytree import Params, epsilon
from jaxem.priors.scalar import NormalInverseGamma
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate


class LogNormalParams(Params):
    mu: Array
    log_sigma: Array

    value_names = ("mu", "sigma")

    @property
    def sigma(self) -> Array:
        """(k, d) standard deviation of log x."""
        return jnp.exp(self.log_sigma)


class LogNormal(CellFamily):
    """In each column log x is normal, with mean `mu` and standard deviation `sigma` (k, d).

    The prior is `NormalInverseGamma`.
    """

    params_type = LogNormalParams
    domains: ClassVar = {"mu": REAL, "sigma": POSITIVE}
    prior_types = (NormalInverseGamma,)
    support = "positive"
    linear = False  # the careful form takes no more logs, and never cancels
    short = True

    def in_support(self, x: Array) -> Array:
        return x > 0

    def cell_log_prob(self, params: LogNormalParams, x: Array) -> Array:
        return -0.5 * self.moments(params, x)[1] - (params.log_sigma + 0.5 * math.log(2 * math.pi)) - jnp.log(x)

    def moments(self, params: LogNormalParams, x: Array) -> Arrays:
        z = (jnp.log(x) - params.mu) * jnp.exp(-params.log_sigma)
        return [z, z**2]

    def solve(self, about: LogNormalParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        eps, (first, second) = epsilon(weight), means
        strength, centre = (0, 0) if prior is None else (prior.strength / weight, (prior.mean - about.mu) / about.sigma)
        shift = jnp.where(self.is_free("mu", first.shape), (first + strength * centre) / (1 + strength), 0)
        mu, variance = about.mu + shift * about.sigma, second - shift * (2 * first - shift)
        if prior is not None:
            variance += strength * (shift - centre) ** 2 + 2 * prior.scale / (weight * about.sigma**2)
            variance /= 1 + (2 * prior.shape + 3) / weight
        resolution = jnp.square(64 * eps * jnp.maximum(jnp.abs(mu), 16) / about.sigma)
        floor = lax.stop_gradient(jnp.maximum(resolution, 64 * eps * second))
        params = LogNormalParams(mu, about.log_sigma + 0.5 * jnp.log(jnp.maximum(variance, floor)))
        return Estimate(params, (variance <= floor) & self.is_free("sigma", mu.shape), second > 64 * variance)

    def measured(self, x: Array) -> Array:
        return x

    def no_narrower(self, params: LogNormalParams, least: Array) -> tuple[LogNormalParams, Array]:
        """A narrow density has a standard deviation of about sigma times its median."""
        floor = lax.stop_gradient(0.5 * jnp.log(least) - params.mu)
        raised = (params.log_sigma < floor) & self.is_free("sigma", floor.shape)
        return params.replace(log_sigma=jnp.where(raised, floor, params.log_sigma)), raised

    def cell_log_prior(self, prior: NormalInverseGamma, params: LogNormalParams) -> Array:
        return prior.variance_log_prob(params.log_sigma) + prior.location_log_prob(params.mu, params.log_sigma)

    def expectation(self, params: LogNormalParams) -> Array:
        return jnp.exp(params.mu + params.sigma**2 / 2)

    def information(self, params: LogNormalParams) -> LogNormalParams:
        return LogNormalParams(params.sigma**-2, jnp.full_like(params.mu, 2))

    def marginals(self, params: LogNormalParams, given: None) -> Marginals:
        mean, sigma = self.expectation(params), params.sigma
        variance = mean**2 * jnp.expm1(sigma**2)
        return Marginals.continuous(mean, variance, lambda x: ndtr((jnp.log(x) - params.mu) / sigma), 0.0)

    def sample(self, params: LogNormalParams, z: Array, key: Array, given: None) -> Array:
        mu = params.mu[z]
        return jnp.exp(mu + params.sigma[z] * jax.random.normal(key, mu.shape, mu.dtype))

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> LogNormalParams:
        mu = column_means(jnp.log(x), weights, k)
        return LogNormalParams(mu, jnp.zeros_like(mu))

    def points(self, x: Array) -> Array:
        return jnp.log(x)
