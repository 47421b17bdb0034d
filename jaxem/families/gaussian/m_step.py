"""The Gaussian M-step, with the variance floor as a constraint inside it.

The likelihood factors into regressions of each column on those before it. The floor that arithmetic needs bounds
their residual variances, the pivots of the covariance, so clipping them is the exact constrained maximum. The floor
of the data's resolution, or the user's, bounds the variance in every direction.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.projection import bound_eigenvalues, project, settle
from jaxem.families.gaussian.structures import NormalParams, ShapedParams, Structure
from jaxem.numerics.control import when
from jaxem.numerics.linalg import (
    diagonal,
    diagonal_matrix,
    each_matrix,
    invert_lower,
    invert_unit_lower,
    ldl,
    matmul,
    matvec,
    triangular,
    unit_lower,
)
from jaxem.numerics.pytree import Stats, Tree, epsilon
from jaxem.protocols.family import Estimate

_ALIKE = 1e-3  # in standard deviations: components that differ by less in a column do so only by rounding
_FAR = 4.0  # standard deviations


def raise_to_floor(scatter: Array, root: Array, ridge: Array) -> tuple[Array, Array]:
    """The C ⪰ B = root · rootᵀ that minimises log |C| + tr(C⁻¹ S), and in how many directions it rests on B.

    In a basis that makes both diagonal, C takes the larger of each pair of entries. That basis is found where
    S + B is the identity, so it is accurate however singular either of them is.

    Args:
        scatter, root: (k, d, d), in a frame in which the scatter S is about the identity.
        ridge: (k, d) the rounding error of S, which keeps S + B positive definite.
    """

    def solve(scatter: Array, root: Array, ridge: Array) -> tuple[Array, Array]:
        factor = jnp.linalg.cholesky(scatter + matmul(root, root.T) + diagonal_matrix(ridge))
        root = matmul(invert_lower(factor), root)
        excess, count = _positive_part(2 * matmul(root, root.T) - jnp.eye(len(root), dtype=root.dtype))
        return jnp.nan_to_num(matmul(matmul(factor, excess), factor.T)), count

    def solve_if(needed: Array, scatter: Array, *others: Array) -> tuple[Array, Array]:
        return lax.cond(
            needed, solve, lambda *_: (jnp.zeros_like(scatter), jnp.zeros_like(scatter, shape=())), scatter, *others
        )

    def raised(_: Any) -> tuple[Array, Array]:
        excess, count = each_matrix(solve_if, may_bind, scatter, root, ridge)
        return scatter + excess, count.astype(jnp.int32)

    # S ⪰ B is certain if S − I and B are together smaller than I.
    size, identity = jnp.sum(root**2, (1, 2)), jnp.eye(scatter.shape[-1], dtype=scatter.dtype)[None]
    may_bind = (size > 0) & (size + jnp.sqrt(jnp.sum((scatter - identity) ** 2, (1, 2))) >= 1)
    return when(may_bind.any(), raised, (scatter, jnp.zeros_like(size, jnp.int32)))


@jax.custom_jvp
def _positive_part(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix with its negative eigenvalues set to 0, and the number of the others."""
    values, vectors = jnp.linalg.eigh(matrix)
    return matmul(vectors * jnp.maximum(values, 0)[None], vectors.T), jnp.sum(values > 0, dtype=matrix.dtype)


