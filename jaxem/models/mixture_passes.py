"""A mixture's passes over the rows."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from jaxem.core.assign import Assign, arg_max, posterior_assignment, softmax
from jaxem.core.control import when
from jaxem.core.gate import Gate
from jaxem.core.iterative import Tilewise
from jaxem.core.kernel import Kernel, is_guarded, unguarded
from jaxem.core.latent import Terms
from jaxem.core.model import Statistics
from jaxem.core.pytree import Tree, all_finite, epsilon
from jaxem.core.rows import Rows
from jaxem.core.rowwise import RowwiseModel
from jaxem.core.sampling import draw
from jaxem.core.scores import varying_like
from jaxem.core.shards import join, part
from jaxem.core.tiling import Tile
from jaxem.models import labels
from jaxem.models.interest import combine, misfit

T = TypeVar("T")

_BARRED = -1e30


class MixturePasses(RowwiseModel, Tilewise):
    """The half of `Mixture` that reads the data. The background, if there is one, is the last component."""

    _: dataclasses.KW_ONLY
    gate: Gate | None = None
    background: Any = None

    @property
    @abc.abstractmethod
    def mixer(self) -> Gate:
        """The gate, or the constant one, with the mixture's options filled in."""

    @property
    def num_components(self) -> int:
        return self.k + (self.background is not None)

    def log_shares(self, params: Tree) -> Array:
        """(k,), without the background."""
        return self.mixer.log_shares(params.mixing, self.num_components)[: self.k]

    def with_kernels(
        self, params: list[Tree], rows: Rows, use: Callable[[list[Kernel], bool], T], precise: bool = False
    ) -> T:
        if self.background is not None and self.has_base(rows):
            rows = rows.replace(few=True)  # the background does not share the term that a fast kernel leaves out
        return super().with_kernels(params, rows, use, precise)

    def _log_mixing(self, params: Tree, tile: Tile) -> Array:
        """(m, t or 1) log p(z), times the labels' factors."""
        log_weights = self.mixer.log_weights(params.mixing, tile.gate)
        return log_weights if tile.labels is None else log_weights + labels.log_factors(tile.labels, len(log_weights))

    def _log_densities(self, kernel: Kernel, tile: Tile, view: Tree) -> Array:
        """(m, t) log p(x | z)."""
        if self.background is None:
            return kernel.log_prob(view)
        return jnp.concatenate([kernel.log_prob(view), self.background.log_density(tile.x)[None]])

    def joint(self, params: Tree, kernel: Kernel) -> Callable[[Tile, Tree], Array]:
        log_weights = self.log_shares(params)

        def logits(tile: Tile, view: Tree) -> Array:
            if self.gate is None and self.background is None and tile.labels is None:
                joint = kernel.log_joint(view, log_weights)
            else:
                joint = self._log_densities(kernel, tile, view) + self._log_mixing(params, tile)
            if tile.guide is None:
                return joint
            # The background is open to all rows. The bar is finite, since a row may be impossible where it is held.
            barred = tile.guide.bars() & (np.arange(self.num_components) < self.k)[:, None]
            return jnp.where(barred, jnp.minimum(joint, _BARRED), joint)

        return logits

    def statistics(
        self, params: Tree, rows: Rows, about: Tree = None, assign: Assign = posterior_assignment
    ) -> Statistics:
        def fold(kernels: list[Kernel], fast: bool) -> Statistics:
            joint, anchor = self.joint(params, kernels[0]), kernels[-1]

            def visit(tile: Tile) -> tuple[Array, Tree, Tree]:
                views = [kernel.view(tile.x) for kernel in kernels]
                if tile.q is None:
                    q, log_prob = assign(joint(tile, views[0]), tile)
                    log_likelihood = log_prob @ tile.weights if log_prob.ndim > 1 else jnp.sum(tile.weights * log_prob)
                else:
                    q, log_likelihood = _weighted_q(tile), jnp.zeros((), rows.dtype)
                mixing = self.mixing_sums(params if about is None else about, tile, q)
                return log_likelihood, mixing, anchor.sums(views[-1], q[: self.k])

            log_likelihood, mixing, sums = rows.replace(abreast=rows.abreast and fast).sum(visit)
            stats = anchor.statistics(sums)
            noise = jnp.sum(stats["count"] * kernels[0].noise())
            noise += epsilon(rows.dtype) * (jnp.abs(log_likelihood) + rows.total)
            log_likelihood += rows.base if fast else 0
            return Statistics(rows.total, log_likelihood, noise, mixing, self.family.with_floor(stats, rows.floor))

        return self.with_kernels([params] if about is None else [params, about], rows, fold)

    def mixing_sums(self, about: Tree, tile: Tile, q: Array) -> Tree:
        """A tile's `Statistics.mixing`; None where the family's counts are enough."""
        if self.gate is None and self.background is None:
            return None
        return self.mixer.sums(about.mixing, tile.gate, q) | {"count": q.sum(1)}

    def expected_log_joint(self, params: Tree, rows: Rows, at: Tree, assign: Assign = posterior_assignment) -> Array:
        kernel, term = self.family.kernel(params.components), self._term(at, assign)
        return rows.sum(lambda tile: term((params, kernel), tile, False))

    def value_and_gradient(self, params: Tree, rows: Rows, at: Tree, **options: Any) -> tuple[Array, Tree]:
        term = self._term(at, **options)

        def fold(kernels: list[Kernel], fast: bool) -> tuple[Array, Tree]:
            def with_kernel(params: Tree) -> tuple[list[Any], list[Any]]:
                """The leaves of the parameters and their kernel: the floats, and the others."""
                offer = self.family.fast_kernel(params.components, self.log_shares(params), True) if fast else None
                leaves = jax.tree.leaves((params, offer[0] if offer else self.family.kernel(params.components)))
                return part(leaves, lambda leaf: jnp.issubdtype(jnp.result_type(leaf), jnp.floating))

            # The kernel is made and differentiated once, not for each tile.
            floats, pull_back, others = jax.vjp(with_kernel, params, has_aux=True)

            def total(kernel: Kernel) -> tuple[Array, list[Any]]:
                @jax.value_and_grad
                def visit(floats: list[Any], tile: Tile) -> Array:
                    return term(
                        jax.tree.unflatten(jax.tree.structure((params, kernel)), join(floats, others)), tile, fast
                    )

                return rows.sum(lambda tile: visit(varying_like(floats, tile.weights), tile))

            both = total(unguarded(kernels[0]))
            if any(map(is_guarded, jax.tree.leaves(kernels[0], is_leaf=is_guarded))):
                both = when(jnp.isfinite(both[0]) & ~all_finite(both[1]), lambda _: total(kernels[0]), both)
            return both[0], pull_back(both[1])[0]

        return self.with_kernels([params], rows, fold, precise=True)

    def _term(self, at: Tree, assign: Assign = posterior_assignment) -> Callable[..., Array]:
        """From parameters with their kernel, a tile's part of `expected_log_joint`, or of the log-likelihood."""
        old = None if at is None else self.family.kernel(at.components)

        def term(model: tuple[Tree, Kernel], tile: Tile, fast: bool) -> Array:
            # Labels would only add a constant, which is infinite if a given q goes against them.
            tile = tile if tile.q is None else tile.replace(labels=None)
            logits = self.joint(*model)(tile, model[1].view(tile.x))
            if fast and (base := self.log_base(tile)) is not None:
                logits += base[None]
            if old is None:
                return jnp.sum(tile.weights * softmax(logits)[1])
            q = assign(self.joint(at, old)(tile, old.view(tile.x)), tile)[0] if tile.q is None else _weighted_q(tile)
            return jnp.sum(q * jnp.where(q > 0, logits, 0))

        return term

    def map_joint(self, params: Tree, rows: Rows, function: Callable[[Array], Tree], precise: bool = False) -> Tree:
        """`function` of each tile's (k, t) log p(x, z), for all rows.

        Unless `precise`, these may be off by a term that is the same for all components.
        """
        relative = not precise and self.background is None
        return self._over_joint(params, rows, Rows.map, lambda logits, _: function(logits), precise, relative)

    def log_likelihood(self, params: Tree, rows: Rows) -> Array:
        def total(logits: Array, tile: Tile) -> Array:
            return jnp.sum(tile.weights * softmax(logits)[1])

        return self._over_joint(params, rows.replace(abreast=False), Rows.sum, total, precise=True)

    def _over_joint(
        self,
        params: Tree,
        rows: Rows,
        over: Callable[..., Any],
        function: Callable[[Array, Tile], Any],
        precise: bool,
        relative: bool = False,
    ) -> Tree:
        """With `relative`, only the differences between the components' logits count."""

        def run(kernels: list[Kernel], fast: bool) -> Tree:
            joint = self.joint(params, kernels[0])

            def visit(tile: Tile) -> Tree:
                base = self.log_base(tile) if fast and precise else None
                x = self.family.for_posterior(params.components, tile.x) if relative else tile.x
                logits = joint(tile, kernels[0].view(x))
                return function(logits if base is None else logits + base, tile)

            return over(rows, visit)

        return self.with_kernels([params], rows, run, precise)

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: softmax(logits)[1], precise=True)

    def posterior(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: softmax(logits)[0])

    def predict(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, arg_max)

    def unit_logits(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: logits, precise=True).T

    def terms(self, params: Tree, rows: Rows) -> Terms:
        def fold(kernels: list[Kernel], fast: bool) -> Terms:
            def visit(tile: Tile) -> Terms:
                q, log_prob = _weighted_q(tile), self._log_densities(kernels[0], tile, kernels[0].view(tile.x))
                if fast and (base := self.log_base(tile)) is not None:
                    log_prob += base
                return Terms(
                    weights=-_expect(q, self._log_mixing(params, tile)).sum(),
                    components=-_expect(q, log_prob),
                    entropy=-jnp.sum(xlogy(q, jnp.where(q > 0, tile.q, 1))),
                    prior=jnp.zeros((), rows.dtype),
                )

            return rows.sum(visit)

        sums = self.with_kernels([params], rows, fold, precise=True)
        return jax.tree.map(lambda term: term / rows.total, sums.replace(prior=-self.log_prior(params)))

    def subsample(self, params: Tree, rows: Rows, size: int, key: Array) -> Rows:
        units, axis_name = self.units(rows), rows.axis_name
        rarity = 1 / (jnp.exp(self.mixer.log_shares(params.mixing, self.num_components)) + 1 / rows.count)

        def assess(logits: Array, _: Tile) -> tuple[Array, Array]:
            q, log_prob = softmax(logits)
            return jnp.sum(q * rarity[:, None], 0), log_prob

        rare, log_prob = self._over_joint(params, rows, Rows.map, assess, precise=self.has_base(rows))
        scores = [rare, misfit(log_prob, units, axis_name)]
        return self.prepare(draw(rows.data(), combine(scores, units, axis_name), size, key, axis_name), rows.dtype)


def _weighted_q(tile: Tile) -> Array:
    return jnp.where(tile.weights[None] > 0, tile.q, 0) * tile.weights[None]


def _expect(q: Array, log_prob: Array) -> Array:
    """(m,) Σ q log p, with 0 · log 0 = 0 in the value and in the gradient."""
    return jnp.sum(q * jnp.where((q > 0) | jnp.isfinite(log_prob), log_prob, 0), 1)
