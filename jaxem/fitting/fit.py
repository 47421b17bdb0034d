"""`fit` and `init`: options are checked here, and the work is handed to the driver."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.default import default_for_data, with_draws
from jaxem.algorithms.em import EM
from jaxem.algorithms.gradient import Gradient
from jaxem.algorithms.squarem import Squarem
from jaxem.data.arrays import Data, Reread, refuse_destroyed
from jaxem.data.names import names_in, with_names
from jaxem.data.padding import Padded, Slack, Widened
from jaxem.data.shards import Layout, layout_of
from jaxem.entry import absorb, as_key, enter, explain, is_false, over_rows, read
from jaxem.fitting import precision
from jaxem.fitting.derivatives.implicit import with_implicit_derivative
from jaxem.fitting.derivatives.unrolled import guided_start, unroll, unroll_start
from jaxem.fitting.designs import check_designs
from jaxem.fitting.driver import Plan, Start, drive, finish
from jaxem.fitting.lanes import in_lanes, side_by_side
from jaxem.fitting.progress import require_tqdm, show_end
from jaxem.fitting.result import Result, Runs, Status, warn_of_trouble
from jaxem.fitting.search.explore import first_start, restart, search
from jaxem.fitting.search.problem import Problem
from jaxem.fitting.search.settings import METHODS
from jaxem.fitting.stopping import RULES, Rule
from jaxem.fitting.survey import Survey, survey
from jaxem.numerics.checks import one_of, positive_integer
from jaxem.numerics.control import array_module, compiled, fetch, is_concrete, runs_now, varying_axes
from jaxem.numerics.pytree import Tree
from jaxem.protocols.algorithm import Algorithm
from jaxem.protocols.model import Model, Prepared


class _Options(NamedTuple):
    """What a fit is compiled for. `unrolled` is the most steps to differentiate, or None for implicit derivatives."""

    method: str | None
    restarts: int | None
    unrolled: int | None
    axis_name: Any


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
    derivative: str = "implicit",
    progress: bool = False,
    axis_name: Any = None,
) -> Result:
    """Fit a model by maximum likelihood, or by maximum posterior density if it has priors.

    Args:
        model: What to fit, such as `Mixture(Gaussian(), 3)`.
        data: The observations, or `Data`. Their rows may be sharded.
        key: For the starts, and for algorithms that draw.
        init: Parameters for one run from there; or a starting method: "kmeans", "kmeans++", "random_rows"
            or "random_partition". None mixes the methods.
        restarts: Run this many starts, each to its end. None searches as the library sees fit.
        algorithm: `Squarem()` by default, or `QuasiNewton()` for a large mixture or a model whose EM is slow.
        tol: In nats per unit weight. None leaves about 0.01 nat in all; 0 runs exactly `max_steps`.
        max_steps: The limit for one run. The default depends on the algorithm.
        stop: What is held against `tol`: "gain", the estimated fall in F still to come; the last change in
            "energy", "params" or "weights"; or a function of two successive states.
        history: Keep F after the E-step of each of this many first steps.
        record: A function of the parameters, to keep beside `history`.
        derivative: "implicit" differentiates the fixed point of the EM map, and gives NaN for a run that has not
            converged. "unrolled" differentiates the steps taken, up to a static `max_steps`; its defaults are
            `EM()` and 8 restarts.
        progress: Show a bar that counts the steps of all runs. It needs tqdm.
        axis_name: Inside `shard_map`, the axis over which the rows are sharded.

    Raises:
        ValueError: For bad options, shapes or values. Under `jit` or `vmap`, bad values give the status
            `INVALID_DATA` instead.
    """
    options = {"algorithm": algorithm, "tol": tol, "max_steps": max_steps, "stop": stop, "history": history}
    options |= {"record": record, "progress": progress}
    result = fit_quietly(model, data, key, init, restarts, derivative, axis_name, **options)
    if is_concrete(result):
        warn_of_trouble(model, result, fixed_length=tol is not None and is_concrete(tol) and tol == 0)
    return result


def fit_quietly(
    model: Model,
    data: Any,
    key: Any = None,
    init: Any = None,
    restarts: int | None = None,
    derivative: str = "implicit",
    axis_name: Any = None,
    algorithm: Algorithm | None = None,
    **run_options: Any,
) -> Result:
    """`fit` without its warnings."""
    model, data = absorb(model, data)
    reread = functools.partial(read, model, data, names := names_in(init))
    data = reread()
    if algorithm is None:  # the length of an extrapolation is not a smooth function of the data
        algorithm = EM() if derivative == "unrolled" else default_for_data(model, data)
    plan = make_plan(algorithm, **run_options)
    if derivative not in ("implicit", "unrolled"):
        raise ValueError(f'derivative must be "implicit" or "unrolled", not {derivative!r}.')
    plan = plan.replace(algorithm=with_draws(model, plan.algorithm))
    start, key, method, restarts = read_start(init, key, restarts, plan)
    unrolled = None
    if derivative == "unrolled":
        unrolled = positive_integer(plan.max_steps, 'With derivative="unrolled", max_steps', least=0)
    _check_axes(model, plan, data, (model, start, key), axis_name)

    layout = layout_of(data) if axis_name is None else None
    options = _Options(method, restarts, unrolled, axis_name)
    refuse_destroyed(data, reread, model)
    if layout is None and axis_name is None and unrolled is None and runs_now((model, data, start, key, plan)):
        result = _fit_now(model, data, reread, start, key, plan, options)
    else:
        result = _fit(model, data, start, key, plan, options, layout)
        if is_concrete(result) and int(result.status) == Status.INVALID_DATA:
            explain(model, data)
    check_designs(model, reread, result.log_likelihood.dtype)
    return with_names(result, names)


def fit_sample(model: Model, sample: Data, key: Array, plan: Plan, method: str | None, restarts: int | None) -> Result:
    """A plain fit to data that have been read already."""
    return _fit_now(model, sample, lambda: sample, None, key, plan, _Options(method, restarts, None, None))


def read_start(init: Any, key: Any, restarts: Any, plan: Plan) -> tuple[Tree, Any, str | None, int | None]:
    """`(start, key, method, restarts)`, checked against each other."""
    if isinstance(init, Result):
        raise ValueError("init must be parameters or the name of a method. To go on from a fit, pass result.params.")
    start, method = (None, _method(init)) if init is None or isinstance(init, str) else (init, None)
    if restarts is not None:
        restarts = positive_integer(restarts, "restarts")
    if start is not None and restarts not in (None, 1):
        raise ValueError("Given parameters make one run, so restarts has no meaning. For many, use jax.vmap.")
    if start is None or plan.algorithm.draws:
        purpose = "Without parameters as init=, fit" if start is None else type(plan.algorithm).__name__
        return start, as_key(key, purpose), method, restarts
    return start, None, method, restarts


def _method(name: str | None) -> str | None:
    return None if name is None else one_of(name, tuple(METHODS), "The starting method")


def make_plan(
    algorithm: Any,
    tol: Any = None,
    max_steps: Any = None,
    stop: Rule = "gain",
    history: int = 0,
    record: Any = None,
    progress: bool = False,
) -> Plan:
    """The options of a run, checked. Numbers get one type each, so that changing them compiles nothing."""
    algorithm = Squarem() if algorithm is None else algorithm
    if not isinstance(algorithm, Algorithm):
        raise ValueError(
            f"algorithm must be an instance such as jaxem.EM() or jaxem.Gradient(optimizer), not {algorithm!r:.60}."
        )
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
    if progress:
        require_tqdm()
    history = positive_integer(history, "history", least=0)
    return Plan(algorithm, tol, max_steps, stop, history, record, bool(progress))


def _check_axes(model: Model, plan: Plan, data: Data, shared: Tree, axis_name: Any) -> None:
    """Inside a user's `shard_map`, only the rows may differ between devices, and only along `axis_name`."""
    if not model.has_rows:
        return  # its own functions may sum over the devices
    named = set(axis_name if isinstance(axis_name, tuple) else [axis_name])
    if stray := (varying_axes(data) - named) | varying_axes(shared):
        raise ValueError(
            f"The arguments differ along the mapped axes {sorted(stray)}. For one fit to sharded rows, pass "
            "axis_name= and give all devices the same key and start. For a fit on each device, use jax.vmap on "
            "sharded arguments, or give shard_map check_vma=False."
        )
    takes_gradients = not model.exact or isinstance(plan.algorithm, Gradient)
    if axis_name is not None and takes_gradients and not varying_axes(data):
        raise ValueError("This fit takes gradients, which add over shards only in a shard_map with check_vma=True.")


