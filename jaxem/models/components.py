"""What mixtures and hidden Markov models share: a family of components, which may be fixed or partly idle."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.arrays import Data, num_rows
from jaxem.data.padding import Padded, Slack
from jaxem.data.resolution import FEWEST_OBSERVATIONS, grid_floor
from jaxem.data.rows import Rows
from jaxem.data.shards import lanes_apart
from jaxem.data.tiling import Tile, Use
from jaxem.iterative import checked_update
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import across, any_lane, is_concrete, when
from jaxem.numerics.design import Weighting
from jaxem.numerics.metric import Informed, Preconditioner, Scaling, scaling_of
from jaxem.numerics.pytree import Params, Tree, float_type, same_structure, subtract
from jaxem.numerics.user_code import as_value_tree
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import Estimate, Family, Kernel, Values
from jaxem.protocols.model import Coordinates, Statistics, Update

T = TypeVar("T")

_FEW_OBSERVATIONS, _FEW_CELLS = 1024, 2**17  # up to here a fast kernel saves less than its compilation costs
_COSTLY_COPY = 2**21  # numbers in x and q, from which padding them at each step of a loop outweighs a compilation


class Components(ComponentModel):
    """A family of k components, and a `mixer`: the gate or the Markov chain that says which one is at work."""

    _: dataclasses.KW_ONLY
    prior: Any = None
    fixed: Mapping[str, Any] | None = None
    num_active: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise ValueError(f"The first argument must be a family, such as jaxem.Gaussian(), not {self.family!r}.")
        self._set(k=positive_integer(self.k, "k, the number of components,"))

    @property
    def interchangeable(self) -> bool:
        per_component = any(
            jnp.shape(leaf)[:1] in [(k,) for k in (self.k, *self.capacities)] for leaf in jax.tree.leaves(self)
        )
        return self.exact and self.family.alike and not per_component

    @property
    @abc.abstractmethod
    def mixer(self) -> Any:
        """The distribution of the hidden variable, with the model's options filled in. It owns `params.mixing`."""

    @property
    def active(self) -> Array:
        """Which components are fitted. A background is not: it has nothing to start, move or collapse."""
        return jnp.arange(self.num_components) < (self.num_fitted if self.num_active is None else self.num_active)

    @property
    def can_widen(self) -> bool:
        return self.num_active is None and self.family.alike

    @property
    def exact(self) -> bool:
        return self.family.exact or self.holds("components")

    def holds(self, name: str) -> bool:
        """Whether this value is fixed, wholly or in part."""
        return name in (self.fixed or {})

    # Data.

    def read(self, data: Any) -> Data:
        if isinstance(data, Data):
            return super().read(data.replace(x=self.family.read(data.x)))
        return super().read(self.family.read(data))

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
        cells, observations = (
            sum(leaf.size for leaf in jax.tree.leaves(data.x)),
            len(jax.eval_shape(self.observations, rows).weights),
        )
        few = observations <= _FEW_OBSERVATIONS or self.sequential  # there the recursions take most of the time
        rows = rows.replace(small=few and cells * self.num_fitted <= _FEW_CELLS)
        if not self.has_base(rows):
            return rows
        return rows.replace(base=rows.sum(lambda tile: jnp.sum(tile.weights * self.log_base(tile))))  # type: ignore[operator]

    def num_observations(self, rows: Rows) -> Array:
        observations = self.observations(rows)
        return jnp.sum(observations.weights * self.family.modelled(observations.x))

    def padded(self, data: Data, slack: Slack) -> Padded:
        leaves = jax.tree.leaves(data.x)
        if slack is Slack.LOOP and sum(leaf.size for leaf in leaves) + self.k * num_rows(data) >= _COSTLY_COPY:
            return Padded(data)
        return Padded.of(data, slack)

    def cells(self, tile: Tile) -> Tree:
        """A tile's observations as the family's kernels take them."""
        return tile.x

    def with_floor(self, rows: Rows) -> Rows:
        return rows.replace(floor=lanes_apart(Components._floors)(*lax.stop_gradient((self, rows))))

    def _floors(self, rows: Rows) -> Tree:
        def floor(cells: Callable[[Tile], Array]) -> Array:
            found = grid_floor(lambda index: cells(rows.tile(index)), rows.live_tiles, rows.axis_name)
            return jnp.where(rows.effective_size >= FEWEST_OBSERVATIONS, found, 0)

        return self._each_measured(floor, rows)

    def variances(self, rows: Rows) -> Tree:
        observations = self.observations(rows)

        def variance(x: Array) -> Array:
            x = x.reshape(len(x), -1)
            weights = jnp.where(jnp.isnan(x), 0, observations.weights[:, None])

            def mean(values: Array) -> Array:
                total, weight = across(lax.psum, (jnp.nansum(weights * values, 0), weights.sum(0)), rows.axis_name)
                return jnp.nan_to_num(total / weight)

            return mean((x - mean(x)[None]) ** 2)

        return jax.tree.map(variance, self.family.measured(observations.x))

    def _each_measured(self, function: Callable[[Callable[[Tile], Array]], Array], rows: Rows) -> Tree:
        """`function` of the way to each measured part of a tile, as (d, t) cells."""

        def parts(tile: Tile) -> Tree:
            return jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), self.family.measured(self.cells(tile)))

        shapes, structure = jax.tree.flatten(jax.eval_shape(lambda: parts(rows.first)))
        ways = [lambda tile, j=j: jax.tree.leaves(parts(tile))[j] for j in range(len(shapes))]
        return jax.tree.unflatten(structure, map(function, ways))

    # The steps.

    def with_kernels(
        self, params: list[Tree], rows: Rows, use: Callable[[list[Kernel], bool], T], precise: bool = False
    ) -> T:
        """`use(kernels, fast)` with the fastest kind of kernel that is accurate for each of `params`."""

        def careful() -> T:
            return use([self.family.kernel(p.components) for p in params], False)

        if rows.small or rows.careful:
            return careful()
        offers = [self.family.fast_kernel(p.components, self.log_shares(p), precise) for p in params]
        if offers[0] is None:
            return careful()
        kernels, accurate = zip(*offers, strict=True)
        return lax.cond(any_lane(~jnp.stack(accurate).all()), careful, lambda: use(list(kernels), True))

    def update(self, params: Tree, rows: Rows, **options: Any) -> Update:
        """One step of EM; only the M-step, if `rows` hold a q. `options` are those of `statistics`."""
        if self.exact:
            return self.maximize(params, self.statistics(params, rows, **options))
        return checked_update(self, params, rows, **options)

    def can_maximize(self, params: Tree, shares: Array, count: Array, rows: Rows) -> Array:
        """A component that a few batches miss, or barely touch, would be lost for good."""
        least = 2 * self.family.min_rows(jax.eval_shape(self.observations, rows).x)
        return jnp.all((shares * count >= least) | ~self.used(params))

    def m_step(self, params: Tree, rows: Rows) -> Update:
        """The M-step for the q that `rows` hold, repeated from its own result if `params` were far off."""

        def repeat(update: Update, _: None) -> tuple[Update, None]:
            return when(update.rough, lambda last: self.update(last.params, rows), update), None

        zero, zeros = jnp.zeros((), rows.dtype), jnp.zeros(self.num_components, rows.dtype)
        first = Update(params, zero, zero, zeros, zeros.astype(jnp.int32), jnp.array(True))
        return lax.scan(repeat, first, length=self.family.most_repeats if self.exact else 24)[0]

    def maximize(self, about: Tree, stats: Statistics) -> Update:
        count, mixing = self.counts(stats)
        estimate = Estimate(about.components)
        if not self.holds("components"):
            estimate = self.family.maximize(about.components, stats.components)
            shapes = jax.tree.leaves(estimate.params), jax.tree.leaves(about.components)
            chex.assert_trees_all_equal_shapes(*shapes, custom_message="Family.maximize must keep the leaves' shapes.")
        params = about.replace(mixing=self.mixer.maximize(about.mixing, mixing), components=estimate.params)
        floored = jnp.broadcast_to(estimate.floored, self.num_fitted).astype(jnp.int32)
        return Update(
            params=self.constrain(params),
            energy=-(stats.log_likelihood + self.log_prior(about)) / stats.weight,
            rounding_error=stats.rounding_error / stats.weight,
            shares=count / count.sum(),
            floored=jnp.pad(floored, (0, self.num_components - self.num_fitted)),
            rough=jnp.asarray(estimate.rough),
        )

    def counts(self, stats: Statistics) -> tuple[Array, Tree]:
        """The weight of each component, and the statistics for the mixer's M-step."""
        return stats.components["count"], stats.mixing

    # Coordinates that are free of the data's units.

    def centred(self, rows: Rows) -> Self:
        if self.exact:
            return self
        observations = self.observations(rows)
        return self.replace(
            family=centred(self.family, observations.x, Weighting(observations.weights, rows.axis_name))
        )

    def ruler(
        self, about: Tree, rows: Rows, preconditioner: Preconditioner | None = None
    ) -> Callable[[Tree, Array], Array]:
        if self.exact:
            return functools.partial(self.squared_length, about)
        known = preconditioner
        if known is None:
            model = self.centred(rows)
            known = model.preconditioner_from(about, model.statistics(about, rows))

        def squared_length(change: Tree, shares: Array) -> Array:
            rest = subtract(change, known.informed(change))
            return known.informed_length(change) / rows.total + self.squared_length(about, rest, shares)

        return squared_length

    def coordinates(self, params: Tree, rows: Rows) -> Coordinates:
        centred, unravel = self.centred(rows), ravel_pytree(params)[1]
        stats = centred.statistics(params, rows)
        preconditioner = centred.preconditioner_from(params, stats)

        def moved(step: Array) -> Tree:
            return self.constrain(jax.tree.map(jnp.add, params, preconditioner.unwhiten(unravel(step))))

        return Coordinates(moved, jnp.any(centred.maximize(params, stats).floored > 0))

    def preconditioner_from(self, about: Tree, stats: Statistics) -> Preconditioner:
        mixer, components = self.mixer, Scaling(exact=True)
        mixing = mixer.information(about.mixing, stats.mixing) if isinstance(mixer, Informed) else Scaling(mixer.exact)
        if not self.holds("components"):
            components = self.family.map_parts(scaling_of, about.components, stats.components)
        return Preconditioner(type(about)(mixing, components))

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        mixing = self.mixer.squared_length(about.mixing, change.mixing, shares)
        return mixing + self.family.squared_length(about.components, change.components, shares[: self.k])

    # Parameters.

    def loosen(self, params: Tree) -> Tree:
        return self.constrain(type(params)(self.mixer.loosen(params.mixing), self.family.loosen(params.components)))

    def constrain(self, params: Tree) -> Tree:
        components = params.components
        if self.fixed is not None and self.holds("components"):
            components = jax.tree.map(_hold, components, self.family.params(self.fixed["components"], self.k))
        return type(params)(self.mixer.constrain(params.mixing), self.family.constrain(components, self.k))

    def values(self, params: Tree, stored: bool = False) -> Values:
        read = self.family.stored_values if stored else self.family.values
        return self.mixing_values(params) | {"components": read(params.components)}

    @abc.abstractmethod
    def mixing_values(self, params: Tree) -> Values:
        """The values of the mixer, by name."""

    def log_prior(self, params: Tree) -> Array:
        components = jnp.where(self.active[: self.k], self.family.log_prior(params.components), 0).sum()
        return components.astype(dtype := float_type(params)) + jnp.asarray(self.mixer.log_prior(params.mixing), dtype)

    def num_params(self, params: Tree) -> Array:
        active = None if self.num_active is None else self.active[: self.k]
        components = 0 if self.holds("components") else num_active_params(self.family, params.components, active)
        return jnp.asarray(self.mixer.num_params(params.mixing) + components)


