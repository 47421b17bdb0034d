"""A family whose parameters are a posterior over those of a plain family.

The expected log density of a conjugate family is its density at some point, plus a constant for each component. So a
pass takes the plain family's kernels and statistics, and the M-step is the plain one, with the prior as further rows.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.families.columnwise.base import column_numbers, num_columns
from jaxem.numerics.checks import as_floats
from jaxem.numerics.control import across
from jaxem.numerics.pytree import Params, Stats, Tree, float_type, static, zeros_like
from jaxem.protocols.family import Estimate, Family, Kernel, Values

SHARP = 1e9
"""The rows behind a posterior that stands for one value of the parameters, such as a start."""

_FEWEST_CELLS = 100  # up to ten components, the default prior does not depend on their number


class Posterior(Params):
    """q(θ) for k components. The values of `point`, and the sizes by their names, can be read as attributes.

    Attributes:
        point: The centre of the distribution, as parameters of the plain family.
        log_sizes: By name, the logs of what says how concentrated it is, such as degrees of freedom.
        design: For a regression, the mean and the covariance of the covariates behind it.
        prior: p(θ) in the same form, so that one which came from the data serves later calls too. No step moves it.
            None in a prior itself, and in parameters that were made from values and have met no data yet.
    """

    point: Any
    log_sizes: dict[str, Array]
    design: Any = None
    prior: Any = None

    @property
    def value_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.point.value_names

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "point" not in vars(self):
            raise AttributeError(name)
        return jnp.exp(self.log_sizes[name]) if name in self.log_sizes else getattr(self.point, name)


def is_posterior(node: Any) -> bool:
    return isinstance(node, Posterior)


class Averages(NamedTuple):
    """What a default prior is made from: weighted means over the rows of all shards, for `count` components."""

    weights: Array
    axis_name: Any = None
    count: Any = 1

    def narrowing(self, d: int, most: float = 0.01) -> Array:
        """The variance of the prior's components as a share of the data's, in d columns.

        It is that of one cell of a grid. With count² cells, clusters that are placed at random seldom share one.
        """
        cells = jnp.maximum(jnp.square(self.count), _FEWEST_CELLS).astype(self.weights.dtype)
        return jnp.minimum(cells ** (-2 / d), most)

    def mean(self, x: Array) -> Array:
        """(d,) from (n, d), without NaN. The second round takes out the rounding error of the first."""
        weights = jnp.where(jnp.isnan(x), 0, self.weights[:, None])
        total = across(lax.psum, weights.sum(0), self.axis_name)
        shares, mean = weights / jnp.where(total > 0, total, 1), jnp.zeros(x.shape[1], x.dtype)
        for _ in range(2):
            mean += across(lax.psum, jnp.sum(shares * _known(x - mean), 0), self.axis_name)
        return mean

    def products(self, x: Array) -> Array:
        """(d, d) from (n, d), with NaN taken for 0."""
        shares = self.weights / across(lax.psum, self.weights.sum(), self.axis_name)
        return across(lax.psum, (shares[:, None] * _known(x)).T @ _known(x), self.axis_name)


def _known(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, x)


def _of_plain(name: str) -> Any:
    return lambda self, *args: getattr(self.family, name)(*args)


def _at_point(name: str) -> Any:
    return lambda self, params, *args: getattr(self.family, name)(params.point, *args)


class Conjugate(Family):
    """Its `kernel` gives expected log densities, and its `log_prior` is minus KL(q(θ) ‖ p(θ)).

    Attributes:
        family: The plain family, with the prior that the user gave it.
        settled: The prior as a `Posterior`, during a fit that has worked it out.
        predicts: The kernel gives the posterior predictive instead.
    """

    family: Any
    settled: Posterior | None = None
    predicts: bool = static(default=False)

    @classmethod
    def of(cls, family: Any) -> Self:
        if family.fixed:
            raise ValueError(
                f"Variational cannot hold values of {type(family).__name__} fixed. Give it a narrow prior instead."
            )
        return cls(family, missing=family.missing)

    # The formulas of a family.

    @abc.abstractmethod
    def size_shapes(self, point: Tree) -> dict[str, tuple[int, ...]]:
        """Those of `Posterior.log_sizes`."""

    @abc.abstractmethod
    def given_prior(self, like: Tree) -> Posterior:
        """The user's prior, for a point like this one. Its leaves need only broadcast."""

    @abc.abstractmethod
    def default_prior(self, like: Tree, x: Tree, averages: Averages, floor: Array | None) -> Posterior:
        """A weak prior on the scale of the observations."""

    @abc.abstractmethod
    def expected(self, params: Posterior) -> tuple[Tree, Callable[[Kernel], Kernel]]:
        """A point, and the way from the plain family's kernel there to the expected log density."""

    @abc.abstractmethod
    def updated(self, about: Posterior, stats: Stats) -> Estimate:
        """The posterior from `about.prior` and these statistics."""

    @abc.abstractmethod
    def divergence(self, params: Posterior, prior: Posterior) -> Array:
        """(k,) KL from the prior."""

    @abc.abstractmethod
    def laws(self, params: Posterior) -> Values:
        """The marginal posterior of each value."""

    def predictive(self, params: Posterior) -> tuple[Family, Tree]:
        """A family and parameters whose density is the posterior predictive. By default, see `log_predictive`."""
        return self.replace(predicts=True), params

    def log_predictive(self, params: Posterior, x: Tree) -> Array:
        """(k, t) for a tile, if no plain family has this density."""
        raise NotImplementedError

    def sample(self, params: Posterior, z: Array, key: Array, given: Tree) -> Tree:
        """From the posterior predictive, if no plain family has it."""
        raise NotImplementedError

    def marginal(self, params: Posterior, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        """Of a predictive whose columns are independent."""
        family, point = self.family.marginal(params.point, columns)
        sizes = {name: size[:, columns] if size.ndim == 2 else size for name, size in params.log_sizes.items()}
        return self.replace(family=family.replace(prior=None)), Posterior(point, sizes)

    def condition(self, params: Posterior, x: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        d = num_columns(params.point)
        return self.marginal(params, tuple(j for j in range(d) if j not in column_numbers(columns, d)))

    # The step.

    def kernel(self, params: Posterior) -> Kernel:
        if self.predicts:
            return PredictiveKernel(self, params)
        point, shifted = self.expected(params)
        return shifted(self.family.kernel(point))

    def fast_kernel(self, params: Posterior, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        point, shifted = self.expected(params)
        offer = None if self.predicts else self.family.fast_kernel(point, log_weights, precise)
        return offer and (shifted(offer[0]), offer[1])

    def log_base(self, x: Tree) -> Array | None:
        return None if self.predicts else self.family.log_base(x)

    def maximize(self, about: Posterior, stats: Stats) -> Estimate:
        estimate = self.updated(about, stats)
        return estimate.replace(params=estimate.params.replace(prior=about.prior))

    def log_prior(self, params: Posterior) -> Array:
        return -self.divergence(params, params.prior)

    # Observations are those of the plain family.

    read = _of_plain("read")
    observe = _of_plain("observe")
    faults = _of_plain("faults")
    extreme_rows = _of_plain("extreme_rows")
    width = _of_plain("width")
    given = _of_plain("given")
    measured = _of_plain("measured")
    with_floor = _of_plain("with_floor")
    points = _of_plain("points")
    seed_rows = _of_plain("seed_rows")
    min_rows = _of_plain("min_rows")
    for_posterior = _at_point("for_posterior")
    impute = _at_point("impute")
    spread = _at_point("spread")
    values = _at_point("values")
    num_params = _at_point("num_params")

    # Priors.

    def with_prior(self, x: Tree, averages: Averages, floor: Array | None, k: int) -> Self:
        """This family with its prior `settled`: the user's, or one that suits these observations."""
        like = zeros_like(jax.eval_shape(lambda: self.family.blank(x, averages.weights, k, jax.random.key(0))))
        if self.family.prior is not None:
            return self.replace(settled=self._spread_out(self.given_prior(like), like))
        return self.replace(settled=self._spread_out(self.default_prior(like, x, averages, floor), like))

    def _spread_out(self, prior: Posterior, like: Tree) -> Posterior:
        """The prior, with the shapes and the type of a posterior around a point like this one."""
        wanted = self.sharp(like)
        try:
            return jax.tree.map(lambda leaf, to: jnp.broadcast_to(leaf, to.shape).astype(to.dtype), prior, wanted)
        except ValueError as error:
            shapes = {name: value.shape for name, value in self.family.values(like).items()}
            raise ValueError(f"The arrays of the prior do not suit values of the shapes {shapes}.") from error

    def constrain(self, params: Posterior, k: int) -> Posterior:
        """A prior that the model knows is written into the parameters. Otherwise they keep their own."""
        if self.settled is not None:
            return params.replace(prior=self.settled)
        if self.family.prior is not None:
            return params.replace(prior=self._spread_out(self.given_prior(params.point), params.point))
        return params

    # Parameters.

    def sharp(self, point: Tree) -> Posterior:
        """A posterior that is all but certain of this point."""
        size = jnp.log(jnp.asarray(SHARP, float_type(point)))
        return Posterior(point, {name: jnp.full(shape, size) for name, shape in self.size_shapes(point).items()})

    def anchored(self, params: Posterior) -> Posterior:
        """A sharp posterior that has just met its prior, with anything else that the values of a point do not say."""
        return params

    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> Posterior:
        prior = self.settled or self.with_prior(x, Averages(weights), None, k).settled
        return self.sharp(self.family.blank(x, weights, k, key)).replace(prior=prior)

    def params(self, values: Values, k: int) -> Posterior:
        """The values of a point, and optionally all that `stored_values` adds to them."""
        point = {name: value for name, value in values.items() if name not in ("sizes", "prior")}
        params = self.sharp(self.family.params(point, k))
        if "sizes" in values:
            sizes, dtype = values["sizes"], float_type(params.point)
            if (found := {name: jnp.shape(size) for name, size in sizes.items()}) != self.size_shapes(params.point):
                raise ValueError(f"sizes must have the shapes {self.size_shapes(params.point)}, not {found}.")
            params = params.replace(log_sizes={name: jnp.log(as_floats(sizes[name])).astype(dtype) for name in sizes})
        return params.replace(prior=self.params(values["prior"], k)) if "prior" in values else params

    def stored_values(self, params: Posterior) -> Values:
        values = self.family.stored_values(params.point) | {"sizes": jax.tree.map(jnp.exp, params.log_sizes)}
        return values if params.prior is None else values | {"prior": self.stored_values(params.prior)}

    # Distances. The sizes follow the components' weights, whose change is measured already.

    def standardize(self, about: Posterior, change: Posterior) -> Posterior:
        point = self.family.standardize(about.point, change.point)
        design = about.design and about.design.standardize(change.design)
        return Posterior(point, change.log_sizes, design, zeros_like(change.prior))

    def unstandardize(self, about: Posterior, step: Posterior) -> Posterior:
        point = self.family.unstandardize(about.point, step.point)
        design = about.design and about.design.unstandardize(step.design)
        return Posterior(point, step.log_sizes, design, zeros_like(step.prior))

    def squared_length(self, about: Posterior, change: Posterior, shares: Array) -> Array:
        return self.family.squared_length(about.point, change.point, shares)


class ShiftedKernel(Kernel):
    """A plain kernel, with `offsets` added to its log densities.

    Attributes:
        offsets: (k,); or (k, m), if there is an `exposure`.
        exposure: From a tile to (m, t), how often each row takes each offset: its cells that are seen, or its trials.
    """

    plain: Kernel
    offsets: Array
    exposure: Callable[[Tree], Array] | None = static(default=None)

    @classmethod
    def by_cell(cls, plain: Kernel, offsets: Array, exposure: Callable[[Tree], Array] | None) -> "ShiftedKernel":
        """For (k, d) offsets. Without an exposure, each row takes each once."""
        return cls(plain, offsets.sum(1) if exposure is None else offsets, exposure)

    def view(self, x: Tree) -> tuple[Tree, Array | None]:
        return self.plain.view(x), self.exposure and self.exposure(x)

    def log_prob(self, view: tuple[Tree, Array | None]) -> Array:
        return self.plain.log_prob(view[0]) + (self.offsets[:, None] if view[1] is None else self.offsets @ view[1])

    def log_joint(self, view: tuple[Tree, Array | None], log_weights: Array) -> Array:
        if view[1] is None:
            return self.plain.log_joint(view[0], log_weights + self.offsets)
        return super().log_joint(view, log_weights)

    def sums(self, view: tuple[Tree, Array | None], q: Array) -> Tree:
        return self.plain.sums(view[0], q)

    def statistics(self, sums: Tree) -> Stats:
        return self.plain.statistics(sums)

    def rounding_error(self) -> Array | float:
        return self.plain.rounding_error()


class PredictiveKernel(Kernel):
    """Only for densities: nothing is fitted through it."""

    family: Conjugate
    params: Posterior

    def log_prob(self, x: Tree) -> Array:
        return self.family.log_predictive(self.params, x)

    def sums(self, x: Tree, q: Array) -> Stats:
        raise ValueError("A posterior predictive cannot be fitted. Fit the Variational model that it came from.")
