"""L-BFGS: the curvature that recent steps reveal, a backtracking line search, and a short descent from both.

The curvature is kept in the compact form of Byrd, Nocedal and Schnabel (1994).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxem.numerics.pytree import Node, epsilon, tree_where

_MOST_STRETCH = 8  # the largest factor by which an exact M-step is lengthened

_MOST_TRIES = 16
_MOST_STEPS = 6

Slope = Callable[[Array], tuple[Array, Array]]
"""From a flat vector, the objective and its gradient."""


class Secants(Node):
    """The last m steps, in a ring. Unused slots have zero rows and columns in `inverse`.

    Attributes:
        steps: (m, p) changes of position, s.
        move_changes: (m, p) the changes that they brought in the plain step, which is minus a preconditioned gradient.
        changes: (m, p) and those of the gradient, y.
        curvatures: (m,) s · y.
        inverse: (m, m) inverse of the matrix that holds s_i · y_j where i is no newer than j, and 0 elsewhere.
        stretch: The factor on the plain step in directions that no step has explored.
    """

    steps: Array
    move_changes: Array
    changes: Array
    curvatures: Array
    inverse: Array
    stretch: Array
    count: Array

    @classmethod
    def none(cls, size: int, like: Array) -> "Secants":
        blank, inverse = jnp.zeros((size, len(like)), like.dtype), jnp.zeros((size, size), like.dtype)
        return cls(blank, blank, blank, inverse[0], inverse, jnp.ones((), like.dtype), jnp.int32(0))

    def forgotten(self) -> "Secants":
        """With no step in use."""
        return self.replace(
            inverse=jnp.zeros_like(self.inverse), stretch=jnp.ones_like(self.stretch), count=jnp.zeros_like(self.count)
        )

    def add(self, step: Array, move_change: Array, change: Array, curvature: Array) -> "Secants":
        """With a new step in place of the oldest. `curvature` must be positive."""
        slot = self.count % len(self.steps)
        is_new = jnp.arange(len(self.steps)) == slot
        inverse = jnp.where(is_new[:, None] | is_new[None], 0, self.inverse)
        column = jnp.where(is_new, 1, -inverse @ (self.steps @ change)) / curvature
        return Secants(
            steps=self.steps.at[slot].set(step),
            move_changes=self.move_changes.at[slot].set(move_change),
            changes=self.changes.at[slot].set(change),
            curvatures=jnp.where(is_new, curvature, self.curvatures),
            inverse=lax.stop_gradient(jnp.where(is_new[None], column[:, None], inverse)),
            stretch=lax.stop_gradient(jnp.clip(curvature / jnp.abs(change @ move_change), 1e-12, 1e12)),
            count=self.count + 1,
        )

    def direction(self, move: Array, gradient: Array, proposed: Array | bool = False) -> Array:
        """The quasi-Newton step from a point with this plain step and this gradient.

        The plain step is an M-step, except in the entries that are only `proposed`. Their scale may be far off.
        """
        stretch = jnp.where(proposed, self.stretch, jnp.clip(self.stretch, 1, _MOST_STRETCH))
        first = lax.stop_gradient(self.inverse @ (self.steps @ gradient))
        rough = stretch * (move - first @ self.move_changes)
        second = lax.stop_gradient((self.curvatures * first + self.changes @ rough) @ self.inverse)
        return rough - second @ self.steps


class Point(Node):
    """A flat vector, with the objective and its gradient there."""

    x: Array
    value: Array
    gradient: Array

    @classmethod
    def unseen(cls, x: Array) -> "Point":
        """A point still to be evaluated, which a `line_search` along zeros does. So the pass is compiled once."""
        return cls(x, jnp.full((), jnp.nan, x.dtype), jnp.zeros_like(x))


def line_search(objective: Slope, start: Point, direction: Array, noise: Array, allowed: Array | float = 0.0) -> Point:
    """The first point that is no higher, going back from `start.x + direction`; `start` if there is none.

    Where rounding hides the change of the value, the slopes at both ends tell it (Hager and Zhang, 2005).
    The whole step is `allowed` to rise by that much, and a part of it by that part.
    """
    slope = start.gradient @ direction - allowed
    noise += 2 * epsilon(start.x) * jnp.abs(start.value)

    def attempt(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        _, length, tries = carry
        x = start.x + length * direction
        trial = Point(x, *objective(x))
        rise = trial.value - start.value - length * allowed
        lower = jnp.where(jnp.abs(rise) <= noise, slope + trial.gradient @ direction <= allowed, rise < 0)
        accepted = jnp.isnan(start.value) | (lower & jnp.isfinite(trial.value))
        parabola = jnp.nan_to_num(-0.5 * length * slope / (rise - length * slope))
        shorter = length * jnp.clip(parabola, 0.1, jnp.where(tries < 3, 0.5, 0.1))
        goes_on = ~accepted & (slope < 0) & (tries < _MOST_TRIES)
        return tree_where(accepted, trial, start), jnp.where(goes_on, shorter, 0), tries + 1

    return lax.while_loop(lambda carry: carry[1] > 0, attempt, (start, jnp.ones_like(slope), jnp.int32(0)))[0]


class _Descent(Node):
    """A search under way.

    Attributes:
        move: The preconditioned step from `point`.
        opening, promise: The first value, and the slope along the first direction.
    """

    point: Point
    move: Array
    direction: Array
    secants: Secants
    step: Array
    opening: Array
    promise: Array
    goes_on: Array


def minimize(
    objective: Slope, x: Array, solve: Callable[[Array], Array], noise: Array, left: float
) -> tuple[Array, Array]:
    """A few steps of L-BFGS (Nocedal, 1980), for which `solve` applies a rough inverse of the Hessian.

    It ends when this part of the first step's promise is `left`.
    Returns the new x, and whether the objective fell notably.
    """

    def advance(state: _Descent) -> _Descent:
        old, first = state.point, state.step == 0
        new = line_search(objective, old, state.direction, noise)
        move, step, change = -solve(new.gradient), new.x - old.x, new.gradient - old.gradient
        curvature, secants = step @ change, state.secants
        secants = tree_where(curvature > 0, secants.add(step, move - state.move, change, curvature), secants)
        onward = secants.direction(move, new.gradient, proposed=True)
        slope = new.gradient @ onward
        promise = jnp.where(first, slope, state.promise)
        worthwhile = (-slope > jnp.maximum(-left * promise, 16 * epsilon(x) ** 2)) & jnp.any(step != 0)
        goes_on = first | (worthwhile & (state.step < _MOST_STEPS))
        opening = jnp.where(first, new.value, state.opening)
        return _Descent(new, move, onward, secants, state.step + 1, opening, promise, goes_on)

    zeros, zero = jnp.zeros_like(x), jnp.zeros((), x.dtype)
    start = _Descent(
        Point.unseen(x), zeros, zeros, Secants.none(_MOST_STEPS, x), jnp.int32(0), zero, zero, jnp.array(True)
    )
    end = lax.while_loop(lambda state: state.goes_on, advance, start)
    return end.point.x, end.opening - end.point.value > noise + 4 * epsilon(x) * jnp.abs(end.opening)
