"""Telling weights that count observations from weights on some other scale.

The criteria, the observed information and the usual bootstrap need the number of observations, and read it from the
weights: weight 3 is the row three times. Weights that were scaled to sum to 1 have lost that number.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.data.arrays import Data, as_arrays
from jaxem.entry import is_false
from jaxem.numerics.control import compiled

# Σw² / Σw is the weight of the row that a typical observation lies in. It is at least 1 for counts, however many
# empty bins a histogram has, and for weights of mean 1. It is about 2/3 for responsibilities that are evenly spread.
_LEAST_TYPICAL = 0.45
_LEAST_TOTAL = 1.5


@compiled()
def are_frequencies(weights: Array) -> Array:
    """Whether the weights can be counts, whole or expected. Invalid ones pass, so that their own error names them."""
    weights = weights.astype(float)
    total = weights.sum()
    scaled = (jnp.sum(weights * (weights / total)) < _LEAST_TYPICAL) | ((total < _LEAST_TOTAL) & (weights.max() < 1))
    return ~(scaled & (total > 0) & (weights.min() >= 0))


def require_frequencies(data: Any, user: str, advice: str = "") -> None:
    """Raise `ValueError` for concrete weights that cannot be counts. For traced ones, give NaN by `are_frequencies`."""
    if not isinstance(data, Data) or (weights := data.weights) is None:
        return
    if (weights := as_arrays(weights, "weights")).size and is_false(are_frequencies(weights)):
        raise ValueError(
            f"{user} reads weights as frequencies, so that weight 3 is the row three times, but these weights sum to "
            f"{float(weights.sum()):.3g} over {int((weights > 0).sum())} rows. Scale them to sum to the number of "
            f"observations{advice}."
        )
