"""The protocols of a component distribution, and of its work on one tile of rows."""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics.checks import Faults, any_in_row, as_floats, as_matrix, check_names
from jaxem.numerics.control import compiled
from jaxem.numerics.dynamics import Dynamics
from jaxem.numerics.linalg import matmul, sum_rows
from jaxem.numerics.pytree import Node, Stats, Tree, epsilon, static, zeros_like
from jaxem.protocols.distribution import Marginals

Values = dict[str, Any]


class Kernel(Node, abc.ABC):
    """A family's parameters in the form that a pass needs, worked out once for all its tiles.

    Tiles have their rows on the last axis: (d, t). The methods take them as `view` returns them.
    """

    def view(self, x: Tree) -> Tree:
        """Preprocess a tile once, for example into residuals. `log_prob` and `sums` get the result as their `x`."""
        return x

    @abc.abstractmethod
    def log_prob(self, x: Tree) -> Array:
        """(k, t) log densities."""

    def log_joint(self, x: Tree, log_weights: Array) -> Array:
        """`log_prob` plus (k,) log weights."""
        log_prob = self.log_prob(x)
        chex.assert_shape(log_prob, ({1, len(log_weights)}, None), custom_message="Kernel.log_prob must return (k, t).")
        return log_prob + log_weights[:, None]

    @abc.abstractmethod
    def sums(self, x: Tree, q: Array) -> Tree:
        """Sums over the tile, for (k, t) responsibilities that include the rows' weights.

        It is called on the kernel of the anchor, so centre the sums on this kernel's parameters: `maximize` gets
        the same ones as `about`. q may come from other parameters.
        """

    def statistics(self, sums: Tree) -> Stats:
        """Turn the total of `sums` into the dict that `maximize` takes, which must hold "count": (k,) Σ q.

        The map must be linear, so that the statistics of different batches still add.
        """
        return sums

    def rounding_error(self) -> Array | float:
        """(k,) size of the rounding error that all of a component's log densities share, in nats."""
        return 0.0

    def latent_mean(self, x: Tree, q: Array) -> Tree:
        """(..., t) posterior means of the family's continuous hidden variable, for (k, t) q. None if it has none."""
        return None


class GuardedKernel(Kernel):
    """A kernel with a costly guard that keeps rows of density 0 from turning its gradient into NaN.

    Attributes:
        guarded: Whether the guard is on. See `unguarded`.
    """

    guarded: bool = static(default=True, kw_only=True)


def is_guarded(node: Any) -> bool:
    return isinstance(node, GuardedKernel)


def unguarded(tree: Tree) -> Tree:
    """The tree with the guard of every `GuardedKernel` turned off. Gradients are then cheaper, but may be NaN."""
    return jax.tree.map(
        lambda node: node.replace(guarded=False) if is_guarded(node) else node, tree, is_leaf=is_guarded
    )


class LinearKernel(Kernel):
    """Log densities that are linear in features of the row: one matrix product each way.

    Attributes:
        coefficients: (k, f). The first feature is the constant 1.
    """

    coefficients: Array

    @abc.abstractmethod
    def view(self, x: Tree) -> Array:
        """(f, t) features, with ones in the first row."""

    def log_prob(self, x: Tree) -> Array:
        return matmul(self.coefficients, x)

    def log_joint(self, x: Tree, log_weights: Array) -> Array:
        is_constant = jnp.arange(self.coefficients.shape[1]) == 0
        return matmul(self.coefficients + jnp.where(is_constant, log_weights[:, None], 0), x)

    def sums(self, x: Tree, q: Array) -> Array:
        """(f, k) weighted sums of the features."""
        if len(x) * len(q) <= 8:  # too thin for a matrix product to pay
            return sum_rows(x[:, None] * q)
        return x @ q.T


class SecondOrder(Node, abc.ABC):
    """The first two derivatives of the components' log densities at some parameters, in closed form.

    Each component has p coordinates of its own, whatever the components share or hold fixed.
    """

    @abc.abstractmethod
    def coordinates(self, params: Tree) -> Array:
        """(k, p) coordinates of `params`, which lie near the point of expansion. Only their differences matter."""

    @abc.abstractmethod
    def derivatives(self, view: Tree, q: Array) -> tuple[Array, Array]:
        """For a tile as the family's `kernel` views it: (k, p, t) scores, and (k, p, p) −Σ q · Hessian.

        Where q is 0 the scores may be any finite numbers.
        """


class Estimate(Node):
    """What a family's M-step returns.

    Attributes:
        params: The new parameters.
        floored: (k,) the number of directions in which each component's variance is at its lower bound.
        rough: Whether the anchor was too far from `params` for full accuracy. `m_step` then repeats from `params`.
    """

    params: Tree
    floored: Any = 0
    rough: Any = False


