"""The Gaussian M-step, with the variance floor as a constraint inside it.

The likelihood factors into regressions of each column on those before it. The floor that arithmetic needs bounds
their residual variances, the pivots of the covariance, so clipping them is the exact constrained maximum. The floor
of the data's resolution, or the user's, bounds the variance in every direction.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.kernel import Stats
from jaxem.core.linalg import diagonal, ldl, matmul, unit_lower
from jaxem.core.pytree import epsilon
from jaxem.families.gaussian_floor import raise_to_floor
from jaxem.families.gaussian_params import GaussianParams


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
        mean, outer = about.mean + about.color(shift), _outer(pull, shift, full)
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
    if least is not None and enforce:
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