def centred(family: Family, x: Tree, weighting: Weighting) -> Family:
    """The family with a `Basis` of these rows in each part that needs one."""
    return family if family.exact else family.centred(x, jax.tree.map(lambda _: weighting, x))


def checked_components(family: Family, k: int, values: Any) -> Values:
    """The values, or those of a fit's `params.components`, as arrays. Raises `ValueError` unless they are whole."""
    advice = "To hold only some values, give fixed= to the family."
    if any(map(_is_params, jax.tree.leaves(values, is_leaf=_is_params))):
        values = family.stored_values(values)
    values = as_value_tree(values)
    if is_concrete(values) and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(values)):
        raise ValueError(f"Fixed components are held whole, but these hold NaN. {advice}")
    try:
        family.params(values, k)
    except ValueError as error:
        raise ValueError(f"Fixed components are held whole, and: {error} {advice}") from error
    return values


def _hold(free: Array, held: Array) -> Array:
    if free.shape != held.shape:
        raise ValueError(f"The fixed components do not suit the data: a leaf has shape {held.shape}, not {free.shape}.")
    return held.astype(free.dtype)


def _is_params(node: Any) -> bool:
    return isinstance(node, Params)


def num_active_params(family: Family, components: Tree, active: Array | None) -> Array:
    """`family.num_params` for the `active` components: None for all, or a (k,) mask that holds the first.

    The mask may be traced, and no array can be cut to a traced length. So copies of the first component take the
    places of the others, and what a copy adds to the count is taken off again. Shared parameters then count once.
    """
    if active is None:
        return family.num_params(components)
    members: Any = getattr(family, "families", None)
    if isinstance(members, Mapping):  # a product
        return jnp.stack([num_active_params(members[name], components[name], active) for name in members]).sum()
    if members is not None:  # unlike components, which come without their k axis
        parts = jax.tree.map(lambda leaf: leaf[None], components)
        counts = [jnp.asarray(member.num_params(part), int) for member, part in zip(members, parts, strict=True)]
        return jnp.where(active, jnp.stack(counts), 0).sum()

    k, values = len(active), family.values(components)

    def count(index: Array) -> Array:
        def take(name: str, held: Array) -> Array:
            has_k_axis = held.ndim == jax.tree.leaves(values[name])[0].ndim and len(held) == k
            return held[index] if has_k_axis else held

        fixed = family.fixed and {name: take(name, held) for name, held in family.fixed.items()}
        return jnp.asarray(family.replace(fixed=fixed).num_params(family.take(components, index)), int)

    if k == 1:
        return count(jnp.zeros(1, int))
    # What one copy adds is the count for three less that for two: with one, every leaf would look shared.
    copy = count(jnp.zeros(3, int)) - count(jnp.zeros(2, int))
    return count(jnp.where(active, jnp.arange(k), 0)) - jnp.sum(~active) * copy
