"""Linear predictors that Newton's method fits: those of generalised linear models and of a linear gate.

Their statistics are taken about a centre, because float32 cannot hold the raw moments of a column such as a year.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.family import as_floats, check_names
from jaxem.core.linalg import matmul, matvec
from jaxem.core.pytree import Params, cast, float_type


class LinearParams(Params):
    """`intercept` (k,) and `coefficients` (k, p)."""

    intercept: Array
    coefficients: Array

    value_names = ("intercept", "coefficients")

    @classmethod
    def of(cls, values: Any, k: int, owner: str) -> "LinearParams":
        check_names(values, cls.value_names, owner)
        intercept, coefficients = (as_floats(values[name]) for name in cls.value_names)
        if intercept.shape != (k,) or coefficients.ndim != 2 or len(coefficients) != k:
            raise ValueError(
                f"{owner} needs an intercept of shape ({k},) and coefficients of shape ({k}, p), "
                f"but got {intercept.shape} and {coefficients.shape}."
            )
        return cast(cls(intercept, coefficients), float_type(intercept, coefficients))


def predictor(params: LinearParams, x: Array, centre: Array | None) -> Array:
    """(k, t) intercept + coefficients · x, for a (p, t) tile."""
    if centre is None:
        return params.intercept[:, None] + matmul(params.coefficients, x)
    level = params.intercept + matvec(params.coefficients, centre)
    return level[:, None] + matmul(params.coefficients, x - centre[:, None])


def features(x: Array, centre: Array | None) -> Array:
    """(1 + p, t) ones, and the tile about the centre."""
    return jnp.concatenate([jnp.ones_like(x[:1]), x if centre is None else x - centre[:, None]])


def shear_of(centre: Array) -> Array:
    """The N for which (intercept, coefficients) = (I + N) · (predictor at the centre, coefficients)."""
    return jnp.zeros((len(centre) + 1,) * 2, centre.dtype).at[0, 1:].set(-centre)


def steadied(variance: Array, residual: Array) -> Array:
    """Newton's working weights. Where a row is predicted confidently and wrongly, they keep the step bounded."""
    return jnp.maximum(variance, 0.01 * jnp.abs(residual))
