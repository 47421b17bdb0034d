"""Finite mixtures: each row comes from one of k components."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import xlogy

from jaxem.core.assign import Assign, arg_max, posterior_assignment, softmax
from jaxem.core.control import is_concrete
from jaxem.core.data import Data
from jaxem.core.family import Faults, Values, as_floats, check_names
from jaxem.core.kernel import Kernel
from jaxem.core.latent import RowwiseModel, Terms, Units
from jaxem.core.model import Statistics, Update
from jaxem.core.pytree import Params, Tree, cast, epsilon, float_type
from jaxem.core.rows import Rows, Tile, across
from jaxem.core.sampling import draw, relative
from jaxem.models.weights import WeightParams, logits_of


class MixtureParams(Params):
    mixing: Any
    components: Any

    value_names = ("weights", "components")

    @property
    def weights(self) -> Array:
        """(k,) mixing weights."""
        return self.mixing.weights


class Mixture(RowwiseModel):
    """A mixture of k components of a family, with values `weights` (k,) and `components`.

    Attributes:
        num_active: Only this many of the components take part. It is traced, so one compiled fit serves
            every smaller k.
    """

    _: dataclasses.KW_ONLY
    num_active: Any = None

    @property
    def active(self) -> Array:
        return super().active if self.num_active is None else jnp.arange(self.k) < self.num_active

    # Data.

    def observe(self, data: Data, dtype: Any) -> Data:
        if data.lengths is not None or data.gate is not None or data.labels is not None:
            raise ValueError("This mixture reads only x and weights.")
        return data.replace(x=self.family.observe(data.x, dtype))

    def row_faults(self, data: Data) -> Faults:
        return self.family.faults(data.x)

    def width(self, data: Data) -> int:
        return self.family.width(data.x, self.k)

    def check_q(self, q: Tree, rows: Rows) -> Array:
        if jnp.shape(q) != (expected := (rows.size, self.num_components)):
            raise ValueError(f"q must have shape (n, k) = {expected}, but has shape {jnp.shape(q)}.")
        return jnp.asarray(q, rows.dtype)

    # Passes.

    def log_shares(self, params: MixtureParams) -> Array:
        logits = params.mixing.logits
        return jax.nn.log_softmax(logits if self.num_active is None else jnp.where(self.active, logits, -jnp.inf))

    def joint(self, params: MixtureParams, kernel: Kernel) -> Callable[[Tile, Tree], Array]:
        """The function from a tile, and the kernel's view of it, to (k, t) log p(x, z)."""
        log_weights = self.log_shares(params)
        return lambda tile, view: kernel.log_joint(view, log_weights)

    def statistics(
        self, params: Tree, rows: Rows, about: Tree = None, assign: Assign = posterior_assignment
    ) -> Statistics:
        def fold(kernels: list[Kernel], fast: bool) -> Statistics:
            joint, anchor = self.joint(params, kernels[0]), kernels[-1]

            def visit(tile: Tile) -> tuple[Array, Tree]:
                views = [kernel.view(tile.x) for kernel in kernels]
                if tile.q is not None:
                    return jnp.zeros((), rows.dtype), anchor.sums(views[-1], _weighted_q(tile))
                q, log_prob = assign(joint(tile, views[0]), tile)
                return jnp.sum(tile.weights * log_prob), anchor.sums(views[-1], q)

            log_likelihood, sums = rows.sum(visit)
            stats = anchor.statistics(sums)
            noise = jnp.sum(stats["count"] * kernels[0].noise())
            noise += epsilon(rows.dtype) * (jnp.abs(log_likelihood) + rows.total)
            return Statistics(rows.total, log_likelihood + fast * rows.base, noise, None, stats)

        return self.with_kernels([params] if about is None else [params, about], rows, fold)

    def maximize(self, about: MixtureParams, stats: Statistics) -> Update:
        count = stats.components["count"]
        shares = count / count.sum()
        estimate = self.family.maximize(about.components, stats.components)
        return Update(
            params=self.constrain(MixtureParams(WeightParams(logits_of(shares)), estimate.params)),
            energy=-(stats.log_likelihood + self.log_prior(about)) / stats.weight,
            noise=stats.noise / stats.weight,
            shares=shares,
            floored=jnp.broadcast_to(estimate.floored, shares.shape).astype(jnp.int32),
            rough=jnp.asarray(estimate.rough),
        )

    def expected_log_joint(self, params: Tree, rows: Rows, at: Tree) -> Array:
        kernel, old = self.family.kernel(params.components), self.family.kernel(at.components)
        joint, old_joint = self.joint(params, kernel), self.joint(at, old)

        def visit(tile: Tile) -> Array:
            q = softmax(old_joint(tile, old.view(tile.x)), tile.weights)[0] if tile.q is None else _weighted_q(tile)
            return jnp.sum(q * jnp.where(q > 0, joint(tile, kernel.view(tile.x)), 0))

        return rows.sum(visit)

    def map_joint(self, params: Tree, rows: Rows, function: Callable[[Array], Tree], precise: bool = False) -> Tree:
        """`function` of each tile's (k, t) log p(x, z), for all rows.

        Unless `precise`, these may be off by a term that is the same for all components.
        """

        def run(kernels: list[Kernel], fast: bool) -> Tree:
            joint = self.joint(params, kernels[0])

            def visit(tile: Tile) -> Tree:
                base = self.log_base(tile) if fast and precise else None
                logits = joint(tile, kernels[0].view(tile.x))
                return function(logits if base is None else logits + base)

            return rows.map(visit)

        return self.with_kernels([params], rows, run, precise)

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: softmax(logits)[1], precise=True)

    def posterior(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: softmax(logits)[0])

    def predict(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, arg_max)

    def terms(self, params: MixtureParams, rows: Rows) -> Terms:
        log_weights = jnp.where(self.active, self.log_shares(params), 0)

        def fold(kernels: list[Kernel], fast: bool) -> Terms:
            def visit(tile: Tile) -> Terms:
                q, log_prob = _weighted_q(tile), kernels[0].log_prob(kernels[0].view(tile.x))
                if fast and (base := self.log_base(tile)) is not None:
                    log_prob += base
                return Terms(
                    weights=-jnp.sum(q * log_weights[:, None]),
                    components=-jnp.sum(q * jnp.where(q > 0, log_prob, jnp.nan_to_num(log_prob)), 1),
                    entropy=-jnp.sum(xlogy(q, jnp.where(q > 0, tile.q, 1))),
                    prior=jnp.zeros((), rows.dtype),
                )

            return rows.sum(visit)

        sums = self.with_kernels([params], rows, fold, precise=True)
        return jax.tree.map(lambda term: term / rows.total, sums.replace(prior=-self.log_prior(params)))

    # Starts and the search.

    def units(self, rows: Rows) -> Units:
        data = rows.data()
        return Units(data.x, data.weights)

    def blank(self, rows: Rows, key: Array) -> MixtureParams:
        data, mixing = rows.data(), WeightParams(jnp.zeros(self.k, rows.dtype))
        return self.constrain(MixtureParams(mixing, self.family.blank(data.x, data.weights, self.k, key)))

    def from_partition(self, rows: Rows, q: Array, key: Array) -> MixtureParams:
        return self.m_step(self.blank(rows, key), rows.given(q.T)).params

    def unit_logits(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: logits, precise=True).T

    def subsample(self, params: Tree, rows: Rows, size: int, key: Array) -> Rows:
        data, axis_name = rows.data(), rows.axis_name

        def mean(score: Array) -> Array:
            return across(lax.psum, jnp.tensordot(data.weights / rows.total, score, 1), axis_name)

        if params is None:
            points = jnp.nan_to_num(self.family.points(data.x).astype(rows.dtype))
            squares = jnp.square(points - mean(points))
            scores = [squares @ jnp.nan_to_num(1 / mean(squares), posinf=0)]
        else:
            rarity = 1 / (jnp.exp(self.log_shares(params)) + 1 / rows.count)

            def assess(logits: Array) -> tuple[Array, Array]:
                q, log_prob = softmax(logits)
                return jnp.sum(q * rarity[:, None], 0), log_prob

            rare, log_prob = self.map_joint(params, rows, assess, precise=True)
            scores = [rare, jnp.clip(mean(log_prob) - log_prob, 0, 1e3) ** 3]
        interest = 1 + jnp.stack([relative(score, data.weights, axis_name) for score in scores]).sum(0) / 2
        return self.prepare(draw(data, interest, size, key, axis_name), rows.dtype)

    # Parameters.

    def params(self, **values: Any) -> MixtureParams:
        """Parameters from `weights` (k,) and `components`, a dict of the family's values."""
        check_names(values, ("weights", "components"), "Mixture.params")
        weights = as_floats(values["weights"])
        if weights.shape != (self.k,):
            raise ValueError(f"weights must have shape ({self.k},), but have shape {weights.shape}.")
        if is_concrete(weights) and not (np.all(np.asarray(weights) >= 0) and 0 < np.sum(weights) < np.inf):
            raise ValueError(f"weights must be at least 0 and have a positive sum, but are {weights}.")
        mixing = WeightParams(logits_of(weights / weights.sum()))
        params = MixtureParams(mixing, self.family.params(values["components"], self.k))
        return self.constrain(cast(params, float_type(params.components)))

    def values(self, params: MixtureParams, stored: bool = False) -> Values:
        read = self.family.stored_values if stored else self.family.values
        return {"weights": params.weights, "components": read(params.components)}

    def constrain(self, params: MixtureParams) -> MixtureParams:
        return params.replace(components=self.family.constrain(params.components, self.k))

    def log_prior(self, params: MixtureParams) -> Array:
        return jnp.where(self.active, self.family.log_prior(params.components), 0).sum().astype(float_type(params))

    def num_params(self, params: MixtureParams) -> Array:
        return self.k - 1 + self.family.num_params(params.components)

    def take(self, params: MixtureParams, index: Array) -> MixtureParams:
        return MixtureParams(WeightParams(params.mixing.logits[index]), self.family.take(params.components, index))

    def squared_length(self, about: MixtureParams, change: MixtureParams, shares: Array) -> Array:
        mixing = jnp.sum(shares * change.mixing.logits**2)
        return mixing + self.family.squared_length(about.components, change.components, shares)

    def sample(self, params: MixtureParams, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        which, what = jax.random.split(key)
        z = jax.random.choice(which, self.k, (n,), p=jnp.exp(self.log_shares(params)))
        return self.family.sample(params.components, z, what, given), z


def _weighted_q(tile: Tile) -> Array:
    return jnp.where(tile.weights > 0, tile.q, 0) * tile.weights
