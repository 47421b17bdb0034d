"""Generalised EM with an optax optimizer for its M-step (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.base import Algorithm, State
from jaxem.core.control import compiled
from jaxem.core.pytree import epsilon, select, subtract, zeros_like
from jaxem.partial import Descent
from jaxem.steps import require_components

_SLOWNESS = 300  # an optimizer's path does not show the rate of EM, so a slow one is assumed


class Gradient(Descent, Algorithm):
    """An E-step, exact mixing weights, then `steps` steps of any optax optimizer on the rest.

    Each step is that of `partial_m_step`, so F never rises and units do not matter. Convergence is judged by
    what a full M-step would still gain, so an optimizer that stalls ends in `MAX_STEPS`.
    """

    def init(self, model: Any, params: Any, rows: Any, *, key: Array | None = None) -> State:
        require_components(model, "Gradient")
        state = State.before(model, params, rows)
        return state.replace(memory=self.optimizer.init(zeros_like(state.params)), stalled=jnp.array(False))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        start = state.params
        params, memory, full, chart = self.descend(model, start, rows, state.memory)
        rounding = jax.tree.map(lambda leaf: epsilon(leaf) * jnp.abs(leaf), start)
        changes = jax.tree.map(
            lambda *parts: jnp.stack(parts), subtract(full.params, start), subtract(params, start), rounding
        )
        length_of = model.ruler(start, rows, chart)
        gain, moved, blur = jax.vmap(lambda change: length_of(change, full.shares))(changes)
        # The slope vanishes as a probability or rate sinks to 0, so an optimizer would never arrive. There the step
        # is far shorter when measured from its end, and closed forms take over once little is left to gain.
        from_end = model.ruler(full.params, rows, chart)(subtract(full.params, start), full.shares)
        sinking = (from_end < 0.75 * gain) & (gain * rows.observations < 1)
        params = select(sinking, chart.merge(full.params, params), params)
        noise = full.noise * rows.total / rows.observations  # a row may be a whole sequence
        remaining = jnp.where(gain > 4 * (blur + noise**2), _SLOWNESS * gain, 0)
        new = state.after(full.replace(params=params), gain, passes=2 + self.steps)
        stalled = (moved < 1e-4 * gain) & (remaining * rows.observations > 0.003)
        return new.replace(remaining=remaining, memory=memory, stalled=stalled)
