"""Derivatives of the steps that a run took."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.control import when
from jaxem.core.latent import ComponentModel
from jaxem.core.model import Model
from jaxem.core.pytree import Tree
from jaxem.fitting.driver import RUNNING, Plan, Run, advance, begin, conclude, finish
from jaxem.fitting.result import Result, Runs
from jaxem.fitting.starts import first_sample, make_start


def unroll(model: Model, rows: Any, start: Tree, key: Array | None, plan: Plan, length: int) -> Result:
    """A run of at most `length` steps that reverse mode can follow. It stores each step's state, but no pass."""

    def step(run: Run) -> Run:
        run = advance(model, rows, run, plan)
        # The estimates of progress are infinite at times, and even a zero cotangent would turn NaN in them.
        frozen = lax.stop_gradient(run)
        state = frozen.state.replace(params=run.state.params, memory=run.state.memory)
        return run.replace(state=state, progress=frozen.progress)

    @jax.checkpoint
    def step_if_running(run: Run, _: None) -> tuple[Run, None]:
        return when(run.status == RUNNING, step, run), None

    run = lax.scan(step_if_running, begin(model, rows, start, key, plan), length=length)[0]
    result = finish(model, rows, conclude(model, rows, run))[0]
    return result.replace(runs=Runs(result.log_likelihood[None], result.status[None]))


def unroll_start(
    model: Model, rows: Any, key: Array, plan: Plan, length: int, method: int | None, found: Result | None
) -> Result:
    """The winner among the restarts that were `found`, or else the first start, from the making of that start."""
    index = jnp.int32(0) if found is None else jnp.argmax(found.runs.log_likelihood == found.log_likelihood)
    own = jax.random.fold_in(key, index)
    sample = first_sample(model, rows, key) if isinstance(model, ComponentModel) else rows
    result = unroll(model, rows, make_start(model, sample, own, method, index.astype(jnp.int32)), own, plan, length)
    return result if found is None else result.replace(runs=found.runs, flaw=found.flaw)
