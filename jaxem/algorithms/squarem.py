"""Squared extrapolation (Varadhan and Roland, 2008)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.numerics.control import any_lane, compiled
from jaxem.numerics.pytree import Node, Tree, subtract, tree_where
from jaxem.protocols.algorithm import Algorithm, State, resolve
from jaxem.protocols.model import Model, Prepared, Update


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        ahead: The EM step from the current parameters, which checking them has already paid for.
        cap: The longest extrapolation allowed.
        slowness: The longest one lately called for, which estimates 1 / (1 − the slowest rate of EM).
    """

    ahead: Update
    cap: Array
    slowness: Array


class Squarem(Algorithm):
    """Extrapolate along two EM steps, steady the result with a third, and keep it only if F is no higher.

    With r the first step and v the second minus the first, the proposal is θ + 2αr + α²v for α = |r| / |v|.
    Lengths are in the model's own metric, so units do not matter. A step takes three passes.
    """

    max_steps = 3000
    whole_passes = True

    def init(self, model: Model, params: Tree, rows: Prepared, *, key: Array | None = None) -> State:
        state = State.before(model, params, rows)
        unknown = Update(params, state.energy, state.noise, state.shares, state.floored, jnp.array(False))
        one = jnp.ones_like(state.energy)
        return state.replace(memory=_Memory(unknown, 4 * one, one))

    @compiled()
    def step(self, model: Model, state: State, rows: Prepared) -> State:
        start, memory = state.params, state.memory
        fresh, length_of = state.passes == 0, model.ruler(start, rows)

        # One loop makes all the passes, so that the pass is compiled once.
        def visit(phase: Array, carry: Any) -> Any:
            point, first, second, _, alpha, length, _ = carry
            update = model.update(point, rows)
            first = tree_where((phase == 0) & fresh, update, first)
            second = tree_where(phase == 1, update, second)
            r = subtract(first.params, start)
            v = subtract(subtract(second.params, first.params), r)
            both = jax.tree.map(lambda *parts: jnp.stack(parts), r, v)
            length, bend = jax.vmap(lambda change: length_of(change, first.shares))(both)
            alpha = lax.stop_gradient(jnp.sqrt(jnp.where(bend > 0, length / bend, 1)))
            a = jnp.clip(alpha, 1, memory.cap)
            leap = jax.tree.map(lambda p, r, v: p + 2 * a * r + a * a * v, start, r, v)
            following = tree_where(phase == 0, first.params, tree_where(phase == 1, leap, update.params))
            return following, first, second, update, alpha, length, point

        point = tree_where(fresh, start, memory.ahead.params)
        carry = (point, memory.ahead, memory.ahead, memory.ahead, memory.cap, memory.cap, point)
        primes = any_lane(fresh)
        carry = lax.fori_loop(0, 4, lambda i, c: lax.cond((i > 0) | primes, visit, lambda _, c: c, i, c), carry)
        _, first, second, last, alpha, length, landed = carry

        accepted = last.energy <= second.energy + second.rounding_error / 2
        ahead = tree_where(accepted, last, second)
        used = jnp.clip(alpha, 1, memory.cap)
        cap = jnp.where(accepted, jnp.where(alpha >= memory.cap, 4, 1) * memory.cap, jnp.maximum(used / 4, 1))
        slowness = jnp.maximum(alpha, 0.8 * memory.slowness)
        gain = resolve(first.energy - second.energy, length, first.rounding_error)
        fall = first.energy - ahead.energy - 2 * first.rounding_error
        new = state.after(first, gain, passes=jnp.where(fresh, 4, 3))
        return new.replace(
            params=tree_where(accepted, landed, first.params),
            remaining=jnp.maximum(gain * slowness, fall),
            shares=ahead.shares,
            floored=ahead.floored,
            memory=_Memory(ahead, cap, slowness),
        )
