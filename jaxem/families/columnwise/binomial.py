"""Successes out of known numbers of trials."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import as_arrays, as_unrounded
from jaxem.families import draws
from jaxem.families.columnwise.base import is_count, too_large
from jaxem.families.columnwise.bernoulli import Bernoulli, BinaryParams
from jaxem.families.columnwise.cells import Arrays, FeatureKernel
from jaxem.families.columnwise.trials import (
    ASSUMED_TRIALS,
    MOST_TRIALS,
    TrialsKernel,
    are_many,
    as_trials,
    binomial_marginals,
)
from jaxem.numerics.checks import Faults, any_in_row, as_matrix
from jaxem.numerics.pytree import epsilon, float_type
from jaxem.numerics.special import deviance, log_factorial, remainder
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Kernel

_LOST = -np.inf  # stands for failures that were rounded away before they could be counted


@jax.tree_util.register_pytree_node_class
class Counts(tuple[Any, Any]):
    """The pair `(successes, trials)`, with their difference taken before either was rounded.

    Float32 holds 10⁸ only to the nearest 8, so a few failures among that many trials must be kept apart.
    """

    failures: Any

    def __new__(cls, successes: Any, trials: Any, failures: Any) -> "Counts":
        self = super().__new__(cls, (successes, trials))
        self.failures = failures
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (*self, self.failures)

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self.failures), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "Counts":
        return cls(*leaves)

    @classmethod
    def of(cls, successes: Any, trials: Any) -> "Counts":
        """From NumPy's arrays in their own precision, or from JAX's. The trials may be one column for all."""
        shape = successes.shape
        if trials.shape not in (shape, shape[:-1], (*shape[:-1], 1), (*shape, 1)) or trials.shape[:1] != shape[:1]:
            raise ValueError(f"trials must have the shape of the successes, {shape}, not {trials.shape}.")
        xp: Any = jnp if isinstance(successes, Array) or isinstance(trials, Array) else np
        trials = xp.broadcast_to(trials[..., None], shape) if trials.ndim < len(shape) else trials
        trials = trials[..., 0] if trials.ndim > len(shape) else xp.broadcast_to(trials, shape)
        pair = (successes, trials) if xp is np else as_arrays((successes, trials))
        floats = [part for part in pair if jnp.issubdtype(part.dtype, jnp.floating)]
        exact = int if not floats else float if xp is np else float_type(pair)
        failures = pair[1].astype(exact) - pair[0].astype(exact)
        for part in floats:
            # Beyond 2 / eps a float skips whole numbers. That matters where it rivals the failures' own spread.
            error = epsilon(part) * part.astype(exact)
            failures = xp.where((error > 2) & (4 * error**2 > abs(failures)), _LOST, failures)
        counts = cls(pair[0], pair[1], failures)
        if xp is np and (floats or not jax.config.read("jax_enable_x64")):
            return jax.tree.map(lambda leaf: leaf.astype(float_type(floats)), counts)
        return counts


class Binomial(Bernoulli):
    """Observations `(successes, trials)`, both (n, d). The value is `probs` (k, d); the prior, `Beta`.

    The trials may also be one column for all. `sample` is given them.
    """

    support = "a count of successes from 0 to its trials"
    cancels = True
    inflatable = True

    def read(self, x: Any) -> Counts:
        if not isinstance(x, tuple) or len(x) != 2:
            raise ValueError("Binomial needs a tuple (successes, trials) of two (n, d) arrays.")
        return x if isinstance(x, Counts) else Counts.of(as_unrounded(x[0]), as_unrounded(x[1]))

    def observe(self, x: Any, dtype: Any) -> Counts:
        return jax.tree.map(lambda part: as_matrix(part, dtype, "Binomial"), self.read(x))

    def in_support(self, x: Counts) -> Array:
        return is_count(x[0]) & is_count(x[1]) & is_count(x.failures)

    def faults(self, x: Counts) -> Faults:
        lost = "has so many trials that float32 rounded its failures away. Pass the counts as integers, or enable x64"
        unknown = any_in_row(jnp.asarray, jnp.isnan(x[1]) & ~jnp.isnan(x[0]))
        return (
            {lost: any_in_row(jnp.asarray, (x.failures == _LOST) & jnp.isfinite(x[0]) & jnp.isfinite(x[1]))}
            | super().faults(x)
            | too_large(x[1], MOST_TRIALS, "trials")
            | {"has successes out of NaN trials. Trials cannot be integrated out": unknown}
        )

    def features(self, x: Counts) -> Arrays:
        return [x[0], x.failures]

    def cell_base(self, x: Counts) -> Array:
        return log_factorial(x[1]) - log_factorial(x[0]) - log_factorial(x.failures)

    def cell_log_prob(self, params: BinaryParams, x: Counts) -> Array:
        successes, failures = self.features(x)
        trials = successes + failures  # so that a pass reads two arrays and not three
        misfit = deviance(successes, trials * params.probs) + deviance(
            failures, trials * jax.nn.sigmoid(-params.logits)
        )
        return remainder(trials) - remainder(successes) - remainder(failures) - misfit

    def fast_kernel(self, params: BinaryParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array]:
        kernel = TrialsKernel(FeatureKernel.of(self, params), self.kernel(params), _has_many)
        return kernel, jnp.array(not precise)

    def log_base(self, x: Counts) -> Array:
        return jnp.where(_has_many(x), 0, super().log_base(x))  # type: ignore[arg-type]

    def squared_length(self, about: BinaryParams, change: BinaryParams, shares: Array) -> Array:
        return ASSUMED_TRIALS * super().squared_length(about, change, shares)

    def marginals(self, params: BinaryParams, given: Any) -> Marginals:
        trials = as_trials(None if given is None else given[None], params.logits[:1])[0]
        law = binomial_marginals(trials, params.probs, jax.nn.sigmoid(-params.logits))
        return law.replace(observation=lambda x: (x, trials), outcome=lambda rows: rows[0])

    def sample(self, params: BinaryParams, z: Array, key: Array, given: Any) -> tuple[Array, Array]:
        probs = params.probs[z]
        trials = as_trials(given, probs)
        return draws.binomial(key, trials, probs, jax.nn.sigmoid(-params.logits)[z]), trials

    def given(self, x: Counts) -> Array:
        return x[1]

    def impute(self, params: BinaryParams, x: Counts, q: Array) -> Counts:
        means = (x[1] * (q @ jax.nn.sigmoid(logits)) for logits in (params.logits, -params.logits))
        successes, failures = (jnp.where(jnp.isnan(a), b, a) for a, b in zip(self.features(x), means, strict=True))
        return Counts(successes, x[1], failures)

    def points(self, x: Counts) -> Array:
        return jnp.arctan2(*(jnp.sqrt(part / x[1]) for part in self.features(x)))


def _has_many(x: Counts) -> Array:
    return are_many(jnp.nan_to_num(x[0] + x.failures).max(0))
