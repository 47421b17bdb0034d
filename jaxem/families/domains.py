"""The ranges of values, and the maps from them to unconstrained leaves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.control import is_concrete

LEAST = 1e-12
"""Stands for a probability or a rate of 0, whose log would not be finite."""


class Domain(NamedTuple):
    words: str
    holds: Callable[[np.ndarray], np.ndarray]
    to_leaf: Callable[[Array], Array]

    def check(self, name: str, value: Any) -> None:
        """Raise `ValueError` for concrete entries out of range. NaN passes: it marks a free entry."""
        if is_concrete(value):
            value = np.asarray(value)
            if (bad := ~(np.isnan(value) | (np.isfinite(value) & self.holds(value)))).any():
                raise ValueError(f"{name} must be {self.words}, but holds {value[bad][0]}.")


def finite_log(value: Array) -> Array:
    return jnp.log(jnp.where(value == 0, LEAST, value))


def log_shares(counts: Array, total: Array) -> Array:
    """The logs of counts over their total, held at the floor."""
    return jnp.log(jnp.maximum(counts / jnp.where(total > 0, total, 1), LEAST))


def lifted(log_values: Array) -> Array:
    """Logs of probabilities or rates, raised to a twentieth of the components' mean, or of 1 if that is less."""
    log_mean = jax.nn.logsumexp(log_values, 0, keepdims=True) - math.log(len(log_values))
    return jnp.maximum(log_values, jnp.minimum(log_mean, 0) - math.log(20))


REAL = Domain("finite", np.isfinite, lambda value: value)
POSITIVE = Domain("positive and finite", lambda value: value > 0, jnp.log)
NON_NEGATIVE = Domain("at least 0 and finite", lambda value: value >= 0, finite_log)
PROBABILITY = Domain("from 0 to 1", lambda p: (p >= 0) & (p <= 1), lambda p: finite_log(p) - finite_log(1 - p))
