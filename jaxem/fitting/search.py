"""The default search: varied starts, then repairs of the best fit, on a sample if the data are large."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.squarem import Squarem
from jaxem.core.assign import softmax
from jaxem.core.control import any_lane
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree, epsilon, select, zeros_like
from jaxem.core.rows import Rows
from jaxem.core.rowwise import RowwiseModel
from jaxem.fitting.driver import Plan, begin, conclude, drive, finish
from jaxem.fitting.probe import probe
from jaxem.fitting.repair import Fit, measured_repair, repair
from jaxem.fitting.result import Result, Runs, Status
from jaxem.fitting.soundness import flaws
from jaxem.fitting.starts import Space, draw_noise, first_sample, fresh_partition, sample_size

_MOST_REPAIRS = 40  # and one for each component


class _Entry(Node):
    """A run that has ended. Its `score` is F, plus the optimism of a sample."""

    result: Result
    score: Array
    fit: Fit


class _Search(Node):
    """A search under way.

    Attributes:
        failures: Repairs since the last one that helped.
    """

    best: _Entry
    runs: Runs
    attempt: Array
    failures: Array
    sample: Rows
    space: Space


def search(model: ComponentModel, rows: Rows, key: Array, plan: Plan, method: int | None) -> Result:
    """The best fit that a search finds. Its runs follow one another, so each can be dropped as soon as it lags."""
    k, size = model.num_components, sample_size(model, rows)
    measures, race = _measures(model, size or rows.size), plan
    starts, patience = _effort(model, rows, size, measures)
    most = starts + (_MOST_REPAIRS + k if k > 1 else 0)
    if size is not None:
        race = plan.replace(algorithm=Squarem(), tol=0.3 / size, max_steps=30, stop="gain")
        if plan.hasty is not None:
            starts, patience = jnp.where(plan.hasty, 1, starts), jnp.where(plan.hasty, 1, patience)
            race = race.replace(max_steps=jnp.where(plan.hasty, 5, 30))
            plan = plan.replace(max_steps=jnp.where(plan.hasty, 2, plan.max_steps))

    def propose(state: _Search, key: Array) -> Array:
        best, space, noise = state.best, state.space, draw_noise(state.space, k, key)
        kinds = [lambda: fresh_partition(space, model.active, method, state.attempt, noise)]
        if measures and isinstance(model, RowwiseModel):
            trials = functools.partial(probe, model, state.sample, best.result.params)
            kinds.append(lambda: measured_repair(trials, space, best.fit, model.active, state.failures, noise))
        elif k > 1:
            kinds.append(lambda: repair(space, best.fit, model.active, state.failures, noise))
        return lax.switch((state.attempt >= starts).astype(jnp.int32), kinds)

    def try_one(state: _Search) -> tuple[_Entry, Array]:
        best, sample, own = state.best, state.sample, jax.random.fold_in(key, state.attempt)
        params = model.from_partition(model.briefly(sample), propose(state, own), own)
        if size is not None:
            params = select(state.attempt == starts, best.result.params, params)
        margin = 0.02 / sample.count if size is None else 0.5 / sample.count + best.fit.optimism.max() / 8
        comparable = (best.result.flaw == 0) & race.algorithm.monotone & race.algorithm.tight
        # A run that splits a rare cluster in place of a common one flatters the sample less.
        to_beat = best.score - margin - (best.fit.optimism.sum() - best.fit.optimism.max() / 2)
        run = drive(model, sample, params, own, race, jnp.where(comparable, to_beat, jnp.inf))

        result = conclude(model, sample, run)
        log_likelihood, logits = model.assess(result.params, model.briefly(sample))
        result, energy = finish(model, sample, result, log_likelihood)
        flaw = flaws(model, model.units(sample), logits, run.state.floored)
        optimism = jnp.zeros(k, rows.dtype) if size is None else _optimism(model, result.params, state.space, logits)
        result = result.replace(flaw=jnp.maximum(result.flaw, flaw.max()))
        entry = _Entry(result, energy + optimism.sum(), Fit(logits, flaw > 0, optimism))
        return entry, margin + 4 * epsilon(energy) * (1 + jnp.abs(energy))

    def resample(state: _Search) -> _Search:
        """Draw a sample that favours what the best fit explains badly. The next run scores that fit on it."""
        params, own = state.best.result.params, jax.random.fold_in(key, most)
        sample = model.subsample(params, model.briefly(rows), size or 0, own).replace(valid=rows.valid)
        return state.replace(best=_forget(state.best), sample=sample, space=Space.of(model, model.units(sample)))

    def step(state: _Search) -> _Search:
        if size is not None and k > 1:
            state = lax.cond(state.attempt == starts, resample, lambda state: state, state)
        (new, margin), old = try_one(state), state.best
        tie = new.result.flaw == old.result.flaw
        wins = (new.result.flaw < old.result.flaw) | (tie & (new.score < old.score - margin))
        entry = Runs(new.result.log_likelihood, new.result.status)
        setback: Any = 1
        if measures:  # if even the best move loses much, only a cluster too large to overlook could pay for it
            much = 100 + 5 * model.num_params(old.result.params) / model.k
            setback = jnp.where((new.score - old.score) * state.sample.count > much, 7, 1).astype(jnp.int32)
        return state.replace(
            best=select(wins, new, old),
            runs=jax.tree.map(lambda log, value: log.at[state.attempt].set(value), state.runs, entry),
            attempt=state.attempt + 1,
            failures=jnp.where(wins | (state.attempt < starts), 0, state.failures + setback),
        )

    def goes_on(state: _Search) -> Array:
        wanted = (state.attempt == 0) | (rows.valid & (state.failures < patience))
        return (state.attempt < most) & any_lane(wanted)

    def guarded_step(state: _Search) -> _Search:
        # The count stays the same in all lanes of a `vmap`, so the branches on it remain branches.
        new = step(state)
        return select(state.failures < patience, new, state).replace(attempt=new.attempt)

    state = lax.while_loop(goes_on, guarded_step, _opening(model, first_sample(model, rows, key), race, most, key))
    result = state.best.result
    if size is not None:
        final = conclude(model, rows, drive(model, rows, model.loosen(result.params), key, plan))
        result = finish(model, model.briefly(rows), final.replace(flaw=jnp.maximum(final.flaw, result.flaw)))[0]
    return result.replace(runs=state.runs)


def _effort(model: ComponentModel, rows: Rows, size: int | None, measures: bool) -> tuple[Any, Any]:
    """How many fresh starts to make, and how many repairs may fail on end. Cheap runs allow more."""
    if model.num_components == 1:
        return 1, 1
    if measures:  # a trial finds a small, hidden cluster about one time in four; a sample may not show it at all
        return 2, jnp.minimum(4 + model.active.sum() // 2, 24 if size is None else 10)
    if size is None:
        runs = min(max(2**21 // (rows.size * model.width(jax.eval_shape(Rows.data, rows))), 10), 30)
    else:  # about as much work as the last run on all rows
        runs = min(max(len(jax.eval_shape(model.units, rows).weights) // (3 * size), 8), 30)
    k = model.typical_k
    # Among many components every start has faults, so repairs pay better.
    return (runs // 2 if k < 16 else 2), runs // 2 + min(k // 2, 12)


def _measures(model: ComponentModel, units: int) -> bool:
    """Whether repairs go by trials, which need a cheap M-step, rows enough to trust, and a dozen (k, u) arrays."""
    suits = isinstance(model, RowwiseModel) and model.exact
    return suits and model.typical_k >= 16 and 2000 <= units <= 2**24 // model.k


def _optimism(model: ComponentModel, params: Tree, space: Space, logits: Array) -> Array:
    """(k,) by how much F on a sample flatters a fit: half a nat a parameter, times the weight of the rows behind it.

    Without this, splitting a common cluster along the sample's noise would beat finding a rare one.
    """
    mass = softmax(logits, space.shares)[0]
    typical = (mass @ space.shares) / jnp.maximum(mass.sum(1), 1e-30)
    return (0.5 * model.num_params(params) / model.k).astype(mass.dtype) * typical * model.active


def _forget(best: _Entry) -> _Entry:
    """Any run beats this."""
    return best.replace(result=best.result.replace(flaw=jnp.int32(4)))


def _opening(model: ComponentModel, sample: Rows, plan: Plan, most: int, key: Array) -> _Search:
    """A search that has made no run."""
    space, zero = Space.of(model, model.units(sample)), jnp.int32(0)
    k, u = model.num_components, len(space.shares)

    def result() -> Result:
        return conclude(model, sample, begin(model, sample, model.blank(sample, key), key, plan))

    fit = Fit(jnp.zeros((k, u), sample.dtype), jnp.zeros(k, bool), jnp.zeros(k, sample.dtype))
    best = _forget(_Entry(zeros_like(jax.eval_shape(result)), jnp.zeros((), sample.dtype), fit))
    unrun = Runs(jnp.full(most, -jnp.inf, sample.dtype), jnp.full(most, Status.DROPPED, jnp.int32))
    return _Search(best, unrun, zero, zero, sample, space)
