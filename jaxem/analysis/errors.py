"""Standard errors from the curvature of the log-likelihood.

The leaves of the parameters are redundant and carry the data's units. So the curvature is taken in the model's
standardised coordinates, inverted where it can be, and carried over to the values by the delta method.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.analysis.arguments import one_of, require_components
from jaxem.core.entry import call
from jaxem.core.family import Values
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree, epsilon
from jaxem.core.rows import Rows

METHODS = ("observed", "sandwich")
_ROOM = 2**21  # numbers that a batch of directions may hold


def standard_errors(model: ComponentModel, params: Tree, data: Any, *, method: str = "observed") -> Values:
    """The standard error of every value, in the nesting of `jaxem.values`, for parameters at a maximum.

    A value that is fixed, or that rests on a bound, has an error of 0 or nearly 0, and the other errors are
    conditional on it. A value that the data do not determine gets NaN, or a vast error. Priors add their curvature.

    Args:
        method: "observed" inverts the observed information H, and reads weights as frequencies. "sandwich" is
            H⁻¹ (Σ w² s sᵀ) H⁻¹ for the rows' scores s (White, 1982). It holds for survey weights of any scale,
            and for a model that is wrong.
    """
    require_components(model, "standard_errors")
    return call(_sandwich if one_of(method, METHODS, "method") == "sandwich" else _observed, model, params, data)


class _Curvature(Node):
    """Derivatives of the log posterior in P coordinates.

    Attributes:
        gradient: (P,).
        information: (P, P) minus the Hessian.
        scatter: (P, P) the rows' weighted outer products of scores, plus the information in the prior.
        power: The scatter's size over the information's, where both estimate the Fisher information.
    """

    gradient: Array
    information: Array
    scatter: Array
    power: Array


def errors_of(model: ComponentModel, params: Tree, rows: Rows, sandwich: bool) -> Values:
    """`standard_errors` on prepared rows."""
    if sandwich and rows.size == 1:
        raise ValueError('The sandwich compares independent rows or sequences, but there is one. Use "observed".')
    rows = rows.replace(few=True)  # a fast kernel's cancellation would be squared in a Hessian
    flat, unravel = ravel_pytree(params)
    origin, chart = jnp.zeros_like(flat), model.chart(params, rows)

    def moved(step: Array) -> Tree:
        return model.constrain(jax.tree.map(jnp.add, params, chart.color(unravel(step))))

    curvature = _curvature(model, moved, origin, rows, sandwich)
    values, unravel_values = ravel_pytree(model.values(params))
    _, change = jax.linearize(lambda step: ravel_pytree(model.values(moved(step)))[0], origin)
    jacobian = _columns(change, origin, 16 * len(values)).T
    on_floor = jnp.any(model.update(params, rows).floored > 0)
    errors = _delta_method(jacobian, curvature, on_floor, jnp.sum(rows.tiles.weights > 0), sandwich)
    return unravel_values(jnp.where(rows.valid, errors, jnp.nan))


def _curvature(
    model: ComponentModel, moved: Callable[[Array], Tree], origin: Array, rows: Rows, sandwich: bool
) -> _Curvature:
    data = rows.data()
    weights = data.weights
    scatter_weights = weights**2 if sandwich else weights

    def gradient(step: Array, weights: Array) -> tuple[Array, Array]:
        log_prob, pull_back = jax.vjp(lambda step: model.log_prob(moved(step), rows), step)
        return pull_back(weights)[0], log_prob

    prior_gradient = jax.grad(lambda step: jnp.asarray(model.log_prior(moved(step)), rows.dtype))

    def products(direction: Array) -> tuple[Array, Array]:
        bend, scores = jax.jvp(lambda step: gradient(step, weights), (origin,), (direction,))[1]
        prior = jax.jvp(prior_gradient, (origin,), (direction,))[1]
        return -bend - prior, gradient(origin, scatter_weights * scores)[0] - prior

    tile = rows.tiles.weights.shape[1] * model.width(data) * model.k
    information, scatter = (0.5 * (m + m.T) for m in _columns(products, origin, tile + 4 * rows.size))
    slope = gradient(origin, weights)[0] + prior_gradient(origin)
    return _Curvature(slope, information, scatter, scatter_weights.sum() / weights.sum())


def _columns(product: Callable[[Array], Tree], origin: Array, cost: int) -> Tree:
    """A linear map of each unit vector, in batches that fit the room when one takes `cost` numbers."""
    size = len(origin)
    batches = math.ceil(size / max(1, _ROOM // cost))
    index = jnp.arange(batches * math.ceil(size / batches)).reshape(batches, -1)
    columns = lax.map(lambda batch: jax.vmap(product)(jax.nn.one_hot(batch, size, dtype=origin.dtype)), index)
    return jax.tree.map(lambda leaf: leaf.reshape(index.size, -1)[:size], columns)


def _delta_method(jacobian: Array, curvature: _Curvature, on_floor: Array, count: Array, sandwich: bool) -> Array:
    """(V,) errors of the values whose derivatives are `jacobian` (V, P)."""
    size, eps = len(curvature.gradient), epsilon(jacobian)
    own = jnp.abs(jnp.diagonal(curvature.information))
    # Along a real parameter the scores vary about as much as the likelihood bends. Where they do not, the bend
    # is rounding, or the slope that is left on a curved ridge. It takes enough rows to tell.
    enough = count > jnp.sum(own > 0)
    quiet = jnp.diagonal(curvature.scatter) <= 0.01 * curvature.power * own
    saturated = (own == 0) | (quiet & (enough | (own < 0.1)))
    held = on_floor & (curvature.gradient**2 > 0.25 * curvature.power * own)

    coupled = ~saturated & ~held
    unit = lax.rsqrt(jnp.where(own > 1e-30, own, eps))
    scale = jnp.where(coupled, unit, 0)
    information, scatter = (scale * m * scale[:, None] for m in (curvature.information, curvature.scatter))
    bends, axes = jnp.linalg.eigh(information + jnp.diag(~coupled).astype(scale.dtype))
    scatter = axes.T @ scatter @ axes
    ridge = enough & (bends < 0.05) & (jnp.diagonal(scatter) < 0.02 * curvature.power * bends)
    flat = ridge | (bends < 8 * eps * size**0.5)

    largest = jnp.max(jnp.abs(jacobian), 1)  # keeps squares in range, whatever the units
    jacobian = jacobian / jnp.where(largest > 0, largest, 1)[:, None]
    along = (jacobian * scale) @ axes
    solved = along * jnp.where(flat, 0, 1 / bends)
    variance = jnp.sum(solved * (solved @ scatter if sandwich else along), 1)
    alone = jnp.sum(jnp.where(saturated & ~held, jacobian * unit, 0) ** 2, 1)
    undetermined = jnp.sum(flat * along**2, 1) > 1e-3 * jnp.sum(along**2, 1) + 0.01 * alone
    return jnp.where(undetermined, jnp.nan, largest * jnp.sqrt(jnp.maximum(variance, 0) + curvature.power * alone))


def _observed(model: ComponentModel, params: Tree, rows: Rows) -> Values:
    return errors_of(model, params, rows, sandwich=False)


def _sandwich(model: ComponentModel, params: Tree, rows: Rows) -> Values:
    return errors_of(model, params, rows, sandwich=True)
