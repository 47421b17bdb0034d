"""What families share whose one value is probabilities that sum to 1."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.columnwise.base import LEAST, PROBABILITY, Columnwise, finite_log, lifted
from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Params, Stats, static
from jaxem.numerics.simplex import check_sums, maximize_shares, share_rest
from jaxem.priors.scalar import Dirichlet
from jaxem.protocols.family import Estimate, Values


class SimplexParams(Params):
    """Attributes:
    logits: Outcomes are on the last axis.
    sizes: How many outcomes each column has, if some have fewer than the last axis.
    """

    logits: Array
    sizes: tuple[int, ...] | None = static(default=None)

    value_names = ("probs",)

    @property
    def possible(self) -> np.ndarray:
        """Which entries are outcomes, and not padding."""
        most = self.logits.shape[-1]
        return np.arange(most) < (most if self.sizes is None else np.array(self.sizes)[:, None])

    @property
    def log_probs(self) -> Array:
        """With 0 as padding."""
        return jnp.where(self.possible, jax.nn.log_softmax(jnp.where(self.possible, self.logits, -jnp.inf)), 0)

    @property
    def probs(self) -> Array:
        return jax.nn.softmax(jnp.where(self.possible, self.logits, -jnp.inf))


class SimplexFamily(Columnwise):
    """Its statistics hold "outcomes": how often each was seen, in the shape of `probs`."""

    domains: ClassVar = {"probs": PROBABILITY}
    prior_types = (Dirichlet,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fixed and is_concrete(self.fixed):
            check_sums(np.atleast_1d(self.fixed["probs"]), "The fixed probs")

    def from_logits(self, logits: Array) -> SimplexParams:
        return SimplexParams(logits)

    def check_shape(self, shape: tuple[int, ...], k: int) -> None:
        if len(shape) != 2 or shape[0] != k:
            raise ValueError(f"probs must have shape (k, d) with k = {k}, but has shape {shape}.")

    def maximize(self, about: SimplexParams, stats: Stats) -> Estimate:
        seen = stats["outcomes"]
        counts = seen if self.prior is None else seen + self.prior.counts(seen)
        possible = np.broadcast_to(about.possible, seen.shape)
        logits = maximize_shares(about.logits, counts, possible & self.is_free("probs", seen.shape), LEAST)
        live = seen.sum(-1, keepdims=True) > 1e-30 * stats["count"].sum()  # a prior alone moves no empty component
        return Estimate(about.replace(logits=jnp.where(live & possible, logits, about.logits)))

    def log_prior(self, params: SimplexParams) -> Array | float:
        if self.prior is None:
            return 0.0
        return self.prior.log_prob(params.log_probs, params.possible).reshape(len(params.logits), -1).sum(1)

    def loosen(self, params: SimplexParams) -> SimplexParams:
        return params.replace(logits=lifted(params.log_probs))

    def params(self, values: Values, k: int) -> SimplexParams:
        check_names(values, self.domains, type(self).__name__)
        probs = as_floats(values["probs"])
        self.check_shape(probs.shape, k)
        PROBABILITY.check("probs", probs)
        params = self.from_logits(finite_log(probs))
        if is_concrete(probs):
            check_sums(np.where(params.possible, probs, 0), "probs, without their padding,")
        return params.replace(logits=jnp.where(params.possible, params.logits, 0))

    def constrain(self, params: SimplexParams, k: int) -> SimplexParams:
        if not self.fixed:
            return params
        held = jnp.where(params.possible, self.held("probs", params.logits), 0)
        shared = share_rest(params.logits, held, jnp.isnan(held), LEAST, jnp.finfo(held.dtype).min / 2)
        logits = jnp.where(jnp.isnan(held), shared, finite_log(jnp.nan_to_num(held)))
        return params.replace(logits=jnp.where(params.possible, logits, 0))

    def num_params(self, params: SimplexParams) -> Array:
        """An outcome that every component holds at the floor never occurred, and counts as if it were not listed."""
        occurs = jnp.any(params.probs > 10 * LEAST, 0, keepdims=True)
        free = occurs & self.is_free("probs", params.logits.shape)
        return jnp.maximum(free.sum(-1) - 1, 0).sum()

    def information(self, params: SimplexParams) -> SimplexParams:
        return params.replace(logits=params.probs)

    def squared_length(self, about: SimplexParams, change: SimplexParams, shares: Array) -> Array:
        # Adding one number to all the logits changes nothing.
        centred = change.logits - jnp.sum(about.probs * change.logits, -1, keepdims=True)
        return super().squared_length(about, change.replace(logits=centred), shares)
