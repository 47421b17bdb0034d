"""Gamma posteriors over rates, and Dirichlet posteriors over probabilities. The point holds their means."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.columnwise.negative_binomial import NegativeBinomial, NegativeBinomialParams
from jaxem.families.columnwise.poisson import RateParams
from jaxem.numerics.pytree import Stats, Tree
from jaxem.numerics.special import digamma_gap, ratio_deviance
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel, Values
from jaxem.variational.conjugate import Averages, Conjugate, Posterior, ShiftedKernel
from jaxem.variational.laws import (
    BetaLaw,
    GammaLaw,
    dirichlet_divergence,
    expected_logs,
    log_rising,
    shape_divergence,
)

JEFFREYS = 0.5  # the default prior's counts of events, or of each outcome


def _seen(x: Array) -> Array:
    return (~jnp.isnan(x)).astype(x.dtype)


def _trials_of_cells(x: Any) -> Array:
    return jnp.where(jnp.isnan(x[0]), 0, x[0] + x.failures)


def _trials_of_rows(x: Array) -> Array:
    return x.sum(0, keepdims=True)


class RateConjugate(Conjugate):
    """The size is the gamma `shape` (k, d)."""

    def size_shapes(self, point: RateParams) -> dict[str, tuple[int, ...]]:
        return {"shape": point.log_rate.shape}

    def _gamma(self, shape: Any, rate: Any) -> Posterior:
        return Posterior(RateParams(jnp.log(shape / rate)), {"shape": jnp.log(shape)})

    def given_prior(self, like: RateParams) -> Posterior:
        prior = self.family.cell_prior(like)
        return self._gamma(prior.shape, prior.rate)

    def _scale(self, x: Array, averages: Averages) -> Array:
        mean = averages.mean(x)
        return jnp.where(mean > 0, mean, 1)

    def _totals(self, stats: Stats) -> tuple[Array, Array]:
        """The weight of each component's cells, and their sum."""
        return stats["seen"] if self.missing else stats["count"][:, None], stats["moments"][0]

    def _shifted(self, offsets: Array) -> Callable[[Kernel], Kernel]:
        return lambda kernel: ShiftedKernel.by_cell(kernel, offsets, _seen if self.missing else None)

    def divergence(self, params: Posterior, prior: Posterior) -> Array:
        miss = ratio_deviance(jnp.exp(params.log_rate - prior.log_rate))
        return jnp.sum(shape_divergence(params.shape, prior.shape) + prior.shape * miss, 1)

    def laws(self, params: Posterior) -> Values:
        return {"rate": GammaLaw(params.shape, params.rate)}


class PoissonConjugate(RateConjugate):
    def default_prior(self, like: RateParams, x: Array, averages: Averages, floor: Array | None) -> Posterior:
        return self._gamma(JEFFREYS, JEFFREYS / self._scale(x, averages))

    def expected(self, params: Posterior) -> tuple[Tree, Callable[[Kernel], Kernel]]:
        gap = digamma_gap(params.shape)
        return RateParams(params.log_rate - gap), self._shifted(params.rate * jnp.expm1(-gap))

    def updated(self, about: Posterior, stats: Stats) -> Estimate:
        (weight, total), prior = self._totals(stats), about.prior
        return Estimate(self._gamma(prior.shape + total, prior.shape / prior.rate + weight))

    def predictive(self, params: Posterior) -> tuple[Family, Tree]:
        counts = NegativeBinomialParams(params.log_rate, -params.log_sizes["shape"])
        return NegativeBinomial(missing=self.missing), counts


