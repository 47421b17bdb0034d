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
    structure: Structure, about: NormalParams, stats: Stats, min_variance: Array | None, mean: Array | None = None
) -> Estimate:
    """The best parameters of this structure, with covariances about `mean` if it is given."""
    scatter, floored, rough = maximize(about.plain, stats, mean)
    live, floor = is_live(stats["count"]), None
    weights = jnp.where(live, stats["count"] / stats["count"].sum(), 0)
    if min_variance is not None:
        floor = jnp.log(jnp.maximum(jnp.asarray(min_variance, weights.dtype), jnp.finfo(weights.dtype).tiny))

    params: NormalParams = scatter
    if isinstance(about, ShapedParams):
        params, resting = project(structure, about.replace(mean=scatter.mean), scatter, weights, floor)
        floored = _inherited(structure, params, scatter, floored) | resting
    elif floor is not None and scatter.slopes is None:
        params = scatter.replace(log_scale=jnp.maximum(scatter.log_scale, floor / 2))
        floored |= scatter.log_scale <= floor / 2
    count = floored.sum(1)
    if floor is not None and scatter.slopes is not None and not structure.is_rotated:
        params, count = _bounded(structure, params, count, scatter, weights, floor)
    if not structure.is_plain:
        params, count = _keep_empty(params, about, live), jnp.where(live, count, 0)
    return Estimate(params, count, rough)


def _inherited(structure: Structure, params: ShapedParams, scatter: GaussianParams, floored: Array) -> Array:
    """The floored directions of a component's own scatter that the parts it shares have not filled out."""
    widening = params.plain.log_scale - scatter.log_scale
    if structure.shape == "V":
        widening -= widening.min(1, keepdims=True)
    return floored & (widening < 3)


def _bounded(
    structure: Structure, params: NormalParams, count: Array, scatter: GaussianParams, weights: Array, floor: Array
) -> tuple[NormalParams, Array]:
    """Solve again with the bound on the eigenvalues, if it is broken. `count` is of the floored directions."""
    covariance = params.covariance
    margin = ldl(covariance - jnp.exp(floor) * jnp.eye(covariance.shape[-1], dtype=floor.dtype))[1]
    if structure.is_plain:  # the scatter is pooled already
        structure, scatter = Structure(*"VVV"), scatter.replace(mean=scatter.mean[: len(scatter.log_scale)])

    def solve(_: Tree) -> tuple[NormalParams, Array]:
        slopes, log_scale, resting = bound_eigenvalues(structure, scatter, weights, floor)
        return params.with_covariances(log_scale, slopes), jnp.maximum(count, resting.sum(1))

    # A margin that is lost in the rounding of the matrix proves nothing.
    return when(jnp.any(margin <= 1e-4 * params.variance), solve, (params, count))


def _keep_empty(params: Tree, about: Tree, live: Array) -> Tree:
    def keep(new: Array, old: Array) -> Array:
        return new if len(new) == 1 else jnp.where(live.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(keep, params, about)


def estimate_about(
    structure: Structure, about: NormalParams, stats: Stats, min_variance: Array | None, pins: NormalParams
) -> Estimate:
    """`estimate`, with the leaves held that are not NaN in `pins`.

    The free entries of a mean lean towards the held ones through the covariance, which depends on the mean in
    turn, so the two alternate. For unshared, full covariances the regression in the scatter is the answer at once.
    """
    mass = jnp.asarray(stats.get("mass", stats["count"]))[:, None]
    live = is_live(stats["count"])[:, None]
    centroid = about.mean + about.plain.color(jnp.where(live, stats["first"] / jnp.where(live, mass, 1), 0))
    if structure.orientation == "I":
        return estimate(structure, about, stats, min_variance, hold(centroid, pins.mean))

    def sweep(state: tuple[Estimate, Array]) -> tuple[tuple[Estimate, Array], Array]:
        last, number = state
        metric = hold(last.params, pins).plain.replace(mean=centroid)
        mean = _conditional_mean(metric, pins.mean)
        if structure == tuple("VVV"):
            mean = jnp.where(number == 0, centroid, mean)
        new = estimate(structure, about, stats, min_variance, mean)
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
