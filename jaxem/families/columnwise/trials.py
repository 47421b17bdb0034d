"""Counts out of a number of trials.

The terms of the linear form grow with a row's trials, which the parameters do not tell. So the choice of kernel
is made by row: those with many trials take the careful one, and have no base.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.numerics.control import any_lane
from jaxem.numerics.incomplete import beta_tails
from jaxem.numerics.pytree import Stats, Tree, epsilon, static
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Kernel

ASSUMED_TRIALS = 256
"""For the length of a step. Too many only delays the stop a little; too few would stop a fit early."""

MOST_TRIALS = 1e11
"""Beyond, the last digit of a float32 logit, and the floor under a probability, begin to show in the likelihood."""


def are_many(trials: Array, columns: int = 1) -> Array:
    """Whether the linear form would cancel. Trials that are spread over more columns have a lower density."""
    return trials > max(2, columns**0.5) * epsilon(trials) ** -0.4


def as_trials(given: Any, like: Array) -> Array:
    """What `sample` was given, in the shape and type of an (n, d) array."""
    n, d = like.shape
    if given is None or jnp.shape(given) not in ((), (n,), (n, 1), (n, d)):
        found = "nothing" if given is None else f"shape {jnp.shape(given)}"
        raise ValueError(f"Pass the trials as given=: one number, or a row of them for each draw. It got {found}.")
    trials = jnp.asarray(given, like.dtype)
    return jnp.broadcast_to(trials[:, None] if trials.ndim == 1 else trials, like.shape)


def binomial_marginals(trials: Array, success: Array, failure: Array) -> Marginals:
    def cdf(x: Array) -> Array:
        return beta_tails(x + 1, jnp.maximum(trials - x, 1), success, failure)[1]

    return Marginals.counts(trials * success, trials * success * failure, cdf, trials)


class TrialsKernel(Kernel):
    """Attributes:
    linear: Gives the statistics, and the log densities of most rows.
    careful: Gives whole log densities.
    has_many: From a tile to which of its rows take the careful kernel.
    """

    linear: Kernel
    careful: Kernel
    has_many: Callable[[Tree], Array] = static()

    def view(self, x: Tree) -> tuple[Tree, Tree]:
        return x, self.linear.view(x)

    def log_prob(self, view: tuple[Tree, Tree]) -> Array:
        x, features = view
        many, log_prob = self.has_many(x), self.linear.log_prob(features)

        def mend() -> Array:
            return jnp.where(many, self.careful.log_prob(self.careful.view(x)), log_prob)

        return lax.cond(any_lane(many.any()), mend, lambda: log_prob)

    def sums(self, view: tuple[Tree, Tree], q: Array) -> Tree:
        return self.linear.sums(view[1], q)

    def statistics(self, sums: Tree) -> Stats:
        return self.linear.statistics(sums)