@_positive_part.defjvp
def _positive_part_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    """By divided differences (Daleckii and Krein, 1965). The derivative of `eigh` is NaN for equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(primals[0]))
    kept, sizes = jnp.maximum(values, 0), jnp.maximum(jnp.abs(values), jnp.finfo(values.dtype).tiny)
    slopes = (kept[:, None] + kept[None]) / (sizes[:, None] + sizes[None])
    change = matmul(matmul(vectors, slopes * matmul(matmul(vectors.T, tangents[0]), vectors)), vectors.T)
    part, count = _positive_part(*primals)
    return (part, count), (change, jnp.zeros_like(count))


def without_idle_outliers(params: GaussianParams, x: Array) -> Array:
    """A (d, t) tile with its far values pulled in, in the columns that all components predict alike.

    Such a column was constant or a copy in training. It adds the same term to every log density, so it cannot change
    the posterior, but a vast term would round the others away.
    """
    params = lax.stop_gradient(params)
    scale, whitening, offsets = params.scale, params.whitening, params.mean - params.mean[:1]
    if params.slopes is None:
        gaps = jnp.abs(offsets * whitening) + jnp.abs(scale / scale[:1] - 1)
    else:
        factor, identity = params.cholesky, jnp.eye(len(x), dtype=x.dtype)[None]
        gaps = jnp.abs(matvec(whitening, offsets)) + jnp.abs(matmul(whitening[:1], factor) - identity).max(2)
        gaps += jnp.abs(whitening * scale[:, None] - identity).max(1)  # no later column may depend on it
    idle = gaps.max(0) < _ALIKE

    def pull_in(x: Array) -> Array:
        residual = jnp.nan_to_num(x - params.mean[0, :, None])
        z = residual * whitening[0, :, None] if params.slopes is None else matmul(whitening[0], residual)
        return x - jnp.where(idle[:, None], (z - jnp.clip(z, -_FAR, _FAR)) * scale[0, :, None], 0)

    return when(idle.any(), pull_in, x)


def maximize(
    about: GaussianParams, stats: Stats, mean: Array | None = None, least: Array | None = None, enforce: bool = True
) -> tuple[GaussianParams, Array, Array]:
    """New parameters of the anchor's structure; which entries of `log_scale` are floored; and whether it was rough.

    The covariances are about `mean`, if it is given. `stats` may hold "mass", the total weight in the moments,
    where that is not "count". Scatter and pivots are in the anchor's whitened frame.

    `least` is each column's least variance. Without `enforce`, the caller applies it.
    """
    eps, full = epsilon(about.mean), about.slopes is not None
    shares = stats["count"] / stats["count"].sum()
    live = is_live(stats["count"])[:, None]
    per_count = 1 / jnp.where(live, stats["count"][:, None], 1)
    shift = pull = jnp.where(live, stats["first"] * per_count, 0)
    mass: Array | float = 1.0
    if "mass" in stats:
        mass = jnp.where(live, stats["mass"][:, None] * per_count, 1)
        shift = pull / mass
    if mean is None:
        mean, outer = about.mean + about.unwhiten(shift), _outer(pull, shift, full)
    else:
        miss = shift - about.whiten(mean - about.mean)
        outer = _outer(pull, shift, full) - _outer(mass * miss, miss, full)
    if full:
        second = stats["second"] * per_count[..., None]
        scatter, squares = second - outer, diagonal(second)
        variance = jnp.sum(matmul(about.cholesky, scatter) * about.cholesky, -1)
    else:
        squares = stats["second"] * per_count
        scatter = squares - outer
        variance = scatter * about.scale**2
    error = stats["error"][:, None] * per_count
    own, shared = lax.stop_gradient(least_scales(mean, jnp.maximum(variance, 0), shares))
    own, shared = (own / about.scale) ** 2, (shared / about.scale) ** 2
    if least is not None:
        shared = jnp.where(least[None] > 0, 0, shared)
        if not enforce:  # far under the caller's bound, but not so far that its rotations underflow
            own = jnp.maximum(own, lax.stop_gradient(eps * least.min()) / about.scale**2)
    # One step cannot resolve a variance that is lost in the rounding of its own sums.
    floor = lax.stop_gradient(jnp.maximum(own, 64 * eps * squares + 4 * error))
    params, floored, rough = best_covariances(
        about, scatter, squares, floor, shares, live, least if enforce else None, shared, error
    )
    return params.replace(mean=mean), floored, rough


def best_covariances(
    about: GaussianParams,
    scatter: Array,
    squares: Array,
    floor: Array,
    shares: Array,
    live: Array,
    least: Array | None,
    shared: Array,
    error: Array,
) -> tuple[GaussianParams, Array, Array]:
    """The part of `maximize` that follows the means, or a regression's lines. The anchor's means are returned.

    Args:
        scatter: (k, d, d), or its diagonal if the anchor has no slopes. Like the others, in the anchor's frame.
        squares: (k, d) the second moments from which it was worked out, and `error` (k, 1) their rounding error.
        floor, shared: (k, d) the least pivots, and those for a column that no component can resolve.
        shares, live: (k,) the components' weights in a tied covariance, and (k, 1) which have any.
    """
    mean, eps, full = about.mean, epsilon(about.mean), about.slopes is not None
    if about.log_scale.shape[1] < mean.shape[1]:  # spherical
        scatter, squares = scatter.mean(1, keepdims=True), squares.mean(1, keepdims=True)
        floor = jnp.maximum(floor.min(1, keepdims=True), 64 * eps * lax.stop_gradient(squares))
        shared = shared.min(1, keepdims=True)
    if len(about.log_scale) < len(mean):  # tied
        scatter, squares, floor, shared, error = (
            jnp.tensordot(shares, part, 1)[None] for part in (scatter, squares, floor, shared, error)
        )
        live = jnp.ones((1, 1), bool)

    resting = jnp.zeros(floor.shape, bool)
    if least is not None:
        scatter, resting = _bounded(about, scatter, jnp.where(live, least[None], 0), floor)
    lower, pivots = ldl(scatter, floor) if full else (None, scatter)
    pivots, floored = rest_on_floor(pivots, floor, shared, live)
    floored = jnp.broadcast_to(floored | (resting & live), (len(floored), mean.shape[1]))
    log_scale = about.log_scale + jnp.where(live, 0.5 * jnp.log(pivots), 0)
    slopes = None
    if lower is not None:
        scale = jnp.exp(about.log_scale)
        slopes = matmul(unit_lower(about.slopes), lower * (scale[:, :, None] / scale[:, None]))
        slopes = jnp.where(live[..., None], slopes, about.slopes)
    rough = jnp.any(live & ((squares > 64 * pivots) | (error > 0.01 * pivots)))
    return GaussianParams(mean, log_scale, slopes), floored, rough


def _bounded(about: GaussianParams, scatter: Array, least: Array, ridge: Array) -> tuple[Array, Array]:
    """The whitened scatter, raised to these (k, d or 1) least variances; and a mark for each resting direction."""
    if about.slopes is None:
        least = (least if about.log_scale.shape[1] > 1 else least.min(1, keepdims=True)) * jnp.exp(-2 * about.log_scale)
        return jnp.maximum(scatter, least), (scatter <= least) & (least > 0)
    root = jnp.where(least > 0, jnp.sqrt(jnp.where(least > 0, least, 1)), 0)  # with a finite derivative at 0
    scatter, count = raise_to_floor(scatter, about.whitening[: len(scatter)] * root[:, None], ridge)
    return scatter, jnp.arange(scatter.shape[-1], dtype=jnp.int32)[None] < count[:, None]


def rest_on_floor(pivots: Array, floor: Array, shared: Array, live: Array) -> tuple[Array, Array]:
    """Variances, relative to the anchor's, raised to their floor; and which ones of live components were."""
    floored = pivots <= floor
    # A column that no component can resolve is constant or copied. It gets the same variance in all, so that
    # it favours none, and a variance wide enough to drown its rounding errors. Widening could raise F.
    redundant = jnp.all(floored | ~live, 0, keepdims=True)
    floor = jnp.where(redundant, jnp.maximum(floor, jnp.minimum(shared, 1)), floor)
    return jnp.where(floored, floor, pivots), floored & live


