"""The protocol of models whose hidden variable picks one of k components, and what they share."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.chart import Chart, Patch, patch_of
from jaxem.core.control import any_lane, when
from jaxem.core.data import Data, as_arrays
from jaxem.core.family import Family, Faults, Values
from jaxem.core.iterative import checked_update
from jaxem.core.kernel import Kernel
from jaxem.core.linear import Weighting, centred
from jaxem.core.model import Coordinates, Model, Statistics, Update
from jaxem.core.options import positive_integer
from jaxem.core.padding import Padded, Slack
from jaxem.core.pytree import Node, Tree, same_structure, static, subtract
from jaxem.core.resolution import FEWEST_OBSERVATIONS, grid_floor
from jaxem.core.rows import Rows, across
from jaxem.core.shards import lanes_apart
from jaxem.core.tiling import Tile, Use

T = TypeVar("T")

_FEW_UNITS, _FEW_CELLS = 1024, 2**17  # up to here a fast kernel saves less than its compilation costs


class Terms(Node):
    """The parts of the free energy, which is `weights + components.sum() - entropy + prior`.

    Attributes:
        weights: The cross-entropy of q against the distribution of the hidden variable.
        components: (k,) each component's mean of -q · log p(x | z).
        entropy: The mean entropy of q.
        prior: -log p(θ) over the total weight.
    """

    weights: Array
    components: Array
    entropy: Array
    prior: Array

    @property
    def total(self) -> Array:
        return self.weights + self.components.sum(-1) - self.entropy + self.prior


class Units(Node):
    """The things that each belong to one component: a mixture's rows, or a sequence's time steps.

    Attributes:
        x: The family's observations, units first.
        weights: (u,).
        labels: (u,) known components with -1 for unknown, or None.
    """

    x: Tree
    weights: Array
    labels: Array | None = None


class Guide(Node):
    """A partition of the units, which holds them in their components for the first steps of a run.

    Attributes:
        owner: (u,) each unit's component.
        held: (u,) which units are held. The others follow the posterior, among the components that are not `closed`.
        closed: (k,) the components that start anew, from just the units that are held in them.
        weights: (u,) factors on the units' weights, or None.
    """

    owner: Array
    held: Array
    closed: Array
    weights: Array | None = None

    def bars(self) -> Array:
        """(k, u) which components each unit is kept from."""
        index = jnp.arange(len(self.closed), dtype=self.owner.dtype)
        return jnp.where(self.held[None], index[:, None] != self.owner[None], self.closed[:, None])


class ComponentModel(Model, abc.ABC):
    """k components of a family, and a distribution over which one is at work.

    The parameters have the fields `mixing`, for that distribution, and `components`.
    """

    family: Family
    k: int = static()

    capacities: ClassVar[tuple[int, ...]] = ()
    """The values that a plain call may pad k to."""

    sequential = True  # unless each row has a single component: see `RowwiseModel`

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise ValueError(f"The first argument must be a family, such as jaxem.Gaussian(), not {self.family!r}.")
        self._set(k=positive_integer(self.k, "k, the number of components,"))

    @property
    def num_components(self) -> int:
        return self.k

    @property
    def can_widen(self) -> bool:
        """Whether the model can be given a larger k with `num_active` components, and `take` can undo that."""
        return False

    @property
    def interchangeable(self) -> bool:
        """Whether nothing but the parameters tells one component from another, so that more can be added."""
        per_component = any(
            jnp.shape(leaf)[:1] in [(k,) for k in (self.k, *self.capacities)] for leaf in jax.tree.leaves(self)
        )
        return self.exact and self.family.alike and not per_component

    # Data.

    def read(self, data: Any) -> Data:
        if isinstance(data, Data):
            return super().read(data.replace(x=self.family.read(data.x)))
        return super().read(self.family.read(data))

    def read_given(self, given: Any) -> Tree:
        """What the user passed to `sample`, as arrays. Runs outside `jit`."""
        return as_arrays(given, "given")

    @abc.abstractmethod
    def observe(self, data: Data, dtype: Any) -> Data:
        """Every field in its standard shape and type. Raises `ValueError` for a wrong shape."""

    @abc.abstractmethod
    def row_faults(self, data: Data) -> Faults:
        """Bad rows of data that `observe` returned, whatever their weight."""

    @abc.abstractmethod
    def width(self, data: Data) -> int:
        """Roughly how many numbers a pass holds for each row."""

    def check(self, params: Tree, rows: Rows) -> None:
        expected = jax.eval_shape(lambda rows: self.blank(rows, jax.random.key(0)), rows)
        shapes, wanted = ([jnp.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (params, expected))
        if not same_structure(params, expected) or shapes != wanted:
            raise ValueError(
                f"These parameters do not suit this model and these data: their leaves have shapes {shapes}, not "
                f"{wanted}. Check that they come from this model, by fit, init or model.params; that the data have "
                "one row per observation and the same columns as before; and use jax.vmap for a batch of them."
            )

    def log_base(self, tile: Tile) -> Array | None:
        """(t,) what the family's fast kernel leaves out of each row's log-likelihood."""
        return self.family.log_base(tile.x)

    def has_base(self, rows: Rows) -> bool:
        return jax.eval_shape(self.log_base, rows.first) is not None

    def prepare(
        self, data: Data, dtype: Any, axis_name: Any = None, most: int | None = None, use: Use = Use.MANY
    ) -> Rows:
        data = self.observe(data, dtype)
        rows = self.tile(data, dtype, axis_name, most, use)
        cells, units = sum(leaf.size for leaf in jax.tree.leaves(data.x)), len(jax.eval_shape(self.units, rows).weights)
        rows = rows.replace(few=units <= _FEW_UNITS and cells * self.k <= _FEW_CELLS)
        if not self.has_base(rows):
            return rows
        return rows.replace(base=rows.sum(lambda tile: jnp.sum(tile.weights * self.log_base(tile))))  # type: ignore[operator]

    def num_observations(self, rows: Rows) -> Array:
        return self.units(rows).weights.sum()

    def padded(self, data: Data, slack: Slack) -> Padded:
        """Concrete data padded to one of a few shapes."""
        return Padded.of(data, slack)

    def cells(self, tile: Tile) -> Tree:
        """A tile's units as the family's kernels take them."""
        return tile.x

    def with_floor(self, rows: Rows) -> Rows:
        return rows.replace(floor=lanes_apart(ComponentModel._floors)(*lax.stop_gradient((self, rows))))

    def _floors(self, rows: Rows) -> Tree:
        def floor(cells: Callable[[Tile], Array]) -> Array:
            found = grid_floor(lambda index: cells(rows.tile(index)), rows.live_tiles, rows.axis_name)
            return jnp.where(rows.observations >= FEWEST_OBSERVATIONS, found, 0)

        return self._each_measured(floor, rows)

    def variances(self, rows: Rows) -> Tree:
        """Those of the measured columns over all units, nested as `rows.floor`."""
        units = self.units(rows)

        def variance(x: Array) -> Array:
            x = x.reshape(len(x), -1)
            weights = jnp.where(jnp.isnan(x), 0, units.weights[:, None])

            def mean(values: Array) -> Array:
                total, weight = across(lax.psum, (jnp.nansum(weights * values, 0), weights.sum(0)), rows.axis_name)
                return jnp.nan_to_num(total / weight)

            return mean((x - mean(x)[None]) ** 2)

        return jax.tree.map(variance, self.family.measured(units.x))

    def _each_measured(self, function: Callable[[Callable[[Tile], Array]], Array], rows: Rows) -> Tree:
        """`function` of the way to each measured part of a tile, as (d, t) cells."""

        def parts(tile: Tile) -> Tree:
            return jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), self.family.measured(self.cells(tile)))

        shapes, structure = jax.tree.flatten(jax.eval_shape(lambda: parts(rows.first)))
        ways = [lambda tile, j=j: jax.tree.leaves(parts(tile))[j] for j in range(len(shapes))]
        return jax.tree.unflatten(structure, map(function, ways))

    # Passes.

    def with_kernels(
        self, params: list[Tree], rows: Rows, use: Callable[[list[Kernel], bool], T], precise: bool = False
    ) -> T:
        """`use(kernels, fast)` with the fastest kind of kernel that is accurate for each of `params`."""

        def careful() -> T:
            return use([self.family.kernel(p.components) for p in params], False)

        if rows.few:
            return careful()
        offers = [self.family.fast_kernel(p.components, self.log_shares(p), precise) for p in params]
        if offers[0] is None:
            return careful()
        kernels, accurate = zip(*offers, strict=True)
        return lax.cond(any_lane(~jnp.stack(accurate).all()), careful, lambda: use(list(kernels), True))

    @abc.abstractmethod
    def log_shares(self, params: Tree) -> Array:
        """(k,) logs of the shares that the components are expected to have, at least roughly."""

    @abc.abstractmethod
    def statistics(self, params: Tree, rows: Rows, about: Tree = None) -> Statistics:
        """The E-step at `params`, or the q that `rows` hold, summed into statistics about an anchor."""

    @abc.abstractmethod
    def maximize(self, about: Tree, stats: Statistics) -> Update:
        """The M-step."""

    @abc.abstractmethod
    def expected_log_joint(self, params: Tree, rows: Rows, at: Tree) -> Array:
        """The weighted total of Σ q log p(x, z) at `params`, for the q that `rows` hold or the posterior at `at`."""

    @property
    def exact(self) -> bool:
        return self.family.exact

    def update(self, params: Tree, rows: Rows, **options: Any) -> Update:
        """One step of EM; only the M-step, if `rows` hold a q. `options` are those of `statistics`."""
        if self.exact:
            return self.maximize(params, self.statistics(params, rows, **options))
        return checked_update(self, params, rows, **options)

    def can_maximize(self, shares: Array, count: Array, rows: Rows) -> Array:
        """A component that a few batches miss, or barely touch, would be lost for good."""
        least = 2 * self.family.min_rows(jax.eval_shape(self.units, rows).x)
        return jnp.all((shares * count >= least) | ~self.active)

    def m_step(self, params: Tree, rows: Rows) -> Update:
        """The M-step for the q that `rows` hold, repeated from its own result if `params` were far off."""

        def repeat(update: Update, _: None) -> tuple[Update, None]:
            return when(update.rough, lambda last: self.update(last.params, rows), update), None

        zero, zeros = jnp.zeros((), rows.dtype), jnp.zeros(self.num_components, rows.dtype)
        first = Update(params, zero, zero, zeros, zeros.astype(jnp.int32), jnp.array(True))
        return lax.scan(repeat, first, length=self.family.most_repeats if self.exact else 24)[0]

    @abc.abstractmethod
    def log_prob(self, params: Tree, rows: Rows) -> Array:
        """(n,) unweighted log-likelihoods."""

    @abc.abstractmethod
    def posterior(self, params: Tree, rows: Rows) -> Tree:
        """q, rows first."""

    @abc.abstractmethod
    def predict(self, params: Tree, rows: Rows) -> Array:
        """The most probable value of each row's hidden variable."""

    @abc.abstractmethod
    def terms(self, params: Tree, rows: Rows) -> Terms:
        """The parts of F, for the q that `rows` hold."""

    @abc.abstractmethod
    def check_q(self, q: Tree, rows: Rows) -> Tree:
        """A user's q as arrays of the right type. Raises `ValueError` for a wrong shape."""

    # Coordinates that are free of the data's units.

    def centred(self, rows: Rows) -> Self:
        """This model with the statistics of its iterative parts taken about the mean of these rows."""
        if self.exact:
            return self
        units = self.units(rows)
        return self.replace(family=centred(self.family, units.x, Weighting(units.weights, rows.axis_name)))

    def chart(self, about: Tree, rows: Rows) -> Chart:
        """Coordinates around `about`. They cost a pass if the model is not exact."""
        model = self.centred(rows)
        return model.chart_from(about, model.statistics(about, rows))

    def chart_from(self, about: Tree, stats: Statistics) -> Chart:
        components = self.family.map_parts(patch_of, about.components, stats.components)
        return Chart(about.replace(mixing=Patch(exact=True), components=components))

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        """As `chart(about, rows).color(step)`, as far as that is possible without the data."""
        return step.replace(components=self.family.unstandardize(about.components, step.components))

    def ruler(self, about: Tree, rows: Rows, chart: Chart | None = None) -> Callable[[Tree, Array], Array]:
        if self.exact:
            return super().ruler(about, rows)
        known = self.chart(about, rows) if chart is None else chart

        def squared_length(change: Tree, shares: Array) -> Array:
            rest = subtract(change, known.informed(change))
            return known.informed_length(change) / rows.total + self.squared_length(about, rest, shares)

        return squared_length

    def coordinates(self, params: Tree, rows: Rows) -> Coordinates:
        centred, unravel = self.centred(rows), ravel_pytree(params)[1]
        stats = centred.statistics(params, rows)
        chart = centred.chart_from(params, stats)

        def moved(step: Array) -> Tree:
            return self.constrain(jax.tree.map(jnp.add, params, chart.color(unravel(step))))

        return Coordinates(moved, jnp.any(centred.maximize(params, stats).floored > 0))

    # Starts and the search. These see few rows, so they may hold (k, u) arrays.

    @abc.abstractmethod
    def units(self, rows: Rows) -> Units:
        """The rows as things to partition."""

    @abc.abstractmethod
    def blank(self, rows: Rows, key: Array) -> Tree:
        """Rough parameters on the scale of the data."""

    def start(self, rows: Rows, key: Array) -> Tree:
        return self.blank(rows, key)

    @abc.abstractmethod
    def guided(self, rows: Rows, guide: Guide) -> Rows:
        """The rows, with their units held in the components of a partition."""

    def before_guide(self, params: Tree) -> Tree:
        """Parameters from which EM can follow any partition."""
        return params

    @abc.abstractmethod
    def after_guide(self, params: Tree, rows: Rows, key: Array) -> Tree:
        """A fit to a partition, made unsure enough of it that EM can leave it."""

    def in_context(self, rows: Rows, misfit: Array) -> Array:
        """(u,) each unit's misfit, pooled with that of the units that are likely to share its component."""
        return misfit

    def loosen(self, params: Tree) -> Tree:
        return self.constrain(params.replace(components=self.family.loosen(params.components)))

    @abc.abstractmethod
    def unit_logits(self, params: Tree, rows: Rows) -> Array:
        """(k, u) log p(x, z) of each unit."""

    def assess(self, params: Tree, rows: Rows) -> tuple[Array, Array]:
        """`log_likelihood` and `unit_logits`."""
        return self.log_likelihood(params, rows), self.unit_logits(params, rows)

    @abc.abstractmethod
    def subsample(self, params: Tree, rows: Rows, size: int, key: Array) -> Rows:
        """About `size` reweighted units, unsharded. They favour what `params` explain badly or find rare."""

    # Parameters.

    @abc.abstractmethod
    def params(self, **values: Any) -> Tree:
        """Parameters from their natural values."""

    @abc.abstractmethod
    def values(self, params: Tree, stored: bool = False) -> Values:
        """The natural values by name; with `stored`, in the form that loses least to rounding."""

    @abc.abstractmethod
    def num_params(self, params: Tree) -> Array:
        """The number of free parameters."""

    @abc.abstractmethod
    def take(self, params: Tree, index: Array) -> Tree:
        """The components at `index`, in that order."""

    @abc.abstractmethod
    def sample(self, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        """n draws of `(x, z)`."""

    def given(self, data: Data) -> Tree:
        """What `sample` must be given to draw the rows that `observe` returned anew."""
        return self.family.given(data.x)
