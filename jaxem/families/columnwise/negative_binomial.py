"""Counts that vary more than Poisson counts do."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.families import draws
from jaxem.families.columnwise.base import LEAST, NON_NEGATIVE, column_means, is_count, lifted
from jaxem.families.columnwise.cells import Arrays, CellFamily, CellKernel, masked
from jaxem.numerics.control import any_lane
from jaxem.numerics.incomplete import beta_tails
from jaxem.numerics.pytree import Params, Stats, Tree, epsilon
from jaxem.numerics.special import deviance, digamma_tail, offset_deviance, ratio_deviance, remainder, with_slope
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Kernel

_LISTED = 512
_MISSING = _LISTED - 1
View = tuple[Array, Array | None]

_MOST_DISPERSION = 1e6


class TableKernel(CellKernel):
    """Looks up the cells of a long tile, unless it holds a count beyond the tables.

    Attributes:
        log_probs: (d, listed, k).
        moments: (m + 1, k, d, listed), the last all ones. In both tables the last count stands for a missing cell.
    """

    log_probs: Array
    moments: Array

    @classmethod
    def of(cls, family: CellFamily, params: Tree) -> "TableKernel":
        cells, like = jax.tree.map(lambda leaf: leaf[..., None], lax.stop_gradient(params)), jax.tree.leaves(params)[0]
        counts = jnp.tile(jnp.arange(_LISTED, dtype=like.dtype), (like.shape[1], 1))
        moments = jnp.stack(jnp.broadcast_arrays(*family.moments(cells, counts), jnp.ones_like(counts)))
        log_probs, moments = (
            masked(table, counts < _MISSING) for table in (family.cell_log_prob(cells, counts[None]), moments)
        )
        return cls(family, params, jnp.moveaxis(log_probs, 0, -1), moments)

    def log_prob(self, view: View) -> Array:
        return _either(TableKernel._look_up, CellKernel.log_prob, self, view)

    def sums(self, view: View, q: Array) -> Stats:
        return _either(TableKernel._tally, CellKernel.sums, self, view, q)

    def _look_up(self, view: View) -> Array:
        table = lax.collapse(self.log_probs, 0, 2)
        return table.at[_places(view)].get(mode="promise_in_bounds", wrap_negative_indices=False).sum(0).T

    def _tally(self, view: View, q: Array) -> Stats:
        empty = jnp.zeros_like(q, shape=(len(view[0]) * _LISTED, len(q)))
        tally = empty.at[_places(view)].add(q.T, mode="promise_in_bounds", wrap_negative_indices=False)
        *moments, seen = jnp.sum(self.moments * tally.T.reshape(1, len(q), -1, _LISTED), -1)
        return {"count": q.sum(1), "moments": moments} | ({} if view[1] is None else {"seen": seen})


def _places(view: View) -> Array:
    x, seen = view
    counts = x if seen is None else jnp.where(seen, x, _MISSING)
    return counts.astype(jnp.int32) + _LISTED * jnp.arange(len(x), dtype=jnp.int32)[:, None]


def _either(listed: Callable[..., Any], direct: Callable[..., Any], kernel: TableKernel, view: View, *rest: Any) -> Any:
    """One of two ways to the same result. Derivatives take the direct one, since a table has none by the counts."""
    if view[0].shape[-1] < 2 * _LISTED:
        return direct(kernel, view, *rest)

    @jax.custom_jvp
    def quicker(kernel: TableKernel, view: View, *rest: Any) -> Any:
        beyond = ~jnp.all((view[0] >= 0) & (view[0] < _MISSING))
        return lax.cond(any_lane(beyond), direct, listed, kernel, view, *rest)

    quicker.defjvp(lambda primals, tangents: jax.jvp(direct, primals, tangents))
    return quicker(kernel, view, *rest)


class NegativeBinomialParams(Params):
    log_mean: Array
    log_dispersion: Array

    value_names = ("mean", "dispersion")

    @property
    def mean(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_mean)

    @property
    def dispersion(self) -> Array:
        """(k, d). The variance is mean + dispersion · mean²."""
        return jnp.exp(self.log_dispersion)


class NegativeBinomial(CellFamily):
    """Counts with `mean` and `dispersion` (k, d), and the variance mean + dispersion · mean² in each column.

    A dispersion of 0 is the Poisson limit. It has no sufficient statistic, so the M-step takes a Newton step
    that is held to where the likelihood is sure to rise.
    """

    params_type = NegativeBinomialParams
    domains: ClassVar = {"mean": NON_NEGATIVE, "dispersion": NON_NEGATIVE}
    support = "a count"
    discrete = True
    linear = False
    most_repeats = 24

    def in_support(self, x: Array) -> Array:
        return is_count(x)

    def kernel(self, params: NegativeBinomialParams) -> Kernel:
        return TableKernel.of(self, params)

    def width(self, x: Array, k: int) -> int:
        return max(super().width(x, k), 256)  # which gives tiles long enough for the tables

    def cell_log_prob(self, params: NegativeBinomialParams, x: Array) -> Array:
        size = jnp.exp(-params.log_dispersion)
        ratio = (size + x) / (size + params.mean)
        misfit = size * ratio_deviance(ratio) + deviance(x, params.mean * ratio)
        return remainder(size + x) - remainder(size) - remainder(x) - jnp.log(1 + x * params.dispersion) - misfit

    def moments(self, params: NegativeBinomialParams, x: Array) -> Arrays:
        size = jnp.exp(-params.log_dispersion)
        return [x, *_misfit_slopes(size, params.mean, x[None]), *_width_slopes(size, x[None])]

    def solve(self, about: NegativeBinomialParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        """The best mean does not depend on the dispersion, which then takes a step at that mean."""
        (seen_mean, pull, bend, *width), eps = means, epsilon(weight)
        mean_free = self.is_free("mean", pull.shape)
        mean = jnp.where(mean_free, jnp.maximum(seen_mean, LEAST), about.mean)
        # As with squares, the misfit about any centre is that about the mean plus the mean's own.
        own_pull, own_bend = _misfit_slopes(jnp.exp(-about.log_dispersion), about.mean, mean)
        lost = lax.stop_gradient(64 * eps * own_pull)
        pull, bend = jnp.maximum(pull - own_pull, lost), jnp.maximum(bend - own_bend, lost)
        log_dispersion = about.log_dispersion + _safe_step(pull, bend, *width)
        log_dispersion = jnp.clip(log_dispersion, jnp.log(8 * eps / (1 + mean)), math.log(_MOST_DISPERSION))
        params = NegativeBinomialParams(jnp.log(mean), log_dispersion)
        moved = jnp.abs(_excess(params) - _excess(about)) > math.sqrt(eps)
        return Estimate(params, rough=self.is_free("dispersion", pull.shape) & moved)

    def expectation(self, params: NegativeBinomialParams) -> Array:
        return params.mean

    def information(self, params: NegativeBinomialParams) -> NegativeBinomialParams:
        """That of the dispersion is approximate."""
        share = jax.nn.sigmoid(params.log_mean + params.log_dispersion)
        return NegativeBinomialParams(share / params.dispersion, share**2 / (2 + params.dispersion))

    def marginals(self, params: NegativeBinomialParams, given: None) -> Marginals:
        excess, size = params.mean * params.dispersion, 1 / params.dispersion

        def cdf(x: Array) -> Array:
            return beta_tails(size, x + 1, 1 / (1 + excess), excess / (1 + excess))[0]

        return Marginals.counts(params.mean, params.mean * (1 + excess), cdf)

    def sample(self, params: NegativeBinomialParams, z: Array, key: Array, given: None) -> Array:
        first, second = jax.random.split(key)
        ratio = jnp.exp(draws.log_gamma_ratio(first, (1 / params.dispersion)[z]))
        return draws.poisson(second, params.mean[z] * ratio)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> NegativeBinomialParams:
        mean = jnp.maximum(column_means(x, weights, k), LEAST)
        dispersion = (column_means(jnp.square(x - mean[:1]), weights, k) / mean - 1) / mean
        return NegativeBinomialParams(jnp.log(mean), jnp.log(jnp.maximum(dispersion, 0.1 / (1 + mean))))

    def loosen(self, params: NegativeBinomialParams) -> NegativeBinomialParams:
        return params.replace(log_mean=lifted(params.log_mean))

    def points(self, x: Array) -> Array:
        return jnp.log1p(x)


def _misfit_slopes(size: Array, mean: Array, x: Array) -> tuple[Array, Array]:
    """−α D′ and α² D″ / 2 for the dispersion α = 1 / size and the misfit D = ∫ (x − t) / (t + α t²) from mean to x."""
    offset, ratio = (x - mean) / (size + mean), (size + x) / (size + mean)
    pull = size * offset_deviance(offset, ratio)
    return pull, pull - 0.5 * size * offset * (offset / ratio) * (size / (size + mean))


def _width_slopes(size: Array, x: Array) -> tuple[Array, Array]:
    """−α C′ and α² C″ for the rest of the log density, C, which is about −log(1 + α x) / 2."""
    (near, near_slope), (far, far_slope) = (with_slope(digamma_tail, a) for a in (size, size + x))
    share, tails = x / (size + x), size * (near - far)
    return 0.5 * share + tails, 0.5 * share**2 + 2 * tails + size * (size * (near_slope - far_slope))


def _safe_step(pull: Array, bend: Array, push: Array, ease: Array) -> Array:
    """A change of log α that cannot lower C − D, from the means of `_misfit_slopes` and `_width_slopes`.

    Let α grow or shrink by a factor 1 + y. D is a positive mixture of 1 / (1 + α t), so Jensen's inequality bounds it
    one way and a chord the other. C″ falls with α and α² C″ rises. With g = max / min of `pull` and `push`, less 1,
    the four bounds give one condition: g / y ≥ w − v / 2(1 + y). Newton's step is y = g / (2w − v).
    """
    eps = epsilon(pull)
    least = eps**2 * lax.stop_gradient(pull + push) + LEAST**1.5
    pull, push = pull + least, push + least
    w, v, rises = jnp.minimum(bend / pull, 1) + 8 * eps, jnp.clip(ease / push, 0, 1), pull > push
    g = jnp.where(rises, (pull - push) / push, (push - pull) / pull)
    b = w - v / 2 - g
    total = jnp.abs(b) + jnp.sqrt(b**2 + 4 * w * g + eps**4)
    y = g / jnp.maximum(2 * w - v, jnp.where(b > 0, total / 2, 2 * w * g / total) + eps**2)
    return jnp.where(rises, 1, -1) * jnp.log1p(y)


def _excess(params: NegativeBinomialParams) -> Array:
    """About the log of the variance over the mean."""
    return jnp.log1p(params.dispersion * (1 + params.mean))
