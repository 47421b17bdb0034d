"""A normal-inverse-Wishart prior as pseudo-observations, and its density.

A covariance that all components share is drawn once, so its prior is booked to the first component.
"""

import jax.numpy as jnp
from jax import Array

from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import Structure
from jaxem.numerics.linalg import diagonal, matmul
from jaxem.numerics.pytree import Stats
from jaxem.priors.normal import NormalInverseWishart


def add_prior(prior: NormalInverseWishart, structure: Structure, about: GaussianParams, stats: Stats) -> Stats:
    """Statistics whose maximum likelihood is the posterior mode."""
    prior, (k, d) = prior.expand(about.mean), about.mean.shape
    drawn = _drawn(structure, k)
    # Components that only pad k have no weight at all, and must not pull on the parts that the others share.
    present = ((stats["count"] > 0) | (jnp.arange(k) == 0) | ("E" not in structure)).astype(prior.df.dtype)
    centre, scale = _whitened(prior, about)
    strength = present * prior.strength
    first = strength[:, None] * centre
    outer = first * centre if about.slopes is None else first[:, :, None] * centre[:, None]
    return stats | {
        "count": stats["count"] + present * jnp.where(drawn, prior.df + d + 2, 1),
        "mass": stats.get("mass", stats["count"]) + strength,
        "first": stats["first"] + first,
        "second": stats["second"] + outer + jnp.where(drawn, present, 0).reshape(k, *[1] * (scale.ndim - 1)) * scale,
    }


def log_prior(prior: NormalInverseWishart, structure: Structure, params: GaussianParams) -> Array:
    """(k,) the log density of the means and covariances."""
    prior, (k, d) = prior.expand(params.mean), params.mean.shape
    centre, scale = _whitened(prior, params)
    log_root = jnp.broadcast_to(params.log_scale, (k, d)).sum(1)
    trace = (scale if params.slopes is None else diagonal(scale)).sum(1)
    of_mean, of_covariance = prior.log_normalizers()
    of_mean -= log_root + prior.strength * jnp.sum(centre**2, 1) / 2
    return of_mean + jnp.where(_drawn(structure, k), of_covariance - (prior.df + d + 1) * log_root - trace / 2, 0)


def _drawn(structure: Structure, k: int) -> Array:
    return (jnp.arange(k) == 0) | ("V" in structure)


def _whitened(prior: NormalInverseWishart, params: GaussianParams) -> tuple[Array, Array]:
    """The prior's mean and scale in the whitened frame, shaped like first and second moments."""
    whitening, centre = params.whitening, params.whiten(prior.mean - params.mean)
    if params.slopes is None:
        return centre, diagonal(prior.scale) * whitening**2
    return centre, matmul(matmul(whitening, prior.scale), whitening.mT)