def is_live(count: Array) -> Array:
    """(k,) which components have any weight to speak of."""
    return count / count.sum() > 1e-30


def _outer(a: Array, b: Array, full: bool) -> Array:
    return a[:, :, None] * b[:, None] if full else a * b


def least_scales(mean: Array, variance: Array, shares: Array) -> tuple[Array, Array]:
    """Least standard deviations: (k, d) for each component, and (1, d) for columns that are redundant in all."""
    eps, least = epsilon(mean), 4 * float(jnp.finfo(mean.dtype).tiny) ** 0.5
    centre = jnp.sum(shares[:, None] * mean, 0, keepdims=True)
    pooled = jnp.sum(shares[:, None] * (variance + (mean - centre) ** 2), 0, keepdims=True)
    magnitude = jnp.sqrt(pooled + centre**2)
    resolution = 2 * eps * jnp.maximum(jnp.abs(mean), eps * magnitude)
    own = jnp.maximum(jnp.maximum(resolution, eps ** (2 / 3) * jnp.sqrt(variance)), least)
    return own, jnp.maximum(jnp.sqrt(1024 * eps * pooled), 1024 * eps * magnitude)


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
        params, count = _resolved_at_floor(structure, params, count, scatter, weights, floor)
    return Estimate(_keep_empty(params, about, live), jnp.where(live, count, 0), rough)


def _inherited(structure: Structure, params: ShapedParams, scatter: GaussianParams, floored: Array) -> Array:
    """The floored directions of a component's own scatter that the parts it shares have not filled out."""
    widening = params.plain.log_scale - scatter.log_scale
    if structure.shape == "V":
        widening -= widening.min(1, keepdims=True)
    return floored & (widening < 3)


def _resolved_at_floor(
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
    centroid = about.mean + about.plain.unwhiten(jnp.where(live, stats["first"] / jnp.where(live, mass, 1), 0))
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
    # Each of the other entries is replaced by a variable that is independent of all.
    factor = [jnp.where(known[..., None], params.cholesky, 0), diagonal_matrix((~known).astype(held.dtype))]
    lower, pivots = triangular(jnp.concatenate(factor, -1))
    inverse, miss = invert_unit_lower(lower), jnp.where(known, held, params.mean) - params.mean
    pull = matvec(inverse.mT, matvec(inverse, miss) / pivots)
    return jnp.where(known, held, params.mean + matvec(params.covariance, pull))


def hold(leaves: Tree, pins: Tree) -> Tree:
    """`leaves`, with the entries of `pins` that are not NaN written in."""
    return jax.tree.map(lambda free, pin: jnp.where(jnp.isnan(pin), free, pin.astype(free.dtype)), leaves, pins)
