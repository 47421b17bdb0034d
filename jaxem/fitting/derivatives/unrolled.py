"""Derivatives of the steps that a run took."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.fitting.driver import RUNNING, Plan, Run, advance, begin, conclude, finish, guided_steps, last_sound
from jaxem.fitting.result import Result, Runs
from jaxem.fitting.search.explore import fresh_move
from jaxem.fitting.search.problem import Problem
from jaxem.numerics.control import when
from jaxem.numerics.pytree import Tree
from jaxem.protocols.model import Model, Prepared


def unroll(model: Model, rows: Prepared, start: Tree, key: Array | None, plan: Plan, length: int) -> Result:
    """A run of at most `length` steps that reverse mode can follow."""
    result = finish(model, rows, conclude(model, rows, _steps(model, rows, start, key, plan, length))).result
    return result.replace(runs=Runs.of_one(result))


def _steps(model: Model, rows: Prepared, start: Tree, key: Array | None, plan: Plan, length: int) -> Run:
    """Reverse mode stores each step's state, but no pass."""

    def step(run: Run) -> Run:
        run = advance(model, rows, run, plan)
        # The estimates of progress are infinite at times, and even a zero cotangent would turn NaN in them.
        frozen = lax.stop_gradient(run)
        state = frozen.state.replace(params=run.state.params, memory=run.state.memory)
        return run.replace(state=state, progress=frozen.progress)

    @jax.checkpoint
    def step_if_running(run: Run, _: None) -> tuple[Run, None]:
        return when(run.status == RUNNING, step, run), None

    return lax.scan(step_if_running, begin(model, rows, start, key, plan), length=length)[0]


def guided_start(problem: Problem, method: str | None, number: Array) -> Tree:
    """The start of this number, made by steps that reverse mode can follow."""
    model, key = problem.model, jax.random.fold_in(problem.key, number)
    if not model.num_components:
        return model.numbered_start(problem.rows, problem.key, number)
    sample = problem.sample()
    start = problem.start(sample, number, fresh_move(problem, sample, method, number))
    assert start.guide is not None
    held, steps = model.starts.guided(sample.rows, lax.stop_gradient(start.guide)), guided_steps(model)
    anchor = model.loosen(model.starts.before_guide(start.params))
    run = _steps(model, held, anchor, key, Plan(problem.algorithm, 0.0, steps), steps)
    return model.loosen(model.starts.after_guide(last_sound(run), sample.rows, key))


def unroll_start(problem: Problem, plan: Plan, length: int, method: str | None, found: Result | None) -> Result:
    """The winner among the restarts that were `found`, or else the first start, from the making of that start."""
    number = jnp.int32(0) if found is None else jnp.argmax(found.runs.log_likelihood == found.log_likelihood)
    start, key = guided_start(problem, method, number), jax.random.fold_in(problem.key, number)
    result = unroll(problem.model, problem.rows, start, key, plan, length)
    return result if found is None else result.replace(runs=found.runs, flaw=found.flaw)
