"""`fit` and `init`: options are checked here, and the work is handed to the driver."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.base import Algorithm
from jaxem.algorithms.squarem import Squarem
from jaxem.core.control import compiled, is_concrete
from jaxem.core.data import Data
from jaxem.core.entry import as_key, enter, explain, read
from jaxem.core.latent import ComponentModel, positive_integer
from jaxem.core.model import Model
from jaxem.core.pytree import Tree
from jaxem.fitting.driver import Plan, conclude, drive, finish
from jaxem.fitting.lanes import in_lanes
from jaxem.fitting.restarts import restart
from jaxem.fitting.result import Result, Runs, Status, warn_of_trouble
from jaxem.fitting.search import search
from jaxem.fitting.starts import first_sample, make_start, method_number
from jaxem.fitting.stopping import RULES, Rule

_CUSTOM_RESTARTS = 8  # a model without components cannot be repaired, so it gets plain restarts


def fit(
    model: Model,
    data: Any,
    *,
    key: Array | None = None,
    init: Any = None,
    restarts: int | None = None,
    algorithm: Algorithm | None = None,
    tol: Any = None,
    max_steps: Any = None,
    stop: Rule = "gain",
    history: int = 0,
    record: Callable[[Tree], Tree] | None = None,
    axis_name: Any = None,
) -> Result:
    """Fit a model by maximum likelihood, or by maximum posterior density if it has priors.

    Args:
        model: What to fit, such as `Mixture(Gaussian(), 3)`.
        data: The observations, or `Data`.
        key: For the starts, and for algorithms that draw.
        init: Parameters for one run from there; or a starting method: "kmeans", "kmeans++", "random_rows"
            or "random_partition". None mixes the methods.
        restarts: Run this many starts, each to its end. None searches as the library sees fit.
        algorithm: `Squarem()` by default.
        tol: In nats per unit weight. None leaves about 0.01 nat in all; 0 runs exactly `max_steps`.
        max_steps: The limit for one run. The default depends on the algorithm.
        stop: What is held against `tol`: "gain", the estimated fall in F still to come; the last change in
            "energy", "params" or "weights"; or a function of two successive states.
        history: Keep F after the E-step of each of this many first steps.
        record: A function of the parameters, to keep beside `history`.
        axis_name: Inside `shard_map`, the axis over which the rows are sharded.

    Raises:
        ValueError: For bad options, shapes or values. Under `jit` or `vmap`, bad values give the status
            `INVALID_DATA` instead.
    """
    data = read(model, data)
    plan = make_plan(algorithm, tol, max_steps, stop, history, record)
    start, method = (None, method_number(init)) if init is None or isinstance(init, str) else (init, None)
    if restarts is not None:
        restarts = positive_integer(restarts, "restarts")
    if start is not None and restarts not in (None, 1):
        raise ValueError("Given parameters make one run, so restarts has no meaning. For many, use jax.vmap.")
    if start is None or plan.algorithm.draws:
        key = as_key(key, "Without parameters as init=, fit" if start is None else type(plan.algorithm).__name__)
    else:
        key = None

    result = _fit(model, data, start, key, plan, method, restarts, axis_name)
    if is_concrete(result):
        if int(result.status) == Status.INVALID_DATA:
            explain(model, data)
        warn_of_trouble(result, fixed_length=tol is not None and is_concrete(tol) and tol == 0)
    return result


def make_plan(algorithm: Any, tol: Any, max_steps: Any, stop: Rule, history: int, record: Any) -> Plan:
    """The options of a run, checked. Numbers get one type each, so that changing them compiles nothing."""
    algorithm = Squarem() if algorithm is None else algorithm
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"algorithm must be an instance such as jaxem.EM(), not {algorithm!r}.")
    if not callable(stop) and (stop := str(stop).lower()) not in RULES:
        raise ValueError(f"stop must be one of {RULES} or a function of two states, not {stop!r}.")
    if record is not None and not history:
        raise ValueError("record is kept beside the history, so pass history= too, with the number of steps.")
    if tol is None:
        tol = -1.0
    elif is_concrete(tol):
        if not isinstance(tol, numbers.Real | Array) or not float(tol) >= 0:
            raise ValueError(f"tol must be a number of at least 0, not {tol!r}.")
        tol = float(tol)
    if max_steps is None:
        max_steps = algorithm.max_steps
    elif is_concrete(max_steps):
        max_steps = max_steps.item() if isinstance(max_steps, Array) else max_steps
        max_steps = min(positive_integer(max_steps, "max_steps", least=0), 2**31 - 1)
    return Plan(algorithm, tol, max_steps, stop, positive_integer(history, "history", least=0), record)


@compiled("method", "restarts", "axis_name")
def _fit(
    model: Model,
    data: Data,
    start: Tree,
    key: Any,
    plan: Plan,
    method: int | None,
    restarts: int | None,
    axis_name: Any,
) -> Result:
    def solve(model: Model, rows: Any, start: Tree, key: Any, plan: Plan) -> Result:
        return _solve(model, rows, start, key, plan, method, restarts)

    start, rows = enter(model, start, data, axis_name)
    return in_lanes(solve, model, rows, start, key, plan)


def _solve(
    model: Model, rows: Any, start: Tree, key: Any, plan: Plan, method: int | None, restarts: int | None
) -> Result:
    if start is not None:
        result = finish(model, rows, conclude(model, rows, drive(model, rows, start, key, plan)))[0]
        return result.replace(runs=Runs(result.log_likelihood[None], result.status[None]))
    rows = _require_enough(model, rows)
    if restarts is None and isinstance(model, ComponentModel):
        return search(model, rows, key, plan, method)
    return restart(model, rows, key, plan, method, restarts or _CUSTOM_RESTARTS)


def init(model: Model, data: Any, *, key: Array, method: str = "kmeans") -> Tree:
    """Starting parameters, by "kmeans", "kmeans++", "random_rows" or "random_partition"."""
    data = read(model, data)
    params, valid = _init(model, data, as_key(key, "init"), method_number(method))
    if is_concrete(valid) and not valid:
        explain(model, data)
    return params


@compiled("method")
def _init(model: Model, data: Data, key: Array, method: int | None) -> tuple[Tree, Array]:
    rows = _require_enough(model, enter(model, None, data)[1])
    sample = first_sample(model, rows, key) if isinstance(model, ComponentModel) else rows
    return make_start(model, sample, jax.random.fold_in(key, 0), method, jnp.int32(0)), rows.valid


def _require_enough(model: Model, rows: Any) -> Any:
    """A start needs a row for each component."""
    if not isinstance(model, ComponentModel):
        return rows
    units = len(jax.eval_shape(model.units, rows).weights)
    if rows.axis_name is None and units < model.num_components:
        raise ValueError(
            f"The data have {units} rows: too few for {model.num_components} components. "
            "Observations go in rows; if they are in columns, transpose the array."
        )
    return rows.replace(valid=rows.valid & (rows.count >= model.active.sum()))
