"""Plain EM (Dempster, Laird and Rubin, 1977)."""

from typing import Any

import jax.numpy as jnp

from jaxem.algorithms.base import Algorithm, State, resolve
from jaxem.core.model import Model
from jaxem.core.pytree import subtract


class EM(Algorithm):
    """A full E-step and a full M-step, in one pass over the data."""

    def step(self, model: Model, state: State, rows: Any) -> State:
        update = model.update(state.params, rows)
        length = model.squared_length(state.params, subtract(update.params, state.params), update.shares)
        new = state.after(update, resolve(state.energy - update.energy, length, update.noise))
        # Fast modes die first and hide the slow ones, so the rate seen so far is too hopeful.
        return new.replace(remaining=jnp.maximum(4 * new.remaining, 100 * new.gain))
