"""Information criteria. Lower is better."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.entry import call
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree
from jaxem.core.rows import Rows
from jaxem.core.rowwise import RowwiseModel
from jaxem.steps import require_components

CRITERIA = ("aic", "bic", "icl")


class Scores(Node):
    """What the criteria are made of.

    Attributes:
        n: The total weight of the rows, or of an HMM's time steps.
        doubt: -log p(z | x) of the most probable z, summed over the data.
    """

    log_likelihood: Any
    num_params: Any
    n: Any
    log_n: Any
    doubt: Any

    @property
    def aic(self) -> Any:
        return 2 * self.num_params - 2 * self.log_likelihood

    @property
    def bic(self) -> Any:
        return self.log_n * self.num_params - 2 * self.log_likelihood

    @property
    def icl(self) -> Any:
        return self.bic + 2 * self.doubt


def aic(model: ComponentModel, params: Tree, data: Any) -> Array:
    """Akaike's (1974) criterion, −2 log L + 2p, for p free parameters."""
    return call(_aic, require_components(model, "aic"), params, data)


def bic(model: ComponentModel, params: Tree, data: Any) -> Array:
    """Schwarz's (1978) criterion, −2 log L + p log n. n is the total weight of the rows, or of an HMM's time steps."""
    return call(_bic, require_components(model, "bic"), params, data)


def icl(model: ComponentModel, params: Tree, data: Any) -> Array:
    """The integrated completed likelihood, BIC − 2 log p(ẑ | x) for ẑ from `predict`, which penalises overlap.

    See Biernacki, Celeux and Govaert (2000).
    """
    return call(_icl, require_components(model, "icl"), params, data)


def score(model: ComponentModel, params: Tree, rows: Rows) -> Scores:
    """All the ingredients. A pass whose result is not used compiles to nothing."""
    count = jnp.asarray(model.num_params(params), rows.dtype)
    return complete_score(model, params, rows, model.log_likelihood(params, rows), count)


def complete_score(model: ComponentModel, params: Tree, rows: Rows, log_likelihood: Array, count: Any) -> Scores:
    """`score`, for a log-likelihood and a number of parameters that are known."""
    n = model.units(rows).weights.sum()
    return Scores(log_likelihood, count, n, jnp.log(n), _doubt(model, params, rows))


def _doubt(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    if isinstance(model, RowwiseModel):
        each = model.map_joint(params, rows, lambda logits: jnp.log(jnp.exp(logits - logits.max(0)).sum(0)))
        return jnp.sum(rows.data().weights * each)
    path = jax.nn.one_hot(model.predict(params, rows), model.k, dtype=rows.dtype)
    q = jax.eval_shape(model.posterior, params, rows)
    q = q.replace(marginals=path, pairs=path[:, :-1, :, None] * path[:, 1:, None, :])
    terms = model.terms(params, rows.given(q))
    return jnp.maximum(model.log_likelihood(params, rows) + rows.total * (terms.weights + terms.components.sum()), 0)


def _aic(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return score(model, params, rows).aic


def _bic(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return score(model, params, rows).bic


def _icl(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return score(model, params, rows).icl
