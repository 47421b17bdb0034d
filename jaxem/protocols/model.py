"""The protocol of a latent-variable model: all that algorithms, the driver and the analyses may ask of one."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.arrays import Data, as_array_data, as_arrays, num_rows
from jaxem.data.padding import Padded, Slack
from jaxem.data.rows import Rows, as_rows, bad_weights
from jaxem.data.tiling import Use
from jaxem.numerics.checks import Faults
from jaxem.numerics.control import across
from jaxem.numerics.pytree import Node, Tree, epsilon
from jaxem.numerics.user_code import cast_floats
from jaxem.protocols.distribution import Distribution


class Prepared(Protocol):
    """What the driver reads of any prepared data: `Rows`, a stream, or the data of a model without rows."""

    @property
    def valid(self) -> Any:
        """Whether the values are fit to use."""

    @property
    def total(self) -> Array:
        """The total weight."""

    @property
    def effective_size(self) -> Array:
        """How many observations the data stand for."""

    @property
    def dtype(self) -> Any: ...

    @property
    def axis_name(self) -> Any:
        """The mapped axis over which the data are sharded, or None."""


class Statistics(Node):
    """What one pass collects. Statistics about one anchor add: `jax.tree.map(jnp.add, a, b)`.

    Attributes:
        weight: The total weight of the rows.
        log_likelihood: Their weighted total, at the parameters of the E-step.
        rounding_error: The size of its rounding error.
        mixing: In a model with components, the statistics for the distribution of the hidden variable.
        components: In a model with components, the family's statistics.
        sums: In any other model, the weighted sums of its statistics.
    """

    weight: Array
    log_likelihood: Array
    rounding_error: Array
    mixing: Tree = None
    components: Tree = None
    sums: Tree = None

    @classmethod
    def of(cls, rows: Rows, log_likelihood: Array, sums: Tree) -> "Statistics":
        """Statistics for a model without components. The rounding error is estimated from the size of the data.

        `log_likelihood` and `sums` are weighted totals over all the rows, as `rows.sum` returns them.
        """
        cells = sum(leaf.size for leaf in jax.tree.leaves(rows.tiles.x)) / rows.tiles.weights.size
        rounding_error = 2 * epsilon(rows.dtype) * (jnp.abs(log_likelihood) + cells * rows.total)
        return cls(rows.total, log_likelihood, rounding_error, sums=sums)

    @property
    def means(self) -> Tree:
        """`sums` over the total weight."""
        return jax.tree.map(lambda leaf: leaf / self.weight, self.sums)


class Update(Node):
    """The outcome of an E-step and the M-step after it.

    Attributes:
        params: After the M-step.
        energy: F after the E-step.
        rounding_error: The size of its rounding error.
        shares: (k,) each component's share of the weight. A model without components puts here whatever its
            `squared_length` needs from the E-step.
        floored: (k,) the number of directions in which each component rests on a floor.
        rough: The anchor was too far off for the M-step to be fully accurate.
    """

    params: Tree
    energy: Array
    rounding_error: Array
    shares: Any
    floored: Array
    rough: Array

    @classmethod
    def of(cls, params: Tree, stats: Statistics, log_prior: Array | float = 0.0) -> "Update":
        """An update for a model without components.

        `params` are the new parameters. `stats` and `log_prior` belong to the old ones, and give `energy`.
        """
        energy, none = -(stats.log_likelihood + log_prior) / stats.weight, jnp.zeros(0, stats.weight.dtype)
        energy = jnp.where(jnp.isfinite(energy), energy, jnp.nan)  # an infinite likelihood must not pass for the best
        return cls(params, energy, stats.rounding_error / stats.weight, none, none.astype(jnp.int32), jnp.array(False))


class Coordinates(NamedTuple):
    """Local coordinates around a fit, in which `standard_errors` takes the Hessian. The leaves have P entries.

    Attributes:
        moved: From a (P,) step to the parameters there. They keep to the model's constraints.
        on_floor: Whether some variance is at its floor, so that the gradient is not 0 at the fit.
        constant: (P,) mask of the entries that the M-step never changes, besides those that `constrain` fixes.
            Any other entry that `moved` leaves alone counts as not determined by the data.
    """

    moved: Callable[[Array], Tree]
    on_floor: Array | bool = False
    constant: Array | bool = False


class Model(Node):
    """Says what to fit, and holds no parameters. Its fields are pytree leaves.

    A subclass writes `statistics`, `maximize` and `log_prob`, and so gets weights, streams, shards, online EM, the
    criteria and standard errors. All the other methods have defaults. `rows` is always what `prepare` returned.
    """

    has_rows: ClassVar[bool] = True
    """Whether the first axis of the data holds independent rows, over which the log-likelihood adds."""

    sequential: ClassVar[bool] = False
    """Whether a row is a sequence of any length, with time on the second axis."""

    anchored: ClassVar[bool] = True
    """Whether statistics are centred on the parameters `about`, so that `maximize` must be given the same ones."""

    is_variational: ClassVar[bool] = False
    """Whether the parameters are a distribution q(θ). `log_prior` is then minus its divergence from the prior."""

    has_values: ClassVar[bool] = False
    """Whether the parameters are `Params` with named values, from which `params` makes them again."""

    @property
    def exact(self) -> bool:
        """Whether `maximize` alone is an M-step that never raises F. If not, `update` rereads the data."""
        return True

    @property
    def iterative(self) -> bool:
        """Whether some part has no closed form, so that `maximize` only proposes its step and `update` checks it."""
        return False

    @property
    def is_slow(self) -> bool:
        """Whether EM is slow along many directions at once, so that `QuasiNewton` is the default algorithm."""
        return False

    @property
    def has_metric(self) -> bool:
        """Whether `squared_length` is Fisher's metric for one observation, in which a length of 1 is a long step."""
        return self.num_components > 0

    @property
    def num_starts(self) -> int:
        """The default number of restarts where the search does not apply, as for a model without components."""
        return 8

    @property
    def agreeing_starts(self) -> int:
        """Those runs stop early once this many have reached the best maximum so far."""
        return self.num_starts

    @property
    def can_widen(self) -> bool:
        """Whether the model can be given idle components, so that several sizes share one compiled fit."""
        return False

    @property
    def draws(self) -> bool:
        """Whether the E-step is random. `rows.key` is then a fresh key at each step."""
        return False

    @property
    def has_likelihood(self) -> bool:
        """Whether `log_likelihood` is known. Without it a run is judged by its parameters alone."""
        return True

    @property
    def num_components(self) -> int:
        """The length of `Update.shares`; 0 for a model without components."""
        return 0

    @property
    def rowwise(self) -> bool:
        """Whether each row belongs to one component, so that an algorithm may choose q row by row."""
        return self.num_components > 0 and not self.sequential

    @property
    def active(self) -> Array:
        """(k,) which components take part. The others have no weight, and only pad k."""
        return jnp.ones(self.num_components, bool)

    def used(self, params: Tree) -> Array:
        """(k,) the components that should hold rows. A variational fit may leave some of the `active` ones empty."""
        return self.active

    # The steps.

    def statistics(self, params: Tree, rows: Rows, about: Tree = None) -> Statistics:
        """The E-step at `params`, summed over the rows. The sums are centred on `about`, by default `params`."""
        raise ValueError(f"{type(self).__name__} has no statistics that add over its rows.")

    def maximize(self, about: Tree, stats: Statistics) -> Update:
        """The M-step."""
        raise ValueError(f"{type(self).__name__} has no M-step from statistics.")

    def update(self, params: Tree, rows: Any) -> Update:
        """One step of EM."""
        return self.maximize(params, self.statistics(params, rows))

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        """(n,) unweighted log-likelihoods."""
        raise ValueError(f"{type(self).__name__} has no log_prob method.")

    def log_likelihood(self, params: Tree, rows: Any) -> Array:
        """The weighted total, with all constants."""
        weights = rows.tiles.weights.reshape(-1)[: rows.size]
        return across(lax.psum, jnp.sum(weights * self.log_prob(params, rows)), rows.axis_name)

    def log_prior(self, params: Tree) -> Array | float:
        return 0.0

    def reported(self, log_likelihood: Array, log_prior: Array | float) -> Array:
        """What `Result.log_likelihood` holds. For a variational model that is the evidence bound."""
        return log_likelihood + log_prior if self.is_variational else log_likelihood

    def can_maximize(self, params: Tree, shares: Array, count: Array, rows: Rows) -> Array:
        """Whether statistics from `count` rows, with these shares, are enough for an M-step. `Online` waits if not."""
        return jnp.array(True)

    # The steps one at a time, through an explicit q.

    def posterior(self, params: Tree, rows: Any) -> Tree:
        """q, which `jaxem.e_step` returns. A fit does not need it."""
        raise ValueError(f"{type(self).__name__} gives no q. For e_step, a Model needs posterior(params, rows).")

    def maximize_given(self, params: Tree, rows: Any, q: Tree) -> Tree:
        """The parameters that `jaxem.m_step` returns. A `ComponentModel` writes `m_step` instead."""
        raise ValueError(
            f"{type(self).__name__} has no M-step from q. For m_step, a Model needs maximize_given(params, rows, q)."
        )

    def free_energy(self, params: Tree, rows: Any, q: Tree) -> Array:
        """F(q, θ), for a model without components. A `ComponentModel` writes `terms` instead."""
        raise ValueError(f"{type(self).__name__} has no free energy. CustomModel takes one as free_energy=.")

    def m_step_objective(self, params: Tree, rows: Any, total: Array) -> Callable[[Tree], Array]:
        """The function of θ that a gradient M-step from `params` lowers, per unit weight.

        `rows` may be a batch of data of this `total` weight, against which the prior counts.
        At the posterior F has the gradient of the negative log posterior density, so by default that stands in.
        """
        return lambda theta: -self.log_likelihood(theta, rows) / rows.total - self.log_prior(theta) / total

    # What a fit says of the hidden variable, and of the future.

    def predictive(self, params: Tree) -> tuple[Any, Tree]:
        """The model and the parameters that new observations follow. They differ from these for a variational fit."""
        return self, params

    def distribution(self, params: Tree, given: Tree) -> Distribution:
        """The distribution of one observation, which `jaxem.distribution` returns."""
        advice = " For the coming steps of a sequence, use jaxem.forecast." if self.sequential else ""
        raise ValueError(f"distribution needs a jaxem.Mixture, not a {type(self).__name__}.{advice}")

    def latent_mean(self, params: Tree, rows: Rows) -> Array:
        """The posterior mean of a continuous hidden variable, rows first."""
        raise ValueError(f"{type(self).__name__} has no continuous hidden variable.")

    def filtered(self, params: Tree, rows: Rows) -> Tree:
        """The distribution of each step's hidden variable given that step and the earlier ones, rows first."""
        raise ValueError(f"filtered needs a model of sequences, such as jaxem.HMM, not a {type(self).__name__}.")

    def forecast(self, params: Tree, rows: Rows, steps: int, given: Tree) -> Distribution:
        """A `Distribution` of each of the observations after each sequence's end, with batch shape (n, steps)."""
        raise ValueError(f"forecast needs a model of sequences, such as jaxem.HMM, not a {type(self).__name__}.")

    def impute(self, params: Tree, rows: Rows) -> Tree:
        """For a model without components: the observations, with each missing cell at its posterior mean."""
        raise ValueError(f"impute needs a model with components or a StateSpace, not a {type(self).__name__}.")

    # Drawing.

    def sample(self, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        """n draws of `(x, z)`."""
        raise ValueError(f"Drawing needs a model with components or a StateSpace, not a {type(self).__name__}.")

    def read_given(self, given: Any) -> Tree:
        """What the user passed to `sample`, as arrays. Runs outside `jit`."""
        return as_arrays(given, "given")

    def given(self, data: Data) -> Tree:
        """What `sample` must be given to draw the rows that `observe` returned anew."""
        return None

    def check_given(self, given: Tree) -> None:
        """Raise `ValueError` for bad values in what a forecast is given. Runs outside `jit`."""

    # Data.

    def read(self, data: Any) -> Data:
        """Whatever the user passed, as `Data` of arrays. Runs outside `jit`."""
        return as_array_data(data)

    def absorb(self, data: Any) -> tuple["Model", Any]:
        """As `Family.absorb`, for whatever the user passed. The model has the same parameters and results."""
        return self, data

    def observe(self, data: Data, dtype: Any) -> Data:
        """Every field in its standard shape and type. Raises `ValueError` for a wrong shape."""
        used = ("x", "weights") if self.has_rows else ("x",)
        if extras := [name for name, field in vars(data).items() if name not in used and field is not None]:
            raise ValueError(f"This model's functions see only x. Put {' and '.join(extras)} into it, as a pytree.")
        return data.replace(x=cast_floats(data.x, dtype))

    def row_faults(self, data: Data) -> Faults:
        """Bad rows of data that `observe` returned, whatever their weight.

        By default none: NaN and infinity may mean something to the model, such as a missing or a censored value.
        """
        return {"is invalid": jnp.zeros(num_rows(data), bool)}

    def extreme_rows(self, data: Data) -> Data:
        """A few rows that have a fault if and only if `data` has. See `Family.extreme_rows`."""
        return data

    def faults(self, data: Data, dtype: Any) -> Faults:
        """Why `prepare` found the data invalid."""
        data = self.observe(data, dtype)
        if data.weights is None:
            return self.row_faults(data)
        return {
            "has a weight that is negative, infinite or NaN": bad_weights(data.weights),
            **{cause: mask & (data.weights != 0) for cause, mask in self.row_faults(data).items()},
        }

    def width(self, data: Data) -> int:
        """Roughly how many numbers a pass holds for each row. The default is high, so that tiles are short."""
        return max(4096, sum(leaf[:1].size for leaf in jax.tree.leaves(data.x)))

    def prepare(
        self, data: Data, dtype: Any, axis_name: Any = None, most: int | None = None, use: Use = Use.MANY
    ) -> Any:
        """`Rows` in tiles of about `most` rows, or of the size that suits the device.

        A model without rows returns any pytree that is `Prepared`.
        """
        return self.tile(self.observe(data, dtype), dtype, axis_name, most, use)

    def tile(self, data: Data, dtype: Any, axis_name: Any, most: int | None, use: Use) -> Rows:
        """`prepare`, for data that `observe` returned."""
        return as_rows(data, dtype, axis_name, self.row_faults, self.extreme_rows, self.width(data), most, use)

    def padded(self, data: Data, slack: Slack) -> Padded:
        """Concrete data padded to one of a few shapes. Not by default: a user's function may ignore weights."""
        return Padded(data)

    def with_floor(self, rows: Any) -> Any:
        """The rows with `floor` set: each column's least variance, from the step in which it was recorded."""
        return rows

    def num_observations(self, rows: Any) -> Array:
        """The n of BIC."""
        return rows.total

    # Parameters.

    def start(self, rows: Any, key: Array) -> Tree:
        """Starting parameters. `fit` calls it with a new key for each run, and keeps the best run.

        Those of a model with components may be rough, since `fit` starts it from partitions of the rows.
        """
        raise ValueError(
            f"{type(self).__name__} cannot make its own start. Pass parameters as init=, or write start(rows, key)."
        )

    def completed(self, params: Tree, rows: Any) -> Tree:
        """A user's starting parameters, with the parts filled in that come from the data, such as default priors."""
        return params

    def check_size(self, rows: Any) -> None:
        """Raise `ValueError` if the data are known to be too few for a start."""

    def numbered_start(self, rows: Any, key: Array, number: Array) -> Tree:
        """The start of run `number` of a fit, counted from 0. By default the runs differ only in their keys."""
        return self.start(rows, jax.random.fold_in(key, number))

    def params(self, **values: Any) -> Tree:
        """Parameters from their natural values, if the model `has_values`."""
        raise ValueError(f"The parameters of a {type(self).__name__} have no named values. Build the pytree itself.")

    def check(self, params: Tree, rows: Any) -> None:
        """Raise `ValueError` if the parameters are not of this model, or not for data of this shape."""

    def constrain(self, params: Tree) -> Tree:
        """The parameters with the fixed values written in."""
        return params

    def loosen(self, params: Tree) -> Tree:
        """A fit to some rows, moved off the boundaries that EM on other rows could not leave."""
        return params

    def values(self, params: Tree, stored: bool = False) -> Tree:
        """The values that people read; with `stored`, in the form that loses least to rounding."""
        return params

    def num_params(self, params: Tree) -> Array:
        """The number of free parameters."""
        return jnp.asarray(sum(jnp.size(leaf) for leaf in jax.tree.leaves(params)))

    # The geometry of the parameters.

    def first_shares(self, params: Tree, dtype: Any) -> Any:
        """What stands in for `Update.shares` before any E-step."""
        return jnp.ones(self.num_components, dtype)

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        """About twice the KL divergence between the joint distributions, for a small change of the leaves."""
        return jnp.asarray(sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(change)))

    def ruler(self, about: Tree, rows: Any) -> Callable[[Tree, Array], Array]:
        """`squared_length` as a function of the change and the shares. It may read the data to learn their units."""
        return functools.partial(self.squared_length, about)

    def coordinates(self, params: Tree, rows: Any) -> Coordinates:
        """By default each leaf is free, and moves in units of its own size."""
        flat, unravel = ravel_pytree(params)
        units = lax.stop_gradient(jnp.where(flat == 0, 1, jnp.abs(flat)))
        return Coordinates(lambda step: self.constrain(unravel(flat + units * step)))

    def second_order(self, params: Tree) -> Any:
        """The family's `SecondOrder`, if it has one and the model is a mixture with the same weights for all rows."""
        return None

    def score(self, params: Tree, rows: Any) -> Tree:
        """The gradient of `log_likelihood`."""
        return jax.grad(self.log_likelihood)(params, rows)
