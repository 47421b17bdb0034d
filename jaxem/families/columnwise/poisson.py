"""Poisson counts."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxem.families import draws
from jaxem.families.columnwise.base import LEAST, NON_NEGATIVE, column_means, is_count, lifted, too_large
from jaxem.families.columnwise.cells import Arrays, CellFamily
from jaxem.numerics.checks import Faults
from jaxem.numerics.incomplete import gamma_tails
from jaxem.numerics.pytree import Params
from jaxem.numerics.special import deviance, log_factorial, remainder
from jaxem.priors.scalar import Gamma
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate

_MOST_COUNT = 3e9  # there the last digit of a float32 log moves the rate by a tenth of a standard deviation


class RateParams(Params):
    log_rate: Array

    value_names = ("rate",)

    @property
    def rate(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_rate)


class Poisson(CellFamily):
    """Counts with p(x) = rateˣ · exp(−rate) / x! in each column. The value is `rate` (k, d); the prior, `Gamma`."""

    params_type = RateParams
    domains: ClassVar = {"rate": NON_NEGATIVE}
    prior_types = (Gamma,)
    support = "a count"
    discrete = True

    def in_support(self, x: Array) -> Array:
        return is_count(x)

    def faults(self, x: Array) -> Faults:
        return super().faults(x) | too_large(x, _MOST_COUNT, "a count")

    def natural(self, params: RateParams) -> tuple[Array, Arrays]:
        return -params.rate, [params.log_rate]

    def cell_base(self, x: Array) -> Array:
        return -log_factorial(x)

    def cell_log_prob(self, params: RateParams, x: Array) -> Array:
        return -deviance(x, params.rate) - remainder(x)

    def solve(self, about: RateParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        rate = means[0] if prior is None else (weight * means[0] + (prior.shape - 1)) / (weight + prior.rate)
        return Estimate(RateParams(jnp.log(jnp.maximum(rate, LEAST))))

    def cell_log_prior(self, prior: Gamma, params: RateParams) -> Array:
        return prior.log_prob(params.log_rate)

    def expectation(self, params: RateParams) -> Array:
        return params.rate

    def information(self, params: RateParams) -> RateParams:
        return RateParams(params.rate)

    def marginals(self, params: RateParams, given: None) -> Marginals:
        return poisson_marginals(params.rate)

    def sample(self, params: RateParams, z: Array, key: Array, given: None) -> Array:
        return draws.poisson(key, params.rate[z])

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> RateParams:
        return RateParams(jnp.log(jnp.maximum(column_means(x, weights, k), LEAST)))

    def loosen(self, params: RateParams) -> RateParams:
        return RateParams(lifted(params.log_rate))

    def points(self, x: Array) -> Array:
        return jnp.sqrt(x)


def poisson_marginals(rate: Array) -> Marginals:
    return Marginals.counts(rate, rate, lambda x: gamma_tails(x + 1, rate)[1])
