"""What the search needs of a variational model. Above all, merges.

Coordinate ascent empties a needless component only slowly, and never if it holds half of a large cluster. A merge
does so in one move, and the bound says whether that pays (Hughes and Sudderth, 2013).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.rows import Rows
from jaxem.data.tiling import chop, tile_size
from jaxem.models.hmm.starts import ChainStarts
from jaxem.models.mixture import MixtureStarts
from jaxem.numerics.pytree import Tree, nodes_where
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
        logits = self.assess(params, rows.replace(small=True))[1]
        (q, log_prob), weights = softmax(logits), observations.weights

        # The careful kernel holds each cell once for each component.
        cells = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(observations.x))
        count = math.ceil(len(weights) / tile_size(k * (cells + 1)))
        size = math.ceil(len(weights) / count)
        x, both = jax.tree.map(
            lambda leaf: jnp.moveaxis(chop(leaf, 0, count, size), 1, -1),
            (observations.x, ((q + q[partner]) * weights).T),
        )
        kernel = family.kernel(old)

        def visit(tile: tuple[Tree, Array]) -> tuple[Array, Tree]:
            view = kernel.view(tile[0])
            return kernel.log_prob(view), kernel.sums(view, tile[1])

        before, sums = lax.map(visit, (x, both))
        stats = family.with_floor(kernel.statistics(jax.tree.map(lambda part: part.sum(0), sums)), rows.floor)
        united = _own_parts(family.maximize(old, stats).params, old, k)
        kernel = family.kernel(united)
        after = lax.map(lambda tile: kernel.log_prob(kernel.view(tile)), x)
        before, after = (jnp.moveaxis(part, 0, 1).reshape(k, -1)[:, : len(weights)] for part in (before, after))

        # Each row's density after the trial, over that before it. Subtracting from 1 would round the others away.
        others = ~jnp.eye(k, dtype=bool)
        log_weights = logits - before
        odds = jnp.exp(jnp.minimum(after + jnp.logaddexp(log_weights, log_weights[partner]) - log_prob, 60))
        ratios = jnp.stack([(others & others[partner]).astype(q.dtype) @ q + odds, others.astype(q.dtype) @ q])
        loss = -jnp.log(jnp.maximum(ratios, 1e-30)) @ weights

        # The weight of a component costs about log n nats, in addition to the divergence of its own parameters.
        costs = -lax.map(family.log_prior, jax.tree.map(lambda *all: jnp.stack(all), old, united, _emptied(old, k)))
        freed = costs[0] - costs[2] + jnp.log(rows.effective_size)
        return Merges(united, loss, jnp.stack([costs[0] - costs[1] + freed[partner], freed]))

    def merged(self, params: Tree, merges: Merges, partner: Array, unites: Array, leaves: Array) -> Tree:
        k, index = self.model.k, jnp.arange(self.model.k)
        joins = unites[:, None] & (partner[:, None] == index)
        gone = leaves | joins.any(0)
        components = where_live(~unites, params.components, merges.components)
        components = where_live(~gone, components, _emptied(params.components, k))
        destinations = (jnp.diag(~gone) | joins).astype(merges.loss.dtype)
        mixing = self.model.mixer.moved(params.mixing, destinations)
        return self.ordered(params.replace(mixing=mixing, components=components))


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
