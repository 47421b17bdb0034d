"""The one loop: step an algorithm until a stopping rule or a failure ends the run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.base import Algorithm, State
from jaxem.core.model import Model
from jaxem.core.pytree import Node, Tree, all_finite, select, static
from jaxem.fitting.progress import show_step
from jaxem.fitting.result import Result, Status
from jaxem.fitting.soundness import common_floors
from jaxem.fitting.stopping import Progress, Rule, default_tolerance, measure

RUNNING = -1


class Plan(Node):
    """The options of a run, as `fit` describes them. A negative `tol` stands for the default.

    Where `hasty` holds, a search of large data only sizes the model up, and stops well short of convergence.
    """

    algorithm: Algorithm
    tol: Any
    max_steps: Any
    stop: Rule = static(default="gain")
    history: int = static(default=0)
    record: Callable[[Tree], Tree] | None = static(default=None)
    progress: bool = static(default=False)
    hasty: Any = None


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


def begin(model: Model, rows: Any, params: Tree, key: Array | None, plan: Plan) -> Run:
    """A run that has taken no step."""
    state = plan.algorithm.init(model, params, rows, key=key)
    status = jnp.where(rows.valid, jnp.where(plan.max_steps > 0, RUNNING, Status.MAX_STEPS), Status.INVALID_DATA)

    def blank(leaf: Any) -> Array:
        filler = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
        return jnp.full((plan.history, *leaf.shape), filler, leaf.dtype)

    recorded = jax.tree.map(blank, jax.eval_shape(plan.record, params)) if plan.record else None
    progress = Progress.before(state)
    return Run(state, params, progress, jnp.int32(0), status.astype(jnp.int32), blank(state.energy), recorded)


def advance(model: Model, rows: Any, run: Run, plan: Plan, to_beat: Array | None = None) -> Run:
    """One step, and the verdict on it. The run is dropped once it cannot bring F under `to_beat`."""
    old = run.state
    new = plan.algorithm.step(model, old, rows)
    if plan.progress:
        show_step(new.energy, rows)
    steps = run.steps + 1
    tol = jnp.where(plan.tol < 0, default_tolerance(rows), plan.tol)
    progress = run.progress.after(new, measure(plan.stop, model, rows, old, new) < tol, steps)

    finite = jnp.isfinite(new.energy)
    # A start may lie under a floor, and a floor may move with its component.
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
        # A run can crawl along a floor for thousands of steps, and would rank behind a sound one anyway.
        spike = new.floored > common_floors(new.floored, model.active)
        verdicts[Status.DROPPED] = lags | (jnp.isfinite(to_beat) & (steps > 100) & jnp.any(spike & model.active))
    status = jnp.int32(RUNNING)
    for verdict, holds in reversed(verdicts.items()):
        status = jnp.where(holds, jnp.int32(verdict), status)

    history, recorded = run.history, run.recorded
    if plan.history:
        entry = (new.energy, plan.record(old.params) if plan.record else None)
        history, recorded = jax.tree.map(
            lambda log, value: log.at[run.steps].set(value, mode="drop"), (history, recorded), entry
        )
    return Run(new, select(finite & ~rose, old.params, run.checked), progress, steps, status, history, recorded)


def conclude(model: Model, rows: Any, run: Run) -> Result:
    """The result of a run that has ended, still without its log-likelihood."""
    state = run.state
    failed = (run.status == Status.NON_FINITE) | (run.status == Status.DECREASED)
    empty = state.shares * rows.observations < 1e-3
    return Result(
        params=select(failed | (run.status == Status.INVALID_DATA), run.checked, state.params),
        log_likelihood=jnp.full_like(state.energy, jnp.nan),
        status=run.status,
        num_steps=run.steps,
        num_passes=jnp.ceil(state.passes).astype(jnp.int32),
        collapsed=(empty | (state.floored > 0)) & model.active,
        history=run.history,
        recorded=run.recorded,
        runs=None,
        flaw=jnp.where(failed | (run.status >= Status.INVALID_DATA), 3, 0).astype(jnp.int32),
    )


def finish(model: Model, rows: Any, result: Result, known: Array | None = None) -> tuple[Result, Array]:
    """The result with its log-likelihood, unless that is `known`; and F there."""
    log_likelihood = model.log_likelihood(result.params, rows) if known is None else known
    log_likelihood = jnp.where(rows.valid, log_likelihood, jnp.nan)
    broken = rows.valid & model.has_likelihood & ~jnp.isfinite(log_likelihood)
    status, flaw = (
        jnp.where(broken, jnp.int32(Status.NON_FINITE), result.status),
        jnp.where(broken, 3, result.flaw),
    )
    energy = -(log_likelihood + model.log_prior(result.params)) / rows.total
    return result.replace(log_likelihood=log_likelihood, status=status, flaw=flaw), energy


def drive(model: Model, rows: Any, params: Tree, key: Array | None, plan: Plan, to_beat: Array | None = None) -> Run:
    """Run from `params` to the end."""
    return lax.while_loop(
        lambda run: run.status == RUNNING,
        lambda run: advance(model, rows, run, plan, to_beat),
        begin(model, rows, params, key, plan),
    )
