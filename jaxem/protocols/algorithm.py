"""The protocol of an algorithm."""

import abc
import inspect
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics.control import in_own_settings
from jaxem.numerics.pytree import Node, Tree, cast, subtract
from jaxem.protocols.model import Model, Prepared, Update


class State(Node):
    """Where a run stands after a step.

    Attributes:
        params: The current parameters.
        energy: F after the E-step that opened the last step; infinite before the first.
        noise: The size of the rounding error of `energy`.
        remaining: The algorithm's estimate of the fall in F still to come.
        gain: The fall in F from one step of plain EM. Where `noise` hides it, it may be estimated: see `resolve`.
        passes: Passes over the data so far.
        shares: (k,) each component's share of the weight.
        floored: (k,) the number of directions in which each component rests on a floor.
        memory: Whatever else the algorithm's next step needs.
        stalled: The step went nowhere though F could fall, so standing still is no sign of convergence.
    """

    params: Tree
    energy: Array
    noise: Array
    remaining: Array
    gain: Array
    passes: Array
    shares: Array
    floored: Array
    memory: Tree = None
    stalled: Any = False

    @classmethod
    def before(cls, model: Model, params: Tree, rows: Prepared, memory: Tree = None) -> "State":
        """The state before the first step."""
        dtype, k = rows.total.dtype, model.num_components
        params = model.constrain(cast(params, dtype))
        unknown, zero = jnp.full((), jnp.inf, dtype), jnp.zeros((), dtype)
        shares = model.first_shares(params, dtype)
        return cls(params, unknown, zero, unknown, unknown, zero, shares, jnp.zeros(k, jnp.int32), memory)

    def after(self, update: Update, gain: Array | None = None, passes: Any = 1) -> "State":
        """The state after a step that ended in `update`.

        `remaining` assumes that the gains go on shrinking by the ratio of the last two, and is infinite if they did
        not shrink. `gain` defaults to the size of the change in F, and `passes` is how many this step made.
        `memory` is kept as it was: set it with `.replace(memory=...)`.
        """
        gain = jnp.abs(self.energy - update.energy) if gain is None else gain
        ratio = gain / self.gain
        shrinking = jnp.isfinite(self.gain) & (ratio < 1)
        remaining = jnp.where(gain == 0, 0, jnp.where(shrinking, gain / (1 - ratio), jnp.inf))
        return self.replace(
            params=update.params,
            energy=update.energy,
            noise=update.rounding_error,
            remaining=remaining,
            gain=gain,
            passes=self.passes + passes,
            shares=update.shares,
            floored=update.floored,
        )


class Algorithm(Node, abc.ABC):
    """An `init` and a `step`, on rows from `jaxem.prepare`. The driver owns the loop and the stopping."""

    monotone: ClassVar[bool] = True
    """Whether a rise in F is a failure."""

    tight: ClassVar[bool] = True
    """Whether `State.energy` is the objective itself, and not a looser bound on it."""

    draws: ClassVar[bool] = False
    """Whether `init` needs a key."""

    whole_passes: ClassVar[bool] = False
    """Whether a step is the same after rows of weight 0 are appended, so that `fit` may pad to reuse compiled code."""

    streams: ClassVar[bool] = True
    """Whether `step` only hands `rows` on to the model's methods, so that `fit_stream` can put a stream there."""

    max_steps: ClassVar[int] = 10_000
    """The default of `fit`'s `max_steps`."""

    def __init_subclass__(cls) -> None:
        """Make a subclass's `init` and `step` use full-precision matrix products, unlike the GPU and TPU default."""
        super().__init_subclass__()
        for name in ("init", "step"):
            if inspect.isfunction(method := vars(cls).get(name)):  # one that is `compiled` has them already
                setattr(cls, name, in_own_settings(method))

    @property
    def minibatch(self) -> int | None:
        """The batch size, if `fit_stream` should feed the algorithm minibatches as it does `Online`; else None."""
        return None

    def init(self, model: Model, params: Tree, rows: Prepared, *, key: Array | None = None) -> State:
        """The state before the first step. An override must accept `key` too, whether or not it `draws`."""
        return State.before(model, params, rows)

    @abc.abstractmethod
    def step(self, model: Model, state: State, rows: Prepared) -> State:
        """The next state. It runs in a `lax.while_loop`, so it must keep the state's structure, shapes and dtypes."""

    def last_energy(self, model: Model, state: State) -> Array | None:
        """F after an E-step at `state.params`, if the last step found it. That saves a pass. NaN or None if not."""
        return None

    def fixed_point(self, model: Model, params: Tree, rows: Prepared) -> Tree:
        """The map that leaves a converged run's parameters where they are. Implicit derivatives differentiate it.

        A `tight` algorithm ends at the maxima of plain EM. For any other, the default is its own first step.
        """
        if self.tight:
            return model.update(params, rows).params
        return self._first_step(model, params, rows).params

    def objective(self, model: Model, params: Tree, rows: Prepared) -> Array:
        """A function of `params` that has its maximum where a run converges, per unit weight.

        If the model's M-step is not exact, implicit derivatives use its gradient in place of `fixed_point`.
        """
        if self.tight:
            return (model.log_likelihood(params, rows) + model.log_prior(params)) / rows.total
        return -self._first_step(model, params, rows).energy

    def _first_step(self, model: Model, params: Tree, rows: Prepared) -> State:
        return self.step(model, self.init(model, params, rows, key=jax.random.key(0) if self.draws else None), rows)


def resolve(fall: Array, squared_length: Array, noise: Array) -> Array:
    """The fall in F from an EM step: as measured, or where rounding hides it, from the step's length.

    Near a maximum a slow step of length r, in the metric of the complete data, lowers F by r².
    """
    return jnp.where(jnp.abs(fall) > 16 * noise, jnp.abs(fall), jnp.minimum(squared_length, 16 * noise))


def after_em_steps(
    model: Model, state: State, update: Update, rows: Prepared | None, steps: Any = 1, passes: Any = 1
) -> State:
    """The state after a step that ended in `update` and went about as far as `steps` plain ones.

    `rows` may be None for a model whose M-step is exact.
    """
    length = model.ruler(state.params, rows)(subtract(update.params, state.params), update.shares)
    gain = resolve((state.energy - update.energy) / steps, length / steps**2, update.rounding_error / steps)
    new = state.after(update, gain, passes)
    # The directions that converge quickly dominate the early gains, so the ratio seen so far underestimates what
    # remains. The factors are margins against stopping early.
    return new.replace(remaining=jnp.maximum(4 * steps * new.remaining, 100 * new.gain))
