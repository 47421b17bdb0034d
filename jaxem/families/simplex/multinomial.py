"""Counts that share a row's trials among the columns."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.families import draws
from jaxem.families.columnwise.base import is_count, too_large
from jaxem.families.columnwise.trials import (
    ASSUMED_TRIALS,
    MOST_TRIALS,
    TrialsKernel,
    are_many,
    as_trials,
    binomial_marginals,
)
from jaxem.families.simplex.base import SimplexFamily, SimplexParams
from jaxem.numerics.checks import Faults
from jaxem.numerics.control import any_lane
from jaxem.numerics.pytree import Stats, Tree, epsilon
from jaxem.numerics.special import deviance, log_factorial, remainder
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Family, Kernel, LinearKernel

_WIDE = 64  # columns


class Multinomial(SimplexFamily):
    """Rows of d counts, such as a document's words. A row's trials are its sum, which `sample` is given.

    The value is `probs` (k, d), and the prior is `Dirichlet`. With cells missing or left out the trials are
    unknown, so the other cells are modelled given their own sum.
    """

    support = "a count"

    def in_support(self, x: Array) -> Array:
        return is_count(x)

    def faults(self, x: Array) -> Faults:
        return super().faults(x) | too_large(x, MOST_TRIALS, "a count")

    def kernel(self, params: SimplexParams) -> Kernel:
        return DevianceKernel(params.probs)

    def fast_kernel(self, params: SimplexParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        if self.missing:
            return None
        linear = CountKernel(jnp.pad(params.log_probs, ((0, 0), (1, 0))))
        return TrialsKernel(linear, self.kernel(params), _has_many), jnp.array(not precise)

    def log_base(self, x: Array) -> Array | None:
        if self.missing:
            return None
        return jnp.where(_has_many(x), 0, _log_orderings(x))

    def squared_length(self, about: SimplexParams, change: SimplexParams, shares: Array) -> Array:
        return ASSUMED_TRIALS * super().squared_length(about, change, shares)

    def marginal(self, params: SimplexParams, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        """The probabilities are scaled to sum to 1 again, so none keeps a fixed value."""
        family, params = super().marginal(params, columns)
        return family.replace(fixed=None), params

    def expectation(self, params: SimplexParams) -> Array:
        return params.probs

    def impute(self, params: SimplexParams, x: Array, q: Array) -> Array:
        _, _, trials = DevianceKernel(params.probs).view(x.T)
        return jnp.where(jnp.isnan(x), (q * trials.T) @ self.expectation(params), x)

    def marginals(self, params: SimplexParams, given: Any) -> Marginals:
        probs = params.probs
        trials = as_trials(None if given is None else given[None], probs[:1, :1])[0, 0]
        # Only the likeliest outcome can be so near 1 that its complement needs a sum.
        others = jnp.where(probs > 0.75, jnp.sum(probs * (probs <= 0.75), 1, keepdims=True), 1 - probs)
        law = binomial_marginals(trials, probs, others)
        pairs = -trials * probs[:, :, None] * probs[:, None]
        return law.replace(
            covariance=jnp.where(jnp.eye(probs.shape[1], dtype=bool), law.matrices, pairs),
            observation=lambda x: jnp.where(jnp.abs(x.sum() - trials) > 0.5 + 4 * epsilon(x) * trials, -1, x),
        )

    def sample(self, params: SimplexParams, z: Array, key: Array, given: Any) -> Array:
        probs = params.probs[z]
        return draws.multinomial(key, as_trials(given, probs[:, :1])[:, 0], probs)

    def given(self, x: Array) -> Array:
        return jnp.nansum(x, 1)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> SimplexParams:
        return SimplexParams(jnp.zeros((k, x.shape[1]), x.dtype))

    def points(self, x: Array) -> Array:
        return jnp.sqrt(x / self.given(x)[:, None])


class CountKernel(LinearKernel):
    def view(self, x: Array) -> Array:
        return jnp.concatenate([jnp.ones_like(x[:1]), x])

    def statistics(self, sums: Array) -> Stats:
        return {"count": sums[0], "outcomes": sums[1:].T}


class DevianceKernel(Kernel):
    """Compares each count with its expectation. A missing cell adds its expectation to the statistics."""

    probs: Array

    def view(self, x: Array) -> tuple[Array, Array, Array]:
        """The counts with 0 for NaN, 1 for each cell that was seen, and (k, t) the trials that they imply."""
        counts, seen = jnp.where(jnp.isnan(x), 0, x), (~jnp.isnan(x)).astype(x.dtype)
        return counts, seen, _trials(counts)[None] / jnp.maximum(self.probs @ seen, 1e-18)

    def log_prob(self, view: tuple[Array, Array, Array]) -> Array:
        counts, seen, trials = view

        def by_cell() -> Array:
            misfit = jnp.sum(seen[None] * deviance(counts[None], self.probs[:, :, None] * trials[:, None]), 1)
            return (remainder(_trials(counts)) - remainder(counts).sum(0))[None] - misfit

        if len(counts) < _WIDE:
            return by_cell()
        # That takes a log for each cell and component. Sparse rows, such as documents, cancel too little to need it.
        log_probs = jnp.log(jnp.maximum(self.probs, jnp.finfo(counts.dtype).tiny))
        total = _trials(counts)[None]
        linear = log_probs @ counts - total * jnp.log(jnp.maximum(self.probs @ seen, 1e-18))
        whole = linear + _log_orderings(counts)[None]
        cancels = jnp.maximum(-linear, log_factorial(total)) > 32 * (4 - whole)
        return lax.cond(any_lane(cancels.any()), by_cell, lambda: whole)

    def sums(self, view: tuple[Array, Array, Array], q: Array) -> Stats:
        counts, seen, trials = view
        return {"count": q.sum(-1), "outcomes": q @ counts.T + self.probs * ((q * trials) @ (1 - seen).T)}


def _trials(x: Array) -> Array:
    return x.sum(0)


def _has_many(x: Array) -> Array:
    return are_many(_trials(x), len(x))


def _log_orderings(x: Array) -> Array:
    """The log of the multinomial coefficient."""
    return log_factorial(_trials(x)) - log_factorial(x).sum(0)
