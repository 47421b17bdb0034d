"""Posteriors over mixing weights and over a Markov chain. Their logits are the logs of the concentrations.

A pass takes the expected logs of the probabilities, whose exponentials sum to less than 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.models.gates import ConstantGate, WeightParams
from jaxem.models.hmm.chain import NAMES, Chain, ChainParams, stack
from jaxem.models.hmm.recursions import IMPOSSIBLE
from jaxem.numerics.pytree import Stats, Tree
from jaxem.protocols.family import Values
from jaxem.variational.laws import BetaLaw, dirichlet_divergence, expected_logs


class DirichletWeights(ConstantGate):
    """By default each concentration of the prior is 1 / k, which lets unused components fall to 0."""

    def _mask(self, like: Array) -> Array:
        return jnp.broadcast_to(self._is_included(), like.shape)

    def base(self, like: Array) -> Array:
        """(k,) the concentrations before any row is counted."""
        if self.prior is None:
            return jnp.ones_like(like) / self._mask(like).sum(dtype=like.dtype)
        return jnp.broadcast_to(self.prior.concentration, like.shape).astype(like.dtype)

    def from_logits(self, logits: Array) -> WeightParams:
        return WeightParams(logits)

    def counted(self, counts: Array) -> WeightParams:
        """The posterior after these counts."""
        return self.from_logits(jnp.log(self.base(counts) + counts))

    def counts(self, params: WeightParams) -> Array:
        """The inverse of `counted`."""
        return jnp.where(
            self._mask(params.logits), jnp.maximum(jnp.exp(params.logits) - self.base(params.logits), 0), 0
        )

    def moved(self, params: WeightParams, destinations: Array) -> WeightParams:
        """The posterior after the rows of each column's component have gone to each row's."""
        return self.counted(destinations @ self.counts(params))

    def mean(self, params: WeightParams) -> WeightParams:
        return params

    def laws(self, params: WeightParams) -> Values:
        return {"weights": BetaLaw.of(jnp.exp(params.logits), self._mask(params.logits))}

    def log_shares(self, params: WeightParams, m: int) -> Array:
        included = self._mask(params.logits)
        return jnp.where(included, expected_logs(jnp.exp(params.logits), included), -jnp.inf)

    def log_weights(self, params: WeightParams, inputs: Tree) -> Array:
        return self.log_shares(params, len(params.logits))[:, None]

    def maximize(self, about: WeightParams, stats: Stats) -> WeightParams:
        return self.counted(stats["count"])

    def log_prior(self, params: WeightParams) -> Array:
        return -dirichlet_divergence(jnp.exp(params.logits), self.base(params.logits), self._mask(params.logits))

    def blank(self, inputs: Tree, m: int, dtype: Any, key: Array) -> WeightParams:
        return self.from_logits(jnp.zeros(m, dtype))

    def constrain(self, params: WeightParams) -> WeightParams:
        return self.from_logits(params.logits)


def _sticks(logits: Array, concentration: Array, included: Any = True) -> Array:
    """(..., k, 2) each component takes a beta share of what the earlier ones leave, and the later ones the rest."""
    own = jnp.exp(logits)
    later = np.tri(own.shape[-1], k=-1, dtype=bool).T & included
    rest = jnp.where(later, jnp.maximum(own - 1, 0)[..., None, :], 0).sum(-1)
    return jnp.stack([own, concentration + rest], -1)


def _broken(logs: Array) -> Array:
    """(..., k) log weights, from the logs of each stick's share and of the rest."""
    return logs[..., 0] + jnp.where(np.tri(logs.shape[-2], k=-1, dtype=bool), logs[..., None, :, 1], 0).sum(-1)


def _log_means(sticks: Array) -> Array:
    return _broken(-jnp.log1p(sticks[..., ::-1] / sticks))


