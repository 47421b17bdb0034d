"""The M-step for any structure: with shared parts, a least variance, or means that are partly held."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.control import when
from jaxem.core.family import Estimate
from jaxem.core.kernel import Stats
from jaxem.core.linalg import invert_unit_lower, ldl, matvec
from jaxem.core.pytree import Tree
from jaxem.families.gaussian_linalg import triangular
from jaxem.families.gaussian_m_step import is_live, maximize
from jaxem.families.gaussian_params import GaussianParams
from jaxem.families.gaussian_projection import bound_eigenvalues, project, settle
from jaxem.families.gaussian_structures import NormalParams, ShapedParams, Structure


def estimate(
    structure: Structure, about: NormalParams, stats: Stats, least: Array | None, mean: Array | None = None
) -> Estimate:
    """The best parameters of this structure, with covariances about `mean` if it is given.

    `least` is each column's least variance. Structures that share only some parts take the smallest of them.
    """
    scatter, floored, rough = maximize(about.plain, stats, mean, least, enforce=structure.is_plain)
    if not isinstance(about, ShapedParams):
        return Estimate(scatter, floored.sum(1), rough)
    live = is_live(stats["count"])
    weights = jnp.where(live, stats["count"] / stats["count"].sum(), 0)
    floor = None if least is None else jnp.log(jnp.maximum(least.min(), jnp.finfo(weights.dtype).tiny))
    params, resting = project(structure, about.replace(mean=scatter.mean), scatter, weights, floor)
    count = jnp.sum(_inherited(structure, params, scatter, floored) | resting, 1)
    if floor is not None and scatter.slopes is not None and not structure.is_rotated:
        params, count = _bounded(structure, params, count, scatter, weights, floor)
    return Estimate(_keep_empty(params, about, live), jnp.where(live, count, 0), rough)


def _inherited(structure: Structure, params: ShapedParams, scatter: GaussianParams, floored: Array) -> Array:
    """The floored directions of a component's own scatter that the parts it shares have not filled out."""
    widening = params.plain.log_scale - scatter.log_scale
    if structure.shape == "V":
        widening -= widening.min(1, keepdims=True)
    return floored & (widening < 3)


def _bounded(
    structure: Structure, params: ShapedParams, count: Array, scatter: GaussianParams, weights: Array, floor: Array
) -> tuple[ShapedParams, Array]:
    """Solve again with the bound on the eigenvalues, if it is broken. `count` is of the floored directions."""
    covariance, least = params.covariance, jnp.exp(floor)
    margin = ldl(covariance - least * jnp.eye(covariance.shape[-1], dtype=floor.dtype)[None])[1]

    def solve(_: Tree) -> tuple[ShapedParams, Array]:
        slopes, log_scale, resting = bound_eigenvalues(structure, scatter, weights, floor)
        return params.with_covariances(log_scale, slopes), jnp.maximum(count, resting.sum(1))

    # A margin that is lost in the rounding of the matrix proves nothing.
    broken = jnp.any(margin <= 1e-4 * params.variance) & (least > 2 * jnp.finfo(least.dtype).tiny)
    return when(broken, solve, (params, count))


def _keep_empty(params: Tree, about: Tree, live: Array) -> Tree:
    def keep(new: Array, old: Array) -> Array:
        return new if len(new) == 1 else jnp.where(live.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(keep, params, about)


def estimate_about(
    structure: Structure, about: NormalParams, stats: Stats, least: Array | None, pins: NormalParams
) -> Estimate:
    """`estimate`, with the leaves held that are not NaN in `pins`.

    The free entries of a mean lean towards the held ones through the covariance, which depends on the mean in
    turn, so the two alternate. For unshared, full covariances the regression in the scatter is the answer at once.
    """
    mass = jnp.asarray(stats.get("mass", stats["count"]))[:, None]
    live = is_live(stats["count"])[:, None]
    centroid = about.mean + about.plain.color(jnp.where(live, stats["first"] / jnp.where(live, mass, 1), 0))
    if structure.orientation == "I":
        return estimate(structure, about, stats, least, hold(centroid, pins.mean))

    def sweep(state: tuple[Estimate, Array]) -> tuple[tuple[Estimate, Array], Array]:
        last, number = state
        metric = hold(last.params, pins).plain.replace(mean=centroid)
        mean = _conditional_mean(metric, pins.mean)
        if structure == tuple("VVV"):
            mean = jnp.where(number == 0, centroid, mean)
        new = estimate(structure, about, stats, least, mean)
        change = jnp.max(metric.whiten(mean - last.params.mean) ** 2)
        return (new.replace(floored=new.floored + unsolved.floored), number + 1), jnp.where(
            number == 0, jnp.inf, change
        )

    unsolved = Estimate(about, jnp.zeros(len(about.mean), int), jnp.array(False))
    return settle(sweep, (unsolved, jnp.int32(0)), mass.dtype)[0]


def _conditional_mean(params: GaussianParams, held: Array) -> Array:
    """(k, d) each component's mean, given the entries of its row of `held` that are not NaN."""
    known = ~jnp.isnan(held)
    lower, pivots = triangular(jnp.where(known[..., None], params.cholesky, 0))
    inverse, miss = invert_unit_lower(lower), jnp.where(known, held, params.mean) - params.mean
    pull = matvec(inverse.mT, matvec(inverse, miss) / jnp.where(known, pivots, 1))
    return jnp.where(known, held, params.mean + matvec(params.covariance, pull))


def hold(leaves: Tree, pins: Tree) -> Tree:
    """`leaves`, with the entries of `pins` that are not NaN written in."""
    return jax.tree.map(lambda free, pin: jnp.where(jnp.isnan(pin), free, pin.astype(free.dtype)), leaves, pins)
