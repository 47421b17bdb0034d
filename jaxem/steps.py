"""The steps of EM as pure functions, in the order `(model, params, data)`. Each is compiled inside."""

from typing import Any

from jax import Array

from jaxem.core.control import compiled
from jaxem.core.data import as_arrays
from jaxem.core.entry import as_key, call
from jaxem.core.family import Values
from jaxem.core.latent import ComponentModel, Terms, positive_integer
from jaxem.core.model import Model, Statistics
from jaxem.core.pytree import Tree, cast
from jaxem.core.rows import Rows


def e_step(model: ComponentModel, params: Tree, data: Any) -> Tree:
    """The q that minimises the free energy: the posterior of each row's hidden variable, (n, k) for a mixture."""
    return call(_posterior, model, params, data)


def m_step(model: ComponentModel, params: Tree, data: Any, q: Tree) -> Tree:
    """The parameters that minimise the free energy for this q. An empty component keeps those in `params`."""
    return call(_m_step, model, params, data, as_arrays(q, "q") if isinstance(q, list) else q)


def free_energy(model: ComponentModel, params: Tree, data: Any, q: Tree) -> Array:
    """F(q, θ), the weighted mean over rows of Σ q(z) · [log q(z) − log p(x, z)], less log p(θ) / total weight.

    It bounds the mean negative log-likelihood from above, and touches it when q is the posterior
    (Neal and Hinton, 1998).
    """
    return call(_free_energy, model, params, data, q)


def free_energy_terms(model: ComponentModel, params: Tree, data: Any, q: Tree) -> Terms:
    """The parts of F = weights + components.sum() − entropy + prior."""
    return call(_terms, model, params, data, q)


def kl_gap(model: ComponentModel, params: Tree, data: Any, q: Tree) -> Array:
    """The weighted mean of KL(q ‖ posterior): how far F lies above the objective."""
    return call(_kl_gap, model, params, data, q)


def statistics(model: ComponentModel, params: Tree, data: Any, *, about: Tree = None) -> Statistics:
    """The E-step at `params`, summed over the rows without an (n, k) array.

    The statistics are centred on the anchor `about`, by default `params`. Those with one anchor add.
    """
    return call(_statistics, model, params, data, about)


@compiled()
def maximize(model: ComponentModel, about: Tree, stats: Statistics) -> Tree:
    """The M-step, from statistics that are centred on `about`."""
    return model.maximize(model.constrain(cast(about, stats.weight.dtype)), stats).params


def log_prob(model: ComponentModel, params: Tree, data: Any) -> Array:
    """(n,) log-likelihood of each row, unweighted."""
    return call(_log_prob, model, params, data)


def predict(model: ComponentModel, params: Tree, data: Any) -> Array:
    """(n,) the most probable component of each row."""
    return call(_predict, model, params, data)


def sample(model: ComponentModel, params: Tree, n: int, *, key: Array, given: Any = None) -> tuple[Tree, Array]:
    """n draws `(x, z)`. `given` holds what the model conditions on, such as covariates or trials."""
    return _sample(model, params, positive_integer(n, "n"), as_key(key, "sample"), as_arrays(given, "given"))


@compiled()
def values(model: ComponentModel, params: Tree) -> Values:
    """The natural values as a nested dict, which `model.params(**values)` takes back."""
    return model.values(model.constrain(params))


@compiled()
def num_params(model: ComponentModel, params: Tree) -> Array:
    """The number of free parameters."""
    return model.num_params(params)


def prepare(model: Model, data: Any) -> Rows:
    """The data checked and tiled once, as an algorithm's `init` and `step` take them."""
    return call(_rows, model, None, data)


def _rows(model: Model, params: None, rows: Rows) -> Rows:
    return rows


def _posterior(model: ComponentModel, params: Tree, rows: Rows) -> Tree:
    return model.posterior(params, rows)


def _log_prob(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return model.log_prob(params, rows)


def _predict(model: ComponentModel, params: Tree, rows: Rows) -> Array:
    return model.predict(params, rows)


def _m_step(model: ComponentModel, params: Tree, rows: Rows, q: Tree) -> Tree:
    return model.m_step(params, rows.given(model.check_q(q, rows))).params


def _terms(model: ComponentModel, params: Tree, rows: Rows, q: Tree) -> Terms:
    return model.terms(params, rows.given(model.check_q(q, rows)))


def _free_energy(model: ComponentModel, params: Tree, rows: Rows, q: Tree) -> Array:
    return _terms(model, params, rows, q).total


def _kl_gap(model: ComponentModel, params: Tree, rows: Rows, q: Tree) -> Array:
    terms = _terms(model, params, rows, q)
    return terms.total - terms.prior + model.log_likelihood(params, rows) / rows.total


def _statistics(model: ComponentModel, params: Tree, rows: Rows, about: Tree) -> Statistics:
    if about is not None:
        model.check(about, rows)
        about = model.constrain(cast(about, rows.dtype))
    return model.statistics(params, rows, about)


@compiled("n")
def _sample(model: ComponentModel, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
    return model.sample(model.constrain(params), n, key, given)
