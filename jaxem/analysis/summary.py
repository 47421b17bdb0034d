"""A fit, laid out for people to read."""

import dataclasses
import html
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.analysis.criteria import CRITERIA, Scores, fit_of, score
from jaxem.analysis.entries import entries, plain_entries
from jaxem.analysis.errors import METHODS, standard_errors
from jaxem.analysis.frequencies import are_frequencies, require_frequencies
from jaxem.analysis.table import Table, describe
from jaxem.data.arrays import Data, as_data
from jaxem.data.names import names_in
from jaxem.data.rows import Rows
from jaxem.entry import call, matched
from jaxem.numerics.checks import one_of
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Tree
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import Values
from jaxem.protocols.model import Model
from jaxem.steps import require_components, require_model
from jaxem.variational.laws import is_law

_CREDIBLE = {"lower": 0.025, "upper": 0.975}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What `summary` returns. It prints in a terminal and shows as HTML in a notebook.

    Attributes:
        fit: One row: n, log_likelihood, num_params, aic, bic, icl and relative_entropy.
        components: A row for each component: its share of the weight, and the size that `predict` gives it.
            Empty for a model without components, which has no ICL or relative entropy either.
        estimates: A row for each value: component, name, estimate and standard error.

    A `Variational` model has its `bound` in place of the likelihood and the criteria, and rows for only the components
    that it uses. Its errors are posterior standard deviations, and `lower` and `upper` end a 95% credible interval.
    """

    title: str
    fit: Table
    components: Table
    estimates: Table

    @property
    def _tables(self) -> list[Table]:
        return [table for table in (self.fit, self.components, self.estimates) if table]

    def __repr__(self) -> str:
        return "\n\n".join([self.title, *map(repr, self._tables)])

    def _repr_html_(self) -> str:
        tables = "".join(table._repr_html_() for table in self._tables)
        return f'<div class="tex2jax_ignore mathjax_ignore"><code>{html.escape(self.title)}</code>{tables}</div>'


def summary(model: Model, params: Tree, data: Any, *, method: str | None = "observed") -> Summary:
    """Estimates with their standard errors, the components' shares, the criteria and the relative entropy.

    The relative entropy is 1 − H(z | x) / (n log k): 1 if every row's component is certain, 0 if none can be told
    (Ramaswamy, DeSarbo, Reibstein and Robinson, 1993). The criteria are NaN for weights that are not frequencies.

    Args:
        method: As for `standard_errors`. None leaves the errors out, which saves time in a large model.
    """
    if not require_model(model, "summary").has_values:
        require_components(model, "summary")
    method = None if method is None else one_of(method, METHODS, "method")
    if not is_concrete((model, params, data)):
        raise ValueError("summary makes text, so call it outside jit, vmap and grad.")
    data = matched(model, data, names_in(params))
    if method == "observed":
        require_frequencies(data, "summary", ', or pass method="sandwich"')
    return (_of_components if model.num_components else _of_values)(model, params, data, method)


def _of_values(model: Any, params: Tree, data: Any, method: str | None) -> Summary:
    values, scores, counted = jax.device_get(call(_scored, model, params, data))
    errors = values if method is None else jax.device_get(standard_errors(model, params, data, method=method))
    estimates = [
        {"name": name, "estimate": value, "error": method and error}
        for name, value, error in plain_entries(values, errors, params.value_names, _with_columns(data))
    ]
    return Summary(describe(model), Table([_fit_row(scores, counted, ("aic", "bic"))]), Table(), Table(estimates))


def _fit_row(scores: Scores, counted: bool, criteria: tuple[str, ...]) -> dict[str, Any]:
    n = float(scores.n)
    fit = {"n": int(n) if n.is_integer() else n, "log_likelihood": float(scores.log_likelihood)}
    fit["num_params"] = int(scores.num_params)
    return fit | {name: float(getattr(scores, name)) if counted else math.nan for name in criteria}


def _of_components(model: Any, params: Tree, data: Any, method: str | None) -> Summary:
    values, scores, counted, entropy, shares, sizes = jax.device_get(call(_describe, model, params, data))
    errors = values if method is None else jax.device_get(standard_errors(model, params, data, method=method))

    k, n = _num_states(model), float(scores.n)
    fit = _fit_row(scores, counted, CRITERIA)
    choices = k - model.k + int(model.active[:k].sum())  # a background counts, and what only pads k does not
    fit["relative_entropy"] = max(1 - float(entropy) / (n * math.log(choices)), 0.0) if choices > 1 else 1.0
    components: Any = [{"component": j, "share": float(shares[j]), "size": float(sizes[j])} for j in range(k)]
    estimates: Any = [
        {"component": entry.component, "name": entry.name, "estimate": entry.value, "error": method and entry.error}
        for entry in entries(model, values, errors, _with_columns(data))
    ]
    if model.is_variational:
        laws, used = jax.device_get(call(_posterior, model, params, data))
        for name, p in _CREDIBLE.items():
            ends = jax.tree.map(lambda law, p=p: law.quantile(p), laws, is_leaf=is_law)
            for row, entry in zip(estimates, entries(model, values, ends, _with_columns(data)), strict=True):
                row[name] = entry.error
        components = [row for row in components if used[row["component"]]]
        estimates = [row for row in estimates if used[row["component"]]]
        entropy = float(entropy) / (n * math.log(len(components))) if len(components) > 1 else 0.0
        fit = {"n": fit["n"], "bound": fit["log_likelihood"], "used": len(components)}
        fit["relative_entropy"] = max(1 - entropy, 0.0)
    return Summary(describe(model), Table([fit]), Table(components), Table(estimates))


def _posterior(model: Any, params: Tree, rows: Rows) -> tuple[Values, Array]:
    return model.laws(params), model.used(params)


def _with_columns(data: Any) -> Data:
    """Data that name the columns. In a list of sequences, the first does."""
    return as_data(data[0] if isinstance(data, list) else data)


def _num_states(model: ComponentModel) -> int:
    """How many values `predict` can give: k, and one for a background."""
    return model.k + model.num_components - model.num_fitted


def mean_posterior(model: ComponentModel, q: Tree, weights: Array) -> Array:
    """(k,) each component's share of units with these weights."""
    marginals = (q if model.rowwise else q.marginals).reshape(len(weights), -1)
    return _total(marginals, weights) / weights.sum()


