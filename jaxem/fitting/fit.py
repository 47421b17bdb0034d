"""`fit` and `init`: options are checked here, and the work is handed to the driver."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.base import Algorithm
from jaxem.algorithms.default import default_algorithm, with_draws
from jaxem.algorithms.em import EM
from jaxem.algorithms.gradient import Gradient
from jaxem.algorithms.squarem import Squarem
from jaxem.core.control import QUICK_CODE, compiled, is_concrete, runs_now
from jaxem.core.data import Data
from jaxem.core.entry import as_key, enter, explain, is_false, over_rows, read
from jaxem.core.latent import ComponentModel
from jaxem.core.model import Model
from jaxem.core.names import names_in, with_names
from jaxem.core.options import positive_integer
from jaxem.core.pytree import Tree
from jaxem.core.shards import Layout, layout_of, varying_axes
from jaxem.fitting.driver import Plan, conclude, drive, finish
from jaxem.fitting.implicit import with_implicit_derivative
from jaxem.fitting.lanes import in_lanes, side_by_side
from jaxem.fitting.progress import require_tqdm, show_end
from jaxem.fitting.restarts import restart
from jaxem.fitting.result import Result, Runs, Status, warn_of_trouble
from jaxem.fitting.search import search
from jaxem.fitting.starts import first_sample, make_start, method_number
from jaxem.fitting.stopping import RULES, Rule
from jaxem.fitting.unrolled import unroll, unroll_start

_PLAIN_RESTARTS = 8  # where the search cannot serve: for a model without components, and for unrolled derivatives


class _Options(NamedTuple):
    """What a fit is compiled for. `unrolled` is the most steps to differentiate, or None for implicit derivatives."""

    method: int | None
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
        algorithm: `Squarem()` by default.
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
    if derivative == "unrolled" and algorithm is None:
        algorithm = EM()  # the length of an extrapolation is not a smooth function of the data
    algorithm = default_algorithm(model) if algorithm is None else algorithm
    plan = make_plan(algorithm, tol, max_steps, stop, history, record, progress)
    result = fit_to_plan(model, data, plan, key, init, restarts, derivative, axis_name)
    if is_concrete(result):
        warn_of_trouble(result, fixed_length=tol is not None and is_concrete(tol) and tol == 0)
    return result


def fit_to_plan(
    model: Model,
    data: Any,
    plan: Plan,
    key: Any = None,
    init: Any = None,
    restarts: int | None = None,
    derivative: str = "implicit",
    axis_name: Any = None,
) -> Result:
    """`fit` without its warnings."""
    data = read(model, data, names := names_in(init))
    if derivative not in ("implicit", "unrolled"):
        raise ValueError(f'derivative must be "implicit" or "unrolled", not {derivative!r}.')
    plan = plan.replace(algorithm=with_draws(model, plan.algorithm))
    start, key, method, restarts = read_start(init, key, restarts, plan)
    unrolled = None
    if derivative == "unrolled":
        unrolled = positive_integer(plan.max_steps, 'With derivative="unrolled", max_steps', least=0)
    _check_axes(model, plan, data, (model, start, key), axis_name)

    layout = layout_of(data) if axis_name is None else None
    arguments = model, data, start, key, plan, _Options(method, restarts, unrolled, axis_name), layout
    searches = start is None and restarts is None
    result = (_fit_tiny if searches and wants_quick_code(model, data) and runs_now(arguments) else _fit)(*arguments)
    if is_concrete(result) and int(result.status) == Status.INVALID_DATA:
        explain(model, data)
    return with_names(result, names)


def read_start(init: Any, key: Any, restarts: Any, plan: Plan) -> tuple[Tree, Any, int | None, int | None]:
    """`(start, key, method, restarts)`, checked against each other."""
    if isinstance(init, Result):
        raise ValueError("init must be parameters or the name of a method. To go on from a fit, pass result.params.")
    start, method = (None, method_number(init)) if init is None or isinstance(init, str) else (init, None)
    if restarts is not None:
        restarts = positive_integer(restarts, "restarts")
    if start is not None and restarts not in (None, 1):
        raise ValueError("Given parameters make one run, so restarts has no meaning. For many, use jax.vmap.")
    if start is None or plan.algorithm.draws:
        purpose = "Without parameters as init=, fit" if start is None else type(plan.algorithm).__name__
        return start, as_key(key, purpose), method, restarts
    return start, None, method, restarts


def make_plan(
    algorithm: Any, tol: Any, max_steps: Any, stop: Rule, history: int, record: Any, progress: bool = False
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


@compiled("options", "layout")
def _fit(
    model: Model, data: Data, start: Tree, key: Any, plan: Plan, options: _Options, layout: Layout | None
) -> Result:
    def local(model: Model, data: Data, start: Tree, key: Any, plan: Plan, axis_name: Any) -> Result:
        start, rows = enter(model, start, data, axis_name or options.axis_name)
        if start is None:
            rows = require_enough(model, rows)
        result = _differentiable(model, rows, start, key, plan, options)
        if plan.progress:
            show_end(-(result.log_likelihood + model.log_prior(result.params)) / rows.total, rows)
        return result

    return over_rows(local, layout, model, data, start, key, plan)


_fit_tiny = compiled("options", "layout", options=QUICK_CODE)(_fit)


def wants_quick_code(model: Model, data: Data) -> bool:
    """Whether a search would take milliseconds, against the seconds of its compilation."""
    return isinstance(model, ComponentModel) and model.exact and model.is_tiny(data)


def _differentiable(model: Model, rows: Any, start: Tree, key: Any, plan: Plan, options: _Options) -> Result:
    method, restarts, unrolled, _ = options

    def best(restarts: int | None) -> tuple[Result, bool]:
        return in_lanes(functools.partial(solve, method=method, restarts=restarts), model, rows, start, key, plan)

    if unrolled is None:
        result, closures = best(restarts)
        return with_implicit_derivative(model, rows, start, plan.algorithm, result, closures)
    if start is not None:
        return unroll(model, rows, start, key, plan, unrolled)
    found = None if restarts == 1 else best(restarts or _PLAIN_RESTARTS)[0]
    return unroll_start(model, rows, key, plan, unrolled, method, found)


def solve(
    model: Model, rows: Any, start: Tree, key: Any, plan: Plan, method: int | None, restarts: int | None
) -> Result:
    """One run from `start`, or the best of those from starts of the library's making."""
    rows = side_by_side(model, rows)
    if start is not None:
        result = finish(model, rows, conclude(model, rows, drive(model, rows, start, key, plan)))[0]
        return result.replace(runs=Runs(result.log_likelihood[None], result.status[None]))
    if restarts is None and isinstance(model, ComponentModel):
        return search(model, rows, key, plan, method)
    return restart(model, rows, key, plan, method, restarts or _PLAIN_RESTARTS)


