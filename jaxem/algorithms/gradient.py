"""Generalised EM with an optax optimizer for its M-step (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.blocks import deal
from jaxem.core.control import compiled
from jaxem.core.descent import Point
from jaxem.core.options import positive_integer
from jaxem.core.pytree import Node, Tree, epsilon, select, static, subtract, zeros_like
from jaxem.core.rows import Rows
from jaxem.partial import Descent, Landscape, learns_curvature
from jaxem.steps import require_components

_SLOWNESS = 300  # an optimizer's path does not show the rate of EM, so a slow one is assumed


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        position: Where the optimizer believes itself to be.
        centred: The model with the bases of its regressions, found once.
        count: Steps so far.
    """

    opt_state: Tree
    position: Tree
    centred: Any
    count: Array


class Gradient(Descent, Algorithm):
    """Exact mixing weights, then `steps` steps of any optax optimizer on the rest, each after an E-step.

    As in `partial_m_step`, a step that would raise F is shortened, and units do not matter. Convergence is judged by
    what a full M-step would still gain, so an optimizer that stalls ends in `MAX_STEPS`.

    Attributes:
        batch_size: Makes a step one shuffled epoch, with `steps` unchecked updates on each batch of this many rows
            from each shard. The run ends when F has stopped falling.
    """

    batch_size: int | None = static(default=None)

    monotone = False  # minibatches and weight decay may raise F

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            self._set(batch_size=positive_integer(self.batch_size, "batch_size"))

    def init(self, model: Any, params: Any, rows: Any, *, key: Array | None = None) -> State:
        require_components(model, "Gradient")
        state = State.before(model, params, rows)
        origin = zeros_like(state.params)
        memory = _Memory(self.optimizer.init(origin), origin, model.centred(rows), jnp.int32(0))
        return state.replace(memory=memory, stalled=jnp.array(False))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        memory, minibatches = state.memory, self.batch_size is not None
        # Weights that moved behind its back would spoil the curvature that L-BFGS learns.
        solves_weights = not (minibatches or learns_curvature(memory.opt_state))
        land = Landscape.around(memory.centred, state.params, rows, minibatches, solves_weights)
        opt_state = self.shifted(memory.opt_state, subtract(land.position, memory.position))
        if minibatches:
            step, opt_state, passes = self._epoch(land, rows, opt_state, memory.count)
            params = model.constrain(land.place(step))
            new = state.after(land.full.replace(params=params), passes=passes)
        else:
            step, gradient, opt_state = self.descend(land, rows, None, opt_state)
            decays = not learns_curvature(opt_state) and jnp.any(self.pull(land.position, opt_state) != 0)
            new = _judged(state, land, rows, step, gradient, decays, passes=2 + self.steps)
        position = jax.tree.map(jnp.add, land.position, step)
        return new.replace(memory=_Memory(opt_state, position, memory.centred, memory.count + 1))

    def _epoch(self, land: Landscape, rows: Rows, opt_state: Tree, turn: Array) -> tuple[Tree, Tree, int]:
        """The step that an epoch makes, the optimizer's state, and the passes that it took."""
        origin = land.position
        zeros, unravel = ravel_pytree(zeros_like(origin))

        def visit(carry: tuple[Array, Tree], batch: Rows) -> tuple[tuple[Array, Tree], None]:
            def objective(step: Tree) -> tuple[Array, Tree]:
                return land.slope(step, batch, None, rows.total)

            def advance(_: Array, carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
                value, gradient = objective(unravel(carry[0]))
                update, new = self.update(
                    objective, origin, Point(carry[0], value, ravel_pytree(gradient)[0]), carry[1]
                )
                return carry[0] + update, new

            return lax.fori_loop(0, self.steps, advance, carry), None

        batches = deal(land.model, rows, -(-rows.size // (self.batch_size or 1)), turn)
        x, opt_state = lax.scan(visit, (zeros, opt_state), batches)[0]
        return unravel(x), opt_state, 1 + self.steps


def _judged(state: State, land: Landscape, rows: Any, step: Tree, gradient: Tree, decays: Any, passes: int) -> State:
    """The state after a step on all rows, with what a full M-step would have gained."""
    model, chart, start, full = land.model, land.chart, land.params, land.full
    params = model.constrain(land.place(step))
    # A network has no M-step to compare with, so its gradient stands in.
    wanted = chart.merge_plain(gradient, subtract(full.params, start))
    rounding = jax.tree.map(lambda leaf: epsilon(leaf) * jnp.abs(leaf), start)
    changes = jax.tree.map(lambda *parts: jnp.stack(parts), wanted, subtract(params, start), rounding)
    length_of = model.ruler(start, rows, chart)
    gain, moved, blur = jax.vmap(lambda change: length_of(change, full.shares))(changes)
    # The slope vanishes as a probability or rate sinks to 0, so an optimizer would never arrive. There the step
    # is far shorter when measured from its end, and closed forms take over once little is left to gain.
    from_end = model.ruler(chart.merge(full.params, start), rows, chart)(wanted, full.shares)
    sinking = (from_end < 0.75 * gain) & (gain * rows.observations < 1)
    params = select(sinking, chart.merge(full.params, params), params)
    noise = full.noise * rows.total / rows.observations  # a row may be a whole sequence
    # Weight decay leaves the maximum, and comes to rest where F could still fall.
    left = jnp.where(decays, jnp.maximum(gain, moved), gain)
    remaining = jnp.where(left > 4 * (blur + noise**2), _SLOWNESS * left, 0)
    stands = jnp.where(decays, jnp.all(ravel_pytree(step)[0] == 0), moved < 1e-4 * gain)
    stalled = stands & (remaining * rows.observations > 0.003)
    return state.after(full.replace(params=params), gain, passes).replace(remaining=remaining, stalled=stalled)
