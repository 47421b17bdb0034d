"""Conditional means of missing cells under normal components."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.control import any_lane
from jaxem.core.tiling import chop
from jaxem.families.gaussian_kernels import CentredKernel
from jaxem.families.gaussian_missing import MissingKernel
from jaxem.families.gaussian_params import GaussianParams
from jaxem.families.gaussian_patterns import MOST_COLUMNS, PatternKernel

_FEW = 512  # rows, which do not repay the fast kernel's compilation


def conditional_means(params: GaussianParams, x: Array, q: Array) -> Array:
    """(n, d) x with each NaN replaced by its conditional mean, averaged over (n, k) responsibilities."""
    complete, (k, d) = CentredKernel(params, params.whitening), params.mean.shape

    def careful(x: Array) -> Array:
        z = MissingKernel(complete).view(x).z
        return params.scale[..., None] * z if params.slopes is None else params.cholesky @ z

    def offsets(x: Array) -> Array:
        if params.slopes is None or d > MOST_COLUMNS or len(q) < _FEW:
            return careful(x)
        fast = PatternKernel.of(complete, jnp.zeros(k, x.dtype))
        spread = fast.unit[..., None] * fast.correlation.T
        return lax.cond(any_lane(~fast.is_accurate(precise=True)), careful, lambda x: spread @ fast.view(x).z, x)

    def fill(x: Array, q: Array) -> Array:
        return jnp.sum(q[:, None] * (params.mean[..., None] + offsets(x)), 0)

    return jnp.where(jnp.isnan(x), by_tiles(fill, (x, q[:, :k]), k * d * (1 if params.slopes is None else d)), x)


def by_tiles(function: Callable[..., Array], rows: tuple[Array, ...], width: int) -> Array:
    """(n, ...) results of a function that takes tiles of the arrays, and returns one, with the rows last."""
    n = len(rows[0])
    count = math.ceil(n / max(2**18 // width, 1))
    tiles = [jnp.moveaxis(chop(part, 0, count, math.ceil(n / count)), 1, -1) for part in rows]
    return lax.collapse(jnp.moveaxis(lax.map(lambda tile: function(*tile), tiles), -1, 1), 0, 2)[:n]
