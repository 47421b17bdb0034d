"""Generalised linear models (Nelder and Wedderburn, 1972) as components, fitted by Newton's method."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.chart import Information, Informed, flatten_blocks
from jaxem.core.family import Estimate, Faults, Values
from jaxem.core.kernel import Kernel, Stats
from jaxem.core.linalg import matvec
from jaxem.core.linear import LinearParams, features, predictor, shear_of, steadied
from jaxem.core.pytree import Tree, epsilon
from jaxem.families.columnwise import is_count
from jaxem.families.poisson import draw_counts
from jaxem.families.regression import Pair, Regression
from jaxem.families.special import deviance, remainder


class GLMKernel(Kernel):
    """Its statistics are the score and the information of the intercept and the coefficients."""

    family: "GLM"
    params: LinearParams

    def view(self, x: Pair) -> tuple[Array, Array, Array, Array]:
        covariates, response = x
        known = ~jnp.isnan(response)
        return covariates, jnp.where(known, response, 0), known, predictor(self.params, covariates, self.family.centre)

    def log_prob(self, x: Tree) -> Array:
        _, response, known, eta = x
        return jnp.where(known, self.family.log_density(eta, response), 0)

    def sums(self, x: Tree, q: Array) -> Stats:
        covariates, response, known, eta = x
        residual, variance = self.family.residual_and_variance(eta, response)
        design, weights = features(covariates, self.family.pivot), jnp.where(known, q, 0)
        working = (weights * steadied(variance, residual))[:, None] * design
        return {"count": q.sum(1), "score": (weights * residual) @ design.T, "information": working @ design.T}

    def noise(self) -> Array | float:
        if (centre := self.family.centre) is None:
            return 0.0
        intercept, coefficients = self.params.intercept, self.params.coefficients
        size = jnp.abs(intercept) + matvec(jnp.abs(coefficients), jnp.abs(centre))
        return epsilon(centre) * size


class GLM(Regression, Informed):
    """A response whose natural parameter is η = intercept + coefficients · covariates."""

    centre: Any = dataclasses.field(default_factory=lambda: None, init=False, repr=False)
    reach: Any = dataclasses.field(default_factory=lambda: None, init=False, repr=False)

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

    @property
    def pivot(self) -> Array | None:
        """The centre of the statistics. A fixed intercept ties them to the origin."""
        return None if "intercept" in (self.fixed or {}) else self.centre

    def centred(self, mean: Pair, reach: Pair) -> "GLM":
        return self.replace(centre=mean[0], reach=reach[0])

    def kernel(self, params: LinearParams) -> Kernel:
        return GLMKernel(self, params)

    def information(self, about: LinearParams, stats: Stats) -> Information:
        free = [self.is_free(name, value.shape) for name, value in self.values(about).items()]
        shear = None if self.pivot is None else shear_of(self.pivot)
        count = stats["count"]
        return Information.of(stats["information"], count, flatten_blocks(free, len(count)), shear=shear)

    def maximize(self, about: LinearParams, stats: Stats) -> Estimate:
        return Estimate(self.information(about, stats).newton(about, stats["score"]))

    def is_safe(self, change: LinearParams) -> Array:
        """If no row's η moves by over 1, no variance grows over e-fold, and Newton's step gains."""
        level = change.intercept + matvec(change.coefficients, self.centre)
        return jnp.all(jnp.abs(level) + matvec(jnp.abs(change.coefficients), self.reach) <= 1)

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
        eta = predictor(params, covariates.T, None).T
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
        # Under the clip the density goes on falling, so that a start far off still has a slope to follow.
        return -deviance(response, _rate(eta)) - remainder(response) + response * jnp.minimum(eta + _REACH, 0)

    def residual_and_variance(self, eta: Array, response: Array) -> Pair:
        return response - _rate(eta), _rate(eta)

    def link(self, mean: Array) -> Array:
        return jnp.log(jnp.maximum(mean, 1e-6))

    def in_support(self, response: Array) -> Array:
        return is_count(response)

    def draw(self, key: Array, eta: Array) -> Array:
        return draw_counts(key, _rate(eta))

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

    def points(self, x: Pair) -> Array:
        """Without the response: a component that starts on one class could never leave it."""
        return x[0]

    def seed_rows(self, x: Pair) -> int:
        return 10 * (x[0].shape[1] + 1)
