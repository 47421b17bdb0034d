"""Standard errors from the curvature of the log-likelihood.

The leaves of the parameters are redundant and carry the data's units. So the curvature is taken in the model's
standardised coordinates, inverted where it can be, and carried over to the values by the delta method.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.analysis.curvature import Curvature, curvature_of, map_live
from jaxem.core.entry import call
from jaxem.core.family import Values
from jaxem.core.latent import ComponentModel
from jaxem.core.options import one_of
from jaxem.core.pytree import Tree, epsilon
from jaxem.core.rows import Rows
from jaxem.steps import require_components

METHODS = ("observed", "sandwich")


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


def _errors(model: ComponentModel, params: Tree, rows: Rows, sandwich: bool) -> Values:
    if sandwich and rows.size == 1:
        raise ValueError('The sandwich compares independent rows or sequences, but there is one. Use "observed".')
    rows = rows.replace(few=True)  # a fast kernel's cancellation would be squared in a Hessian
    flat, unravel = ravel_pytree(params)
    centred = model.centred(rows)
    stats = centred.statistics(params, rows)
    origin, chart = jnp.zeros_like(flat), centred.chart_from(params, stats)

    def moved(step: Array) -> Tree:
        return model.constrain(jax.tree.map(jnp.add, params, chart.color(unravel(step))))

    values, unravel_values = ravel_pytree(model.values(params))
    _, change = jax.linearize(lambda step: ravel_pytree(model.values(moved(step)))[0], origin)
    pull_back = jax.linear_transpose(change, origin)
    # Half of a triangular leaf moves nothing, and nothing moves the zeros of a diagonal matrix.
    live_values, live_steps = change(_generic(origin)) != 0, pull_back(_generic(values))[0] != 0

    curvature = curvature_of(model, moved, live_steps, rows, sandwich)
    on_floor = jnp.any(centred.maximize(params, stats).floored > 0)
    error = _delta_method(curvature, on_floor, jnp.sum(rows.tiles.weights > 0), sandwich)

    def error_at(index: Array) -> Array:
        return error(pull_back(jax.nn.one_hot(index, len(values), dtype=values.dtype))[0])

    errors = map_live(error_at, live_values, len(values) + len(origin))
    return unravel_values(jnp.where(rows.valid, errors, jnp.nan))


def _generic(like: Array) -> Array:
    """A vector whose entries cancel in no sum."""
    return jnp.asarray(np.random.default_rng(0).normal(size=like.shape), like.dtype)


def _delta_method(curvature: Curvature, on_floor: Array, count: Array, sandwich: bool) -> Callable[[Array], Array]:
    """The function from the (P,) derivatives of a value to its error."""
    size, eps = len(curvature.gradient), epsilon(curvature.gradient)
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

    def error(slopes: Array) -> Array:
        largest = jnp.max(jnp.abs(slopes))  # keeps squares in range, whatever the units
        slopes = slopes / jnp.where(largest > 0, largest, 1)
        along = (slopes * scale) @ axes
        solved = along * jnp.where(flat, 0, 1 / bends)
        variance = jnp.sum(solved * (solved @ scatter if sandwich else along))
        alone = jnp.sum(jnp.where(saturated & ~held, slopes * unit, 0) ** 2)
        undetermined = jnp.sum(flat * along**2) > 1e-3 * jnp.sum(along**2) + 0.01 * alone
        return jnp.where(undetermined, jnp.nan, largest * jnp.sqrt(jnp.maximum(variance, 0) + curvature.power * alone))

    return error


def _observed(model: ComponentModel, params: Tree, rows: Rows) -> Values:
    return _errors(model, params, rows, sandwich=False)


def _sandwich(model: ComponentModel, params: Tree, rows: Rows) -> Values:
    return _errors(model, params, rows, sandwich=True)
