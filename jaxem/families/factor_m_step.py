"""The M-step of a factor analyser: a regression of each column on the factors, with parameter expansion.

The factors' own mean and covariance are fitted too, and then absorbed into the mean and the loadings (Liu,
Rubin and Wu, 1998). Without that, the smaller the noise the less a step moves them.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.family import Estimate
from jaxem.core.kernel import Stats
from jaxem.core.linalg import diagonal, ldl, matmul, matvec
from jaxem.core.pytree import epsilon
from jaxem.families.factor_kernel import FactorParams
from jaxem.families.gaussian_m_step import is_live, least_scales, rest_on_floor
from jaxem.families.packed import solve_rows


def maximize(about: FactorParams, stats: Stats, free: FactorParams, least: Array | None) -> Estimate:
    """New parameters. Only the leaves that are true in `free` move; the anchor holds the values of the others."""
    eps, scale, d = epsilon(about.mean), about.scale, about.mean.shape[1]
    live, shares = is_live(stats["count"])[:, None], stats["count"] / stats["count"].sum()
    count = jnp.broadcast_to(stats["gram"][:, :d, 0, 0], scale.shape)
    seen = live & (count > 1e-30 * stats["count"].sum())
    per_count = 1 / jnp.where(seen, count, 1)
    squares, cross = stats["squares"] * per_count, stats["cross"] * per_count[..., None]
    moving = seen[..., None] & jnp.concatenate([free.mean[..., None], free.loadings], -1)
    change = _regress(stats["gram"][:, :d] * per_count[..., None, None], cross, moving)
    noise = jnp.where(seen, squares - jnp.sum(change * cross, -1), 1)

    old = about.loadings / scale[..., None]
    centre, root, unresolved = _factor_moments(stats["gram"][:, -1], live, free)
    mean = about.mean + scale * (change[..., 0] + matvec(old + change[..., 1:], centre))
    loadings = matmul(old + change[..., 1:], root)
    variance = jnp.maximum(noise, 0) + jnp.sum(loadings**2, -1)

    own, shared = lax.stop_gradient(least_scales(mean, variance * scale**2, shares))
    floor = lax.stop_gradient(jnp.maximum((own / scale) ** 2, eps * (64 * squares + 8 * variance)))
    shared, weights = (shared / scale) ** 2, jnp.where(seen, count, 0)
    weights = jnp.where(live, weights / jnp.where(seen.any(1), weights.sum(1), 1)[:, None], 1 / d)
    if about.log_scale.shape[1] < d:
        noise, variance, squares, floor = (
            jnp.sum(weights * a, 1, keepdims=True) for a in (noise, variance, squares, floor)
        )
        shared = shared.min(1, keepdims=True)
    if least is not None:
        least = (least if about.log_scale.shape[1] > 1 else least.min(keepdims=True))[None]
        floor, shared = jnp.maximum(floor, least * jnp.exp(-2 * about.log_scale)), jnp.where(least > 0, 0, shared)

    # From a far wider anchor the loadings would come out near 0, which is a saddle. Keeping their proportion to
    # the noise lowers F as well, once the mean log variance falls by more than 1.
    shrinkage = jnp.sum(weights * jnp.log(jnp.maximum(variance, floor)), 1)
    far = ((shrinkage < -2) & free.loadings.all((1, 2)) & free.log_scale.all(1))[:, None]
    noise, floored = rest_on_floor(jnp.where(far, variance, noise), floor, shared, live)
    loadings = jnp.where(far[..., None], old * jnp.sqrt(noise)[..., None], loadings) * scale[..., None]
    params = FactorParams(
        mean,
        jnp.where(live[..., None], loadings, about.loadings),
        about.log_scale + jnp.where(live & free.log_scale, 0.5 * jnp.log(noise), 0),
    )
    rough = jnp.any(live & ((squares > 64 * noise) | unresolved))
    return Estimate(params, jnp.sum(jnp.broadcast_to(floored & free.log_scale, scale.shape), 1), rough)


def _regress(gram: Array, cross: Array, moving: Array) -> Array:
    """(k, d, r + 1) least-squares coefficients, which are 0 where they are not `moving`."""
    gram = jnp.where(moving[..., None] & moving[..., None, :], gram, jnp.eye(gram.shape[-1], dtype=gram.dtype))
    floor = lax.stop_gradient(64 * epsilon(gram) * diagonal(gram))
    return solve_rows(gram.T, jnp.where(moving, cross, 0).T, floor.T)[1].T


def _factor_moments(gram: Array, live: Array, free: FactorParams) -> tuple[Array, Array, Array]:
    """The factors' mean and Cholesky factor, where absorbing them moves nothing fixed; and whether they are rough."""
    identity = jnp.eye(gram.shape[-1], dtype=gram.dtype)
    gram = jnp.where(live[..., None], gram / jnp.where(live[..., None], gram[:, :1, :1], 1), identity)
    constant = identity[0] > 0
    gram = jnp.where((constant == constant[:, None]) | free.mean.all(1)[:, None, None], gram, 0)
    floor = lax.stop_gradient(64 * epsilon(gram) * diagonal(gram))
    lower, pivots = ldl(gram, floor)
    root = (lower * jnp.sqrt(jnp.maximum(pivots, floor))[:, None])[:, 1:, 1:]
    root = jnp.where(free.loadings.all((1, 2))[:, None, None], root, identity[1:, 1:])
    return lower[:, 1:, 0], root, jnp.any(diagonal(gram) > 64 * pivots, 1, keepdims=True)
