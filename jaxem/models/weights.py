"""Mixing weights that are the same for every row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.control import is_concrete
from jaxem.core.family import Faults, as_floats
from jaxem.core.gate import Gate
from jaxem.core.kernel import Stats
from jaxem.core.pytree import Params, Tree
from jaxem.core.shares import maximize_shares

LEAST_SHARE = 1e-30  # keeps the logit of an empty component finite


class WeightParams(Params):
    logits: Array

    value_names = ("weights",)

    @property
    def weights(self) -> Array:
        return jax.nn.softmax(self.logits)


def logits_of(shares: Array) -> Array:
    return jnp.log(jnp.maximum(shares, LEAST_SHARE))


class ConstantGate(Gate):
    """The default gate, which reads nothing. Its parameters may have leading axes, as a `GroupGate`'s do."""

    exact = True

    def log_weights(self, params: WeightParams, inputs: Tree) -> Array:
        return self.normalize(params.logits)[:, None]

    def log_shares(self, params: WeightParams, m: int) -> Array:
        return self.normalize(params.logits)

    def sums(self, params: WeightParams, inputs: Tree, q: Array) -> Stats:
        return {}

    def maximize(self, about: WeightParams, stats: Stats) -> WeightParams:
        count = stats["count"]
        count = count if self.prior is None else count + self.prior.counts(count)
        free = self._is_included() if self.fixed is None else self._is_included() & jnp.isnan(self.fixed)
        return about.replace(logits=maximize_shares(about.logits, count, free, LEAST_SHARE))

    def log_prior(self, params: WeightParams) -> Array | float:
        if self.prior is None:
            return 0.0
        included = jnp.broadcast_to(self._is_included(), params.logits.shape)
        return self.prior.log_prob(self.normalize(params.logits, -1), included).sum()

    def _is_included(self) -> Any:
        return True if self.included is None else self.included

    def width(self, inputs: Tree, m: int) -> int:
        return 0

    def observe(self, inputs: Tree, dtype: Any) -> Tree:
        if inputs is not None:
            raise ValueError("The data have gate inputs, but the mixture has no gate. Give it gate=jaxem.LinearGate().")
        return None

    def faults(self, inputs: Tree) -> Faults:
        return {}

    def blank(self, inputs: Tree, m: int, dtype: Any, key: Array) -> WeightParams:
        return WeightParams(jnp.zeros(m, dtype))

    def params(self, values: Any, m: int) -> WeightParams:
        return WeightParams(checked_logits(values, (m,)))

    def values(self, params: WeightParams) -> Any:
        return params.weights

    def constrain(self, params: WeightParams) -> WeightParams:
        """The free weights share what the fixed ones leave."""
        if self.fixed is None:
            return params
        free = jnp.isnan(self.fixed)
        held = jnp.where(free, 0, self.fixed).astype(params.logits.dtype)
        among_free = jax.nn.log_softmax(jnp.where(free & self._is_included(), params.logits, -1e4))
        return params.replace(logits=jnp.where(free, logits_of(1 - held.sum()) + among_free, logits_of(held)))

    def num_params(self, params: WeightParams) -> Array | int:
        free = jnp.ones(params.logits.shape, bool) if self.fixed is None else jnp.isnan(self.fixed)
        return jnp.maximum(jnp.sum(free & jnp.broadcast_to(self._is_included(), free.shape), -1) - 1, 0).sum()

    def take(self, params: WeightParams, index: Array) -> WeightParams:
        return params.replace(logits=params.logits[..., index])

    def squared_length(self, about: WeightParams, change: WeightParams, shares: Array) -> Array:
        return jnp.sum(shares * change.logits**2)


def checked_logits(weights: Any, shape: tuple[int, ...]) -> Array:
    """The logits of a user's weights, which are scaled to sum to 1 along the last axis."""
    weights = as_floats(weights)
    if weights.shape != shape:
        raise ValueError(f"weights must have shape {shape}, but have shape {weights.shape}.")
    if is_concrete(weights):
        known = np.asarray(weights)
        if not (np.all(np.isfinite(known) & (known >= 0)) and np.all(known.sum(-1) > 0)):
            raise ValueError(f"weights must be at least 0 and have a positive sum, but are {weights}.")
    return logits_of(weights / weights.sum(-1, keepdims=True))


def checked_fixed(weights: Any, m: int) -> Array:
    """(m,) weights to hold, with NaN for those that stay free."""
    weights = as_floats(weights)
    if weights.shape not in ((), (m,)):
        raise ValueError(f"The fixed weights must have shape ({m},), but have shape {weights.shape}.")
    if is_concrete(weights):
        known = np.broadcast_to(np.asarray(weights, float), m)
        left = 1 - np.nansum(known)
        if np.any(known < 0) or not (left > 0 if np.isnan(known).any() else abs(left) < 1e-4):
            raise ValueError(
                f"The fixed weights must be at least 0 and sum to 1, or to less if some are NaN, but are {weights}."
            )
    return jnp.broadcast_to(weights, m)
