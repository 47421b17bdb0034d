"""Generalised linear models (Nelder and Wedderburn, 1972) as components, fitted by Newton's method."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.regression.base import Pair, Regression
from jaxem.families.regression.responses import Binary, Category, Count, Response
from jaxem.numerics.checks import Faults, positive_integer
from jaxem.numerics.design import Basis, LinearParams, Weighting, predictor
from jaxem.numerics.metric import Information, Informed
from jaxem.numerics.pytree import Stats, Tree, epsilon, static
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Kernel, Values


class GLMKernel(Kernel):
    """Its statistics are the score and the information of the coefficients of the family's basis."""

    family: "GLM"
    params: LinearParams

    def view(self, x: Pair) -> tuple[Array, Array, Array, Array]:
        covariates, response = x[0], x[1][None]
        known = ~jnp.isnan(response)
        return covariates, jnp.where(known, response, 0), known, predictor(self.params, covariates, self.family.basis)

    def log_prob(self, x: Tree) -> Array:
        _, response, known, eta = x
        return jnp.where(known, self.family.response.log_density(eta, response), 0)

    def sums(self, x: Tree, q: Array) -> Stats:
        covariates, response, known, eta = x
        design = self.family.basis_for(len(covariates), q.dtype).features(covariates)
        return {"count": q.sum(1), **self.family.response.sums(eta, response, design, jnp.where(known, q, 0))}

    def rounding_error(self) -> Array | float:
        if (basis := self.family.basis) is None:
            return 0.0
        # The terms of η are summed about a centre, but rounding the parameters shifts it for all rows.
        intercept, slopes = (jnp.abs(leaf) for leaf in _by_predictor(self.params))
        centre, reach, eps = *_extent(basis, slopes), epsilon(slopes)
        shift = eps * (intercept + jnp.sum(slopes * jnp.abs(centre), 2))
        return jnp.max(eps * jnp.sum(slopes * reach, 2) + jnp.square(shift), 1)


def _by_predictor(params: LinearParams) -> Pair:
    """The intercepts (k, m) and the coefficients (k, m, p), for m predictors a component."""
    k, p = len(params.intercept), params.coefficients.shape[-1]
    return params.intercept.reshape(k, -1), params.coefficients.reshape(k, -1, p)


def _extent(basis: Basis, slopes: Array) -> Pair:
    """The basis's centre and reach, in a shape that broadcasts against (k, m, p) slopes."""
    shape = (-1, min(slopes.shape[1], len(basis.centre)), slopes.shape[2])
    return basis.centre.reshape(shape), basis.reach.reshape(shape)


