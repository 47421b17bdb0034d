"""The M-step of a model with parts that have no closed form: they propose, and the step is checked."""

import abc
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.chart import Chart
from jaxem.core.control import when
from jaxem.core.descent import minimize
from jaxem.core.model import Model, Statistics, Update
from jaxem.core.pytree import Tree, subtract
from jaxem.core.rows import Rows

if TYPE_CHECKING:
    from jaxem.core.latent import ComponentModel

_LEFT = 1e-5  # of an M-step's gain; acceleration takes differences of M-steps, so they must be nearly complete


class Tilewise(abc.ABC):
    """A model that gets a value and its gradient from one visit to each tile, where `jax.grad` would make two."""

    @abc.abstractmethod
    def value_and_gradient(self, params: Tree, rows: Rows, at: Tree, **options: Any) -> tuple[Array, Tree]:
        """Of `expected_log_joint`; or if `at` is None, of the log-likelihood."""


def is_iterative(model: Model) -> bool:
    """Whether some part of the model has no closed form, and only proposes its M-step."""
    return hasattr(model, "chart_from") and not model.exact  # type: ignore[attr-defined]


def slope(
    model: "ComponentModel", params: Tree, rows: Rows, at: Tree, total: Any = None, **options: Any
) -> tuple[Array, Tree]:
    """What an M-step lowers, and its gradient: F less the entropy, for the q that `rows` hold or the posterior at `at`.

    If `at` is None it is F after an E-step at `params`, whose gradient is that of F with q held (Fisher, 1925).
    `total` is the weight of all the data, against which a prior counts, if the rows are a batch.
    """
    params, pull_back = jax.vjp(model.constrain, params)
    if isinstance(model, Tilewise):
        likelihood = model.value_and_gradient(params, rows, at, **options)
    else:
        likelihood = jax.value_and_grad(model.expected_log_joint)(params, rows, params if at is None else at, **options)
        if at is None:
            likelihood = model.log_likelihood(params, rows), likelihood[1]
    prior = jax.value_and_grad(lambda params: jnp.asarray(model.log_prior(params), rows.dtype))(params)
    total = rows.total if total is None else total
    value, gradient = jax.tree.map(lambda data, prior: -data / rows.total - prior / total, likelihood, prior)
    return value, pull_back(gradient)[0]


def propose(model: "ComponentModel", params: Tree, rows: Rows, **options: Any) -> tuple[Update, Chart, Statistics]:
    """One pass of a centred model: the exact parts' M-step with the others' unchecked proposal, and the chart."""
    stats = model.statistics(params, rows, **options)
    return model.maximize(params, stats), model.chart_from(params, stats), stats


def checked_update(model: "ComponentModel", params: Tree, rows: Rows, **options: Any) -> Update:
    """One step of generalised EM (Dempster, Laird and Rubin, 1977). It keeps no state, so it can be extrapolated.

    The search is hidden from derivatives. They are those of the proposal, which has the same fixed points.
    """
    model = model.centred(rows)
    update, chart, stats = propose(model, params, rows, **options)
    found, fell = lax.stop_gradient(_check(*lax.stop_gradient((model, params, rows, stats, update, chart)), options))
    found = jax.tree.map(jnp.add, found, subtract(update.params, lax.stop_gradient(update.params)))
    return update.replace(params=model.constrain(chart.merge(update.params, found)), rough=update.rough | fell)


def _check(
    model: "ComponentModel",
    params: Tree,
    rows: Rows,
    stats: Statistics,
    update: Update,
    chart: Chart,
    options: dict[str, Any],
) -> tuple[Tree, Array]:
    """The proposal if every part vouches for it, or else what a search finds; and whether F fell notably."""
    change = subtract(update.params, params)
    parts = model.family.map_parts(lambda family, part, _: family.is_safe(part), change.components, stats.components)
    safe = jnp.array([chart.patches.mixing.exact, *jax.tree.leaves(parts)]).all()
    fell = 0.5 * chart.informed_length(change) / rows.total > update.noise
    return when(~safe, lambda _: search(model, params, rows, update, chart, _LEFT, **options), (update.params, fell))


def search(
    model: "ComponentModel", params: Tree, rows: Rows, update: Update, chart: Chart, left: float, **options: Any
) -> tuple[Tree, Array]:
    """The exact parts of a proposed update, with the others from a few steps of L-BFGS; and whether F fell notably."""
    start, unravel = ravel_pytree(chart.merge(update.params, params))

    def energy(x: Array) -> tuple[Array, Array]:
        value, gradient = slope(model, unravel(x), rows, params, **options)
        return value, ravel_pytree(chart.informed(gradient))[0]

    def solve(gradient: Array) -> Array:
        return rows.total * ravel_pytree(chart.informed(unravel(gradient), lambda block, part: block.solve(part)))[0]

    end, fell = minimize(energy, start, solve, update.noise, left)
    # The search would hide the NaN by which a proposal reports a broken gradient.
    return unravel(end + 0 * ravel_pytree(update.params)[0]), fell
