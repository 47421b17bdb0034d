"""How much is left of a run that converges at a steady rate."""

from typing import Any

import jax.numpy as jnp

from jaxem.algorithms.base import State, resolve
from jaxem.core.model import Model, Update
from jaxem.core.pytree import subtract


def after_em_steps(model: Model, state: State, update: Update, rows: Any, steps: Any = 1, passes: Any = 1) -> State:
    """The state after a step that ended in `update` and went about as far as `steps` plain ones.

    `rows` may be None for a model whose M-step is exact.
    """
    length = model.ruler(state.params, rows)(subtract(update.params, state.params), update.shares)
    gain = resolve((state.energy - update.energy) / steps, length / steps**2, update.noise / steps)
    new = state.after(update, gain, passes)
    # Fast modes die first and hide the slow ones, so the rate seen so far is too hopeful.
    return new.replace(remaining=jnp.maximum(4 * steps * new.remaining, 100 * new.gain))