class GLM(Regression, Informed):
    """A response whose natural parameter is η = intercept + coefficients · covariates."""

    basis: Any = dataclasses.field(default_factory=lambda: None, init=False, repr=False)

    exact = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_options(LinearParams.value_names)

    @property
    @abc.abstractmethod
    def response(self) -> Response: ...

    # The step.

    def centred(self, x: Pair, weighting: tuple[Weighting, Weighting]) -> "GLM":
        if self.basis is not None:
            return self
        return self.replace(basis=Basis.of(x[0], weighting[0], self._free(x[0].shape[1])))

    def basis_for(self, p: int, dtype: Any) -> Basis:
        """That of the rows; or for statistics that must add over any rows, the p columns of a tile as they are."""
        return Basis.plain(self._free(p), dtype) if self.basis is None else self.basis

    def _free(self, p: int) -> Array:
        """(b, 1 + p), with a row for each class only if something is fixed, and for each component if they differ."""
        fixed = self.fixed or {}
        intercept, coefficients = (jnp.shape(fixed.get(name, 0)) for name in LinearParams.value_names)
        shape = np.broadcast_shapes(intercept, coefficients[:-1], self.response.shape if fixed else ())
        free = self.is_free("intercept", shape).reshape(-1), self.is_free("coefficients", (*shape, p)).reshape(-1, p)
        return jnp.column_stack(free)

    def kernel(self, params: LinearParams) -> Kernel:
        return GLMKernel(self, params)

    def information(self, about: LinearParams, stats: Stats) -> Information:
        return self.response.information(stats, self.basis_for(about.coefficients.shape[-1], about.intercept.dtype))

    def maximize(self, about: LinearParams, stats: Stats) -> Estimate:
        return Estimate(self.information(about, stats).advance(about))

    def is_safe(self, change: LinearParams) -> Array:
        intercept, slopes = _by_predictor(change)
        centre, reach = _extent(self.basis, slopes)
        most = jnp.abs(intercept + jnp.sum(slopes * centre, 2)) + jnp.sum(jnp.abs(slopes) * reach, 2)
        return jnp.all(most <= self.response.safe_step)

    def width(self, x: Pair, k: int) -> int:
        return k * math.prod(self.response.shape) * (x[0].shape[1] + 5)

    # Observations.

    def faults(self, x: Pair) -> Faults:
        outside = jnp.isfinite(x[1]) & ~self.response.in_support(x[1])
        return super().faults(x) | {f"has a response that is not {self.response.support}": outside}

    def sample(self, params: LinearParams, z: Array, key: Array, given: Tree) -> Pair:
        covariates, eta = self.given_predictors(params, z, given)
        return covariates, self.response.draw(key, eta)

    def response_marginals(self, params: LinearParams, predictors: Array) -> Marginals:
        return self.response.marginals(predictors)

    def impute(self, params: LinearParams, x: Pair, q: Array) -> Pair:
        covariates, response = x
        imputed = self.response.imputed(predictor(params, covariates.T), q.T)
        return covariates, jnp.where(jnp.isnan(response), imputed, response)

    # Starts.

    def blank(self, x: Pair, weights: Array, k: int, key: Array) -> LinearParams:
        covariates, response = x
        weights, shape = jnp.where(jnp.isnan(response), 0, weights), (k, *self.response.shape)
        eta = self.response.start(jnp.nan_to_num(response), jnp.nan_to_num(weights / weights.sum()))
        return LinearParams(jnp.broadcast_to(eta, shape), jnp.zeros((*shape, covariates.shape[1]), covariates.dtype))

    def min_rows(self, x: Pair) -> int:
        return max(5, x[0].shape[1] + 3)

    def params(self, values: Values, k: int) -> LinearParams:
        return LinearParams.of(values, k, type(self).__name__, self.response.shape)


class PoissonRegression(GLM):
    """Counts with mean exp(intercept + coefficients · covariates) (Wedel, DeSarbo, Bult and Ramaswamy, 1993).

    Observations are `(covariates, response)`. The values are `intercept` (k,) and `coefficients` (k, p).
    """

    @property
    def response(self) -> Response:
        return Count()

    def points(self, x: Pair) -> Array:
        return jnp.column_stack([x[0], jnp.log1p(x[1])])

    def seed_rows(self, x: Pair) -> int:
        return x[0].shape[1] + 2


class LogisticRegression(GLM):
    """A 0 or 1 with log odds intercept + coefficients · covariates (Follmann and Lambert, 1989), or a category.

    Observations are `(covariates, response)`. The values are `intercept` (k,) and `coefficients` (k, p). Where the
    classes are separated, the coefficients grow only until the likelihood has stopped rising.

    Attributes:
        num_classes: With c classes the response is a number from 0 to c − 1, whose probabilities are the softmax of
            `intercept` (k, c) + `coefficients` (k, c, p) · covariates. The values of the first class are 0.
    """

    num_classes: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_classes is not None:
            self._set(num_classes=positive_integer(self.num_classes, "num_classes", least=2))

    @property
    def response(self) -> Response:
        return Binary() if self.num_classes is None else Category(self.num_classes)

    def constrain(self, params: LinearParams, k: int) -> LinearParams:
        """The softmax ignores a shift of all classes, so the first is moved to 0, or to where it is fixed."""
        if self.num_classes is not None:
            held = LinearParams(*(self.held(name, getattr(params, name)) for name in params.value_names))
            params = jax.tree.map(lambda leaf, pin: leaf - (leaf - jnp.nan_to_num(pin))[:, :1], params, held)
        return super().constrain(params, k)

    def num_params(self, params: LinearParams) -> Array:
        if self.num_classes is None:
            return super().num_params(params)
        return jnp.asarray(sum(self.is_free(name, v.shape)[:, 1:].sum() for name, v in self.values(params).items()))

    def points(self, x: Pair) -> Array:
        """Without the response: a component that starts on one class could never leave it."""
        return x[0]

    def seed_rows(self, x: Pair) -> int:
        return 5 * (self.num_classes or 2) * (x[0].shape[1] + 1)
