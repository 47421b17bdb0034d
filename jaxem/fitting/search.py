"""The default search: varied starts, then repairs of the best fit, on a sample if the data are large."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.squarem import Squarem
from jaxem.core.control import any_lane
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, select, zeros_like
from jaxem.core.rows import Rows
from jaxem.fitting.driver import Plan, begin, conclude, drive, finish
from jaxem.fitting.repair import repair
from jaxem.fitting.result import Result, Runs, Status
from jaxem.fitting.soundness import flaws
from jaxem.fitting.starts import Space, first_sample, fresh_owners, from_owners, sample_size

_MOST_REPAIRS = 40  # and two for each component


class _Best(Node):
    """The best run so far, and what a repair needs to know of it."""

    result: Result
    energy: Array
    logits: Array
    flawed: Array


class _Search(Node):
    """A search under way.

    Attributes:
        failures: Repairs since the last one that helped.
    """

    best: _Best
    runs: Runs
    attempt: Array
    failures: Array
    sample: Rows
    space: Space


def search(model: ComponentModel, rows: Rows, key: Array, plan: Plan, method: int | None) -> Result:
    """The best fit that a search finds. Its runs follow one another, so each can be dropped as soon as it lags."""
    k, size = model.num_components, sample_size(model, rows)
    starts, patience = _effort(model, rows, size)
    most = starts + (_MOST_REPAIRS + 2 * k if k > 1 else 0)
    keys = jax.random.split(key, most + 1)
    sample = first_sample(model, rows, keys[most])
    race = plan if size is None else plan.replace(algorithm=Squarem(), tol=0.3 / size, max_steps=30, stop="gain")

    def try_one(state: _Search) -> tuple[_Best, Array]:
        best, sample, space, key = state.best, state.sample, state.space, keys[state.attempt]

        def fresh() -> Array:
            return fresh_owners(space, model.active, method, state.attempt, key)

        def repaired() -> Array:
            return repair(space, best.logits, best.flawed, model.active, state.failures, key)

        owners = lax.cond(state.attempt < starts, fresh, repaired) if k > 1 else fresh()
        params = from_owners(model, sample, owners, key)
        if size is not None:
            params = select(state.attempt == starts, best.result.params, params)
        margin = (0.02 if size is None else 0.5) / sample.count
        comparable = (best.result.flaw == 0) & race.algorithm.monotone & race.algorithm.tight
        run = drive(model, sample, params, key, race, jnp.where(comparable, best.energy - margin, jnp.inf))
        result, energy = finish(model, sample, conclude(model, sample, run))
        logits = model.unit_logits(result.params, sample)
        flaw = flaws(model, model.units(sample), logits, run.state.floored)
        result = result.replace(flaw=jnp.maximum(result.flaw, flaw.max()))
        return _Best(result, energy, logits, flaw > 0), margin + 4 * run.state.noise

    def resample(state: _Search) -> _Search:
        """Draw a sample that favours what the best fit explains badly. The next run scores that fit on it."""
        sample = model.subsample(state.best.result.params, rows, size or 0, keys[starts])
        return state.replace(best=_forget(state.best), sample=sample, space=Space.of(model, model.units(sample)))

    def step(state: _Search) -> _Search:
        if size is not None and k > 1:
            state = lax.cond(state.attempt == starts, resample, lambda state: state, state)
        (new, margin), best = try_one(state), state.best
        tie = new.result.flaw == best.result.flaw
        wins = (new.result.flaw < best.result.flaw) | (tie & (new.energy < best.energy - margin))
        entry = Runs(new.result.log_likelihood, new.result.status)
        return state.replace(
            best=select(wins, new, best),
            runs=jax.tree.map(lambda log, value: log.at[state.attempt].set(value), state.runs, entry),
            attempt=state.attempt + 1,
            failures=jnp.where(wins | (state.attempt < starts), 0, state.failures + 1),
        )

    def goes_on(state: _Search) -> Array:
        wanted = (state.attempt == 0) | (rows.valid & (state.failures < patience))
        return (state.attempt < most) & any_lane(wanted)

    def guarded_step(state: _Search) -> _Search:
        # The count stays the same in all lanes of a `vmap`, so the branches on it remain branches.
        new = step(state)
        return select(state.failures < patience, new, state).replace(attempt=new.attempt)

    unrun = Runs(jnp.full(most, -jnp.inf, rows.dtype), jnp.full(most, Status.DROPPED, jnp.int32))
    space = Space.of(model, model.units(sample))
    best = _forget(_nothing(model, sample, space, race, key))
    state = lax.while_loop(goes_on, guarded_step, _Search(best, unrun, jnp.int32(0), jnp.int32(0), sample, space))
    result = state.best.result
    if size is not None:
        final = conclude(model, rows, drive(model, rows, result.params, key, plan))
        result = finish(model, rows, final.replace(flaw=jnp.maximum(final.flaw, result.flaw)))[0]
    return result.replace(runs=state.runs)


def _effort(model: ComponentModel, rows: Rows, size: int | None) -> tuple[int, int]:
    """How many fresh starts to make, and how many repairs may fail on end. Cheap runs allow more."""
    if model.num_components == 1:
        return 1, 1
    if size is None:
        runs = min(max(2**21 // (rows.size * model.width(jax.eval_shape(Rows.data, rows))), 10), 30)
    else:  # about as much work as the last run on all rows
        runs = min(max(len(jax.eval_shape(model.units, rows).weights) // (3 * size), 8), 30)
    k = model.num_components
    # Among many components every start has faults, so repairs pay better.
    return (runs // 2 if k < 16 else 2), runs // 2 + k // 2


def _forget(best: _Best) -> _Best:
    """Any run beats this."""
    return best.replace(result=best.result.replace(flaw=jnp.int32(4)))


def _nothing(model: ComponentModel, sample: Rows, space: Space, plan: Plan, key: Array) -> _Best:
    """Zeros in the shape of a `_Best`."""
    k, u = model.num_components, len(space.shares)

    def result() -> Result:
        return conclude(model, sample, begin(model, sample, model.blank(sample, key), key, plan))

    logits = jnp.zeros((k, u), sample.dtype)
    return _Best(zeros_like(jax.eval_shape(result)), jnp.zeros((), sample.dtype), logits, jnp.zeros(k, bool))
