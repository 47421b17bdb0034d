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

from jaxem.analysis.curvature import Curvature, curvature_of, curvature_of_whole, map_live
from jaxem.analysis.frequencies import are_frequencies, require_frequencies
from jaxem.entry import call
from jaxem.numerics.checks import one_of
from jaxem.numerics.control import any_lane
from jaxem.numerics.pytree import Tree, epsilon
from jaxem.protocols.family import Values
from jaxem.protocols.model import Model, Prepared
from jaxem.steps import require_model, require_rows
from jaxem.variational.laws import is_law

METHODS = ("observed", "sandwich")

_STEEP = 4  # a squared slope, in units of the curvature: two standard errors from the maximum
_FEW = 128  # coordinates, whose eigenvectors take next to no time
_QUIET = 0.01  # a scatter of the scores, over the information, that no real parameter has


def standard_errors(model: Model, params: Tree, data: Any, *, method: str = "observed") -> Values:
    """The standard error of every value, in the nesting of `jaxem.values`, for parameters at a maximum.

    A value that is fixed, or that rests on a bound, has an error of 0 or nearly 0, and the other errors are
    conditional on it. A value that the data do not determine gets NaN, or a vast error. Priors add their curvature.
    For a `Variational` model the errors are the standard deviations of its posterior.

    Args:
        method: "observed" inverts the observed information H, and reads weights as frequencies. "sandwich" is
            H⁻¹ (Σ w² s sᵀ) H⁻¹ for the rows' scores s (White, 1982). It holds for survey weights of any scale,
            and for a model that is wrong.
    """
    if not require_model(model, "standard_errors").has_likelihood:
        raise ValueError("standard_errors needs a likelihood. Give the model a log_likelihood or a free_energy.")
    if (method := one_of(method, METHODS, "method")) == "sandwich" and model.is_variational:
        raise ValueError("A Variational model has no sandwich: its errors are those of its posterior. Use bootstrap.")
    if model.is_variational:
        return call(_deviations, model, params, data)
    if method == "sandwich":
        return call(_sandwich, require_rows(model, "The sandwich"), params, data)
    require_frequencies(data, "standard_errors", ', or pass method="sandwich"')
    return call(_observed, model, params, data)


def _errors(model: Model, params: Tree, rows: Any, sandwich: bool) -> Values:
    if sandwich and rows.size == 1:
        raise ValueError('The sandwich compares independent rows or sequences, but there is one. Use "observed".')
    if model.has_rows:
        rows = rows.replace(careful=True)  # a fast kernel's cancellation would be squared in a Hessian
    flat, unravel = ravel_pytree(params)
    origin, (moved, on_floor, constant) = jnp.zeros_like(flat), model.coordinates(params, rows)

    def flat_values(params: Tree) -> Array:
        return ravel_pytree(model.values(params))[0]

    values, unravel_values = ravel_pytree(model.values(params))
    _, change = jax.linearize(lambda step: flat_values(moved(step)), origin)
    pull_back = jax.linear_transpose(change, origin)
    # Half of a triangular leaf moves nothing, and nothing moves the zeros of a diagonal matrix.
    live_values, live_steps = change(_generic(origin)) != 0, pull_back(_generic(values))[0] != 0

    if model.has_rows:
        curvature, weights = curvature_of(model, moved, live_steps, rows, sandwich), rows.tiles.weights
        count, usable = jnp.sum(weights > 0), rows.valid & (sandwich | are_frequencies(weights))
    else:
        curvature, count, usable = curvature_of_whole(model, moved, live_steps, rows), jnp.array(0), rows.valid
    error = _delta_method(curvature, on_floor, count, sandwich)

    # The coordinates come from the data, so they leave out a value whose information is 0 or has underflowed, as
    # that of a perfectly separated regression does. Unless it is fixed, its error is unknown, not 0.
    probe = jnp.where(constant, 0, _generic(origin))
    free = jax.jvp(lambda flat: flat_values(model.constrain(unravel(flat))), (flat,), (probe,))[1] != 0
    usable &= live_values | ~free
    if not model.num_components:
        usable &= change(jnp.where(_is_not_peak(curvature), _generic(origin), 0)) == 0

    def error_at(index: Array) -> Array:
        return error(pull_back(jax.nn.one_hot(index, len(values), dtype=values.dtype))[0])

    errors = map_live(error_at, live_values, len(values) + len(origin))
    return unravel_values(jnp.where(usable, errors, jnp.nan))