def _total(columns: Array, weights: Array) -> Array:
    """The weighted sum in two rounds: one long sum adds in order, and loses digits over many rows."""
    terms = jnp.pad(weights[:, None] * columns, ((0, -len(weights) % 1024), (0, 0)))
    return jax.lax.optimization_barrier(terms.reshape(-1, 1024, terms.shape[1]).sum(1)).sum(0)


def _scored(model: Model, params: Tree, rows: Rows) -> tuple[Values, Scores, Array]:
    scores = score(model, params, rows).replace(log_likelihood=model.log_likelihood(params, rows))
    return model.values(params), scores, are_frequencies(rows.tiles.weights)


def _describe(model: ComponentModel, params: Tree, rows: Rows) -> tuple[Values, Scores, Array, Array, Array, Array]:
    q, weights, k = model.posterior(params, rows), model.observations(rows).weights, _num_states(model)
    entropy = rows.total * model.terms(params, rows.with_q(q)).entropy
    sizes = _total(jax.nn.one_hot(jnp.ravel(model.predict(params, rows)), k, dtype=weights.dtype), weights)
    scores, counted = score(model, params, rows), are_frequencies(rows.tiles.weights)
    scores = scores.replace(log_likelihood=fit_of(model, params, rows))
    return model.values(params), scores, counted, entropy, mean_posterior(model, q, weights), sizes