class Spread(Node):
    """(k, d) where the components lie in each measured column, and their standard deviations there.

    Attributes:
        centre: The mean, or another location.
        marginal: The standard deviation of the column alone.
        conditional: The standard deviation that is left once the other columns are known.
    """

    centre: Array
    marginal: Array
    conditional: Array

    @property
    def spacing(self) -> Array:
        """An upper bound on the gap between adjacent floats at the centre."""
        return epsilon(self.centre) * abs(self.centre)

    @property
    def is_coarse(self) -> Array:
        """Where a component spans only a few floats."""
        return self.conditional <= 3 * self.spacing

    @property
    def is_tied(self) -> Array:
        """Where a component is as narrow as the floats allow, whatever the other columns hold."""
        return self.marginal <= 2.02 * self.spacing


@compiled()
def spread_tree(model: Any, params: Tree) -> Tree:
    """`Family.spread` for a model's components."""
    return model.family.spread(params.components)


def is_spread(node: Any) -> bool:
    return node is None or isinstance(node, Spread)


def spreads(model: Any, params: Tree) -> list[Spread]:
    """Every `Spread` of a model's components, in a flat list. Families that give none are left out."""
    parts = jax.tree.leaves(spread_tree(model, params), is_leaf=is_spread) if model.num_components else []
    return [part for part in parts if part is not None]


