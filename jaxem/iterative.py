"""The M-step of a model with parts that have no closed form: they propose, and the step is checked."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.rows import Rows
from jaxem.numerics.control import when
from jaxem.numerics.lbfgs import minimize
from jaxem.numerics.metric import Preconditioner, is_block
from jaxem.numerics.pytree import Tree, nodes_where, subtract
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Statistics, Update

_LEFT = 1e-5  # of an M-step's gain; acceleration takes differences of M-steps, so they must be nearly complete


def slope(
    model: ComponentModel, params: Tree, rows: Rows, at: Tree, total: Any = None, **options: Any
) -> tuple[Array, Tree]:
    """What an M-step lowers, and its gradient: F less the entropy, for the q that `rows` hold or the posterior at `at`.

    If `at` is None it is F after an E-step at `params`, whose gradient is that of F with q held (Fisher, 1925).
    `total` is the weight of all the data, against which a prior counts, if the rows are a batch.
    """
    params, pull_back = jax.vjp(model.constrain, params)
    likelihood = model.value_and_gradient(params, rows, at, **options)
    prior = jax.value_and_grad(lambda params: jnp.asarray(model.log_prior(params), rows.dtype))(params)
    total = rows.total if total is None else total
    value, gradient = jax.tree.map(lambda data, prior: -data / rows.total - prior / total, likelihood, prior)
    return value, pull_back(gradient)[0]


def propose(
    model: ComponentModel, params: Tree, rows: Rows, **options: Any
) -> tuple[Update, Preconditioner, Statistics]:
    """One pass of a centred model: the exact parts' M-step, the others' unchecked proposal, and their units."""
    stats = model.statistics(params, rows, **options)
    return model.maximize(params, stats), model.preconditioner_from(params, stats), stats


def checked_update(model: ComponentModel, params: Tree, rows: Rows, **options: Any) -> Update:
    """One step of generalised EM (Dempster, Laird and Rubin, 1977). It keeps no state, so it can be extrapolated.

    The search is hidden from derivatives. They are those of the proposal, which has the same fixed points.
    """
    model = model.centred(rows)
    update, preconditioner, stats = propose(model, params, rows, **options)
    found, fell = lax.stop_gradient(
        _check(*lax.stop_gradient((model, params, rows, stats, update, preconditioner)), options)
    )
    found = jax.tree.map(jnp.add, found, subtract(update.params, lax.stop_gradient(update.params)))
    return update.replace(params=model.constrain(preconditioner.merge(update.params, found)), rough=update.rough | fell)


def _check(
    model: ComponentModel,
    params: Tree,
    rows: Rows,
    stats: Statistics,
    update: Update,
    preconditioner: Preconditioner,
    options: dict[str, Any],
) -> tuple[Tree, Array]:
    """The proposal if every part vouches for it, or else what a search finds; and whether F fell notably."""
    change = subtract(update.params, params)
    parts = model.family.map_parts(lambda family, part, _: family.is_safe(part), change.components, stats.components)
    mixing = [block.exact for block in nodes_where(is_block, preconditioner.blocks.mixing)]
    safe = jnp.array([*mixing, *map(jnp.all, jax.tree.leaves(parts))]).all()
    fell = 0.5 * preconditioner.informed_length(change) / rows.total > update.rounding_error
    return when(
        ~safe, lambda _: search(model, params, rows, update, preconditioner, _LEFT, **options), (update.params, fell)
    )


def search(
    model: ComponentModel,
    params: Tree,
    rows: Rows,
    update: Update,
    preconditioner: Preconditioner,
    left: float,
    **options: Any,
) -> tuple[Tree, Array]:
    """The exact parts of a proposed update, with the others from a few steps of L-BFGS; and whether F fell notably."""
    start, unravel = ravel_pytree(preconditioner.merge(update.params, params))

    def energy(x: Array) -> tuple[Array, Array]:
        value, gradient = slope(model, unravel(x), rows, params, **options)
        return value, ravel_pytree(preconditioner.informed(gradient))[0]

    def solve(gradient: Array) -> Array:
        return (
            rows.total
            * ravel_pytree(preconditioner.informed(unravel(gradient), lambda block, part: block.solve(part)))[0]
        )

    end, fell = minimize(energy, start, solve, update.rounding_error, left)
    # A proposal reports a broken gradient by NaN. The line search would reject it silently, so pass the NaN on.
    return unravel(end + 0 * ravel_pytree(update.params)[0]), fell
