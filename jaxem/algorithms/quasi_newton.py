"""Quasi-Newton acceleration of EM (Jamshidian and Jennrich, 1997), in limited memory (Nocedal, 1980)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.secants import Secants
from jaxem.core.control import compiled, when
from jaxem.core.latent import positive_integer
from jaxem.core.model import Model, Update
from jaxem.core.pytree import Node, Tree, select, static


class _Point(Node):
    """Flattened parameters, and what a pass found there.

    Attributes:
        move: The EM step from here.
        gradient: Of F, to first order: minus `move`, in the model's metric.
        length: The squared length of `move`.
    """

    position: Array
    update: Update
    move: Array
    gradient: Array
    length: Array


class _Memory(Node):
    """What one trial leaves to the next.

    Attributes:
        here: The last point accepted.
        trial: The position to try next.
        reach, fraction: How far off that is, and what part of the whole quasi-Newton step.
        promise: The fall in F that the whole step promises, as a multiple of that from a plain step.
        radius: The longest step to be trusted.
        slowness: 1 / (1 − the slowest rate of EM lately met).
        failures: Trials rejected on end.
    """

    here: _Point
    secants: Secants
    trial: Array
    reach: Array
    fraction: Array
    promise: Array
    radius: Array
    slowness: Array
    failures: Array


class QuasiNewton(Algorithm):
    """L-BFGS on F, with the EM step in place of the gradient step. A step usually takes one pass.

    An EM step is minus the gradient of F in the metric of the complete data, so a pass yields F, the gradient and
    a preconditioner at once, and units do not matter. A trial that raises F is shortened, then replaced by the
    plain step, so no step ends with F higher.

    Attributes:
        memory: How many past steps inform the curvature.
    """

    memory: int = static(default=12)

    def __post_init__(self) -> None:
        self._set(memory=positive_integer(self.memory, "memory"))

    def init(self, model: Model, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        state = State.before(model, params, rows)
        unknown = Update(state.params, state.energy, state.noise, state.shares, state.floored, jnp.array(False))
        zeros, one = jnp.zeros_like(ravel_pytree(state.params)[0]), jnp.ones_like(state.energy)
        here = _Point(zeros, unknown, zeros, zeros, state.energy)
        secants = Secants.none(self.memory, zeros)
        return state.replace(memory=_Memory(here, secants, zeros, one, one, one, one, one, jnp.int32(0)))

    @compiled()
    def step(self, model: Model, state: State, rows: Any) -> State:
        start, unflatten = ravel_pytree(state.params)

        def squared_length(at: Array, change: Array, shares: Array) -> Array:
            return model.squared_length(unflatten(at), unflatten(change), shares)

        def visit(position: Array) -> _Point:
            update = model.update(unflatten(position), rows)
            move = ravel_pytree(update.params)[0] - position
            length, slope = jax.value_and_grad(squared_length, 1)(*lax.stop_gradient((position, move, update.shares)))
            return _Point(position, update, move, -slope / 2, length)

        def propose(memory: _Memory) -> _Memory:
            here = memory.here
            step = memory.secants.direction(here.move, here.gradient)
            whole = jnp.sqrt(squared_length(*lax.stop_gradient((here.position, step, here.update.shares))))
            fraction = jnp.where(whole > memory.radius, memory.radius / whole, 1)
            promise = lax.stop_gradient(-(here.gradient @ step) / here.length)
            plain = memory.secants.count == 0
            return memory.replace(
                trial=jnp.where(plain, ravel_pytree(here.update.params)[0], here.position + fraction * step),
                reach=jnp.where(plain, 1, fraction) * whole,
                fraction=jnp.where(plain, 1, fraction),
                promise=jnp.where(promise > 1, promise, 1),
            )

        def attempt(carry: tuple[_Memory, Update, Array, Array]) -> tuple[_Memory, Update, Array, Array]:
            memory, opening, passes, _ = carry
            fresh = passes == 0
            point = visit(jnp.where(fresh, start, memory.trial))
            memory = propose(_judge(memory, point))
            return memory, select(fresh, point.update, opening), passes + 1, fresh | (memory.failures > 0)

        # One loop makes all the passes, so that the pass is compiled once.
        carry = (state.memory, state.memory.here.update, state.passes, jnp.array(True))
        memory, opening, passes, _ = lax.fori_loop(0, 3, lambda _, carry: when(carry[-1], attempt, carry), carry)

        here = memory.here
        fall = opening.energy - here.update.energy
        gain = jnp.minimum(here.length, jnp.maximum(fall, 16 * opening.noise))
        return state.replace(
            params=unflatten(here.position),
            energy=opening.energy,
            noise=opening.noise,
            remaining=jnp.maximum(gain * jnp.maximum(memory.promise, memory.slowness), fall - 2 * opening.noise),
            gain=gain,
            passes=passes,
            shares=here.update.shares,
            floored=here.update.floored,
            memory=memory,
        )


def _judge(memory: _Memory, point: _Point) -> _Memory:
    """Learn from the trial at `point`, and move there if F is no higher."""
    here, secants = memory.here, memory.secants
    step, turn, change = point.position - here.position, point.move - here.move, point.gradient - here.gradient
    slope, curvature = lax.stop_gradient((-(step @ here.gradient), step @ change))

    # Where rounding hides the change in F, the slopes at both ends of the step still show it.
    rise, noise = point.update.energy - here.update.energy, here.update.noise
    lower = (rise < -noise) | ((rise <= noise) & (curvature <= 2 * slope))
    # Only an M-step may lead onto a floor: a leap could land under it.
    allowed = jnp.all(point.update.floored <= here.update.floored) & jnp.isfinite(point.length)
    accepted = (secants.count == 0) | (lower & allowed)
    failures = jnp.where(accepted, 0, memory.failures + 1)

    # Powell's damping: curvature is taken as at least a fifth of what was expected, so on a plateau steps grow.
    expected = memory.fraction * slope
    doubt = jnp.where(curvature < 0.2 * expected, (0.2 * expected - curvature) / (expected - curvature), 0)
    turn = (1 - doubt) * turn - doubt * memory.fraction * here.move
    change = (1 - doubt) * change - doubt * memory.fraction * here.gradient
    curvature = jnp.maximum(curvature, 0.2 * expected)

    # Long EM steps are far from linear in the gradient, and fast enough as they are.
    telling = (here.length < 1) & (point.length < 1) & (expected > 1e-25)
    secants = lax.cond(telling, lambda: secants.add(step, turn, change, curvature), lambda: secants)
    slowness = jnp.where(telling & accepted, memory.reach**2 / curvature, 1)
    return memory.replace(
        here=select(accepted, point, here),
        secants=select(failures < 2, secants, secants.forgotten()),
        radius=jnp.where(accepted, jnp.minimum(jnp.maximum(memory.radius, 2 * memory.reach), 1), 0.3 * memory.reach),
        slowness=jnp.maximum(slowness, 0.9 * memory.slowness),
        failures=failures,
    )
