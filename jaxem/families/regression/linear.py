"""Lines with normal errors, for one response or several."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.rows import map_rows
from jaxem.families.gaussian.family import normal_offsets
from jaxem.families.gaussian.structures import Structure
from jaxem.families.regression.base import Pair, Regression
from jaxem.families.regression.least_squares import LeastSquares
from jaxem.families.regression.lines import Frame, Lines, RegressionParams
from jaxem.numerics.design import LinearParams, predictor
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Values

LineParams = RegressionParams | Lines


class LinearRegression(Regression, LeastSquares):
    """A normal response with mean intercept + coefficients · covariates (DeSarbo and Cron, 1988).

    Observations are `(covariates, response)`. For an (n,) response the values are `intercept` (k,), `coefficients`
    (k, p) and `scale` (k,). For an (n, r) one they are `intercept` (k, r), `coefficients` (k, r, p) and `covariance`
    (k, r, r). The prior is `NormalInverseGamma`. A coefficient that the data do not determine stays where it is.
    """

    several_responses = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_fixed((*RegressionParams.value_names, "covariance", "cholesky"), "full")

    @property
    def structure(self) -> Structure:
        return Structure.named("full")

    def measured(self, x: Pair) -> Array:
        return x[1]

    def width(self, x: Pair, k: int) -> int:
        return self.lines_width(*_sizes(x), k)

    def response_marginals(self, params: LineParams, predictors: Array) -> Marginals:
        errors = params.lines.errors
        covariance = errors.covariance if predictors.ndim == 2 else None
        return Marginals.normal(predictors, errors.variance.reshape(predictors.shape), covariance)

    def sample(self, params: LineParams, z: Array, key: Array, given: Any) -> Pair:
        covariates, mean = self.given_predictors(params, z, given)
        return covariates, mean + normal_offsets(params.lines.errors, z, key).reshape(mean.shape)

    def impute(self, params: LineParams, x: Pair, q: Array) -> Pair:
        kernel, lines = self.residual_kernel(params), params.lines

        def fill(tile: tuple[Array, Array, Array]) -> Array:
            covariates, response, q = tile
            means = predictor(LinearParams(lines.intercept, lines.coefficients), covariates)
            if kernel.partly_missing:
                means += lines.unwhiten(kernel.view((covariates, response)).z)
            return jnp.sum(q[:, None] * means, 0).reshape(response.shape)

        return x[0], jnp.where(jnp.isnan(x[1]), map_rows(fill, (*x, q), self.width(x, q.shape[1])), x[1])

    def blank(self, x: Pair, weights: Array, k: int, key: Array) -> LineParams:
        lines = self.blank_lines(*x, weights, k)
        return RegressionParams.like(lines) if x[1].ndim == 1 else lines

    def seed_rows(self, x: Pair) -> int:
        return sum(_sizes(x)) + 1

    def min_rows(self, x: Pair) -> int:
        return 2 * sum(_sizes(x)) + 1

    def params(self, values: Values, k: int) -> LineParams:
        arrays, name = self.read_values(values, "scale" if np.ndim(values.get("intercept", 0)) < 2 else "covariance")
        spread = arrays.pop(name)
        line = LinearParams.of(arrays, k, "LinearRegression", () if name == "scale" else spread.shape[-1:])
        if name != "scale":
            return self.lines_of(line.intercept, line.coefficients, spread, name, "full")
        if spread.shape != (k,):
            raise ValueError(f"LinearRegression needs a scale of shape ({k},), but got {spread.shape}.")
        zeros = jnp.zeros_like(line.coefficients)
        return RegressionParams(line.intercept, line.coefficients, jnp.log(spread), Frame.upright(zeros, zeros))


def _sizes(x: Pair) -> tuple[int, int]:
    """The numbers of covariates and of responses."""
    return x[0].shape[1], x[1].shape[1] if x[1].ndim == 2 else 1
