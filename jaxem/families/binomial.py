"""Successes out of known numbers of trials."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.family import Faults, any_in_row, as_matrix
from jaxem.core.kernel import Kernel
from jaxem.families.bernoulli import Bernoulli, BinaryParams
from jaxem.families.cells import Arrays, FeatureKernel
from jaxem.families.columnwise import is_count
from jaxem.families.special import deviance, log_factorial, remainder
from jaxem.families.trials import ASSUMED_TRIALS, TrialsKernel, are_many, as_trials

Pair = tuple[Array, Array]


class Binomial(Bernoulli):
    """Observations `(successes, trials)`, both (n, d). The value is `probs` (k, d); the prior, `Beta`.

    The trials may also be one column for all. `sample` is given them.
    """

    support = "a count of successes from 0 to its trials"
    cancels = True

    def observe(self, x: Any, dtype: Any) -> Pair:
        if not isinstance(x, tuple) or len(x) != 2:
            raise ValueError("Binomial needs a tuple (successes, trials) of two (n, d) arrays.")
        successes, trials = (as_matrix(part, dtype, "Binomial") for part in x)
        if trials.shape not in (successes.shape, (len(successes), 1)):
            raise ValueError(f"trials must have the shape of the successes, {successes.shape}, not {trials.shape}.")
        return successes, jnp.broadcast_to(trials, successes.shape)

    def in_support(self, x: Pair) -> Array:
        return is_count(x[0]) & is_count(x[1]) & (x[0] <= x[1])

    def faults(self, x: Pair) -> Faults:
        unknown = any_in_row(jnp.asarray, jnp.isnan(x[1]) & ~jnp.isnan(x[0]))
        return super().faults(x) | {"has successes out of NaN trials. Trials cannot be integrated out": unknown}

    def features(self, x: Pair) -> Arrays:
        return [x[0], x[1] - x[0]]

    def cell_base(self, x: Pair) -> Array:
        return log_factorial(x[1]) - log_factorial(x[0]) - log_factorial(x[1] - x[0])

    def cell_log_prob(self, params: BinaryParams, x: Pair) -> Array:
        (successes, failures), trials = self.features(x), x[1]
        misfit = deviance(successes, trials * params.probs) + deviance(
            failures, trials * jax.nn.sigmoid(-params.logits)
        )
        return remainder(trials) - remainder(successes) - remainder(failures) - misfit

    def fast_kernel(self, params: BinaryParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array]:
        kernel = TrialsKernel(FeatureKernel.of(self, params), self.kernel(params), _has_many)
        return kernel, jnp.array(not precise)

    def log_base(self, x: Pair) -> Array:
        return jnp.where(_has_many(x), 0, super().log_base(x))  # type: ignore[arg-type]

    def squared_length(self, about: BinaryParams, change: BinaryParams, shares: Array) -> Array:
        return ASSUMED_TRIALS * super().squared_length(about, change, shares)

    def sample(self, params: BinaryParams, z: Array, key: Array, given: Any) -> Pair:
        probs = params.probs[z]
        trials = as_trials(given, probs)
        return jax.random.binomial(key, trials, probs, dtype=probs.dtype), trials

    def given(self, x: Pair) -> Array:
        return x[1]

    def impute(self, params: BinaryParams, x: Pair, q: Array) -> Pair:
        return jnp.where(jnp.isnan(x[0]), x[1] * (q @ params.probs), x[0]), x[1]

    def points(self, x: Pair) -> Array:
        return jnp.arcsin(jnp.sqrt(x[0] / x[1]))


def _has_many(x: Pair) -> Array:
    return are_many(jnp.nan_to_num(x[1]).max(0))
