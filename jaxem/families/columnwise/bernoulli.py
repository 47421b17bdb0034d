"""Yes-or-no columns."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import as_unrounded
from jaxem.families.columnwise.base import PROBABILITY, finite_log, lifted, log_shares
from jaxem.families.columnwise.cells import Arrays, CellFamily
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Params, Tree, cast
from jaxem.priors.scalar import Beta
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Values


class BinaryParams(Params):
    logits: Array

    value_names = ("probs",)

    @property
    def probs(self) -> Array:
        """(k, d) probability of a success."""
        return jax.nn.sigmoid(self.logits)

    @property
    def log_probs(self) -> tuple[Array, Array]:
        """Of a success and of a failure."""
        return jax.nn.log_sigmoid(self.logits), jax.nn.log_sigmoid(-self.logits)


class Bernoulli(CellFamily):
    """Columns of 0 and 1, as in latent class analysis. The value is `probs` (k, d), of a 1; the prior, `Beta`."""

    params_type = BinaryParams
    domains: ClassVar = {"probs": PROBABILITY}
    prior_types = (Beta,)
    support = "0 or 1"
    cancels = False
    discrete = True
    inflatable = False

    def in_support(self, x: Tree) -> Array:
        return (x == 0) | (x == 1)

    def features(self, x: Tree) -> Arrays:
        """Failures are counted too: found by subtraction, a rare one would be lost in rounding."""
        return [x, 1 - x]

    def natural(self, params: BinaryParams) -> tuple[Array, Arrays]:
        return jnp.zeros_like(params.logits), params.log_probs

    def solve(self, about: BinaryParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        successes, failures = (weight * mean for mean in means)
        if prior is not None:
            successes = jnp.maximum(successes + (prior.alpha - 1), 0)
            failures = jnp.maximum(failures + (prior.beta - 1), 0)
        total = successes + failures
        logits = log_shares(successes, total) - log_shares(failures, total)
        return Estimate(BinaryParams(jnp.where(total > 0, logits, about.logits)))

    def cell_log_prior(self, prior: Beta, params: BinaryParams) -> Array:
        return prior.log_prob(*params.log_probs)

    def stored_values(self, params: BinaryParams) -> Values:
        """With 1 − `probs` as a value of its own, since floats are coarse near 1 and fine near 0."""
        return {"probs": params.probs, "complement": jax.nn.sigmoid(-params.logits)}

    def params(self, values: Values, k: int) -> BinaryParams:
        params = super().params({name: value for name, value in values.items() if name != "complement"}, k)
        probs = as_unrounded(values["probs"], "probs")
        complement = as_unrounded(values.get("complement", 1 - probs), "complement")
        PROBABILITY.check("complement", complement)
        if complement.shape != probs.shape or (is_concrete((probs, complement)) and _differ(probs, complement)):
            raise ValueError("complement must be 1 − probs. To change probs, leave it out.")
        probs, complement = cast((probs, complement), params.logits.dtype)
        return params.replace(logits=finite_log(probs) - finite_log(complement))

    def expectation(self, params: BinaryParams) -> Array:
        return params.probs

    def information(self, params: BinaryParams) -> BinaryParams:
        return BinaryParams(params.probs * jax.nn.sigmoid(-params.logits))

    def marginals(self, params: BinaryParams, given: Any) -> Marginals:
        return bernoulli_marginals(params.logits)

    def sample(self, params: BinaryParams, z: Array, key: Array, given: Any) -> Tree:
        return jax.random.bernoulli(key, params.probs[z]).astype(params.logits.dtype)

    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> BinaryParams:
        return BinaryParams(jnp.zeros((k, jax.tree.leaves(x)[0].shape[1]), weights.dtype))

    def loosen(self, params: BinaryParams) -> BinaryParams:
        success, failure = params.log_probs
        return BinaryParams(lifted(success) - lifted(failure))


def bernoulli_marginals(logits: Array) -> Marginals:
    success, failure = jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)
    return Marginals.counts(success, success * failure, lambda _: failure, 1.0)


def _differ(probs: Any, complement: Any) -> bool:
    return bool(np.any(np.abs(np.asarray(probs, float) + np.asarray(complement, float) - 1) > 1e-3))