class ExponentialConjugate(RateConjugate):
    def default_prior(self, like: RateParams, x: Array, averages: Averages, floor: Array | None) -> Posterior:
        least = 0 if floor is None else jnp.sqrt(floor)
        return self._gamma(JEFFREYS, JEFFREYS * (averages.narrowing(x.shape[1]) * self._scale(x, averages) + least))

    def expected(self, params: Posterior) -> tuple[Tree, Callable[[Kernel], Kernel]]:
        return params.point, self._shifted(-digamma_gap(params.shape))

    def updated(self, about: Posterior, stats: Stats) -> Estimate:
        """By the plain M-step, which keeps a component from shrinking onto zeros."""
        (weight, total), prior = self._totals(stats), about.prior
        shape = prior.shape + weight
        both = stats | {"seen": shape, "moments": [prior.shape / prior.rate + total]}
        best = self.family.replace(prior=None, missing=True).maximize(about.point, both)
        return best.replace(params=Posterior(best.params, {"shape": jnp.log(shape)}))

    def log_predictive(self, params: Posterior, x: Array) -> Array:
        """Lomax's distribution."""
        shape, log_rate = params.shape[:, :, None], params.log_rate[:, :, None]
        cells = log_rate - (shape + 1) * jnp.log1p(jnp.where(jnp.isnan(x), 0, x) * jnp.exp(log_rate) / shape)
        return jnp.where(jnp.isnan(x), 0, cells).sum(1)

    def marginals(self, params: Posterior, given: None) -> Marginals:
        shape, rate = params.shape, params.rate
        mean = shape / jnp.maximum(shape - 1, 0) / rate
        variance = mean**2 * shape / jnp.maximum(shape - 2, 0)
        return Marginals.continuous(mean, variance, lambda x: -jnp.expm1(-shape * jnp.log1p(x * rate / shape)), 0.0)

    def sample(self, params: Posterior, z: Array, key: Array, given: None) -> Array:
        shape = params.shape[z]
        return shape / params.rate[z] * jnp.expm1(jax.random.exponential(key, shape.shape, shape.dtype) / shape)


class DirichletConjugate(Conjugate):
    """The size is the `concentration` of each distribution, summed over its outcomes."""

    @abc.abstractmethod
    def outcomes(self, point: Tree) -> tuple[Array, Any]:
        """The logs of the probabilities, with the outcomes on the last axis; and which of those are not padding."""

    @abc.abstractmethod
    def point_of(self, like: Tree, logits: Array) -> Tree:
        """The inverse of `outcomes`, up to a constant."""

    @abc.abstractmethod
    def counts(self, stats: Stats) -> Array:
        """How often each outcome was seen."""

    @property
    def exposure(self) -> Callable[[Tree], Array] | None:
        return _seen if self.missing else None

    def size_shapes(self, point: Tree) -> dict[str, tuple[int, ...]]:
        return {"concentration": jax.eval_shape(lambda: self.outcomes(point)[0]).shape[:-1]}

    def concentrations(self, params: Posterior) -> tuple[Array, Any]:
        log_probs, possible = self.outcomes(params.point)
        return jnp.exp(log_probs + params.log_sizes["concentration"][..., None]), possible

    def _dirichlet(self, like: Tree, concentration: Any) -> Posterior:
        log_probs, possible = self.outcomes(like)
        concentration = jnp.broadcast_to(jnp.asarray(concentration, log_probs.dtype), log_probs.shape)
        total = jnp.where(possible, concentration, 0).sum(-1)
        logits = jnp.log(jnp.where(possible, concentration / total[..., None], 1))
        return Posterior(self.point_of(like, logits), {"concentration": jnp.log(total)})

    def default_prior(self, like: Tree, x: Tree, averages: Averages, floor: Array | None) -> Posterior:
        return self._dirichlet(like, JEFFREYS)

    def expected(self, params: Posterior) -> tuple[Tree, Callable[[Kernel], Kernel]]:
        concentration, possible = self.concentrations(params)
        logits = jnp.where(possible, expected_logs(concentration, possible), 0)
        # The log of Σ exp(logits), which is so near 0 that it must be found from the gaps alone.
        total = params.concentration[..., None]
        lost = concentration / total * jnp.expm1(digamma_gap(total) - digamma_gap(concentration))
        lost = jnp.where(possible, lost, 0).sum(-1)
        whole = jax.nn.logsumexp(jnp.where(possible, logits, -jnp.inf), -1)
        offsets = jnp.where(lost > -0.5, jnp.log1p(jnp.maximum(lost, -0.5)), whole).reshape(len(lost), -1)
        return self.point_of(params.point, logits), lambda kernel: ShiftedKernel.by_cell(kernel, offsets, self.exposure)

    def updated(self, about: Posterior, stats: Stats) -> Estimate:
        return Estimate(self._dirichlet(about.point, self.concentrations(about.prior)[0] + self.counts(stats)))

    def divergence(self, params: Posterior, prior: Posterior) -> Array:
        concentration, possible = self.concentrations(params)
        each = dirichlet_divergence(concentration, self.concentrations(prior)[0], possible)
        return each.reshape(len(each), -1).sum(1)

    def predictive(self, params: Posterior) -> tuple[Family, Tree]:
        """For one trial it is the plain family at the mean."""
        return self.family.replace(prior=None), params.point


