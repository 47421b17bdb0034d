"""Counts that vary more than Poisson counts do."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.family import Estimate
from jaxem.core.pytree import Params, epsilon
from jaxem.families.cells import Arrays, CellFamily
from jaxem.families.columnwise import column_means, is_count
from jaxem.families.domains import LEAST, NON_NEGATIVE, lifted
from jaxem.families.poisson import draw_counts
from jaxem.families.special import deviance, digamma_tail, offset_deviance, ratio_deviance, remainder, with_slope

_MOST_DISPERSION = 1e6


class NegativeBinomialParams(Params):
    log_mean: Array
    log_dispersion: Array

    value_names = ("mean", "dispersion")

    @property
    def mean(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_mean)

    @property
    def dispersion(self) -> Array:
        """(k, d). The variance is mean + dispersion · mean²."""
        return jnp.exp(self.log_dispersion)


class NegativeBinomial(CellFamily):
    """Counts with `mean` and `dispersion` (k, d), and the variance mean + dispersion · mean² in each column.

    A dispersion of 0 is the Poisson limit. It has no sufficient statistic, so the M-step proposes a Newton step.
    """

    params_type = NegativeBinomialParams
    domains: ClassVar = {"mean": NON_NEGATIVE, "dispersion": NON_NEGATIVE}
    support = "a count"
    exact = False
    linear = False

    def in_support(self, x: Array) -> Array:
        return is_count(x)

    def cell_log_prob(self, params: NegativeBinomialParams, x: Array) -> Array:
        size = jnp.exp(-params.log_dispersion)
        ratio = (size + x) / (size + params.mean)
        misfit = size * ratio_deviance(ratio) + deviance(x, params.mean * ratio)
        return remainder(size + x) - remainder(size) - remainder(x) - jnp.log1p(x * params.dispersion) - misfit

    def moments(self, params: NegativeBinomialParams, x: Array) -> Arrays:
        """With the first two derivatives in `_excess`, in which the log density is nearly quadratic."""
        mean = params.mean

        def score(excess: Array) -> Array:
            size = (1 + mean) / jnp.expm1(excess)
            gap = 0.5 * x / (size + x) / size + (digamma_tail(size) - digamma_tail(size + x))
            by_size = gap - offset_deviance((x - mean) / (size + mean), (size + x) / (size + mean))
            return by_size * (size / jnp.expm1(-excess))

        return [x, jnp.square(x - mean), *with_slope(score, _excess(params))]

    def solve(self, about: NegativeBinomialParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        seen_mean, squares, score, curvature = means
        mean = jnp.where(self.is_free("mean", score.shape), jnp.maximum(seen_mean, LEAST), about.mean)
        step = score / jnp.maximum(jnp.maximum(-curvature, jnp.abs(score)), LEAST)
        dispersion = jnp.expm1(_excess(about) + step) / (1 + about.mean)
        # Derivatives at a distant mean say little, so there the moments decide.
        shift = jnp.square(mean - about.mean)
        far = shift > (squares - shift) / 16
        dispersion = jnp.where(far, ((squares - shift) / mean - 1) / mean, dispersion)
        least = max(64 * epsilon(mean), LEAST) / (1 + mean)
        log_dispersion = jnp.log(jnp.clip(dispersion, least, _MOST_DISPERSION))
        params = NegativeBinomialParams(jnp.log(mean), log_dispersion)
        moved = jnp.abs(_excess(params) - _excess(about)) > math.sqrt(epsilon(mean))
        return Estimate(params, rough=self.is_free("dispersion", score.shape) & (far | moved))

    def expectation(self, params: NegativeBinomialParams) -> Array:
        return params.mean

    def information(self, params: NegativeBinomialParams) -> NegativeBinomialParams:
        """That of the dispersion is approximate."""
        share = jax.nn.sigmoid(params.log_mean + params.log_dispersion)
        return NegativeBinomialParams(share / params.dispersion, share**2 / (2 + params.dispersion))

    def sample(self, params: NegativeBinomialParams, z: Array, key: Array, given: None) -> Array:
        first, second = jax.random.split(key)
        size = 1 / params.dispersion[z]
        return draw_counts(second, params.mean[z] * (jax.random.gamma(first, size, dtype=size.dtype) / size))

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> NegativeBinomialParams:
        mean = jnp.maximum(column_means(x, weights, k), LEAST)
        dispersion = (column_means(jnp.square(x - mean[0]), weights, k) / mean - 1) / mean
        return NegativeBinomialParams(jnp.log(mean), jnp.log(jnp.maximum(dispersion, 0.1 / (1 + mean))))

    def loosen(self, params: NegativeBinomialParams) -> NegativeBinomialParams:
        return params.replace(log_mean=lifted(params.log_mean))

    def points(self, x: Array) -> Array:
        return jnp.log1p(x)


def _excess(params: NegativeBinomialParams) -> Array:
    """About the log of the variance over the mean."""
    return jnp.log1p(params.dispersion * (1 + params.mean))
