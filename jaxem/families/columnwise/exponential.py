"""Exponential waiting times."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.families.columnwise.base import LEAST, POSITIVE, column_means
from jaxem.families.columnwise.cells import Arrays, CellFamily
from jaxem.families.columnwise.poisson import RateParams
from jaxem.numerics.pytree import epsilon
from jaxem.priors.scalar import Gamma
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate


class Exponential(CellFamily):
    """p(x) = rate · exp(−rate · x) in each column. The value is `rate` (k, d); the prior, `Gamma`."""

    params_type = RateParams
    domains: ClassVar = {"rate": POSITIVE}
    prior_types = (Gamma,)
    support = "at least 0"
    cancels = False

    def in_support(self, x: Array) -> Array:
        return x >= 0

    def natural(self, params: RateParams) -> tuple[Array, Arrays]:
        return params.log_rate, [-params.rate]

    def solve(self, about: RateParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        (mean,) = means
        if prior is not None:
            mean = (weight * mean + prior.rate) / jnp.maximum(weight + (prior.shape - 1), LEAST)
        # A component that shrinks onto zeros would have no finite rate.
        least = float(jnp.finfo(mean.dtype).tiny) ** 0.5
        floor = lax.stop_gradient(jnp.maximum(epsilon(mean) ** 2 * means[0].max(0), least))
        floored = (mean <= floor) & self.is_free("rate", mean.shape)
        return Estimate(RateParams(-jnp.log(jnp.maximum(mean, floor))), floored)

    def measured(self, x: Array) -> Array:
        return x

    def no_narrower(self, params: RateParams, least: Array) -> tuple[RateParams, Array]:
        cap = -0.5 * jnp.log(least)
        raised = (params.log_rate > cap) & self.is_free("rate", params.log_rate.shape)
        return RateParams(jnp.where(raised, cap, params.log_rate)), raised

    def cell_log_prior(self, prior: Gamma, params: RateParams) -> Array:
        return prior.log_prob(params.log_rate)

    def expectation(self, params: RateParams) -> Array:
        return jnp.exp(-params.log_rate)

    def information(self, params: RateParams) -> RateParams:
        return RateParams(jnp.ones_like(params.log_rate))

    def marginals(self, params: RateParams, given: None) -> Marginals:
        mean = self.expectation(params)
        return Marginals.continuous(mean, mean**2, lambda x: -jnp.expm1(-x / mean), 0.0)

    def sample(self, params: RateParams, z: Array, key: Array, given: None) -> Array:
        mean = self.expectation(params)[z]
        return mean * jax.random.exponential(key, mean.shape, mean.dtype)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> RateParams:
        mean = column_means(x, weights, k)
        return RateParams(-jnp.log(jnp.where(mean > 0, mean, 1)))

    def points(self, x: Array) -> Array:
        return jnp.cbrt(x)
