"""M-steps that only lower the free energy, by any optax optimizer (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.chart import Chart
from jaxem.core.descent import Point, line_search
from jaxem.core.iterative import objective
from jaxem.core.latent import ComponentModel
from jaxem.core.model import Update
from jaxem.core.options import positive_integer
from jaxem.core.pytree import Node, Params, Tree, all_finite, same_structure, select, static, zeros_like
from jaxem.core.rows import Rows
from jaxem.steps import call_with_q, require_components

# What these remember is true of one objective only, and each E-step makes a new one.
_CURVATURE = (optax.ScaleByLBFGSState, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class Descent(Node):
    """An optax optimizer, and how many of its steps make an M-step."""

    optimizer: optax.GradientTransformation = static()
    steps: int = static(default=1)

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer must be from optax, such as optax.adam(0.02), not {self.optimizer!r}.")
        self._set(steps=positive_integer(self.steps, "steps"))

    def descend(
        self, model: ComponentModel, params: Tree, rows: Rows, opt_state: Tree
    ) -> tuple[Tree, Tree, Update, Chart]:
        """The new parameters and optimizer state; and the full or proposed M-step and the chart, to judge them by."""
        model = model.centred(rows)
        stats = model.statistics(params, rows)
        full, chart = model.maximize(params, stats), model.chart_from(params, stats)
        on_floor = jnp.any(full.floored > 0)

        def place(step: Tree) -> Tree:
            """Exact mixing weights are solved, and so are exact components if a floor binds: only they know it."""
            moved = jax.tree.map(jnp.add, params, chart.color(step))
            solved = chart.merge(full.params, moved)
            components = jax.tree.map(lambda a, b: jnp.where(on_floor, a, b), solved.components, moved.components)
            return solved.replace(components=components)

        def energy(step: Tree) -> Array:
            return objective(model, place(step), rows, params)

        step, opt_state = self._run(energy, zeros_like(params), opt_state, full.noise)
        return model.constrain(place(step)), opt_state, full, chart

    def _run(self, energy: Any, origin: Tree, opt_state: Tree, noise: Array) -> tuple[Tree, Tree]:
        optimizer = optax.with_extra_args_support(self.optimizer)
        zeros, unravel = ravel_pytree(origin)

        def propose(point: Point, state: Tree) -> tuple[Array, Tree]:
            gradient = unravel(point.gradient)
            update, new = optimizer.update(
                gradient, state, unravel(point.x), value=point.value, grad=gradient, value_fn=energy
            )
            update = ravel_pytree(_typed_like(update, origin))[0]
            return select(all_finite(update), (update, _typed_like(new, state)), (zeros, state))

        def advance(index: Array, carry: tuple[Point, Tree]) -> tuple[Point, Tree]:
            direction, state = lax.cond(index > 0, propose, lambda _, state: (zeros, state), *carry)
            return line_search(lambda x: energy(unravel(x)), carry[0], direction, noise), state

        start = (Point.unseen(zeros), _without_curvature(opt_state, optimizer.init(origin)))
        point, opt_state = lax.fori_loop(0, self.steps + 1, advance, start)
        return unravel(point.x), opt_state


def _without_curvature(opt_state: Tree, fresh: Tree) -> Tree:
    if not same_structure(opt_state, fresh):
        raise ValueError("opt_state does not suit this optimizer. Make it with optimizer.init(params).")

    def is_curvature(node: Any) -> bool:
        return isinstance(node, _CURVATURE)

    kept = jax.tree.map(lambda old, new: new if is_curvature(old) else old, opt_state, fresh, is_leaf=is_curvature)
    return _typed_like(kept, fresh)


def _typed_like(tree: Tree, like: Tree) -> Tree:
    """Under x64 a schedule or a line search may promote float32."""
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, jnp.result_type(other)), tree, like)


def partial_m_step(
    model: ComponentModel,
    params: Tree,
    data: Any,
    q: Tree,
    optimizer: optax.GradientTransformation,
    opt_state: optax.OptState,
    *,
    steps: int = 1,
) -> tuple[Tree, optax.OptState]:
    """`(params, opt_state)` after exact mixing weights and `steps` steps of the optimizer on the rest.

    F(q, θ) is no higher afterwards: a step that would raise it is shortened or dropped. The optimizer works in
    coordinates in which 1 is about a component's spread, so a learning rate suits data in any units. Momentum is
    carried in `opt_state`, which begins as `optimizer.init(params)`; L-BFGS's memory is cleared at each call.
    """
    require_components(model, "partial_m_step")
    return call_with_q(_partial_m_step, model, params, data, q, _Work(Descent(optimizer, steps), opt_state))


class _Work(Params):
    """As `Params`, the optimizer's state is never taken for something with a row for each observation."""

    descent: Descent
    opt_state: Tree


def _partial_m_step(model: ComponentModel, params: Tree, rows: Rows, work: _Work) -> tuple[Tree, Tree]:
    return work.descent.descend(model, params, rows, work.opt_state)[:2]
