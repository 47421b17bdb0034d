"""The steps of EM as pure functions, in the order `(model, params, data)`. Each is compiled inside."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import as_arrays
from jaxem.data.padding import Slack
from jaxem.data.rows import Rows
from jaxem.data.tiling import Use, few_maxima
from jaxem.entry import as_key, call, is_false, require_model
from jaxem.numerics.checks import any_in_row, positive_integer
from jaxem.numerics.control import across, compiled
from jaxem.numerics.pytree import Tree, cast, same_shapes
from jaxem.protocols.components import ComponentModel, Terms
from jaxem.protocols.distribution import Distribution
from jaxem.protocols.family import Values
from jaxem.protocols.model import Model, Prepared, Statistics

T = TypeVar("T")


def e_step(model: Model, params: Tree, data: Any, *, key: Array | None = None) -> Tree:
    """The q that minimises the free energy: the posterior of each row's hidden variable, (n, k) for a mixture.

    `key` is for a model whose E-step draws.
    """
    if require_model(model, "e_step").draws:
        return call(_drawn_posterior, model, params, data, as_key(key, "This model's e_step"))
    return call(_posterior, model, params, data, local=True, use=Use.EACH, pads=True, slack=Slack.LOOP)


def log_posterior(model: ComponentModel, params: Tree, data: Any) -> Array:
    """log q, which stays finite and differentiable where q underflows: (n, k), or (n, t, k) for an HMM's states."""
    model = require_components(model, "log_posterior")
    return call(_log_posterior, model, params, data, local=True, use=Use.EACH, pads=True)


def m_step(model: Model, params: Tree, data: Any, q: Tree) -> Tree:
    """The parameters that minimise the free energy for this q. An empty component keeps those in `params`."""
    if require_model(model, "m_step").num_components:
        return call_with_q(_m_step, model, params, data, q, pads=True)
    return call(_maximize_given, model, params, data, q, local=True)


def free_energy(model: Model, params: Tree, data: Any, q: Tree) -> Array:
    """F(q, θ), the weighted mean over rows of Σ q(z) · [log q(z) − log p(x, z)], less log p(θ) / total weight.

    It bounds the mean negative log-likelihood from above, and touches it when q is the posterior
    (Neal and Hinton, 1998). The data of a `CustomModel` count as one row, so it gives its `free_energy` as it is.
    """
    if require_model(model, "free_energy").num_components:
        return call_with_q(_free_energy, model, params, data, q, pads=True)
    return call(_own_free_energy, model, params, data, q)


def free_energy_terms(model: ComponentModel, params: Tree, data: Any, q: Tree) -> Terms:
    """The parts of F = weights + components.sum() − entropy + prior."""
    return call_with_q(_terms, require_components(model, "free_energy_terms"), params, data, q)


def kl_gap(model: ComponentModel, params: Tree, data: Any, q: Tree) -> Array:
    """The weighted mean of KL(q ‖ posterior): how far F lies above the objective."""
    return call_with_q(_kl_gap, require_components(model, "kl_gap"), params, data, q, pads=True)


def statistics(model: Model, params: Tree, data: Any, *, about: Tree = None) -> Statistics:
    """The E-step at `params`, summed over the rows without an (n, k) array.

    The statistics are centred on the anchor `about`, by default `params`. Those with one anchor add.
    """
    return call(_statistics, require_rows(model, "statistics"), params, data, about, local=True)


@compiled()
def maximize(model: Model, about: Tree, stats: Statistics) -> Tree:
    """The M-step, from statistics that are centred on `about`."""
    if not require_rows(model, "maximize").exact:
        raise ValueError("This model's M-step must reread the data, so statistics are not enough. Use jaxem.m_step.")
    return model.maximize(model.constrain(cast(about, stats.weight.dtype)), stats).params


def log_prob(model: Model, params: Tree, data: Any) -> Array:
    """(n,) log-likelihood of each row, unweighted."""
    return call(_log_prob, require_rows(model, "log_prob"), params, data, local=True, use=Use.EACH, pads=True)