def _fit_now(
    model: Model,
    data: Data,
    reread: Reread,
    start: Tree,
    key: Any,
    plan: Plan,
    options: _Options,
) -> Result:
    """A plain call: padded, and steered from Python."""
    slack = Slack.WIDE if start is None else Slack.TIGHT
    padded = model.padded(data, slack) if plan.algorithm.whole_passes else Padded(data)
    # A user's own functions must see the model's own parameters.
    widens = start is None and plan.record is None and not callable(plan.stop)
    widened = padded.widened(model) if widens else Widened(model)
    start, problem = _pose(model, data, widened, padded, start, key)
    result = solve(problem, start, plan, options.method, options.restarts)
    suspect = precision.is_suspect(widened.model, result, problem.survey.active)
    result = result.narrowed(widened)
    if suspect:
        precision.refuse_blurred(model, result.params, data, reread)
    return result


def _pose(model: Any, data: Data, widened: Widened, padded: Padded, start: Tree, key: Any) -> tuple[Tree, Problem]:
    """The start and the problem of a plain call. Bad input is refused here, before the long compilation."""
    try:
        start, rows, found = _enter(widened.model, start, padded.data, None, padded.filled)
    except ValueError:
        _enter.eval_shape(model, start, data, None, None)  # type: ignore[attr-defined]  # says it in the user's shapes
        raise
    found, floors = fetch((found, jax.tree.leaves(getattr(rows, "floor", None))))
    problem = Problem.of(widened.model, rows, found, key, padded.shape)
    if start is None:
        require_enough(model, problem)
    if not found.valid:
        explain(model, data)
    if floors and not any(floor.any() for floor in floors):  # continuous data: compile no code for a floor
        problem = dataclasses.replace(problem, rows=rows.replace(floor=None))
    return start, problem