class Family(Node, abc.ABC):
    """All k components of one kind.

    The leaves of the parameters are unconstrained floats. Their first axis has length k, or 1 if the
    components share the leaf. Observations have their rows first, except in a `Kernel`.

    A subclass must write `kernel`, `maximize`, `blank`, `params` and `sample`. All the other methods have defaults.

    Attributes:
        prior: A conjugate prior from `jaxem.priors`.
        fixed: Values to hold. NaN entries stay free, and a value without the k axis applies to all.
        missing: Whether NaN means missing at random.
    """

    _: dataclasses.KW_ONLY
    prior: Any = None
    fixed: Mapping[str, Any] | None = None
    missing: bool = static(default=False)

    exact: ClassVar[bool] = True
    """Whether `maximize` never raises F. If not it only proposes, and the model checks and backtracks."""

    most_repeats: ClassVar[int] = 4
    """The limit on the calls of an exact `maximize` in one `m_step`, which repeats it while `Estimate.rough`."""

    reads_names: ClassVar[bool] = False
    """Whether `read` picks a frame's columns by name. If not, the parameters remember the names."""

    alike: ClassVar[bool] = True
    """Whether all components have the same form, so that `take` can reorder and copy them."""

    def __post_init__(self) -> None:
        if self.fixed is not None:
            if not isinstance(self.fixed, Mapping):
                raise ValueError(f"fixed must be a dict from the names of values to the values, not {self.fixed!r}.")
            self._set(fixed={name: as_floats(value) for name, value in self.fixed.items()})

    def check_options(self, names: Collection[str], *priors: type) -> None:
        """Raise `ValueError` unless `fixed` holds only these values, and the prior is of one of these types."""
        family = type(self).__name__
        check_names(self.fixed or {}, names, f"fixed in {family}", complete=False)
        if self.prior is not None and not isinstance(self.prior, priors):
            kinds = " or ".join(f"jaxem.priors.{kind.__name__}" for kind in priors)
            wanted = f"takes a prior of type {kinds}" if priors else "has no conjugate prior"
            raise ValueError(f"{family} {wanted}, but got {self.prior!r}.")

    # The step.

    @abc.abstractmethod
    def kernel(self, params: Tree) -> Kernel:
        """The `Kernel` for these parameters. Unlike `fast_kernel`, it must be accurate whatever they are."""

    def fast_kernel(self, params: Tree, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        """A faster kernel with the same statistics, and whether it is accurate for these parameters.

        Its log densities leave out `log_base`. `precise` is set when users will read them.
        """
        return None

    def second_order(self, params: Tree) -> SecondOrder | None:
        """Quicker derivatives for standard errors. Without them, the kernel is differentiated twice."""
        return None

    def log_base(self, x: Tree) -> Array | None:
        """(t,) terms of a tile's log density that hold no parameter. They are summed once per fit."""
        return None

    @abc.abstractmethod
    def maximize(self, about: Tree, stats: Stats) -> Estimate:
        """The M-step, from statistics about an anchor. A component with no weight keeps its parameters."""

    def is_safe(self, change: Tree) -> Array | bool:
        """Whether a change that `maximize` made is sure not to raise F, so that it needs no check."""
        return self.exact

    def log_prior(self, params: Tree) -> Array | float:
        """(k,) log density of the prior."""
        return 0.0

    def width(self, x: Tree, k: int) -> int:
        """Roughly how many numbers the fastest kernel holds for each row. It sets the size of the tiles."""
        return k + sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))

    # Observations.

    def read(self, x: Any) -> Any:
        """A chance to see the user's own object, such as a frame, before it becomes arrays."""
        return x

    def absorb(self, x: Any) -> tuple["Family", Any]:
        """Move what all rows share, such as one noise matrix, out of the user's observations and into the family.

        Returns the new family and the rest of the observations.
        It only saves work: `read` must also accept the whole.
        """
        return self, x

    def observe(self, x: Tree, dtype: Any) -> Tree:
        """The observations in their standard shape and type. Raises `ValueError` for a wrong shape."""
        return as_matrix(x, dtype, type(self).__name__)

    def faults(self, x: Tree) -> Faults:
        """A dict from a message to an (n,) mask of the rows outside the support. A message follows "row i"."""
        faults = {"holds infinity": any_in_row(jnp.isinf, x)}
        if not self.missing:
            faults["holds NaN. If that means missing, give the family missing=True"] = any_in_row(jnp.isnan, x)
        return faults

    def extreme_rows(self, x: Tree) -> Tree:
        """A few rows, such as the columns' maxima, that have a fault if and only if `x` has. A quicker check."""
        return x

    def for_posterior(self, params: Tree, x: Tree) -> Tree:
        """The tile, changed so that its posterior over the components is the same but suffers less from rounding.

        A Gaussian, for example, clips outliers in a column on which all components agree. The densities may change.
        """
        return x

    @abc.abstractmethod
    def sample(self, params: Tree, z: Array, key: Array, given: Tree) -> Tree:
        """One observation from each of the components `z`."""

    def given(self, x: Tree) -> Tree:
        """The part of the observations that `sample` must be given, such as covariates."""
        return None

    def marginals(self, params: Tree, given: Tree) -> Tree:
        """The components' moments and distribution functions, as `Marginals`, or a dict of them for a `Product`.

        `given` holds one row's covariates or trials, and is None for most families.
        By default neither is known, so a `Distribution` has just densities and draws of whole rows.
        """
        given = jax.tree.map(lambda leaf: leaf[None], given)
        row = jax.eval_shape(lambda: self.sample(params, jnp.zeros(1, int), jax.random.key(0), given))
        return jax.tree.map(Marginals, zeros_like(row))

    def impute(self, params: Tree, x: Tree, q: Array) -> Tree:
        """The observations with each NaN replaced by its conditional mean, for (n, k) responsibilities."""
        raise ValueError(f"{type(self).__name__} cannot impute missing values.")

    def marginal(self, params: Tree, columns: tuple[Any, ...]) -> tuple["Family", Tree]:
        """The family and the parameters of just these columns."""
        raise ValueError(f"{type(self).__name__} has no marginal distribution over columns.")

    def condition(self, params: Tree, x: Tree, columns: tuple[Any, ...]) -> tuple["Family", Tree]:
        """The family and the parameters of the other columns, given one row `x` of these."""
        raise ValueError(f"{type(self).__name__} cannot be conditioned on columns.")

    def modelled(self, x: Tree) -> Array | float:
        """(n,) 1 for the rows that get a density, and 0 for those on which the likelihood is conditional."""
        return 1.0

    # Steps that depend on earlier ones.

    @property
    def history(self) -> int:
        """How many first steps of a series the likelihood is conditional on. Above 0 only in a `Recurrent`."""
        return 0

    # The resolution of the data.

    def measured(self, x: Tree) -> Tree:
        """The continuous parts of the observations whose variances need a floor, or None for no floor.

        `fit` finds the step in which each of their columns was recorded, and passes the floors to `with_floor`.
        """
        return None

    def with_floor(self, stats: Stats, floor: Tree) -> Stats:
        """Add "floor" to the statistics: each `measured` column's least variance times Σ q, so that batches add."""
        return stats if floor is None else stats | {"floor": floor * stats["count"].sum()}

    def spread(self, params: Tree) -> Tree:
        """A `Spread` or None for each of the `measured` parts, to tell whether the floats resolve the components."""
        return None

    # Starts.

    @abc.abstractmethod
    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> Tree:
        """Rough parameters on the scale of the data: the anchor for the M-step that makes a start."""

    def loosen(self, params: Tree) -> Tree:
        """A start moved off any boundary that EM could not leave, such as a probability of 0."""
        return params

    def points(self, x: Tree) -> Array:
        """(n, p) coordinates in which rows of one component lie close together. NaN is unknown."""
        return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)], axis=1)

    def seed_rows(self, x: Tree) -> int | None:
        """How many random rows to fit each starting component to, or None to start from clusters of `points`.

        It is for components that are not compact clusters, such as regression lines that cross.
        """
        return None

    def min_rows(self, x: Tree) -> int:
        """A component with fewer rows than this is spurious, unless it stands apart."""
        return 5

    # Parameters.

    @abc.abstractmethod
    def params(self, values: Values, k: int) -> Tree:
        """Parameters from a dict of values.

        NaN in a value must give NaN in just the leaves that depend on it: that is how `constrain` finds the free ones.
        """

    def values(self, params: Tree) -> Values:
        """The natural values, by name."""
        return {name: getattr(params, name) for name in params.value_names}

    def stored_values(self, params: Tree) -> Values:
        """The values in the form that loses least to rounding, which `params` also takes."""
        return self.values(params)

    def num_params(self, params: Tree) -> Array:
        """The number of free parameters."""
        return jnp.asarray(sum(self.is_free(name, v.shape).sum() for name, v in self.values(params).items()))

    def is_free(self, name: str, shape: tuple[int, ...]) -> Array:
        """Which entries of a value are not fixed."""
        return jnp.broadcast_to(jnp.isnan((self.fixed or {}).get(name, jnp.nan)), shape)

    def held(self, name: str, like: Array) -> Array:
        """The fixed entries of a value in the shape and type of `like`, with NaN for the free ones."""
        value = jnp.asarray((self.fixed or {}).get(name, jnp.nan), like.dtype)
        if value.ndim > like.ndim or any(
            a not in (1, b) for a, b in zip(value.shape[::-1], like.shape[::-1], strict=False)
        ):
            raise ValueError(f"The fixed {name} must have shape {like.shape} or {like.shape[1:]}, not {value.shape}.")
        return jnp.broadcast_to(value, like.shape)

    def constrain(self, params: Tree, k: int) -> Tree:
        """The parameters with the fixed values written in."""
        if not self.fixed:
            return params
        values = self.values(params)
        if (
            not self.fixed.keys() <= values.keys()
            and self.fixed.keys() <= (stored := self.stored_values(params)).keys()
        ):
            values = stored
        check_names(self.fixed, values, f"fixed in {type(self).__name__}", complete=False)
        held = {name: self.held(name, value) for name, value in values.items()}
        return jax.tree.map(
            lambda free, pin: jnp.where(jnp.isnan(pin), free, pin.astype(free.dtype)),
            params,
            self.params(held, k),
        )

    def take(self, params: Tree, index: Array) -> Tree:
        """The components at `index`, in that order."""
        return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[index], params)

    # Families within a family.

    def map_parts(self, function: Callable[["Family", Tree, Stats], Any], params: Tree, stats: Stats) -> Tree:
        """`function(family, params, stats)` of each simple family within, in the shape of the parameters."""
        return function(self, params, stats)

    def centred(self, x: Tree, weighting: Tree) -> "Family":
        """A copy that centres and decorrelates the covariates in `x` before it sums them, for accuracy.

        The parameters keep their meaning. `weighting` has the structure of `x`, with a `Weighting` at each leaf.
        """
        return self

    # Distances between parameters, free of the data's units.

    def units(self, params: Tree) -> Tree:
        """A pytree like `params`, with each entry's standard error from one observation: Fisher information ** -1/2.

        Stopping rules and step lengths are measured in these units. The default of 1 suits logs and logits.
        """
        return jax.tree.map(jnp.ones_like, params)

    def standardize(self, about: Tree, change: Tree) -> Tree:
        """A change of the leaves, divided by their `units`. Linear in `change`."""
        return jax.tree.map(jnp.divide, change, self.units(about))

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        """The inverse of `standardize`."""
        return jax.tree.map(jnp.multiply, step, self.units(about))

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        """About twice the KL divergence that a small change makes, averaged over the components' shares."""
        total = jnp.zeros((), shares.dtype)
        for leaf in jax.tree.leaves(self.standardize(about, change)):
            total += jnp.sum(shares * jnp.square(leaf).reshape(len(leaf), -1).sum(1))
        return total


class Recurrent(Family):
    """A family with a `history`: each step of a series depends on the ones before it.

    A row is a whole series, or a step that `with_history` has prepared. `sample` draws whole series, from (n,) or
    (n, t) components, and is given series whose first steps it keeps.
    """

    @abc.abstractmethod
    def holding_back(self, steps: int) -> "Recurrent":
        """A copy whose likelihood is conditional on the first `steps` steps, so that orders can be compared."""

    @abc.abstractmethod
    def with_history(self, x: Tree, position: Array, dtype: Any) -> Tree:
        """The steps of (n, t, ...) series with what each depends on. `position` (n, t) counts from a series' start."""

    @abc.abstractmethod
    def dynamics(self, params: Tree) -> Dynamics:
        """The components as linear recursions with normal noise, from which forecasts are made."""

    @abc.abstractmethod
    def next_past(self, x: Tree) -> Array:
        """(n, p) the past, as `Dynamics` takes it, of the steps that follow these."""
