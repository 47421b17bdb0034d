"""The Markov chain of the hidden states: its parameters, prior, fixed values and M-step.

Its k + 1 distributions are handled as one (k + 1, k) table: the initial one, then the rows of the transitions.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.models.gates import LEAST_SHARE
from jaxem.models.hmm.recursions import IMPOSSIBLE
from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.control import array_module, is_concrete
from jaxem.numerics.pytree import Node, Params
from jaxem.numerics.simplex import check_sums, maximize_shares, share_rest
from jaxem.priors import Dirichlet
from jaxem.protocols.family import Values

NAMES = ("initial", "transition")
_NEVER = -1e15  # the logit of a probability of exactly 0: finite, and so is its square


class ChainParams(Params):
    """Attributes:
    logits: (k + 1, k) for the first state, then for the move from each state.
    """

    logits: Array

    value_names = NAMES

    @property
    def initial(self) -> Array:
        return jax.nn.softmax(self.logits[..., 0, :])

    @property
    def transition(self) -> Array:
        return jax.nn.softmax(self.logits[..., 1:, :])

    @classmethod
    def of(cls, table: Array) -> "ChainParams":
        """From a table of probabilities. Its zeros are exact, and EM keeps them."""
        return cls(jnp.where(table == 0, _NEVER, jnp.log(jnp.where(table == 0, 1, table))))


def stack(initial: Array, transition: Array) -> Array:
    """The (k + 1, k) table."""
    return jnp.concatenate([initial[None], transition])


def read_probabilities(values: Any, shape: tuple[int, ...], name: str, partial: bool = False) -> Array:
    """The values as an array, checked. If `partial`, NaN stands for any value."""
    probs = as_floats(values)
    if probs.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {probs.shape}.")
    if is_concrete(probs):
        check_sums(np.asarray(probs) if partial else np.nan_to_num(probs), name)
    return probs


def read_table(values: Mapping[str, Any], k: int, where: str, partial: bool = False) -> Array:
    """The table of these probabilities, checked. If `partial`, NaN and missing names stand for any value."""
    initial, transition = (
        read_probabilities(values.get(name, np.full(shape, np.nan, np.float32)), shape, f"{name} in {where}", partial)
        for name, shape in zip(NAMES, [(k,), (k, k)], strict=True)
    )
    return stack(initial, transition)


def read_prior(prior: Any, k: int) -> dict[str, Dirichlet]:
    """A prior for each of `NAMES` that has one."""
    if isinstance(prior, Dirichlet):
        prior = {name: prior for name in NAMES if name == "transition" or prior.concentration.ndim < 2}
    if not isinstance(prior, Mapping) or not all(isinstance(part, Dirichlet) for part in prior.values()):
        raise ValueError(
            f"An HMM's prior must be a jaxem.priors.Dirichlet, or a dict of them for {NAMES}, not {prior!r}. "
            "Give a prior on the emissions to the family."
        )
    check_names(prior, NAMES, "An HMM's prior", complete=False)
    for name, part in prior.items():
        if part.concentration.shape not in [(), (k,), (k, k)][: 2 + (name == "transition")]:
            raise ValueError(f"The prior on {name} has shape {part.concentration.shape}, which does not suit k = {k}.")
    return dict(prior)


class Chain(Node):
    """What a model says of its chain.

    Attributes:
        active: (k,) the states that take part.
        held: The table of fixed probabilities, with NaN for free ones; or None.
        priors: By name.
    """

    active: Array
    held: Array | None
    priors: dict[str, Dirichlet]

    exact = True

    def loosen(self, params: ChainParams) -> ChainParams:
        return params

    @property
    def free(self) -> Array:
        """The table of the probabilities that are estimated."""
        k = len(self.active)
        free = jnp.broadcast_to(self.active, (k + 1, k))
        return free if self.held is None else free & jnp.isnan(self.held) & (self._rest() > 1e-6)

    def log_probs(self, params: ChainParams) -> Array:
        """The table of logs, with `IMPOSSIBLE` for log 0."""
        possible = self.active[None] & (params.logits > _NEVER / 2)
        return jax.nn.log_softmax(jnp.where(possible, params.logits, IMPOSSIBLE))

    def constrain(self, params: ChainParams) -> ChainParams:
        """Free probabilities share what the fixed ones leave."""
        if self.held is None:
            return params
        free, dtype = self.free, params.logits.dtype
        shares = share_rest(params.logits, self.held, free, 1e-6, IMPOSSIBLE)
        return ChainParams(jnp.where(free, shares, ChainParams.of(jnp.nan_to_num(self.held).astype(dtype)).logits))

    def maximize(self, about: ChainParams, counts: Array) -> ChainParams:
        """The M-step, before `constrain`. A state that is never left keeps its row."""
        counts += self._prior_counts(counts)
        never = (about.logits <= _NEVER / 2) & ~(self.free & (counts > 0))
        return ChainParams(
            jnp.where(never, about.logits, maximize_shares(about.logits, counts, self.free, LEAST_SHARE))
        )

    def log_prior(self, params: ChainParams) -> Array | float:
        if not self.priors:
            return 0.0
        free = self.free & (params.logits > _NEVER / 2)
        counted = self._reached & (free.sum(1) > 1)
        shares = jax.nn.log_softmax(jnp.where(free, params.logits, IMPOSSIBLE))
        total: Any = 0.0
        for name, prior in self.priors.items():
            rows = slice(0, 1) if name == "initial" else slice(1, None)
            where = free[rows] | ~counted[rows, None]  # keeps the density of a row that is left out finite
            total += jnp.sum(jnp.where(counted[rows], prior.log_prob(jnp.where(free[rows], shares[rows], 0), where), 0))
        return total

    def num_params(self, params: ChainParams) -> Array:
        return jnp.sum(jnp.where(self._reached, jnp.maximum(self.free.sum(1) - 1, 0), 0))

    def squared_length(self, about: ChainParams, change: ChainParams, shares: Array, first: Any = 0) -> Array:
        """The Fisher metric for one time step, of which `first` begin a sequence. A vanishing probability fades out."""
        visits = jnp.concatenate([jnp.full(1, first, shares.dtype), shares])
        probs = jnp.exp(self.log_probs(about))
        change_ = jnp.where(probs > 0, change.logits, 0)
        centred = change_ - jnp.sum(probs * change_, 1, keepdims=True)
        return jnp.sum(visits[:, None] * probs * centred**2)

    def blank(self, inputs: None, dtype: Any, key: Array) -> ChainParams:
        return ChainParams(jnp.zeros((len(self.active) + 1, len(self.active)), dtype))

    def params(self, values: Values) -> ChainParams:
        return ChainParams.of(read_table(values, len(self.active), "HMM.params"))

    def values(self, params: ChainParams) -> Values:
        return {"initial": params.initial, "transition": params.transition}

    @staticmethod
    def take(params: ChainParams, index: Array) -> ChainParams:
        rows = array_module(index).concatenate([0 * index[:1], 1 + index])
        return ChainParams(params.logits[rows][:, index])

    @property
    def _reached(self) -> Array:
        """(k + 1,) the distributions that take part."""
        return jnp.concatenate([jnp.ones(1, bool), self.active])

    def _rest(self) -> Array:
        return 1 - jnp.nansum(self.held, 1, keepdims=True)  # type: ignore[arg-type]

    def _prior_counts(self, like: Array) -> Array:
        parts = zip(NAMES, (like[0], like[1:]), strict=True)
        return stack(*(self.priors[name].counts(x) if name in self.priors else jnp.zeros_like(x) for name, x in parts))