@compiled("axis_name")
def _enter(model: Model, start: Tree, data: Data, axis_name: Any, filled: Any) -> tuple[Tree, Any, Survey]:
    start, rows = enter(model, start, data, axis_name, filled=filled)
    return start, *survey(model, rows, start)


@compiled("options", "layout")
def _fit(
    model: Model, data: Data, start: Tree, key: Any, plan: Plan, options: _Options, layout: Layout | None
) -> Result:
    """The whole fit as one program, for a transformation or for sharded rows."""

    def local(model: Model, data: Data, start: Tree, key: Any, plan: Plan, axis_name: Any) -> Result:
        start, rows, found = _enter(model, start, data, axis_name or options.axis_name, None)
        problem = Problem.of(model, rows, found, key)
        if start is None:
            require_enough(model, problem)
        return _differentiable(problem, start, plan, options)

    return over_rows(local, layout, model, data, start, key, plan)


def _differentiable(problem: Problem, start: Tree, plan: Plan, options: _Options) -> Result:
    (method, restarts, unrolled, _), model, rows, key = options, problem.model, problem.rows, problem.key

    def best(restarts: int | None) -> tuple[Result, bool]:
        def one(model: Model, rows: Prepared, start: Tree, found: Survey, key: Any, plan: Plan) -> Result:
            return precision.marked(model, solve(Problem.of(model, rows, found, key), start, plan, method, restarts))

        return in_lanes(one, model, rows, start, problem.survey, key, plan)

    if unrolled is None:
        result, closures = best(restarts)
        return with_implicit_derivative(model, rows, start, plan.algorithm, result, closures)
    if start is not None:
        return precision.marked(model, unroll(model, rows, start, key, plan, unrolled))
    found = None if restarts == 1 else best(restarts or model.num_starts)[0]
    return precision.marked(model, unroll_start(problem, plan, unrolled, method, found))


def solve(problem: Problem, start: Tree, plan: Plan, method: str | None, restarts: int | None) -> Result:
    """One run from `start`, or the best of those from starts of the library's making."""
    model, xp = problem.model, array_module(problem.survey)
    plan = plan.replace(tol=xp.where(plan.tol < 0, problem.survey.tolerance, problem.number(plan.tol)))
    if start is not None:
        rows = side_by_side(model, problem.rows, problem.survey.width)
        outcome = drive(model, rows, Start(start), problem.key, plan)
        if not (is_concrete(outcome) and np.isfinite(np.asarray(outcome.result.log_likelihood))):
            outcome = finish(model, rows, outcome)
        outcome = outcome.replace(result=outcome.result.replace(runs=Runs.of_one(outcome.result)))
    elif restarts is None and model.num_components:
        outcome = search(problem, plan, method)
    else:
        outcome = restart(problem, plan, method, restarts)
    if plan.progress:
        show_end(outcome.energy, problem.rows)
    return outcome.result


def init(model: Model, data: Any, *, key: Array, method: str = "kmeans") -> Tree:
    """Starting parameters, by "kmeans", "kmeans++", "random_rows" or "random_partition"."""
    reread = functools.partial(read, model, data, names := names_in(None))
    data, key, known = reread(), as_key(key, "init"), _method(method)
    refuse_destroyed(data, reread, model)
    if (layout := layout_of(data)) is None and runs_now((model, data, key)):
        padded = model.padded(data, Slack.WIDE)
        widened = padded.widened(model)
        return with_names(widened.narrow(first_start(_pose(model, data, widened, padded, None, key)[1], known)), names)
    params, valid = _init(model, data, key, known, layout)
    if is_false(valid):
        explain(model, data)
    return with_names(params, names)


@compiled("method", "layout")
def _init(model: Model, data: Data, key: Array, method: str | None, layout: Layout | None) -> tuple[Tree, Array]:
    def local(model: Model, data: Data, key: Array, axis_name: Any) -> tuple[Tree, Array]:
        _, rows, found = _enter(model, None, data, axis_name, None)
        require_enough(model, problem := Problem.of(model, rows, found, key))
        return guided_start(problem, method, jnp.int32(0)), rows.valid

    return over_rows(local, layout, model, data, key)


def require_enough(model: Any, problem: Problem) -> None:
    """A start needs a row for each component."""
    model.check_size(problem.rows)
    if not model.num_components or problem.rows.axis_name is not None:
        return
    n, family = problem.size, model.family
    # Refuse data that look transposed now: with so many columns the fit would take minutes, and then collapse.
    regular = family.prior is not None or family.fixed or getattr(family, "min_variance", None) is not None
    if n < problem.k or (problem.survey.min_rows > 50 * n and not regular):
        raise ValueError(
            f"The data have {n} rows: too few for {problem.k} components of this family. "
            "Observations go in rows; if they are in columns, transpose the array."
        )
