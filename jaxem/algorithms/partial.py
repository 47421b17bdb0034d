"""M-steps that only lower the free energy, by any optax optimizer (Neal and Hinton, 1998)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.rows import Rows
from jaxem.iterative import propose, slope
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.lbfgs import Point, Slope, line_search
from jaxem.numerics.metric import Preconditioner
from jaxem.numerics.pytree import (
    Node,
    Params,
    Tree,
    all_finite,
    float_type,
    same_structure,
    static,
    subtract,
    tree_where,
    zeros_like,
)
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Update
from jaxem.steps import call_with_q, require_components

_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
_CURVATURE = (optax.ScaleByLBFGSState, *_LINE_SEARCHES)  # what these remember is true of one objective only

Objective = Callable[[Tree], tuple[Array, Tree]]
"""From a step, a value and its gradient."""


class Landscape(Node):
    """F around some parameters, as an optimizer sees it: a function of a step in the coordinates of a preconditioner.

    Attributes:
        full: The M-step from `params`, or what its iterative parts propose.
        solves_weights: Whether exact mixing weights are those of `full`, or left to the optimizer.
    """

    model: ComponentModel
    params: Tree
    full: Update
    preconditioner: Preconditioner
    solves_weights: bool = static()

    @classmethod
    def around(
        cls, model: ComponentModel, params: Tree, rows: Rows, minibatches: bool = False, solves_weights: bool = True
    ) -> "Landscape":
        """From one pass of a centred model."""
        full, preconditioner, _ = propose(model, params, rows)
        return cls(model, params, full, preconditioner.for_optimizer(minibatches), solves_weights)

    @property
    def position(self) -> Tree:
        """The parameters in these coordinates. They are linear, so to shrink this shrinks the parameters alike."""
        return self.preconditioner.whiten(self.params)

    def place(self, step: Tree) -> Tree:
        """The parameters after a step. While a floor binds, exact components are solved: only they know it."""
        moved = jax.tree.map(jnp.add, self.params, self.preconditioner.unwhiten(step))
        solved, on_floor = self.preconditioner.merge(self.full.params, moved), jnp.any(self.full.floored > 0)
        components = jax.tree.map(lambda a, b: jnp.where(on_floor, a, b), solved.components, moved.components)
        return (solved if self.solves_weights else moved).replace(components=components)

    def arrive(self, step: Tree) -> Tree:
        """The parameters after the last step, with the fixed values written in."""
        params = self.place(step)
        if self.preconditioner.blocks.mixing.exact and not self.solves_weights:
            # An optimizer may add a constant to the logits, which would look like a distance from the M-step's.
            params = params.replace(mixing=jax.tree.map(jax.nn.log_softmax, params.mixing))
        return self.model.constrain(params)

    def slope(self, step: Tree, rows: Rows, at: Tree, total: Any = None) -> tuple[Array, Tree]:
        """The objective of `jaxem.iterative.slope` after a step, and its gradient with respect to the step."""
        params, pull_back = jax.vjp(self.place, step)
        value, gradient = slope(self.model, params, rows, at, total)
        return value, pull_back(gradient)[0]


class Descent(Node):
    """An optax optimizer, and how many of its steps make an M-step."""

    optimizer: Any = static()
    steps: int = static(default=1)

    def __post_init__(self) -> None:
        methods = [getattr(self.optimizer, name, None) for name in ("init", "update")]
        if isinstance(self.optimizer, type) or not all(map(callable, methods)):
            raise ValueError(f"optimizer must be from optax, such as optax.adam(0.02), not {self.optimizer!r}.")
        self._set(steps=positive_integer(self.steps, "steps"))

    def update(self, objective: Objective, origin: Tree, point: Point, opt_state: Tree) -> tuple[Array, Tree]:
        """The optimizer's flat update and its new state, at a step `point.x` from the position `origin`."""
        unravel = ravel_pytree(origin)[1]

        def value_fn(position: Tree) -> Array:
            """For a line search. It carries its own gradient, which the same pass has found."""
            held = lax.stop_gradient(position)
            value, gradient = objective(subtract(held, origin))
            return value + ravel_pytree(gradient)[0] @ ravel_pytree(subtract(position, held))[0]

        gradient, position = unravel(point.gradient), jax.tree.map(jnp.add, origin, unravel(point.x))
        update, new = self._transformation.update(
            gradient, opt_state, position, value=point.value, grad=gradient, value_fn=value_fn
        )
        update = ravel_pytree(_typed_like(update, origin))[0]
        return tree_where(
            all_finite(update), (update, _typed_like(new, opt_state)), (jnp.zeros_like(update), opt_state)
        )

    def descend(self, land: Landscape, rows: Rows, at: Tree, opt_state: Tree, finely: bool) -> tuple[Tree, Tree, Tree]:
        """The step that `steps` checked updates make, the last gradient, and the optimizer's state.

        Checking the last update `finely`, also where rounding hides the change of F, takes one more gradient.
        """
        origin = land.position
        zeros, unravel = ravel_pytree(zeros_like(origin))

        def objective(step: Tree) -> tuple[Array, Tree]:
            return land.slope(step, rows, at)

        def flat(x: Array) -> tuple[Array, Array]:
            value, gradient = objective(unravel(x))
            return value, ravel_pytree(gradient)[0]

        def advance(check: Slope, point: Point, state: Tree) -> tuple[Point, Tree]:
            direction, new = self.update(objective, origin, point, state)
            pull = zeros if learns_curvature(state) else self.pull(origin, state)
            allowed = jnp.maximum(point.gradient @ pull, 0) + pull @ pull
            return line_search(check, point, direction, land.full.rounding_error, allowed), new

        point = Point(zeros, *flat(zeros))
        if count := self.steps - (not finely):
            point, opt_state = lax.fori_loop(0, count, lambda _, carry: advance(flat, *carry), (point, opt_state))
        gradient = unravel(point.gradient)
        if not finely:
            point, opt_state = advance(lambda x: (flat(x)[0], zeros), point, opt_state)
        return unravel(point.x), gradient, opt_state

    def pull(self, position: Tree, opt_state: Tree) -> Array:
        """The flat update that is left without gradient or momentum: weight decay, which is allowed to raise F."""
        fresh, zeros = _typed_like(self.optimizer.init(position), opt_state), zeros_like(position)
        zero = jnp.zeros((), float_type(position))
        # The counts are kept, because schedules read them.
        state = jax.tree.map(lambda old, new: new if _is_float(new) else old, opt_state, fresh)
        update, _ = self._transformation.update(zeros, state, position, value=zero, grad=zeros, value_fn=lambda _: zero)
        return jnp.nan_to_num(ravel_pytree(_typed_like(update, position))[0])

    def shifted(self, opt_state: Tree, shift: Tree) -> Tree:
        """The state of an optimizer whose position has moved by `shift` without a step, as when its units change.

        Some keep positions, such as their start or a second iterate: the part of `init` that is odd in its argument.
        """

        def move(old: Any, up: Any, down: Any) -> Any:
            if isinstance(old, optax.ScaleByLBFGSState):  # its last position, which `init` leaves at 0
                return old._replace(params=jax.tree.map(jnp.add, old.params, shift))
            return jnp.where(up == down, old, old + (up - down).astype(old.dtype) / 2) if _is_float(old) else old

        up, down = self.optimizer.init(shift), self.optimizer.init(jax.tree.map(jnp.negative, shift))
        return jax.tree.map(move, opt_state, up, down, is_leaf=lambda node: isinstance(node, optax.ScaleByLBFGSState))

    @property
    def _transformation(self) -> optax.GradientTransformationExtraArgs:
        if isinstance(self.optimizer, optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(self.optimizer.init, self.optimizer.update)
        return optax.with_extra_args_support(self.optimizer)


def _is_curvature(node: Any) -> bool:
    return isinstance(node, _CURVATURE)


def learns_curvature(opt_state: Tree) -> bool:
    """Whether this is the state of L-BFGS or of a line search."""
    return any(map(_is_curvature, jax.tree.leaves(opt_state, is_leaf=_is_curvature)))


def has_line_search(opt_state: Tree) -> bool:
    return any(isinstance(node, _LINE_SEARCHES) for node in jax.tree.leaves(opt_state, is_leaf=_is_curvature))


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)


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

    F(q, θ) is no higher afterwards, except by weight decay: a step that would raise it is shortened or dropped.
    The optimizer works in coordinates in which 1 is about a component's spread, so a learning rate suits data in any
    units; a network's weights it sees as they are. Momentum is carried in `opt_state`, which begins as
    `optimizer.init(params)`; L-BFGS's memory is cleared at each call.
    """
    require_components(model, "partial_m_step")
    return call_with_q(_partial_m_step, model, params, data, q, _Work(Descent(optimizer, steps), opt_state))


class _Work(Params):
    """As `Params`, the optimizer's state is never taken for something with a row for each observation."""

    descent: Descent
    opt_state: Tree


def _partial_m_step(model: ComponentModel, params: Tree, rows: Rows, work: _Work) -> tuple[Tree, Tree]:
    descent, fresh = work.descent, work.descent.optimizer.init(params)
    if not same_structure(work.opt_state, fresh):
        raise ValueError("opt_state does not suit this optimizer. Make it with optimizer.init(params).")
    kept = jax.tree.map(
        lambda old, new: new if _is_curvature(old) else old, work.opt_state, fresh, is_leaf=_is_curvature
    )
    land = Landscape.around(model.centred(rows), params, rows)
    # Between calls the state's positions are those of the leaves, as `optimizer.init(params)` makes them.
    opt_state = descent.shifted(_typed_like(kept, fresh), subtract(land.position, params))
    step, _, opt_state = descent.descend(land, rows, params, opt_state, finely=False)
    new = land.arrive(step)
    return new, descent.shifted(opt_state, subtract(new, jax.tree.map(jnp.add, land.position, step)))
