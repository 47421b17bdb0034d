"""The M-step of a model with parts that have no closed form: they propose, and the step is checked."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.chart import Chart
from jaxem.core.control import when
from jaxem.core.descent import minimize
from jaxem.core.model import Statistics, Update
from jaxem.core.pytree import Tree, subtract
from jaxem.core.rows import Rows

if TYPE_CHECKING:
    from jaxem.core.latent import ComponentModel


def objective(model: "ComponentModel", params: Tree, rows: Rows, at: Tree, **options: Any) -> Array:
    """What an M-step lowers: F without the entropy, for the q that `rows` hold or the posterior at `at`."""
    params = model.constrain(params)
    return -(model.expected_log_joint(params, rows, at, **options) + model.log_prior(params)) / rows.total


def checked_update(model: "ComponentModel", params: Tree, rows: Rows, **options: Any) -> Update:
    """One step of generalised EM (Dempster, Laird and Rubin, 1977). It keeps no state, so it can be extrapolated.

    The search is hidden from derivatives. They are those of the proposal, which has the same fixed points.
    """
    model = model.centred(rows)
    stats = model.statistics(params, rows, **options)
    update, chart = model.maximize(params, stats), model.chart_from(params, stats)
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
    return when(~safe, lambda _: _search(model, params, rows, update, chart, options), (update.params, fell))


def _search(
    model: "ComponentModel", params: Tree, rows: Rows, update: Update, chart: Chart, options: dict[str, Any]
) -> tuple[Tree, Array]:
    start, unravel = ravel_pytree(chart.merge(update.params, params))

    def energy(x: Array) -> Array:
        return objective(model, chart.merge(update.params, unravel(x)), rows, params, **options)

    def solve(gradient: Array) -> Array:
        return rows.total * ravel_pytree(chart.informed(unravel(gradient), lambda block, part: block.solve(part)))[0]

    refined = ravel_pytree(chart.informed(jax.tree.map(jnp.ones_like, params)))[0] > 0
    end, fell = minimize(energy, start, ravel_pytree(update.params)[0] - start, solve, refined, update.noise)
    return unravel(end), fell