class StickParams(WeightParams):
    """Attributes:
    concentration: (1,) that of the prior.
    """

    concentration: Array

    @property
    def weights(self) -> Array:
        """Their means, given that a row comes from one of the k components."""
        return jax.nn.softmax(_log_means(_sticks(self.logits, self.concentration)))


class StickWeights(DirichletWeights):
    """A Dirichlet process, of which only the first k components may hold rows (Kurihara, Welling and Vlassis, 2007)."""

    def base(self, like: Array) -> Array:
        return jnp.ones_like(like)

    def from_logits(self, logits: Array) -> StickParams:
        return StickParams(logits, jnp.reshape(self.prior.concentration, 1).astype(logits.dtype))

    def _sticks(self, params: Any) -> Array:
        return _sticks(params.logits, params.concentration, self._mask(params.logits))

    def mean(self, params: WeightParams) -> WeightParams:
        return WeightParams(_log_means(self._sticks(params)))

    def laws(self, params: WeightParams) -> Values:
        """A weight is a product of beta variables. It gets the beta distribution with its mean and variance."""
        sticks, included = self._sticks(params), self._mask(params.logits)
        mean = jnp.exp(self.normalize(_log_means(sticks)))
        relative = jnp.expm1(_broken(jnp.log1p(sticks[:, ::-1] / sticks / (sticks.sum(1, keepdims=True) + 1))))
        total = jnp.where(included, jnp.maximum((1 - mean) / jnp.maximum(mean * relative, 1e-30) - 1, 1), 1)
        return {"weights": BetaLaw(total * mean, total * (1 - mean))}

    def log_shares(self, params: WeightParams, m: int) -> Array:
        return jnp.where(self._mask(params.logits), _broken(expected_logs(self._sticks(params))), -jnp.inf)

    def log_prior(self, params: Any) -> Array:
        prior = jnp.concatenate([jnp.ones_like(params.concentration), params.concentration])
        return -jnp.where(self._mask(params.logits), dirichlet_divergence(self._sticks(params), prior), 0).sum()


class DirichletChain(Chain):
    """By default each concentration of the prior is 1 / k."""

    def base(self, like: Array) -> Array:
        """The table of the concentrations before any step is counted."""
        default = 1 / self.active.sum(dtype=like.dtype)
        given = (self.priors[name].concentration if name in self.priors else default for name in NAMES)
        parts = zip(given, (like[0], like[1:]), strict=True)
        return stack(*(jnp.broadcast_to(value, part.shape).astype(like.dtype) for value, part in parts))

    def from_logits(self, logits: Array) -> ChainParams:
        return ChainParams(logits)

    def counted(self, counts: Array) -> ChainParams:
        return ChainParams(jnp.log(self.base(counts) + counts))

    def counts(self, params: ChainParams) -> Array:
        counts = jnp.maximum(jnp.exp(params.logits) - self.base(params.logits), 0)
        return jnp.where(self._reached[:, None] & self.active, counts, 0)

    def moved(self, params: ChainParams, destinations: Array) -> ChainParams:
        counts = self.counts(params) @ destinations.T
        return self.counted(stack(counts[0], destinations @ counts[1:]))

    def mean(self, params: ChainParams) -> ChainParams:
        return params

    def laws(self, params: ChainParams) -> Values:
        concentration = jnp.exp(params.logits)
        parts = zip(NAMES, (concentration[0], concentration[1:]), strict=True)
        return {name: BetaLaw.of(part, self.active) for name, part in parts}

    def log_probs(self, params: ChainParams) -> Array:
        return jnp.where(self.active, expected_logs(jnp.exp(params.logits), self.active), IMPOSSIBLE)

    def maximize(self, about: ChainParams, counts: Array) -> ChainParams:
        return self.counted(counts)

    def log_prior(self, params: ChainParams) -> Array:
        each = dirichlet_divergence(jnp.exp(params.logits), self.base(params.logits), self.active)
        return -jnp.where(self._reached, each, 0).sum()
