"""Generalised linear models (Nelder and Wedderburn, 1972) as components, fitted by Newton's method."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families import draws
from jaxem.families.columnwise.base import is_count
from jaxem.families.columnwise.bernoulli import bernoulli_marginals
from jaxem.families.columnwise.poisson import poisson_marginals
from jaxem.families.regression.base import Pair, Regression
from jaxem.numerics.checks import Faults
from jaxem.numerics.design import Basis, LinearParams, Weighting, carried_back, predictor, steadied
from jaxem.numerics.linalg import matvec
from jaxem.numerics.metric import Information, Informed
from jaxem.numerics.pytree import Stats, Tree, epsilon
from jaxem.numerics.special import remainder
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Kernel, Values


class GLMKernel(Kernel):
    """Its statistics are the score and the information of the coefficients of the family's basis."""

    family: "GLM"
    params: LinearParams

    def view(self, x: Pair) -> tuple[Array, Array, Array, Array]:
        covariates, response = x[0], x[1][None]
        known = ~jnp.isnan(response)
        return covariates, jnp.where(known, response, 0), known, predictor(self.params, covariates)

    def log_prob(self, x: Tree) -> Array:
        _, response, known, eta = x
        return jnp.where(known, self.family.log_density(eta, response), 0)

    def sums(self, x: Tree, q: Array) -> Stats:
        covariates, response, known, eta = x
        residual, variance = self.family.residual_and_variance(eta, response)
        design, weights = self.family.basis_for(covariates).features(covariates), jnp.where(known, q, 0)
        working, pull = (weights * steadied(variance, residual))[:, None] * design, weights * residual
        if len(design) == 1:  # one matrix product serves all components
            return {"count": q.sum(1), "score": pull @ design[0].T, "information": working @ design[0].T}
        return {"count": q.sum(1), "score": matvec(design, pull), "information": working @ design.mT}

    def rounding_error(self) -> Array | float:
        if (basis := self.family.basis) is None:
            return 0.0
        # The terms of η are summed about a centre, but rounding the parameters shifts it for all rows.
        slopes, eps = jnp.abs(self.params.coefficients), epsilon(basis.centre)
        shift = eps * (jnp.abs(self.params.intercept) + jnp.sum(slopes * jnp.abs(basis.centre), 1))
        return eps * jnp.sum(slopes * basis.reach, 1) + jnp.square(shift)


class GLM(Regression, Informed):
    """A response whose natural parameter is η = intercept + coefficients · covariates."""

    basis: Any = dataclasses.field(default_factory=lambda: None, init=False, repr=False)

    exact = False
    support: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_options(LinearParams.value_names)

    @abc.abstractmethod
    def log_density(self, eta: Array, response: Array) -> Array: ...

    @abc.abstractmethod
    def residual_and_variance(self, eta: Array, response: Array) -> Pair:
        """The first derivative of `log_density` in η, and minus the second, whose log has a slope within ±1."""

    @abc.abstractmethod
    def link(self, mean: Array) -> Array:
        """η, kept finite."""

    @abc.abstractmethod
    def in_support(self, response: Array) -> Array: ...

    @abc.abstractmethod
    def draw(self, key: Array, eta: Array) -> Array: ...

    # The step.

    def centred(self, x: Pair, weighting: tuple[Weighting, Weighting]) -> "GLM":
        if self.basis is not None:
            return self
        return self.replace(basis=Basis.of(x[0], weighting[0], self._free(x[0].shape[1])))

    def basis_for(self, covariates: Array) -> Basis:
        """That of the rows; or for statistics that must add over any rows, the columns of a tile as they are."""
        return Basis.plain(self._free(len(covariates)), covariates.dtype) if self.basis is None else self.basis

    def _free(self, p: int) -> Array:
        """(b, 1 + p), with a row for each component only if they differ in what is fixed."""
        fixed = self.fixed or {}
        b = max(jnp.size(fixed.get("intercept", 0)), len(jnp.atleast_2d(fixed.get("coefficients", 0))))
        return jnp.column_stack([self.is_free("intercept", (b,)), self.is_free("coefficients", (b, p))])

    def kernel(self, params: LinearParams) -> Kernel:
        return GLMKernel(self, params)

    def information(self, about: LinearParams, stats: Stats) -> Information:
        basis = self.basis_for(about.coefficients.T)
        on_basis = Information.of(stats["information"], stats["score"], stats["count"], basis.free)
        return carried_back(on_basis, *basis.maps())

    def maximize(self, about: LinearParams, stats: Stats) -> Estimate:
        return Estimate(self.information(about, stats).advance(about))

    def is_safe(self, change: LinearParams) -> Array:
        """If no row's η moves by over 1, no variance grows over e-fold, and Newton's step gains."""
        level = change.intercept + jnp.sum(change.coefficients * self.basis.centre, 1)
        return jnp.all(jnp.abs(level) + jnp.sum(jnp.abs(change.coefficients) * self.basis.reach, 1) <= 1)

    def width(self, x: Pair, k: int) -> int:
        return k * (x[0].shape[1] + 5)

    # Observations.

    def faults(self, x: Pair) -> Faults:
        outside = jnp.isfinite(x[1]) & ~self.in_support(x[1])
        return super().faults(x) | {f"has a response that is not {self.support}": outside}

    def sample(self, params: LinearParams, z: Array, key: Array, given: Tree) -> Pair:
        covariates, eta = self.given_predictors(params, z, given)
        return covariates, self.draw(key, eta)

    def impute(self, params: LinearParams, x: Pair, q: Array) -> Pair:
        covariates, response = x
        eta = predictor(params, covariates.T).T
        means = -self.residual_and_variance(eta, jnp.zeros_like(eta))[0]
        return covariates, jnp.where(jnp.isnan(response), jnp.sum(q * means, 1), response)

    # Starts.

    def blank(self, x: Pair, weights: Array, k: int, key: Array) -> LinearParams:
        covariates, response = x
        weights = jnp.where(jnp.isnan(response), 0, weights)
        mean = jnp.nan_to_num(jnp.sum(weights * jnp.nan_to_num(response)) / weights.sum())
        return LinearParams(jnp.full(k, self.link(mean)), jnp.zeros((k, covariates.shape[1]), covariates.dtype))

    def min_rows(self, x: Pair) -> int:
        return max(5, x[0].shape[1] + 3)

    def params(self, values: Values, k: int) -> LinearParams:
        return LinearParams.of(values, k, type(self).__name__)


