"""Generalised EM with an optax optimizer for its M-step (Neal and Hinton, 1998)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.algorithms.blocks import deal
from jaxem.algorithms.partial import Descent, Landscape, Objective, has_line_search, learns_curvature
from jaxem.data.rows import Rows
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import compiled
from jaxem.numerics.lbfgs import Point
from jaxem.numerics.pytree import Node, Tree, epsilon, static, subtract, tree_where, zeros_like
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Model, Prepared, Statistics, Update

_SLOWNESS = 300  # an optimizer's path does not show the rate of EM, so a slow one is assumed


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        position: Where the optimizer believes itself to be.
        centred: The model with the bases of its regressions, found once; None if it has no components.
        count: Steps so far.
        trend: (2,) running means of the fall in F over an epoch, and of its size.
    """

    opt_state: Tree
    position: Tree
    centred: Any
    count: Array
    trend: Array


class Gradient(Descent, Algorithm):
    """Exact mixing weights, then `steps` steps of any optax optimizer on the rest, each after an E-step.

    As in `partial_m_step`, a step that would raise F is shortened, and units do not matter. Convergence is judged by
    what a full M-step would still gain, so an optimizer that stalls ends in `MAX_STEPS`. For a model without
    components, the optimizer sees the parameters as they are, and its steps are not checked.

    Attributes:
        batch_size: Makes a step one shuffled epoch, with `steps` unchecked updates on each batch of this many rows
            from each shard. The run ends when F has stopped falling.
    """

    batch_size: int | None = static(default=None)

    monotone = False  # minibatches and weight decay may raise F
    fluctuates = True
    streams = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            self._set(batch_size=positive_integer(self.batch_size, "batch_size"))

    def init(self, model: Any, params: Any, rows: Any, *, key: Array | None = None) -> State:
        if self.batch_size is not None and not model.has_rows:
            raise ValueError("batch_size needs a model with rows. Write it with CustomModel.per_row.")
        state = State.before(model, params, rows)
        centred = model.centred(rows) if isinstance(model, ComponentModel) else None
        position = state.params if centred is None else zeros_like(state.params)
        opt_state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self.optimizer.init(position))
        memory = _Memory(opt_state, position, centred, jnp.int32(0), jnp.zeros(2, state.energy.dtype))
        return state.replace(memory=memory, stalled=jnp.array(False))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        memory, minibatches = state.memory, self.batch_size is not None
        if memory.centred is None:
            return self._step_without_components(model, state, rows)
        # Weights that moved behind its back would spoil the curvature that L-BFGS learns.
        solves_weights = not (minibatches or learns_curvature(memory.opt_state))
        land = Landscape.around(memory.centred, state.params, rows, minibatches, solves_weights)
        opt_state = self.shifted(memory.opt_state, subtract(land.position, memory.position))

        def objective_on(batch: Rows, _: Tree) -> Objective:
            return lambda step: land.slope(step, batch, None, rows.total)

        if minibatches or has_line_search(opt_state):  # which checks its own steps
            step, opt_state, (_, gradient) = self._epoch(
                model, rows, objective_on, land.position, opt_state, memory.count
            )
        else:
            step, gradient, opt_state = self.descend(land, rows, None, opt_state, finely=True)
        if minibatches:
            new = _with_trend(state, state.after(land.full.replace(params=land.arrive(step)), passes=1 + self.steps))
        else:
            decays = not learns_curvature(opt_state) and jnp.any(self.pull(land.position, opt_state) != 0)
            new = _judged(state, land, rows, step, gradient, decays, passes=2 + self.steps)
        position, count = _add(land.position, step), memory.count + 1
        return new.replace(memory=new.memory.replace(opt_state=opt_state, position=position, count=count))

    def _step_without_components(self, model: Model, state: State, rows: Prepared) -> State:
        """Nothing is known of the parameters' units, or of what an M-step would gain (Lange, 1995)."""
        start, memory = state.params, state.memory

        def objective_on(batch: Any, step: Tree) -> Objective:
            energy = model.m_step_objective(model.constrain(_add(start, step)), batch, rows.total)
            return jax.value_and_grad(lambda step: energy(model.constrain(_add(start, step))))

        step, opt_state, (energy, _) = self._epoch(model, rows, objective_on, start, memory.opt_state, memory.count)
        if self.batch_size is not None:
            energy = model.m_step_objective(start, rows, rows.total)(start)
        stats = Statistics(jnp.ones_like(energy), -energy, 4 * epsilon(energy) * (jnp.abs(energy) + 1))
        update = Update.of(model.constrain(_add(start, step)), stats).replace(shares=state.shares)
        new = state.after(update, passes=self.steps + (self.batch_size is not None))
        # With momentum F stands still at each turn, so two small changes in a row are needed.
        remaining = jnp.maximum(new.remaining, _SLOWNESS * jnp.maximum(new.gain, state.gain))
        return new.replace(remaining=remaining, memory=memory.replace(opt_state=opt_state, count=memory.count + 1))

    def _epoch(
        self,
        model: Model,
        rows: Any,
        objective_on: Callable[[Any, Tree], Objective],
        origin: Tree,
        opt_state: Tree,
        turn: Array,
    ) -> tuple[Tree, Tree, Tree]:
        """Unchecked updates on each batch; without a batch size, all the rows are one.

        `objective_on` takes a batch and the step so far. Returns the step from `origin`, the optimizer's state, and
        each batch's first value and gradient.
        """
        zeros, unravel = ravel_pytree(zeros_like(origin))

        def visit(carry: tuple[Array, Tree], batch: Any) -> tuple[tuple[Array, Tree], Tree]:
            objective = objective_on(batch, unravel(carry[0]))

            def advance(carry: tuple[Array, Tree], _: None) -> tuple[tuple[Array, Tree], Tree]:
                x, opt_state = carry
                value, gradient = objective(unravel(x))
                update, opt_state = self.update(
                    objective, origin, Point(x, value, ravel_pytree(gradient)[0]), opt_state
                )
                return (x + update, opt_state), (value, gradient)

            carry, values = lax.scan(advance, carry, length=self.steps)
            return carry, jax.tree.map(lambda leaf: leaf[0], values)

        if self.batch_size is None:
            (x, opt_state), values = visit((zeros, opt_state), rows)
        else:
            batches = deal(model, rows, -(-rows.size // self.batch_size), turn)
            (x, opt_state), values = lax.scan(visit, (zeros, opt_state), batches)
        return unravel(x), opt_state, values


def _add(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.add, a, b)


def _with_trend(old: State, new: State) -> State:
    """The first epochs may throw F above its start. While it falls steadily from there, the run is on no plateau."""
    fall = jnp.where(jnp.isfinite(old.energy), old.energy - new.energy, 0)
    trend = 0.75 * old.memory.trend + 0.25 * jnp.stack([fall, jnp.abs(fall)])
    return new.replace(stalled=(trend[0] > 0.5 * trend[1]) & (fall > new.noise), memory=old.memory.replace(trend=trend))


def _judged(state: State, land: Landscape, rows: Any, step: Tree, gradient: Tree, decays: Any, passes: int) -> State:
    """The state after a step on all rows, with what a full M-step would have gained."""
    model, preconditioner, start, full = land.model, land.preconditioner, land.params, land.full
    params = land.arrive(step)
    # A network has no M-step to compare with, so its gradient stands in.
    wanted = preconditioner.merge_plain(gradient, subtract(full.params, start))
    rounding = jax.tree.map(lambda leaf: epsilon(leaf) * jnp.abs(leaf), start)
    changes = jax.tree.map(lambda *parts: jnp.stack(parts), wanted, subtract(params, start), rounding)
    length_of = model.ruler(start, rows, preconditioner)
    gain, moved, blur = jax.vmap(lambda change: length_of(change, full.shares))(changes)
    # The slope vanishes as a probability or rate sinks to 0, so an optimizer would never arrive. There the step
    # is far shorter when measured from its end, and closed forms take over once little is left to gain.
    from_end = model.ruler(preconditioner.merge(full.params, start), rows, preconditioner)(wanted, full.shares)
    sinking = (from_end < 0.75 * gain) & (gain * rows.effective_size < 1)
    params = tree_where(sinking, preconditioner.merge(full.params, params), params)
    noise = full.rounding_error * rows.total / rows.effective_size  # a row may be a whole sequence
    # Weight decay leaves the maximum, and comes to rest where F could still fall.
    left = jnp.where(decays, jnp.maximum(gain, moved), gain)
    remaining = jnp.where(left > 4 * (blur + noise**2), _SLOWNESS * left, 0)
    stands = jnp.where(decays, jnp.all(ravel_pytree(step)[0] == 0), moved < 1e-4 * gain)
    stalled = stands & (remaining * rows.effective_size > 0.003)
    return state.after(full.replace(params=params), gain, passes).replace(remaining=remaining, stalled=stalled)