def predict(model: ComponentModel, params: Tree, data: Any) -> Array:
    """(n,) the most probable component of each row."""
    return call(_predict, require_components(model, "predict"), params, data, local=True, use=Use.EACH, pads=True)


def latent_mean(model: Model, params: Tree, data: Any) -> Array:
    """The posterior mean of a continuous hidden variable: a denoised row, factor scores, or a smoothed state."""
    model = require_rows(model, "latent_mean")
    return call(_latent_mean, model, params, data, local=True, use=Use.EACH, pads=True, widens=False)


def filtered(model: Model, params: Tree, data: Any) -> Tree:
    """The distribution of each step's state given that step and the earlier ones: (n, t, k) for an HMM."""
    return call(_filtered, require_rows(model, "filtered"), params, data, local=True, use=Use.EACH, pads=True)


def forecast(model: Model, params: Tree, data: Any, steps: int, *, given: Any = None) -> Distribution:
    """A `Distribution` of each of the next `steps` observations of each sequence, with batch shape (n, steps).

    `given` holds what the model conditions on at those steps, such as covariates or inputs.
    """
    forecasts, given = _forecast(positive_integer(steps, "steps")), as_arrays(given, "given")
    require_rows(model, "forecast").check_given(given)
    return call(forecasts, model, params, data, given, use=Use.EACH, pads=model.sequential, slack=Slack.STEPS)


def sample(model: Model, params: Tree, n: int, *, key: Array, given: Any = None) -> tuple[Tree, Array]:
    """n draws `(x, z)`. `given` holds what the model conditions on, such as covariates or trials."""
    given = require_model(model, "sample").read_given(given)
    return _sample(model, params, positive_integer(n, "n"), as_key(key, "sample"), given)


def distribution(model: Model, params: Tree, *, given: Any = None) -> Distribution:
    """The fit as a `Distribution` of one observation, with a density, draws, moments and quantiles.

    `given` is as for `sample`, and its rows make a batch axis. So do the leading axes of parameters from `jax.vmap`.
    """
    require_model(model, "distribution")
    return _distribution(model, params, as_arrays(given, "given"))


@compiled()
def values(model: Model, params: Tree) -> Values:
    """The natural values as a nested dict, which `model.params(**values)` takes back."""
    check_params(require_model(model, "values"), params)
    return model.values(model.constrain(params))


@compiled()
def num_params(model: Model, params: Tree) -> Array:
    """The number of free parameters."""
    check_params(require_model(model, "num_params"), params)
    return model.num_params(params)


def prepare(model: Model, data: Any) -> Rows:
    """The data checked and tiled once, as an algorithm's `init` and `step` take them."""
    return call(_rows, model, None, data, use=Use.MANY)


def require_rows(model: Any, user: str) -> Model:
    """The model, if its log-likelihood is a sum over rows."""
    if require_model(model, user).has_rows:
        return model
    raise ValueError(
        f"{user} needs a model with components or with rows, but the functions of this {type(model).__name__} see "
        "the data as a whole. Write it with CustomModel.per_row."
    )


def require_components(model: Any, user: str) -> ComponentModel:
    """The model, if it has components."""
    if isinstance(model, ComponentModel):
        return model
    raise ValueError(
        f"{user} needs a model with components, such as jaxem.Mixture(jaxem.Gaussian(), 3), "
        f"not a {type(model).__name__}."
    )


def check_params(model: Model, params: Tree) -> None:
    """Raise `ValueError` unless these are the parameters of one fit of the model, where no data can tell."""
    if not model.has_values:  # its parameters may be any pytree
        return
    wrong = (
        f"These are not the parameters of one fit of this model, but a {type(params).__name__} that does not suit it. "
        "Pass result.params or what model.params returns, and use jax.vmap for a batch of them."
    )
    try:
        rebuilt = jax.eval_shape(lambda: model.params(**model.values(params, stored=True)))
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(wrong) from error
    if not same_shapes(params, rebuilt):
        raise ValueError(wrong)


