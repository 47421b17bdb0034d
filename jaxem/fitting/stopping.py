"""When a run has converged."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.numerics.pytree import Node, epsilon, subtract
from jaxem.protocols.algorithm import State
from jaxem.protocols.model import Model, Prepared

Rule = str | Callable[[State, State], Array]
RULES = ("gain", "energy", "params", "weights")
_SMALL_MODEL = 400  # parameters


def default_tolerance(rows: Prepared, num_params: Any = 0) -> Array:
    """A few thousandths of a nat in all, so that about 0.01 is left when the estimate is too hopeful.

    The maximum of p parameters varies by √(p / 2) nats from one sample to the next, so a large model stops sooner.
    """
    size = jnp.asarray(num_params, rows.total.dtype)
    nats = jnp.maximum(jnp.minimum(0.003 * (size / _SMALL_MODEL) ** 2, jnp.sqrt(size) / 4), 0.003)
    return jnp.maximum(nats / rows.effective_size, epsilon(rows.total) ** 1.5)


def measure(rule: Rule, model: Model, rows: Prepared, old: State, new: State) -> Array:
    """The quantity that the rule holds against `tol`."""
    if callable(rule):
        value = jnp.asarray(rule(old, new))
        return jnp.where(value, 0, jnp.inf) if value.dtype == bool else value
    if rule == "gain":
        return new.remaining
    if rule == "energy":
        return jnp.abs(old.energy - new.energy)
    if rule == "params":
        return jnp.sqrt(model.ruler(old.params, rows)(subtract(new.params, old.params), new.shares))
    if not model.num_components:
        raise ValueError(f'stop="weights" needs a model with components, not a {type(model).__name__}.')
    before, after = (-jnp.sum(s.shares * jnp.log(jnp.maximum(s.shares, 1e-30))) for s in (old, new))
    return jnp.where(jnp.isfinite(old.energy), jnp.abs(after - before), jnp.inf)


class Progress(Node):
    """What the stopping rules remember.

    Attributes:
        streak: For how many steps on end the measure has been under `tol`.
        energy: F when it last fell by more than its rounding error.
        least, most: The range of the gains since then.
        idle: Steps since F fell or a gain left that range. Only rounding keeps a run idle for long.
    """

    streak: Array
    energy: Array
    least: Array
    most: Array
    idle: Array

    @classmethod
    def before(cls, state: State) -> "Progress":
        return cls(jnp.int32(0), state.energy, state.energy, state.energy, jnp.int32(0))

    def after(self, state: State, under_tol: Array, may_swing: bool) -> "Progress":
        """With `may_swing`, a change of F beyond rounding is an oscillation, and shows that the run is not idle."""
        fell = (state.energy < self.energy - 2 * state.noise) | jnp.isinf(state.gain)  # or it is too soon to judge
        moved = fell | state.stalled | (state.gain < self.least) | (state.gain > self.most)
        moved |= may_swing and state.gain > 64 * state.noise
        return Progress(
            streak=jnp.where(under_tol & ~jnp.asarray(state.stalled), self.streak + 1, 0),
            energy=jnp.where(fell, state.energy, self.energy),
            least=jnp.where(fell, state.gain, jnp.minimum(self.least, state.gain)),
            most=jnp.where(fell, state.gain, jnp.maximum(self.most, state.gain)),
            idle=jnp.where(moved, 0, self.idle + 1),
        )

    def is_done(self, rule: Rule, steps: Array) -> Array:
        if rule != "gain":
            return self.streak >= 1
        # One low estimate can be chance, so two are needed. A run that stays idle has reached the precision of its
        # floats.
        return (self.streak >= 2) | (self.idle >= 8 + steps // 8)