def init(model: Model, data: Any, *, key: Array, method: str = "kmeans") -> Tree:
    """Starting parameters, by "kmeans", "kmeans++", "random_rows" or "random_partition"."""
    data = read(model, data, names := names_in(None))
    params, valid = _init(model, data, as_key(key, "init"), method_number(method), layout_of(data))
    if is_false(valid):
        explain(model, data)
    return with_names(params, names)


@compiled("method", "layout")
def _init(model: Model, data: Data, key: Array, method: int | None, layout: Layout | None) -> tuple[Tree, Array]:
    def local(model: Model, data: Data, key: Array, axis_name: Any) -> tuple[Tree, Array]:
        rows = require_enough(model, enter(model, None, data, axis_name)[1])
        sample = first_sample(model, rows, key) if isinstance(model, ComponentModel) else rows
        return make_start(model, sample, jax.random.fold_in(key, 0), method, jnp.int32(0)), rows.valid

    return over_rows(local, layout, model, data, key)


def require_enough(model: Model, rows: Any) -> Any:
    """A start needs a row for each component."""
    if not isinstance(model, ComponentModel):
        return rows
    units = jax.eval_shape(model.units, rows)
    n, family = len(units.weights), model.family
    # A few very long rows would take minutes to collapse.
    regular = family.prior is not None or family.fixed or getattr(family, "min_variance", None) is not None
    if rows.axis_name is None and (n < model.num_components or (family.min_rows(units.x) > 50 * n and not regular)):
        raise ValueError(
            f"The data have {n} rows: too few for {model.num_components} components of this family. "
            "Observations go in rows; if they are in columns, transpose the array."
        )
    return rows.replace(valid=rows.valid & (rows.count >= model.active.sum()))
