"""Mixing weights that are the same for every row."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.pytree import Params

LEAST_SHARE = 1e-30  # keeps the logit of an empty component finite


class WeightParams(Params):
    logits: Array

    value_names = ("weights",)

    @property
    def weights(self) -> Array:
        return jax.nn.softmax(self.logits)


def logits_of(shares: Array) -> Array:
    return jnp.log(jnp.maximum(shares, LEAST_SHARE))
