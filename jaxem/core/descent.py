"""Steps that never raise an objective: a backtracking line search, and a few steps of L-BFGS."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.pytree import Node, epsilon, select

_MOST_TRIES = 16
_MOST_STEPS = 6


class Point(Node):
    """A flat vector, with the objective and its gradient there."""

    x: Array
    value: Array
    gradient: Array

    @classmethod
    def unseen(cls, x: Array) -> "Point":
        """A point still to be evaluated, which a `line_search` along zeros does. So the pass is compiled once."""
        return cls(x, jnp.full((), jnp.nan, x.dtype), jnp.zeros_like(x))


def line_search(objective: Callable[[Array], Array], start: Point, direction: Array, noise: Array) -> Point:
    """The first point that is no higher, going back from `start.x + direction`; `start` if there is none.

    Where rounding hides the change of the value, the slopes at both ends tell it (Hager and Zhang, 2005).
    """
    slope = start.gradient @ direction
    noise += 2 * epsilon(start.x) * jnp.abs(start.value)

    def attempt(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        _, length, tries = carry
        x = start.x + length * direction
        trial = Point(x, *jax.value_and_grad(objective)(x))
        rise = trial.value - start.value
        lower = jnp.where(jnp.abs(rise) <= noise, slope + trial.gradient @ direction <= 0, rise < 0)
        accepted = jnp.isnan(start.value) | (lower & jnp.isfinite(trial.value))
        parabola = jnp.nan_to_num(-0.5 * length * slope / (rise - length * slope))
        shorter = length * jnp.clip(parabola, 0.1, jnp.where(tries < 3, 0.5, 0.1))
        goes_on = ~accepted & (slope < 0) & (tries < _MOST_TRIES)
        return select(accepted, trial, start), jnp.where(goes_on, shorter, 0), tries + 1

    return lax.while_loop(lambda carry: carry[1] > 0, attempt, (start, jnp.ones_like(slope), jnp.int32(0)))[0]


class _Descent(Node):
    """Attributes:
    moves, turns: (m, p) the steps so far, and the changes of the gradient over them.
    opening, promise: The first value, and the slope along the first direction.
    """

    point: Point
    direction: Array
    moves: Array
    turns: Array
    step: Array
    opening: Array
    promise: Array
    goes_on: Array


def minimize(
    objective: Callable[[Array], Array],
    x: Array,
    direction: Array,
    solve: Callable[[Array], Array],
    refined: Array,
    noise: Array,
) -> tuple[Array, Array]:
    """Search along `direction`, then refine the entries of the mask `refined` by L-BFGS (Nocedal, 1980).

    `solve` applies a rough inverse of the Hessian. Returns the new x, and whether the objective fell notably.
    """

    def advance(state: _Descent) -> _Descent:
        old, first = state.point, state.step == 0
        new = line_search(objective, old, state.direction, noise)
        move, turn = jnp.where(refined, new.x - old.x, 0), jnp.where(refined, new.gradient - old.gradient, 0)
        moves, turns = (
            memory.at[state.step].set(jnp.where(move @ turn > 0, latest, 0))
            for memory, latest in ((state.moves, move), (state.turns, turn))
        )
        onward = -_two_loops(jnp.where(refined, new.gradient, 0), moves, turns, state.step, solve)
        onward = jnp.where(first, direction, onward)
        slope = new.gradient @ onward
        promise = jnp.where(first, slope, state.promise)
        # Acceleration takes differences of M-steps, so they must be nearly complete.
        worthwhile = (-slope > jnp.maximum(-1e-5 * promise, 16 * epsilon(x) ** 2)) & jnp.any(move != 0)
        goes_on = first | (worthwhile & (state.step < _MOST_STEPS))
        opening = jnp.where(first, new.value, state.opening)
        return _Descent(new, onward, moves, turns, state.step + 1, opening, promise, goes_on)

    memory, zero = jnp.zeros((_MOST_STEPS + 1, len(x)), x.dtype), jnp.zeros((), x.dtype)
    start = _Descent(Point.unseen(x), jnp.zeros_like(x), memory, memory, jnp.int32(0), zero, zero, jnp.array(True))
    end = lax.while_loop(lambda state: state.goes_on, advance, start)
    return end.point.x, end.opening - end.point.value > noise + 4 * epsilon(x) * jnp.abs(end.opening)


def _two_loops(gradient: Array, moves: Array, turns: Array, last: Array, solve: Callable[[Array], Array]) -> Array:
    """The inverse Hessian that fits the pairs up to `last`, applied to a gradient. Pairs of zeros do nothing."""
    curvature = jnp.sum(moves * turns, 1)
    inverse = jnp.where(curvature > 0, 1 / curvature, 0)

    def strip(vector: Array, pair: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        move, turn, inverse = pair
        along = inverse * (move @ vector)
        return vector - along * turn, along

    def restore(vector: Array, pair: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
        move, turn, inverse, along = pair
        return vector + (along - inverse * (turn @ vector)) * move, None

    vector, along = lax.scan(strip, gradient, (moves, turns, inverse), reverse=True)
    vector, solved = jax.vmap(solve)(jnp.stack([vector, turns[last]]))
    scale = curvature[last] / (turns[last] @ solved)
    return lax.scan(restore, jnp.where(scale > 0, scale, 1) * vector, (moves, turns, inverse, along))[0]
