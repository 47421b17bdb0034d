"""The bootstrap (Efron, 1979), for errors and for tests."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.analysis.alignment import align
from jaxem.analysis.arguments import FitOptions
from jaxem.analysis.frequencies import require_frequencies
from jaxem.analysis.resampling import (
    in_rows,
    map_replicates,
    on_all_devices,
    one_row_each,
    resample_observations,
    resample_rows,
    simulate,
)
from jaxem.data.arrays import num_rows
from jaxem.data.names import names_in, with_names
from jaxem.data.shards import Layout
from jaxem.entry import as_key, enter, matched
from jaxem.fitting.fit import fit
from jaxem.fitting.result import FitWarning, Result, Status
from jaxem.numerics.checks import one_of, positive_integer
from jaxem.numerics.control import compiled, is_concrete
from jaxem.numerics.pytree import Node, Tree
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Model
from jaxem.steps import num_params, prepare, require_components, require_rows

METHODS = ("nonparametric", "survey", "parametric")
_FOR_ONE_FIT = ("history", "record", "derivative")


def bootstrap(
    model: Model, params: Tree, data: Any, n: int, *, key: Array, method: str | None = None, **fit_options: Any
) -> Tree:
    """Parameters refitted to n replicates of the data, on a leading axis and aligned with `params`.

    Each refit starts from `params`. One that fails is NaN.

    Args:
        method: "nonparametric" draws observations with replacement, and reads weights as frequencies. "survey"
            draws rows, each with its weight. "parametric" simulates from the model. The default is the first,
            but the last for an HMM, whose sequences may be few.
        **fit_options: `algorithm`, `tol`, `max_steps` and `stop`, for `fit`.
    """
    default = "parametric" if require_rows(model, "bootstrap").sequential else "nonparametric"
    method = one_of(method or default, METHODS, "method")
    options = FitOptions.of(fit_options, "bootstrap", without=("init", "restarts", *_FOR_ONE_FIT))
    n, key = positive_integer(n, "n"), as_key(key, "bootstrap")
    data = matched(model, data, names := names_in(params))
    if method == "nonparametric":
        require_frequencies(data, "bootstrap", ', or pass method="survey"')
    prepare(model, data)  # names a bad row
    data, layout = in_rows(model, params, data)
    if method == "parametric":
        if not model.has_values:
            require_components(model, "The parametric bootstrap")
        data = one_row_each(data)
    elif num_rows(data) == 1:
        raise ValueError('One row or sequence cannot be resampled. Use method="parametric".')
    replicates, failed, doubtful = _bootstrap((model, params, data, key, options), n, method, layout)
    _warn(failed, n, "failed, and are NaN")
    _warn(doubtful, n, "did not converge, or have a component that collapsed")
    return with_names(replicates, names)


@compiled("n", "method", "layout")
def _bootstrap(shared: Tree, n: int, method: str, layout: Layout | None) -> tuple[Tree, Array, Array]:
    replicates, failed, doubtful = on_all_devices(functools.partial(_refits, method), shared, n, layout)
    return replicates, failed.sum(), doubtful.sum()


def _refits(method: str, shared: Tree, first: Array, n: int) -> tuple[Tree, Array, Array]:
    model, params, data, key, options = shared
    params, rows = enter(model, params, data)
    start = model.loosen(params)

    def refit(key: Array) -> tuple[Tree, Array, Array]:
        drawing, fitting = jax.random.split(key)
        if method == "parametric":
            replicate = simulate(model, params, data, drawing)
        else:
            replicate = (resample_rows if method == "survey" else resample_observations)(data, drawing)
        result = options.fit(model, replicate, init=start, key=fitting)
        may_switch = model.num_components > 0 and data.labels is None  # labels tie the components to their places
        found = align(model, result.params, params)[0] if may_switch else result.params
        failed = _has_failed(result) | ~rows.valid
        cut_short = ~result.converged & (options.traced["tol"] != 0)
        found = jax.tree.map(lambda leaf: jnp.where(failed, jnp.nan, leaf), found)
        return found, failed, ~failed & (cut_short | result.collapsed.any())

    return map_replicates(refit, key, n, data, first)


class LikelihoodRatio(Node):
    """What `likelihood_ratio_test` returns.

    Attributes:
        statistic: Twice the gain in log-likelihood from the null model to the alternative.
        p_value: (1 + the replicates that reach it) / (1 + all replicates).
        replicates: (n,) the statistic for data simulated from the null model; NaN where a fit failed.
        null, alternative: The fits to the data.
    """

    statistic: Array
    p_value: Array
    replicates: Array
    null: Result
    alternative: Result

    def _shown(self) -> dict[str, Any]:
        return {"statistic": self.statistic, "p_value": self.p_value}


def likelihood_ratio_test(
    null: ComponentModel, alternative: ComponentModel, data: Any, n: int, *, key: Array, **fit_options: Any
) -> LikelihoodRatio:
    """Test a model against a larger one, such as k components against k + 1, by parametric bootstrap.

    The statistic has no χ² distribution there (McLachlan, 1987). So both models are fitted, in the same way as to
    the data, to each of n datasets simulated from the fitted null model. `fit_options` go to `fit`.
    """
    for model in (null, alternative):
        require_components(model, "likelihood_ratio_test")
    options = FitOptions.of(fit_options, "likelihood_ratio_test", without=_FOR_ONE_FIT)
    n, keys = positive_integer(n, "n"), jax.random.split(as_key(key, "likelihood_ratio_test"), 3)
    small = fit(null, data, key=keys[0], **fit_options)
    observed, layout = in_rows(null, small.params, data)
    template = one_row_each(observed)
    large = fit(alternative, data, key=keys[1], **fit_options)
    counts = num_params(null, small.params), num_params(alternative, large.params)
    if is_concrete(counts) and counts[0] >= counts[1]:
        raise ValueError(
            f"The alternative must have more parameters than the null model, which comes first, but they have "
            f"{counts[1]} and {counts[0]}."
        )
    test = _test(small, large, (null, alternative, small.params, template, keys[2], options), n, layout)
    _warn(jnp.isnan(test.replicates).sum(), n, "failed, and are left out")
    return test


def _simulated_statistics(shared: Tree, first: Array, n: int) -> Array:
    null, alternative, params, template, key, options = shared

    def replicate(key: Array) -> Array:
        keys = jax.random.split(key, 3)
        data = simulate(null, params, template, keys[0])
        return _statistic(options.fit(null, data, key=keys[1]), options.fit(alternative, data, key=keys[2]))

    return map_replicates(replicate, key, n, template, first)


@compiled("n", "layout")
def _test(small: Result, large: Result, shared: Tree, n: int, layout: Layout | None) -> LikelihoodRatio:
    statistic, replicates = _statistic(small, large), on_all_devices(_simulated_statistics, shared, n, layout)
    usable = jnp.sum(~jnp.isnan(replicates))
    p_value = (1 + jnp.sum(replicates >= statistic)) / (1 + usable)
    p_value = jnp.where(jnp.isnan(statistic) | (usable == 0), jnp.nan, p_value).astype(statistic.dtype)
    return LikelihoodRatio(statistic, p_value, replicates, small, large)


def _statistic(small: Result, large: Result) -> Array:
    gain = jnp.maximum(large.log_likelihood - small.log_likelihood, 0)  # the larger model holds the smaller
    return jnp.where(_has_failed(small) | _has_failed(large), jnp.nan, 2 * gain)


def _has_failed(result: Result) -> Array:
    return ~result.converged & (result.status != Status.MAX_STEPS)


def _warn(count: Array, n: int, trouble: str) -> None:
    if is_concrete(count) and count:
        warnings.warn(f"{count} of {n} refits {trouble}.", FitWarning, stacklevel=3)