class PoissonRegression(GLM):
    """Counts with mean exp(intercept + coefficients · covariates) (Wedel, DeSarbo, Bult and Ramaswamy, 1993).

    Observations are `(covariates, response)`. The values are `intercept` (k,) and `coefficients` (k, p).
    """

    support = "a count"

    def log_density(self, eta: Array, response: Array) -> Array:
        # About the log of the count, so that large counts do not cancel.
        scale = jnp.where(response > 0, response, 1)
        excess = jnp.minimum(eta, _REACH) - jnp.log(scale)
        return response * excess - scale * jnp.expm1(excess) + ((response - scale) - remainder(response))

    def residual_and_variance(self, eta: Array, response: Array) -> Pair:
        return response - _rate(eta), _rate(eta)

    def link(self, mean: Array) -> Array:
        return jnp.log(jnp.maximum(mean, 1e-6))

    def in_support(self, response: Array) -> Array:
        return is_count(response)

    def draw(self, key: Array, eta: Array) -> Array:
        return draws.poisson(key, _rate(eta))

    def response_marginals(self, params: LinearParams, predictors: Array) -> Marginals:
        return poisson_marginals(_rate(predictors))

    def points(self, x: Pair) -> Array:
        return jnp.column_stack([x[0], jnp.log1p(x[1])])

    def seed_rows(self, x: Pair) -> int:
        return x[0].shape[1] + 2


_REACH = 50.0  # the largest |η| whose rate, times a covariate squared, is safe in float32


def _rate(eta: Array) -> Array:
    return jnp.exp(jnp.clip(eta, -_REACH, _REACH))


class LogisticRegression(GLM):
    """A 0 or 1 with log odds intercept + coefficients · covariates (Follmann and Lambert, 1989).

    Observations are `(covariates, response)`. The values are `intercept` (k,) and `coefficients` (k, p). Where the
    classes are separated, the coefficients grow only until the likelihood has stopped rising.
    """

    support = "0 or 1"

    def log_density(self, eta: Array, response: Array) -> Array:
        return jax.nn.log_sigmoid((2 * response - 1) * eta)

    def residual_and_variance(self, eta: Array, response: Array) -> Pair:
        one, zero = jax.nn.sigmoid(eta), jax.nn.sigmoid(-eta)
        return jnp.where(response > 0, zero, -one), one * zero

    def link(self, mean: Array) -> Array:
        return jax.scipy.special.logit(jnp.clip(mean, 1e-6, 1 - 1e-6))

    def in_support(self, response: Array) -> Array:
        return (response == 0) | (response == 1)

    def draw(self, key: Array, eta: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(eta)).astype(eta.dtype)

    def response_marginals(self, params: LinearParams, predictors: Array) -> Marginals:
        return bernoulli_marginals(predictors)

    def points(self, x: Pair) -> Array:
        """Without the response: a component that starts on one class could never leave it."""
        return x[0]

    def seed_rows(self, x: Pair) -> int:
        return 10 * (x[0].shape[1] + 1)