class BernoulliConjugate(DirichletConjugate):
    def outcomes(self, point: Tree) -> tuple[Array, Any]:
        return jnp.stack(point.log_probs, -1), True

    def point_of(self, like: Tree, logits: Array) -> Tree:
        return like.replace(logits=logits[..., 0] - logits[..., 1])

    def counts(self, stats: Stats) -> Array:
        return jnp.stack(stats["moments"], -1)

    def given_prior(self, like: Tree) -> Posterior:
        prior = self.family.cell_prior(like)
        return self._dirichlet(like, jnp.stack(jnp.broadcast_arrays(prior.alpha, prior.beta), -1))

    def laws(self, params: Posterior) -> Values:
        return {"probs": BetaLaw(*jnp.unstack(self.concentrations(params)[0], axis=-1))}


class CategoricalConjugate(DirichletConjugate):
    def outcomes(self, point: Tree) -> tuple[Array, Any]:
        return point.log_probs, point.possible

    def point_of(self, like: Tree, logits: Array) -> Tree:
        return like.replace(logits=logits)

    def counts(self, stats: Stats) -> Array:
        return stats["outcomes"]

    def given_prior(self, like: Tree) -> Posterior:
        return self._dirichlet(like, self.family.prior.concentration)

    def laws(self, params: Posterior) -> Values:
        return {"probs": BetaLaw.of(*self.concentrations(params))}


class _ManyTrials(DirichletConjugate):
    """A row's trials share one draw of the probabilities, so they spread more than under the plain family."""

    predictive = Conjugate.predictive

    @abc.abstractmethod
    def counts_in(self, x: Tree) -> Array:
        """(..., outcomes, t) of a tile."""

    def log_predictive(self, params: Posterior, x: Tree) -> Array:
        concentration, counts = self.concentrations(params)[0][..., None], self.counts_in(x)[None]
        extra = log_rising(concentration, counts).sum(-2) - log_rising(concentration.sum(-2), counts.sum(-2))
        kernel = self.family.kernel(params.point)
        return kernel.log_prob(kernel.view(x)) + extra.reshape(len(extra), -1, extra.shape[-1]).sum(1)

    def marginals(self, params: Posterior, given: Tree) -> Marginals:
        """Without a distribution function, which has no closed form."""
        law, total = self.family.marginals(params.point, given), params.concentration.reshape(len(params.logits), -1)
        inflation = (total + law.high) / (total + 1)
        covariance = None if law.covariance is None else inflation[:, :1, None] * law.covariance
        return law.replace(variance=inflation * law.variance, covariance=covariance, cdf=None)

    def sample(self, params: Posterior, z: Array, key: Array, given: Tree) -> Tree:
        first, second = jax.random.split(key)
        concentration = self.concentrations(params)[0][z]
        point = self.point_of(params.point, jax.random.loggamma(first, concentration, dtype=concentration.dtype))
        return self.family.sample(point, np.arange(len(z)), second, given)


class BinomialConjugate(_ManyTrials, BernoulliConjugate):
    exposure = staticmethod(_trials_of_cells)  # type: ignore[assignment]

    def counts_in(self, x: Any) -> Array:
        return jnp.where(jnp.isnan(x[0])[:, None], 0, jnp.stack([x[0], x.failures], 1))


class MultinomialConjugate(_ManyTrials, CategoricalConjugate):
    exposure = staticmethod(_trials_of_rows)  # type: ignore[assignment]

    @classmethod
    def of(cls, family: Any) -> Self:
        if family.missing:
            raise ValueError("Multinomial(missing=True) has no conjugate prior, which Variational needs.")
        return super().of(family)

    def counts_in(self, x: Array) -> Array:
        return x

    def marginal(self, params: Posterior, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        """The cells given their own sum, whose probabilities keep their concentrations."""
        family, kept = super().marginal(params, columns)
        return family, self._dirichlet(kept.point, self.concentrations(params)[0][:, columns])
