"""Steps that never raise an objective: a backtracking line search, and a few steps of L-BFGS."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.pytree import Node, epsilon, select
from jaxem.core.secants import Secants

_MOST_TRIES = 16
_MOST_STEPS = 6

Slope = Callable[[Array], tuple[Array, Array]]
"""From a flat vector, the objective and its gradient."""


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
        return select(accepted, trial, start), jnp.where(goes_on, shorter, 0), tries + 1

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
        secants = select(curvature > 0, secants.add(step, move - state.move, change, curvature), secants)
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
