"""Gradient M-steps for a model without components (Lange, 1995)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.blocks import deal
from jaxem.core.control import compiled
from jaxem.core.model import Model, Statistics, Update
from jaxem.core.pytree import Tree, epsilon, static

_SLOWNESS = 100  # an optimizer's path does not show the rate of EM, so a slow one is assumed


class PlainGradient(Algorithm):
    """What `Gradient` does where nothing is known of the parameters' units: the optimizer sees them as they are.

    A step is an E-step and `steps` unchecked updates on `Model.m_step_objective`, on all the data or on each
    minibatch of an epoch. The run ends when F has stopped falling.
    """

    optimizer: Any = static()
    steps: int = static(default=1)
    batch_size: int | None = static(default=None)

    monotone = False
    streams = False

    def init(self, model: Model, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        if self.batch_size is not None and not model.has_rows:
            raise ValueError("batch_size needs a model with rows. Write it with CustomModel.per_row.")
        state = State.before(model, params, rows)
        # Under x64 a schedule or a line search may promote the optimizer's state, and a loop must keep its types.
        opt_state = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self.optimizer.init(state.params)
        )
        return state.replace(memory=(opt_state, jnp.int32(0)))

    @compiled()
    def step(self, model: Model, state: State, rows: Any) -> State:
        optimizer, (opt_state, turn) = optax.with_extra_args_support(self.optimizer), state.memory

        def descend(carry: tuple[Tree, Tree], batch: Any) -> tuple[tuple[Tree, Tree], Array]:
            own = model.m_step_objective(carry[0], batch, rows.total)

            def objective(params: Tree) -> Array:
                return own(model.constrain(params))

            def update(old: tuple[Tree, Tree], _: None) -> tuple[tuple[Tree, Tree], Array]:
                params, opt_state = old
                value, grad = jax.value_and_grad(objective)(params)
                change, opt_state = optimizer.update(
                    grad, opt_state, params, value=value, grad=grad, value_fn=objective
                )
                new = optax.apply_updates(params, change), opt_state
                return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), new, old), value

            carry, values = lax.scan(update, carry, length=self.steps)
            return carry, values[0]

        if self.batch_size is None:
            (params, opt_state), energy = descend((state.params, opt_state), rows)
        else:
            batches = deal(model, rows, -(-rows.size // self.batch_size), turn)
            (params, opt_state), _ = lax.scan(descend, (state.params, opt_state), batches)
            energy = model.m_step_objective(state.params, rows, rows.total)(state.params)

        noise = 4 * epsilon(energy) * (jnp.abs(energy) + 1)
        update = Update.of(model.constrain(params), Statistics(jnp.ones_like(energy), -energy, noise))
        new = state.after(update, passes=self.steps + (self.batch_size is not None))
        # With momentum F stands still at each turn, so two small changes in a row are needed.
        remaining = jnp.maximum(new.remaining, _SLOWNESS * jnp.maximum(new.gain, state.gain))
        return new.replace(remaining=remaining, memory=(opt_state, turn + 1))