def _is_not_peak(curvature: Curvature) -> Array:
    """(P,) where the likelihood is level, or climbs against a constraint that only a user's M-step knows."""
    own = jnp.abs(jnp.diagonal(curvature.information))
    return (own == 0) | (curvature.gradient**2 > _STEEP * curvature.power * own)


def _generic(like: Array) -> Array:
    """A vector whose entries cancel in no sum."""
    return jnp.asarray(np.random.default_rng(0).normal(size=like.shape), like.dtype)


def _delta_method(curvature: Curvature, on_floor: Any, count: Array, sandwich: bool) -> Callable[[Array], Array]:
    """The function from the (P,) derivatives of a value to its error."""
    size, eps = len(curvature.gradient), epsilon(curvature.gradient)
    own = jnp.abs(jnp.diagonal(curvature.information))
    # Along a real parameter the scores vary about as much as the likelihood bends. Where they do not, the bend
    # is rounding, or the slope that is left on a curved ridge. It takes enough rows to tell.
    enough = count > jnp.sum(own > 0)
    quiet = jnp.diagonal(curvature.scatter) <= _QUIET * curvature.power * own
    saturated = (own == 0) | (quiet & (enough | (own < 0.1)))
    held = on_floor & (curvature.gradient**2 > 0.25 * curvature.power * own)

    coupled = ~saturated & ~held
    unit = lax.rsqrt(jnp.where(own > 1e-30, own, eps))
    scale = jnp.where(coupled, unit, 0)
    information, scatter = (scale[None] * m * scale[:, None] for m in (curvature.information, curvature.scatter))
    bends, axes = _eigenvectors(information, coupled)
    scatter = axes.T @ scatter @ axes
    ridge = enough & (bends < 0.05) & (jnp.diagonal(scatter) < 0.02 * curvature.power * bends)
    flat = ridge | (bends < 8 * eps * size**0.5)

    def error(slopes: Array) -> Array:
        largest = jnp.max(jnp.abs(slopes))  # keeps squares in range, whatever the units
        slopes = slopes / jnp.where(largest > 0, largest, 1)
        along = (slopes * scale) @ axes
        solved = along * jnp.where(flat, 0, 1 / bends)
        variance = jnp.sum(solved * along)
        if sandwich:  # the scores vanish as an estimate runs off to infinity, and what is left of them is rounding
            robust, modelled = jnp.sum(solved * (solved @ scatter)), curvature.power * variance
            variance = jnp.where(enough & (robust < _QUIET * modelled), modelled, robust)
        alone = jnp.sum(jnp.where(saturated & ~held, slopes * unit, 0) ** 2)
        undetermined = jnp.sum(jnp.where(flat, along**2, 0)) > 1e-3 * jnp.sum(along**2) + 0.01 * alone
        return jnp.where(undetermined, jnp.nan, largest * jnp.sqrt(jnp.maximum(variance, 0) + curvature.power * alone))

    return error


def _deviations(model: Any, params: Tree, rows: Prepared) -> Values:
    return jax.tree.map(lambda law: law.deviation, model.laws(params), is_leaf=is_law)


def _eigenvectors(matrix: Array, used: Array) -> tuple[Array, Array]:
    """`eigh` of a matrix whose rows and columns are 0 where they are not `used`, with 1 put on its diagonal there."""
    matrix, size = matrix + jnp.diag(~used).astype(matrix.dtype), len(matrix)
    if size <= _FEW:
        return jnp.linalg.eigh(matrix)
    # Nearly half of the coordinates of full covariances move nothing, and leaving them out is four times as quick.
    most, order = 5 * size // 8, jnp.argsort(~used)

    def of_used() -> tuple[Array, Array]:
        values, vectors = jnp.linalg.eigh(matrix[order[:most]][:, order[:most]])
        vectors = jnp.eye(size, dtype=matrix.dtype).at[:most, :most].set(vectors)
        return jnp.pad(values, (0, size - most), constant_values=1), vectors[jnp.argsort(order)]

    return lax.cond(any_lane(used.sum() > most), lambda: tuple(jnp.linalg.eigh(matrix)), of_used)


def _observed(model: Model, params: Tree, rows: Prepared) -> Values:
    return _errors(model, params, rows, sandwich=False)


def _sandwich(model: Model, params: Tree, rows: Prepared) -> Values:
    return _errors(model, params, rows, sandwich=True)
