"""What families share that model a response given covariates."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.numerics.checks import Faults, any_in_row, as_matrix
from jaxem.numerics.design import Linear
from jaxem.numerics.pytree import Tree
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Family

Pair = tuple[Array, Array]


class Regression(Family, Linear):
    """Observations are `(covariates, response)`, (n, p) and (n,). `missing=True` lets a response be NaN.

    The parameters have `intercept` (k, ...) and `coefficients` (k, ..., p).
    """

    several_responses: ClassVar[bool] = False
    """Whether the response may also be (n, r). One column is always read as (n,)."""

    def observe(self, x: Tree, dtype: Any) -> Pair:
        name = type(self).__name__
        if not isinstance(x, tuple) or len(x) != 2:
            raise ValueError(f"{name} needs a tuple (covariates, response), of shapes (n, p) and (n,).")
        covariates, response = (as_matrix(part, dtype, name) for part in x)
        if response.shape[1] == 1:
            return covariates, response[:, 0]
        if not self.several_responses:
            raise ValueError(f"{name} needs a response of shape (n,), but got {response.shape}.")
        return covariates, response

    def faults(self, x: Pair) -> Faults:
        unknown = any_in_row(jnp.isnan, x[0])
        return {"has a covariate that is NaN. Only a response may be missing": unknown, **super().faults(x)}

    def covariates(self, x: Pair) -> np.ndarray:
        covariates = np.asarray(x[0])
        # A batch of sequences has two leading axes, so (n, t) beside a response of that shape is one column.
        one_column = covariates.ndim == 1 or (covariates.ndim == 2 and covariates.shape == np.shape(x[1]))
        return covariates.reshape(-1, 1 if one_column else covariates.shape[-1])

    def given(self, x: Pair) -> Array:
        return x[0]

    def response_marginals(self, params: Tree, predictors: Array) -> Marginals:
        """Those of the response, from each component's intercept + coefficients · covariates."""
        raise NotImplementedError

    def marginals(self, params: Tree, given: Tree) -> Marginals:
        k = len(params.intercept)
        rows = None if given is None else jnp.tile(given.reshape(1, -1), (k, 1))
        covariates, predictors = self.given_predictors(params, jnp.arange(k), rows)
        law = self.response_marginals(params, predictors)
        return law.replace(observation=lambda response: (covariates[0], response), outcome=lambda rows: rows[1])

    def given_predictors(self, params: Tree, z: Array, given: Tree) -> Pair:
        """The covariates that `sample` was given, and each row's intercept + coefficients · covariates."""
        shape = (len(z), params.coefficients.shape[-1])
        if given is None or (covariates := as_matrix(given, params.intercept.dtype, "given")).shape != shape:
            raise ValueError(f"{type(self).__name__} needs covariates as given=: {shape[1]} for each draw.")
        spread = jnp.expand_dims(covariates, range(1, params.intercept.ndim))
        return covariates, params.intercept[z] + jnp.sum(params.coefficients[z] * spread, -1)
