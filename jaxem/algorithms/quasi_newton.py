"""Quasi-Newton acceleration of EM (Jamshidian and Jennrich, 1997), in limited memory (Nocedal, 1980)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.iterative import propose, search
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import compiled, when
from jaxem.numerics.lbfgs import Secants
from jaxem.numerics.pytree import Node, Tree, epsilon, static, subtract, tree_where
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.model import Model, Prepared, Update

_RETREAT = 0.3
_MOST_PASSES = 3  # a trial, a shorter one, and the plain step

# For models with parts that only propose their M-step.
_MOST_ITERATIVE_PASSES = 8
_NEAR = 1.0  # nats in all; nearer the maximum than this, a step ends with the first trial that is accepted
_LEFT = 0.1  # of its gain, where the search for an M-step ends: the next passes will do better
_MISFIT = 0.75  # a proposal of this squared length shows a fit so poor that the information is no guide
_TIMID = 0.1  # so does a quasi-Newton step of which the largest radius allows only this part


class _Point(Node):
    """Flattened parameters, and what a pass found there.

    Attributes:
        move: The EM step from here.
        gradient: Of F, to first order: minus `move`, in the model's metric.
        length: The squared length of `move`.
        proposed: Which entries of `move` are only a proposal; None if the M-step is exact.
        sure: Whether `update` is an M-step, which cannot raise F.
    """

    position: Array
    update: Update
    move: Array
    gradient: Array
    length: Array
    proposed: Any
    sure: Array


class _Memory(Node):
    """What one trial leaves to the next.

    Attributes:
        here: The last point accepted.
        trial: The position to try next.
        reach, fraction: How far off that is, and what part of the whole quasi-Newton step.
        promise: The fall in F that the whole step promises, as a multiple of that from a plain step.
        radius: The longest step to be trusted.
        slowness: 1 / (1 − the slowest rate of EM lately met).
        retreated: Whether the last trial was rejected.
        returns: The next trial is `here` again, to search for an M-step in place of a proposal that failed.
        centred: The model with the bases of its regressions, found once; None if the M-step is exact.
    """

    here: _Point
    secants: Secants
    trial: Array
    reach: Array
    fraction: Array
    promise: Array
    radius: Array
    slowness: Array
    retreated: Array
    returns: Array
    centred: Any


class QuasiNewton(Algorithm):
    """L-BFGS on F, with the EM step in place of the gradient step. A step usually takes one pass.

    An EM step is minus the gradient of F in the metric of the complete data, so a pass yields F, the gradient and
    a preconditioner at once, and units do not matter. A trial that raises F is shortened, then replaced by the
    plain step, so no step ends with F higher.

    For a part without a closed form, such as a `CustomFamily`, its gradient over its information takes the place of
    the EM step. Only where that fails is an M-step searched for. Far from the maximum a step takes up to eight passes.

    Attributes:
        memory: How many past steps inform the curvature.
    """

    memory: int = static(default=12)

    whole_passes = True

    def __post_init__(self) -> None:
        self._set(memory=positive_integer(self.memory, "memory"))

    def init(self, model: Any, params: Tree, rows: Prepared, *, key: Array | None = None) -> State:
        state = State.before(model, params, rows)
        unknown = Update(state.params, state.energy, state.noise, state.shares, state.floored, jnp.array(False))
        zeros, one = jnp.zeros_like(ravel_pytree(state.params)[0]), jnp.ones_like(state.energy)
        centred, no = model.centred(rows) if model.iterative else None, jnp.array(False)
        here = _Point(zeros, unknown, zeros, zeros, state.energy, None if centred is None else zeros > 0, ~no)
        secants = Secants.none(self.memory, zeros)
        return state.replace(memory=_Memory(here, secants, zeros, one, one, one, one, one, no, no, centred))

    @compiled()
    def step(self, model: Model, state: State, rows: Prepared) -> State:
        start, unflatten = ravel_pytree(state.params)
        # A model without components measures relative changes over ε. Here a length of 1 must be a long step.
        unit = 1 if model.has_metric else epsilon(start)
        iterative = model.iterative

        def attempt(carry: tuple[_Memory, Update, Array, Array]) -> tuple[_Memory, Update, Array, Array]:
            memory, opening, passes, _ = carry
            fresh = passes == 0
            # Probabilities that share what fixed ones leave lie on a curve, which a straight step leaves.
            params = model.constrain(unflatten(jnp.where(fresh, start, memory.trial)))
            point, squared_length = _visit(model, params, rows, memory, unit)
            accepted = _is_acceptable(memory, point)
            memory = lax.cond(accepted, lambda: _aim(_move_to(memory, point), squared_length), lambda: _retreat(memory))
            goes_on = fresh | ~accepted
            if iterative:
                goes_on |= carry[0].returns | (point.length * memory.promise * rows.effective_size > _NEAR)
            return memory, tree_where(fresh, point.update, opening), passes + 1, goes_on

        # One loop makes all the passes, so that the pass is compiled once.
        carry = (state.memory, state.memory.here.update, state.passes, jnp.array(True))
        most = _MOST_ITERATIVE_PASSES if iterative else _MOST_PASSES
        memory, opening, passes, _ = lax.fori_loop(0, most, lambda _, carry: when(carry[-1], attempt, carry), carry)

        here = memory.here
        fall = opening.energy - here.update.energy
        gain = jnp.minimum(here.length / unit, jnp.maximum(fall, 16 * opening.rounding_error))
        # A leap along a floor may end just under it, which an M-step never does.
        settled = jnp.any(here.update.floored > 0)
        if iterative:  # a proposal is not taken, but it reports a broken gradient by NaN
            settled = (settled & ~here.proposed) | jnp.isnan(here.length)
        return state.replace(
            params=unflatten(jnp.where(settled, ravel_pytree(here.update.params)[0], here.position)),
            energy=opening.energy,
            noise=opening.rounding_error,
            remaining=jnp.maximum(
                gain * jnp.maximum(memory.promise, memory.slowness), fall - 2 * opening.rounding_error
            ),
            gain=gain,
            passes=passes,
            shares=here.update.shares,
            floored=here.update.floored,
            memory=memory,
        )

    def last_energy(self, model: Model, state: State) -> Array | None:
        """A step ends where its last pass was made, unless it then settles on a floor."""
        if not model.iterative:
            return None
        here = state.memory.here
        # A fast kernel's rounding may be harmless to the steps, and yet show in a log-likelihood.
        accurate = here.update.rounding_error <= 16 * epsilon(state.energy) * (1 + jnp.abs(here.update.energy))
        return jnp.where(
            accurate & jnp.all(ravel_pytree(state.params)[0] == here.position), here.update.energy, jnp.nan
        )


def _visit(
    model: Model, params: Tree, rows: Any, memory: _Memory, unit: float
) -> tuple[_Point, Callable[[Array], Array]]:
    """One pass, and the function that gives the squared length of a flat step from there."""
    position, unflatten = ravel_pytree(params)
    if (centred := memory.centred) is None:
        update = plain = model.update(params, rows)
        ruler, proposed, sure = model.ruler(*lax.stop_gradient((params, rows))), None, jnp.array(True)
    else:
        update, preconditioner, _ = propose(centred, params, rows)
        held = lax.stop_gradient((centred, params, rows, update, preconditioner))
        ruler = centred.ruler(held[1], held[2], held[4])
        proposed = ravel_pytree(preconditioner.informed(jax.tree.map(jnp.ones_like, params)))[0] > 0
        misfit = ruler(preconditioner.informed(subtract(update.params, params)), update.shares) > _MISFIT
        timid = (memory.radius >= 1) & (memory.fraction < _TIMID)
        sure = memory.returns | misfit | timid
        plain = update.replace(params=when(sure, lambda _: search(*held, _LEFT)[0], update.params))

    def squared_length(change: Array) -> Array:
        return unit * ruler(unflatten(change), lax.stop_gradient(update.shares))

    move = ravel_pytree(update.params)[0] - position
    length, slope = lax.stop_gradient(jax.value_and_grad(squared_length)(lax.stop_gradient(move)))
    return _Point(position, plain, move, -slope / 2, length, proposed, sure), squared_length


def _is_acceptable(memory: _Memory, point: _Point) -> Array:
    """Whether F is no higher at `point`. After an M-step it always is."""
    here = memory.here
    rise, noise = point.update.energy - here.update.energy, here.update.rounding_error
    # Where rounding hides the change in F, the slopes at both ends of the step still show it.
    downhill = (point.position - here.position) @ (point.gradient + here.gradient) <= 0
    # Only an M-step may lead onto a floor: a leap could land under it.
    allowed = jnp.all(point.update.floored <= here.update.floored) & jnp.isfinite(point.length)
    plain = memory.secants.count == 0
    lower = (rise < -noise) | ((rise <= noise) & downhill)
    return memory.returns | (plain & here.sure) | ((allowed | plain) & lower)


def _move_to(memory: _Memory, point: _Point) -> _Memory:
    """Accept the trial, and learn the curvature along it."""
    here, secants = memory.here, memory.secants
    step, move_change, change = point.position - here.position, point.move - here.move, point.gradient - here.gradient
    expected, curvature = lax.stop_gradient((-memory.fraction * (step @ here.gradient), step @ change))

    # Powell's damping: curvature is taken as at least a fifth of what was expected, so on a plateau steps grow.
    least = 0.2 * expected
    doubt = jnp.where(curvature < least, (least - curvature) / (expected - curvature), 0)
    move_change = (1 - doubt) * move_change - doubt * memory.fraction * here.move
    change = (1 - doubt) * change - doubt * memory.fraction * here.gradient
    curvature = jnp.maximum(curvature, least)

    # Long EM steps are far from linear in the gradient, and fast enough as they are.
    telling = (here.length < 1) & (point.length < 1) & (expected > 1e-25)
    if point.proposed is not None:  # an M-step that was searched for is taken as it is
        telling &= ~point.sure
    return memory.replace(
        here=point,
        secants=lax.cond(telling, lambda: secants.add(step, move_change, change, curvature), secants.forgotten),
        radius=jnp.minimum(jnp.maximum(memory.radius, 2 * memory.reach), 1),
        slowness=jnp.maximum(jnp.where(telling, memory.reach**2 / curvature, 1), 0.9 * memory.slowness),
        retreated=jnp.array(False),
        returns=jnp.array(False),
    )


def _aim(memory: _Memory, squared_length: Callable[[Array], Array]) -> _Memory:
    """Choose the next trial: the quasi-Newton step, cut to the radius."""
    here = memory.here
    step = memory.secants.direction(here.move, here.gradient, False if here.proposed is None else here.proposed)
    whole = lax.stop_gradient(jnp.sqrt(squared_length(lax.stop_gradient(step))))
    fraction = jnp.where(whole > memory.radius, memory.radius / whole, 1)
    promise = lax.stop_gradient(-(here.gradient @ step) / here.length)
    leap = memory.replace(trial=here.position + fraction * step, reach=fraction * whole, fraction=fraction)
    memory = tree_where(memory.secants.count == 0, _plain(memory), leap)
    return memory.replace(promise=jnp.where(promise > 1, promise, 1))


def _retreat(memory: _Memory) -> _Memory:
    """After a rejected trial, try a shorter one, then the plain step, and if that was only proposed, an M-step."""
    here, reach = memory.here.position, _RETREAT * memory.reach
    trial, fraction = here + _RETREAT * (memory.trial - here), _RETREAT * memory.fraction
    shorter = memory.replace(trial=trial, reach=reach, fraction=fraction, radius=reach, retreated=jnp.array(True))
    if memory.here.proposed is None:
        return tree_where(memory.retreated, _plain(memory), shorter)
    failed, again = memory.secants.count == 0, memory.replace(trial=here, returns=jnp.array(True))
    return tree_where(failed, again, tree_where(memory.retreated, _plain(memory), shorter))


def _plain(memory: _Memory) -> _Memory:
    """Make the next trial the plain EM step, and learn the curvature anew."""
    here = memory.here
    return memory.replace(
        secants=memory.secants.forgotten(),
        trial=ravel_pytree(here.update.params)[0],
        reach=jnp.sqrt(here.length),
        fraction=jnp.ones_like(memory.fraction),
    )
