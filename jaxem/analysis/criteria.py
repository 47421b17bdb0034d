"""Information criteria. Lower is better."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.analysis.frequencies import are_frequencies, require_frequencies
from jaxem.data.rows import Rows
from jaxem.entry import call
from jaxem.numerics.pytree import Node, Tree, static
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Model, Prepared
from jaxem.steps import require_components, require_model

CRITERIA = ("aic", "bic", "icl")


class Scores(Node):
    """What the criteria are made of.

    Attributes:
        n: The total weight of the rows, or of an HMM's time steps.
        doubt: -log p(z | x) of the most probable z, summed over the data.
        is_bound: `log_likelihood` is a variational model's bound on the log evidence, which BIC only approximates.
    """

    log_likelihood: Any
    num_params: Any
    n: Any
    log_n: Any
    doubt: Any
    is_bound: bool = static(default=False)

    @property
    def aic(self) -> Any:
        return (math.nan if self.is_bound else 2) * self.num_params - 2 * self.log_likelihood

    @property
    def bic(self) -> Any:
        return (0 if self.is_bound else self.log_n * self.num_params) - 2 * self.log_likelihood

    @property
    def icl(self) -> Any:
        return self.bic + 2 * self.doubt


def aic(model: Model, params: Tree, data: Any) -> Array:
    """Akaike's (1974) criterion, −2 log L + 2p, for p free parameters."""
    return _criterion(_aic, "aic", model, params, data)


def bic(model: Model, params: Tree, data: Any) -> Array:
    """Schwarz's (1978) criterion, −2 log L + p log n. n is the total weight of the rows, or of an HMM's time steps.

    It approximates −2 log evidence, so for a `Variational` model it is −2 times the bound.
    """
    return _criterion(_bic, "bic", model, params, data)


def icl(model: ComponentModel, params: Tree, data: Any) -> Array:
    """The integrated completed likelihood, BIC − 2 log p(ẑ | x) for ẑ from `predict`, which penalises overlap.

    See Biernacki, Celeux and Govaert (2000).
    """
    return _criterion(_icl, "icl", require_components(model, "icl"), params, data)


def _criterion(function: Callable[..., Array], name: str, model: Model, params: Tree, data: Any) -> Array:
    if not require_model(model, name).has_likelihood:
        raise ValueError(f"{name} needs a likelihood. Give the model a log_likelihood or a free_energy.")
    require_criterion(model, name)
    require_frequencies(data, name)
    return call(function, model, params, data, pads=True)


def require_criterion(model: Model, name: str) -> None:
    if name == "aic" and model.is_variational:
        raise ValueError("A Variational model has no AIC. Use bic, which for it is −2 times the evidence bound.")


def fit_of(model: Model, params: Tree, rows: Prepared) -> Array:
    """The log-likelihood as a fit reports it."""
    return model.reported(model.log_likelihood(params, rows), model.log_prior(params))


def score(model: Model, params: Tree, rows: Rows) -> Scores:
    """All the ingredients but the log-likelihood, which a fit already knows."""
    count, n = jnp.asarray(model.num_params(params), rows.dtype), model.num_observations(rows)
    return Scores(None, count, n, jnp.log(n), _doubt(model, params, rows), model.is_variational)


def _doubt(model: Any, params: Tree, rows: Rows) -> Array:
    if not model.num_components:
        return jnp.full((), jnp.nan, rows.dtype)
    if model.rowwise:
        each = model.map_joint(params, rows, lambda logits: jnp.log(jnp.exp(logits - logits.max(0)).sum(0)))
        return jnp.sum(rows.data().weights * each)
    path = jax.nn.one_hot(model.predict(params, rows), model.k, dtype=rows.dtype)
    q = jax.eval_shape(model.posterior, params, rows)
    q = q.replace(marginals=path, pairs=path[:, :-1, :, None] * path[:, 1:, None, :])
    terms = model.terms(params, rows.with_q(q))
    return jnp.maximum(model.log_likelihood(params, rows) + rows.total * (terms.weights + terms.components.sum()), 0)


def _without_doubt(model: Model, params: Tree, rows: Prepared, n: Any) -> Scores:
    count = jnp.asarray(model.num_params(params), rows.dtype)
    return Scores(fit_of(model, params, rows), count, n, jnp.log(n), None, model.is_variational)


def _if_counted(model: Model, rows: Any, criterion: Array) -> Array:
    return jnp.where(are_frequencies(rows.tiles.weights), criterion, jnp.nan) if model.has_rows else criterion


def _aic(model: Model, params: Tree, rows: Prepared) -> Array:
    return _if_counted(model, rows, _without_doubt(model, params, rows, 1).aic)


def _bic(model: Model, params: Tree, rows: Prepared) -> Array:
    return _if_counted(model, rows, _without_doubt(model, params, rows, model.num_observations(rows)).bic)


def _icl(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return _if_counted(model, rows, score(model, params, rows).replace(log_likelihood=fit_of(model, params, rows)).icl)
