"""What the search needs of a variational model. Above all, merges.

Coordinate ascent empties a needless component only slowly, and never if it holds half of a large cluster. A merge
does so in one move, and the bound says whether that pays (Hughes and Sudderth, 2013).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.rows import Rows
from jaxem.data.tiling import chop, rows_last, tile_size
from jaxem.models.hmm.starts import ChainStarts
from jaxem.models.mixture import MixtureStarts
from jaxem.numerics.control import when
from jaxem.numerics.pytree import Tree, nodes_where, zeros_like
from jaxem.numerics.simplex import softmax
from jaxem.protocols.starts import Merges, Starts
from jaxem.variational.conjugate import is_posterior
from jaxem.variational.mixers import StickWeights
from jaxem.variational.normal import where_live


class PruningStarts(Starts):
    def merges(self, params: Tree, rows: Rows, partner: Array) -> Merges:
        """Each trial fits one component to the rows of both, and is scored as if it were the only change."""
        model, family, old = self.model, self.model.family, params.components
        observations, k = model.observations(rows), model.k
        logits = self.assess(params, rows.replace(small=True))[1].T
        # The careful kernel holds each cell once for each component.
        cells = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(observations.x))
        total = _sum_over_tiles((observations.weights, observations.x, logits), tile_size(k * (cells + 1)))
        kernel, others = family.kernel(old), ~jnp.eye(k, dtype=bool)

        def sums(weights: Array, x: Tree, logits: Array) -> Tree:
            q = softmax(logits, weights)[0]
            return kernel.sums(kernel.view(x), q + q[partner])

        stats = family.with_floor(kernel.statistics(total(sums)), rows.floor)
        united = _own_parts(family.maximize(old, stats).params, old, k)
        trial = family.kernel(united)

        def loss(weights: Array, x: Tree, logits: Array) -> Array:
            """From each row's density after a trial over that before it. 1 − q would round the others' part away."""
            q, log_prob = softmax(logits)
            log_weights, after = logits - kernel.log_prob(kernel.view(x)), trial.log_prob(trial.view(x)) - log_prob
            odds = sum(jnp.exp(jnp.minimum(after + part, 60)) for part in (log_weights, log_weights[partner]))
            ratios = jnp.stack([(others & others[partner]).astype(q.dtype) @ q + odds, others.astype(q.dtype) @ q])
            return -jnp.where(weights > 0, jnp.log(jnp.maximum(ratios, 1e-30)), 0) @ weights

        # The weight of a component costs about log n nats, in addition to the divergence of its own parameters.
        costs = -lax.map(family.log_prior, jax.tree.map(lambda *each: jnp.stack(each), old, united, _emptied(old, k)))
        freed = costs[0] - costs[2] + jnp.log(rows.effective_size)
        return Merges(united, total(loss), jnp.stack([costs[0] - costs[1] + freed[partner], freed]))

    def merged(self, params: Tree, merges: Merges, partner: Array, unites: Array, leaves: Array) -> Tree:
        k, index = self.model.k, jnp.arange(self.model.k)
        joins = unites[:, None] & (partner[:, None] == index)
        gone = leaves | joins.any(0)
        components = where_live(~unites, params.components, merges.components)
        components = where_live(~gone, components, _emptied(params.components, k))
        destinations = (jnp.diag(~gone) | joins).astype(merges.loss.dtype)
        mixing = self.model.mixer.moved(params.mixing, destinations)
        return self.ordered(params.replace(mixing=mixing, components=components))


def _sum_over_tiles(arrays: tuple[Tree, ...], most: int) -> Callable[[Callable[..., Tree]], Tree]:
    """The way to sum a function of tiles of the arrays, of which the first holds weights. Padding is skipped."""
    count = math.ceil(len(arrays[0]) / most)
    tiles = jax.tree.map(lambda leaf: chop(leaf, 0, count, math.ceil(len(leaf) / count)), arrays)

    def total(function: Callable[..., Tree]) -> Tree:
        def visit(tile: Tree) -> Tree:
            return function(*jax.tree.map(rows_last, tile))

        def add(sums: Tree, tile: Tree) -> tuple[Tree, None]:
            return when(tile[0].any(), lambda sums: jax.tree.map(jnp.add, sums, visit(tile)), sums), None

        nothing = zeros_like(jax.eval_shape(visit, jax.tree.map(lambda leaf: leaf[0], tiles)))
        return lax.scan(add, nothing, tiles)[0]

    return total


def _own_parts(new: Tree, old: Tree, k: int) -> Tree:
    """The new components, with what they share kept from the old ones."""
    return jax.tree.map(lambda own, kept: own if len(own) == k else kept, new, old)


def _emptied(components: Tree, k: int) -> Tree:
    """Components that hold no rows."""
    priors = jax.tree.map(lambda q: q.prior.replace(prior=q.prior), components, is_leaf=is_posterior)
    return _own_parts(priors, components, k)


class VariationalMixtureStarts(PruningStarts, MixtureStarts):
    def after_guide(self, params: Tree, rows: Rows, key: Array) -> Tree:
        return params if rows.tiles.labels is not None else self.ordered(params)

    def ordered(self, params: Tree) -> Tree:
        """Stick-breaking weights have the highest bound with the largest component first."""
        model = self.model
        if not isinstance(model.mixer, StickWeights):
            return params
        priors = jax.tree.leaves([q.prior for q in nodes_where(is_posterior, params.components)])
        alike = jnp.stack([jnp.all(leaf == leaf[:1]) for leaf in priors]).all()
        order = jnp.argsort(-model.mixer.counts(params.mixing), stable=True)
        return model.take(params, jnp.where(alike, order, jnp.arange(model.k)))


class VariationalChainStarts(PruningStarts, ChainStarts):
    def before_guide(self, params: Tree) -> Tree:
        return self.model.sharpened(super().before_guide(params))

    def after_guide(self, params: Tree, rows: Rows, key: Array) -> Tree:
        return self.model.sharpened(super().after_guide(params, rows, key))

    def subsample(self, params: Tree, rows: Any, size: int, key: Array) -> Any:
        """The prior keeps every move possible already, and pseudo-counts would keep unused states alive."""
        return super().subsample(params, rows, size, key).replace(pseudo_count=None)