def call_with_q(
    function: Callable[..., T], model: Model, params: Tree, data: Any, q: Tree, *args: Any, pads: bool = False
) -> T:
    """`call`, on rows that hold q. A bad q raises `ValueError` if it is concrete, and gives NaN if not."""
    q = as_arrays(q, "q")
    result, sound = call(_holding_q(function), model, params, data, q, *args, local=True, pads=pads, slack=Slack.LOOP)
    if is_false(sound):
        row = call(_first_bad_row, model, params, data, q)
        raise ValueError(f"q must hold probabilities, but its row {row} is negative, infinite or NaN.")
    return result


@functools.cache
def _holding_q(function: Callable[..., T]) -> Callable[..., tuple[T, Array]]:
    def run(model: ComponentModel, params: Tree, rows: Rows, q: Tree, *args: Any) -> tuple[T, Array]:
        q = model.check_q(q, rows)
        bad = jnp.stack([few_maxima(cells).any() for cells in jax.tree.leaves(_bad_cells(q, rows))])
        sound = across(lax.psum, bad.sum(), rows.axis_name) == 0

        def marked(leaf: Array) -> Array:
            return jnp.where(sound, leaf, jnp.nan) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        return jax.tree.map(marked, function(model, params, rows.with_q(q), *args)), sound

    return run


def _bad_cells(q: Tree, rows: Rows) -> Tree:
    present = rows.data().weights > 0

    def bad(cells: Array) -> Array:
        # The last entry of a q that was computed as 1 minus the others may be a rounding error under 0.
        return ~((cells >= -1e-6) & (cells < jnp.inf)) & present.reshape(-1, *[1] * (cells.ndim - 1))

    return jax.tree.map(bad, q)


def _first_bad_row(model: ComponentModel, params: Tree, rows: Rows, q: Tree) -> Array:
    return any_in_row(jnp.asarray, _bad_cells(model.check_q(q, rows), rows)).argmax()


def _rows(model: Model, params: None, rows: Rows) -> Rows:
    return rows


def _posterior(model: Model, params: Tree, rows: Rows) -> Tree:
    return model.posterior(params, rows)


def _log_posterior(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return model.log_posterior(params, rows)


def _drawn_posterior(model: Model, params: Tree, rows: Any, key: Array) -> Tree:
    return model.posterior(params, rows.replace(key=key))


def _own_free_energy(model: Model, params: Tree, rows: Prepared, q: Tree) -> Array:
    return model.free_energy(params, rows, q)


def _log_prob(model: Model, params: Tree, rows: Rows) -> Array:
    return model.log_prob(params, rows)


def _predict(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return model.predict(params, rows)


def _latent_mean(model: Model, params: Tree, rows: Rows) -> Array:
    return model.latent_mean(params, rows)


def _filtered(model: Model, params: Tree, rows: Rows) -> Tree:
    return model.filtered(params, rows)


@functools.cache
def _forecast(steps: int) -> Callable[..., Any]:
    return lambda model, params, rows, given: model.forecast(params, rows, steps, given)


def _m_step(model: ComponentModel, params: Tree, rows: Rows) -> Tree:
    return model.m_step(params, rows).params


def _maximize_given(model: Model, params: Tree, rows: Prepared, q: Tree) -> Tree:
    return model.maximize_given(params, rows, q)


def _terms(model: ComponentModel, params: Tree, rows: Rows) -> Terms:
    return model.terms(params, rows)


def _free_energy(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return model.terms(params, rows).total


def _kl_gap(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    terms = model.terms(params, rows)
    return terms.total - terms.prior + model.log_likelihood(params, rows) / rows.total


def _statistics(model: Model, params: Tree, rows: Rows, about: Tree) -> Statistics:
    if about is not None:
        model.check(about, rows)
        about = model.constrain(cast(about, rows.dtype))
    return model.statistics(params, rows, about)


@compiled("n")
def _sample(model: Model, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
    check_params(model, params)
    return model.sample(model.constrain(params), n, key, given)


@compiled()
def _distribution(model: Model, params: Tree, given: Tree) -> Distribution:
    try:
        check_params(model, params)
    except ValueError:
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(params)}
        if len(sizes) != 1 or () in sizes:
            raise
        return jax.vmap(_distribution, (None, 0, None))(model, params, given)
    return model.distribution(model.constrain(params), given)
