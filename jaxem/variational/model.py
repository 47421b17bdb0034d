"""A mixture or an HMM whose family and mixer are replaced by their posteriors. The passes are the plain model's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.rows import Rows
from jaxem.families.columnwise.bernoulli import Bernoulli
from jaxem.families.columnwise.binomial import Binomial
from jaxem.families.columnwise.exponential import Exponential
from jaxem.families.columnwise.poisson import Poisson
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.product import Product
from jaxem.families.regression.linear import LinearRegression
from jaxem.families.simplex.categorical import Categorical
from jaxem.families.simplex.multinomial import Multinomial
from jaxem.models.components import Components
from jaxem.models.distributions import MixtureDistribution
from jaxem.models.gates import LEAST_SHARE
from jaxem.models.hmm.model import HMM, HMMParams
from jaxem.models.mixture import Mixture, MixtureParams
from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.pytree import Tree, float_type, nodes_where
from jaxem.priors import DirichletProcess
from jaxem.protocols.distribution import Distribution
from jaxem.protocols.family import Family, Values
from jaxem.protocols.starts import Starts
from jaxem.variational import counts
from jaxem.variational.conjugate import SHARP, Averages, Conjugate, is_posterior
from jaxem.variational.mixers import DirichletChain, DirichletWeights, StickWeights
from jaxem.variational.normal import NormalConjugate
from jaxem.variational.regression import LineConjugate
from jaxem.variational.starts import VariationalChainStarts, VariationalMixtureStarts

# By exact type, since a subclass has another density.
_CONJUGATES: dict[type, type[Conjugate]] = {
    Gaussian: NormalConjugate,
    Poisson: counts.PoissonConjugate,
    Exponential: counts.ExponentialConjugate,
    Bernoulli: counts.BernoulliConjugate,
    Binomial: counts.BinomialConjugate,
    Categorical: counts.CategoricalConjugate,
    Multinomial: counts.MultinomialConjugate,
    LinearRegression: LineConjugate,
}
_Components: Any = Components  # `Variational(model)` makes one of its subclasses, so it is not abstract to its callers
_LEAST_USED = 0.1  # rows: an unused component holds next to none, and any other about one or more


def _each(function: Callable[..., Any], family: Any, *trees: Tree) -> Tree:
    """`function` of each simple family within and of its part of the trees, nested as the parameters are."""
    if not isinstance(family, Product):
        return function(family, *trees)
    return {
        name: _each(function, member, *(tree and tree[name] for tree in trees))
        for name, member in family.families.items()
    }


def _mapped(function: Callable[..., Family], family: Any, *trees: Tree) -> Family:
    """The family with each simple one replaced by `function` of it."""
    if not isinstance(family, Product):
        return function(family, *trees)
    members = family.families.items()
    return family.replace(
        families={name: _mapped(function, member, *(tree and tree[name] for tree in trees)) for name, member in members}
    )


def _conjugate(family: Family) -> Conjugate:
    if type(family) not in _CONJUGATES:
        raise ValueError(
            f"Variational needs a family with a conjugate prior, which {family!r:.60} is not. It takes "
            f"{', '.join(kind.__name__ for kind in _CONJUGATES)}, and a Product of them."
        )
    return _CONJUGATES[type(family)].of(family)


class Predictive(MixtureDistribution):
    """A posterior predictive. Its moments leave out the components that are not `used`, since a weak prior has none."""

    used: Any = None

    @classmethod
    def of(cls, law: MixtureDistribution, used: Array) -> "Predictive":
        return cls(law.family, law.components, law.log_weights, law.given, used, names=law.names)

    def _each(self, function: Callable[..., Tree], x: Tree = None) -> Tree:
        if x is not None:
            return super()._each(function, x)
        used = jnp.expand_dims(self.used, range(self._mapped, len(self.batch_shape)))
        return MixtureDistribution._each(
            self.replace(log_weights=jnp.where(used, self.log_weights, -jnp.inf)), function
        )


class Variational(_Components):
    """Mean-field Bayes for a `Mixture` or an `HMM` of conjugate families (Attias, 2000; Beal, 2003).

    The parameters are q(θ), and their values read as those of a point estimate. F is minus the evidence bound over
    the total weight, and `Result.log_likelihood` is the bound, with all constants. `log_prob` and `sample` follow the
    posterior predictive. Given too many components, a fit leaves those that it does not need unused.

    Priors that the model and its family lack are weak and on the scale of the data. The parameters keep them.

    Args:
        model: Its family is `Gaussian` (full, tied, diagonal or spherical), `Poisson`, `Exponential`, `Bernoulli`,
            `Binomial`, `Categorical`, `Multinomial`, `LinearRegression`, or a `Product` of them.
    """

    is_variational = True

    def __new__(cls, model: Any = None) -> "Variational":
        if cls is not Variational:
            return object.__new__(cls)
        if type(model) not in (Mixture, HMM):
            raise ValueError(f"Variational takes a jaxem.Mixture or a jaxem.HMM, not a {type(model).__name__}.")
        return object.__new__(VariationalHMM if model.sequential else VariationalMixture)

    def __init__(self, model: Any) -> None:
        for option in ("gate", "background", "fixed"):
            if getattr(model, option, None) not in (None, {}):
                raise ValueError(f"Variational cannot take a model with {option}=, which has no conjugate prior.")
        self._set(**vars(model) | {"family": _mapped(_conjugate, model.family)})

    def _plain(self, **changes: Any) -> Any:
        plain: Any = object.__new__(HMM if self.sequential else Mixture)
        plain._set(**vars(self) | changes)
        return plain

    @property
    def model(self) -> Any:
        """The model that was given."""
        return self._plain(family=_mapped(lambda member: member.family, self.family))

    def __repr__(self) -> str:
        return f"Variational({self.model!r})"

    # The posterior.

    def used(self, params: Tree) -> Array:
        return self.mixer.counts(params.mixing).reshape(-1, self.k).sum(0) > _LEAST_USED

    def laws(self, params: Tree) -> Values:
        """The marginal posterior of each value, nested as the values are."""
        components = _each(lambda member, part: member.laws(part), self.family, params.components)
        return self.mixer.laws(params.mixing) | {"components": components}

    def predictive(self, params: Tree) -> tuple[Any, Tree]:
        family = _mapped(lambda member, part: member.predictive(part)[0], self.family, params.components)
        components = _each(lambda member, part: member.predictive(part)[1], self.family, params.components)
        params = params.replace(mixing=self.mixer.mean(params.mixing), components=components)
        return self._plain(family=family, prior=None), params

    def _predicted(self, method: str, params: Tree, *args: Any) -> Any:
        model, params = self.predictive(params)
        return getattr(model, method)(params, *args)

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        return self._predicted("log_prob", params, rows)

    def sample(self, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        return self._predicted("sample", params, n, key, given)

    def distribution(self, params: Tree, given: Tree) -> Distribution:
        return Predictive.of(self._predicted("distribution", params, given), self.used(params))

    def filtered(self, params: Tree, rows: Rows) -> Tree:
        return self._predicted("filtered", params, rows)

    def forecast(self, params: Tree, rows: Rows, steps: int, given: Tree) -> Distribution:
        return Predictive.of(self._predicted("forecast", params, rows, steps, given), self.used(params))

    # Priors.

    def family_for(self, rows: Rows) -> Family:
        observations = self.observations(rows)
        averages = Averages(observations.weights, rows.axis_name, self.active.sum())
        return _mapped(
            lambda member, x, floor: member.with_prior(x, averages, floor, self.k),
            self.family,
            observations.x,
            rows.floor,
        )

    def completed(self, params: Tree, rows: Rows) -> Tree:
        """A point estimate becomes a sharp posterior, and takes the priors that it lacks from these rows."""
        if not nodes_where(is_posterior, params):
            self.model.check(params, rows)
            params = self.params(**self.model.values(params, stored=True))
        if all(part.prior is not None for part in nodes_where(is_posterior, params)):
            return params
        self.model.check(self._points(params), rows)

        def complete(member: Conjugate, part: Tree) -> Tree:
            return part if part.prior is not None else member.anchored(member.constrain(part, self.k))

        return params.replace(components=_each(complete, self.family_for(rows), params.components))

    def _points(self, params: Tree) -> Tree:
        components = jax.tree.map(lambda part: part.point, params.components, is_leaf=is_posterior)
        return params.replace(mixing=self.mixer.mean(params.mixing), components=components)

    # Parameters.

    def sharpened(self, params: Tree) -> Tree:
        """The parameters, with plain probabilities in `mixing` made into a posterior that is all but sure of them."""
        return params.replace(mixing=self.mixer.counted(SHARP * jax.nn.softmax(params.mixing.logits)))

    def params(self, **values: Any) -> Tree:
        """A sharp posterior at the values that the plain model takes; or any other, from its stored values."""
        if "concentration" not in values:
            return self.constrain(self.sharpened(super().params(**values)))
        check_names(values, ("concentration", "components"), "Variational.params")
        components, concentration = self.family.params(values["components"], self.k), values["concentration"]
        if jnp.shape(concentration) != (shape := (self.k + 1, self.k) if self.sequential else (self.k,)):
            raise ValueError(f"concentration must have shape {shape}, but has shape {jnp.shape(concentration)}.")
        mixing = self.mixer.from_logits(jnp.log(as_floats(concentration)).astype(float_type(components)))
        return self.constrain((HMMParams if self.sequential else MixtureParams)(mixing, components))

    def values(self, params: Tree, stored: bool = False) -> Values:
        if not stored:
            return super().values(params)
        components = self.family.stored_values(params.components)
        return {"concentration": jnp.exp(params.mixing.logits), "components": components}


class VariationalMixture(Variational, Mixture):
    __init__ = Variational.__init__

    @property
    def mixer(self) -> DirichletWeights:
        kind = StickWeights if isinstance(self.prior, DirichletProcess) else DirichletWeights
        return kind().replace(**vars(super().mixer))

    @property
    def starts(self) -> Starts:
        return VariationalMixtureStarts(self)


class VariationalHMM(Variational, HMM):
    __init__ = Variational.__init__

    @property
    def mixer(self) -> DirichletChain:
        return DirichletChain(**vars(super().mixer))

    @property
    def starts(self) -> Starts:
        return VariationalChainStarts(self)

    def log_table(self, params: HMMParams, rows: Any, inputs: Tree = None) -> Array:
        """The search's quick recursion needs every move to be possible, even under a very sparse prior."""
        table = super().log_table(params, rows, inputs)
        return jnp.where(rows.connected & self.active, jnp.maximum(table, math.log(LEAST_SHARE)), table)
