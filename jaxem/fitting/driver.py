"""The one loop: step an algorithm until a stopping rule or a failure ends the run."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.fitting.progress import show_step
from jaxem.fitting.result import Flaw, Result, Status
from jaxem.fitting.stopping import Progress, Rule, default_tolerance, measure
from jaxem.numerics.control import any_lane, array_module, compiled, fetch, placeholder
from jaxem.numerics.pytree import Node, Tree, all_finite, static, tree_where
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.model import Model, Prepared
from jaxem.protocols.starts import Guide

RUNNING = -1

_PAUSE = 0.25  # seconds after which a plain call returns to Python, where Ctrl-C can reach it
_PAUSE_WORK, _LEAST_WORK = 2**34, 2**22  # cells of data times parameters: read in about that time, and in one step
_SELDOM_PAUSED = 1000  # steps


class Plan(Node):
    """The options of a run, as `fit` describes them. A negative `tol` stands for the default."""

    algorithm: Algorithm
    tol: Any
    max_steps: Any
    stop: Rule = static(default="gain")
    history: int = static(default=0)
    record: Callable[[Tree], Tree] | None = static(default=None)
    progress: bool = static(default=False)


class Run(Node):
    """A run under way.

    Attributes:
        checked: The last parameters at which F was found to be finite and no higher.
    """

    state: State
    checked: Tree
    progress: Progress
    steps: Array
    status: Array
    history: Array
    recorded: Tree


class Start(Node):
    """Where a run begins.

    Attributes:
        number: Which of a fit's own starts this is. None for parameters that the user gave.
        guide: A partition that the first steps hold the observations in, if `guided`. `params` are then just an anchor.
    """

    params: Tree
    number: Any = None
    guide: Guide | None = None
    guided: Any = np.True_


class Outcome(Node):
    """A run that has ended.

    Attributes:
        energy: F at its parameters, once `scored`.
        shares, floored: (k,) as in `State`.
    """

    result: Result
    energy: Any
    log_prior: Any
    shares: Array
    floored: Array


def common_floors(floored: Array, among: Array) -> Array:
    """In how many directions all these components rest on a floor. Those are the data's fault, not the fit's."""
    return jnp.min(jnp.where(among, floored, jnp.iinfo(floored.dtype).max))


def guided_steps(model: Model) -> int:
    """How many steps of the default algorithm fit a model to a partition."""
    return 1 if model.exact else 20


def begin(model: Model, rows: Prepared, params: Tree, key: Array | None, plan: Plan) -> Run:
    """A run that has taken no step."""
    state = plan.algorithm.init(model, params, rows, key=key)
    status = jnp.where(
        rows.valid, jnp.where(plan.max_steps > 0, RUNNING, Status.MAX_STEPS.value), Status.INVALID_DATA.value
    )

    def blank(leaf: Any) -> Array:
        filler = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
        return jnp.full((plan.history, *leaf.shape), filler, leaf.dtype)

    recorded = jax.tree.map(blank, jax.eval_shape(plan.record, params)) if plan.record else None
    progress = Progress.before(state)
    return Run(state, params, progress, jnp.int32(0), status.astype(jnp.int32), blank(state.energy), recorded)


def advance(model: Model, rows: Prepared, run: Run, plan: Plan, to_beat: Array | None = None) -> Run:
    """One step, and the verdict on it. The run is dropped once it cannot bring F under `to_beat`."""
    old = run.state
    new = plan.algorithm.step(model, old, rows)
    if plan.progress:
        show_step(new.energy, rows)
    steps = run.steps + 1
    tol = jnp.where(plan.tol < 0, default_tolerance(rows), plan.tol)
    may_swing = not (plan.algorithm.monotone or plan.algorithm.fluctuates)
    progress = run.progress.after(new, measure(plan.stop, model, rows, old, new) < tol, may_swing)

    finite = jnp.isfinite(new.energy)
    # F may rise at first, since a start may lie under a floor, and at any time while a floor binds, since the floor of
    # arithmetic moves with its component.
    excused = (steps <= 2) | jnp.any(new.floored + old.floored > 0) | (not plan.algorithm.monotone)
    rose = ~excused & (new.energy > old.energy + 64 * (new.noise + old.noise))
    verdicts = {
        Status.NON_FINITE: ~(finite & all_finite(new.params)),
        Status.DECREASED: rose,
        Status.CONVERGED: (tol > 0) & progress.is_done(plan.stop, steps),
        Status.MAX_STEPS: steps >= plan.max_steps,
    }
    if to_beat is not None:
        lags = new.energy - 10 * jnp.maximum(new.remaining, old.remaining / 4) > to_beat
        # A collapsed run can take thousands of tiny steps and seldom wins, so the search gives it up.
        verdicts[Status.DROPPED] = lags | (jnp.isfinite(to_beat) & (steps > 100) & jnp.any(new.floored > 0))
    status = jnp.int32(RUNNING)
    for verdict, holds in reversed(verdicts.items()):
        status = jnp.where(holds, jnp.int32(verdict), status)

    history, recorded = run.history, run.recorded
    if plan.history:
        entry = (new.energy, plan.record(old.params) if plan.record else None)
        history, recorded = jax.tree.map(
            lambda log, value: log.at[run.steps].set(value, mode="drop"), (history, recorded), entry
        )
    return Run(new, tree_where(finite & ~rose, old.params, run.checked), progress, steps, status, history, recorded)


def _has_failed(run: Run) -> Array:
    return (run.status >= Status.DECREASED.value) & (run.status <= Status.INVALID_DATA.value)


def last_sound(run: Run) -> Tree:
    """The parameters that a run ends with."""
    return tree_where(_has_failed(run), run.checked, run.state.params)


def conclude(model: Model, rows: Prepared, run: Run, energy: Array | None = None) -> Outcome:
    """The outcome of a run that has ended. Its log-likelihood is NaN, unless the algorithm knew its last `energy`."""
    state, failed = run.state, _has_failed(run)
    unknown: Any = np.array(np.nan, state.energy.dtype)
    params, empty = last_sound(run), model.num_components > 0 and state.shares * rows.effective_size < 1e-3
    log_prior = jnp.asarray(model.log_prior(params), unknown.dtype)
    result = Result(
        params=params,
        log_likelihood=unknown if energy is None else jnp.where(failed, unknown, -energy * rows.total - log_prior),
        status=run.status,
        num_steps=run.steps,
        num_passes=jnp.ceil(state.passes).astype(jnp.int32),
        collapsed=(empty | (state.floored > 0)) & model.used(params),
        history=run.history,
        recorded=run.recorded,
        runs=None,
        flaw=jnp.where(failed, np.int32(Flaw.FAILED), np.int32(Flaw.SOUND)),
    )
    return Outcome(result, unknown if energy is None else energy, log_prior, state.shares, state.floored)


def finish(model: Model, rows: Prepared, outcome: Outcome) -> Outcome:
    """The outcome with its log-likelihood, which takes a pass."""
    return scored(model, rows, outcome, _log_likelihood(model, outcome.result.params, rows))


@compiled()
def _log_likelihood(model: Model, params: Tree, rows: Prepared) -> Array:
    return model.log_likelihood(params, rows)


def scored(model: Model, rows: Prepared, outcome: Outcome, log_likelihood: Array) -> Outcome:
    """The outcome with this log-likelihood."""
    result = outcome.result
    known = fetch((log_likelihood, rows.valid, rows.total, outcome.log_prior, result.status, result.flaw))
    xp, (log_likelihood, valid, total, log_prior, status, flaw) = array_module(known), known
    log_likelihood = xp.where(valid, log_likelihood, np.nan)
    broken = valid & model.has_likelihood & ~xp.isfinite(log_likelihood)
    status, flaw = xp.where(broken, np.int32(Status.NON_FINITE), status), xp.where(broken, np.int32(Flaw.FAILED), flaw)
    result = result.replace(log_likelihood=model.reported(log_likelihood, log_prior), status=status, flaw=flaw)
    return outcome.replace(result=result, energy=-(log_likelihood + log_prior) / total)


def drive(model: Model, rows: Prepared, start: Start, key: Array | None, plan: Plan, to_beat: Any = None) -> Outcome:
    """Run from the start to the end. A plain call pauses now and then, which changes nothing else."""
    xp, dtype = array_module(rows, start), rows.total.dtype
    # One type for each number, so that all runs share one compiled loop.
    plan = plan.replace(tol=xp.asarray(plan.tol, dtype), max_steps=xp.asarray(plan.max_steps, np.int32))
    arguments = model, rows, start, key, plan, None if to_beat is None else xp.asarray(to_beat, dtype)
    if xp is jnp:
        return _proceed(*arguments, None, None)[1]
    # A guess at the cost of a step; later ones are timed.
    size, entries = (sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in (rows, start.params))
    steps = _PAUSE_WORK // max(size * entries, _LEAST_WORK)
    if steps >= _SELDOM_PAUSED:  # handing the state of a run back and forth would cost more than the run
        outcome = _proceed(*arguments, None, np.int32(steps))[1]
        if int(outcome.result.status) != RUNNING:
            return outcome
    run, steps = placeholder(_unbegun.eval_shape(model, rows, start.params, key, plan)), max(steps, 4)  # type: ignore[attr-defined]
    while True:
        began = time.perf_counter()
        run, outcome = _proceed(*arguments, run, np.int32(steps))
        if int(run.status) != RUNNING:
            return outcome
        steps = int(min(max(steps * _PAUSE / (time.perf_counter() - began), 1), 16 * steps, 2**20))


_unbegun = compiled()(begin)


@compiled()
def _proceed(
    model: Any, rows: Prepared, start: Start, key: Any, plan: Plan, to_beat: Any, paused: Run | None, steps: Any
) -> tuple[Any, Outcome]:
    """The compiled loop. It goes on with the `paused` run if that is `RUNNING`, and takes at most `steps` steps."""
    resumes = False if paused is None else paused.status == RUNNING
    if start.number is not None and key is not None:
        key = jax.random.fold_in(key, start.number)

    def run_from(params: Tree, rows: Prepared, plan: Plan, to_beat: Any, steps: Any) -> Run:
        run = begin(model, rows, params if start.number is None else model.loosen(params), key, plan)
        run = run if paused is None else tree_where(resumes, paused, run)
        until = None if steps is None else run.steps + steps

        def goes_on(run: Run) -> Array:
            return (run.status == RUNNING) & (until is None or run.steps < until)

        return lax.while_loop(goes_on, lambda run: advance(model, rows, run, plan, to_beat), run)

    def phase(number: Array, carry: tuple[Tree, Run]) -> tuple[Tree, Run]:
        """First the steps that are held to the partition, then the free run. One loop serves both."""
        guiding, guide = number == 0, start.guide
        assert guide is not None
        weights = None if guide.weights is None else jnp.where(guiding, guide.weights, 1)
        seen = model.starts.guided(rows, Guide(guide.owner, guide.held & guiding, guide.closed & guiding, weights))
        limit = guided_steps(model)
        own = plan.replace(tol=jnp.where(guiding, 0, plan.tol), max_steps=jnp.where(guiding, limit, plan.max_steps))
        bar = None if to_beat is None else jnp.where(guiding, jnp.inf, to_beat)
        run = run_from(carry[0], seen, own, bar, None if steps is None else jnp.where(guiding, limit, steps))
        return tree_where(guiding & guided, model.starts.after_guide(last_sound(run), rows, key), carry[0]), run

    if start.guide is None:
        run = run_from(start.params, rows, plan, to_beat, steps)
    else:
        guided = start.guided & ~jnp.asarray(resumes)
        anchor = tree_where(guided, model.constrain(model.starts.before_guide(start.params)), start.params)
        run = begin(model, rows, start.params, key, plan) if paused is None else paused
        run = lax.fori_loop(jnp.where(any_lane(guided), 0, 1), 2, phase, (anchor, run))[1]
    return None if paused is None else run, conclude(model, rows, run, plan.algorithm.last_energy(model, run.state))
