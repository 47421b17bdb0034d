"""The work on one tile of sequences: emissions by the family's kernels, then a recursion, then sums."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from jaxem.data.tiling import Tile, tile_size
from jaxem.models.components import Components
from jaxem.models.hmm.chain import stack
from jaxem.models.hmm.layout import Layout
from jaxem.models.hmm.recursions import IMPOSSIBLE, Smoothed, Trellis, look_back, smooth, smooth_in_logs, viterbi
from jaxem.models.hmm.sequences import Sequences
from jaxem.models.labels import log_factors
from jaxem.numerics.pytree import Node, Stats, Tree
from jaxem.protocols.components import Terms
from jaxem.protocols.family import Kernel

_SHORT = 512  # on few sequences this short, compiling the scaled recursion would cost more than it saves
_BAR = 20.0  # nats


class Paths(Node):
    """A Markov distribution over each sequence's states. Past the end of a sequence its entries do not count.

    Attributes:
        marginals: (n, t, k) q(z_t).
        pairs: (n, t − 1, k, k) q(z_t, z_t+1).
    """

    marginals: Any
    pairs: Any


class Pass:
    """A tile of `rows`, laid out for the recursions.

    Attributes:
        real: (blocks, t) which steps are not padding.
        weights: (blocks, t).
    """

    def __init__(self, model: Components, rows: Sequences, tile: Tile) -> None:
        self.model, self.rows, self.tile = model, rows, tile
        n, length = len(tile.weights), rows.length
        self.scaled = not ((rows.small or rows.careful) and length <= _SHORT)
        width = model.family.width(jax.tree.map(lambda leaf: leaf[..., 0], tile.x), model.k)
        self.layout = layout = Layout.of(n, length, tile_size(width), self.scaled)
        self.x, self.labels = jax.tree.map(layout.split, (tile.x, tile.labels))
        lengths, weights = layout.spread(tile.lengths), layout.spread(tile.weights)
        self.real = layout.time < lengths
        self.weights = jnp.where(self.real, weights, 0)
        self.onward = jnp.where(layout.time + 1 < lengths, weights, 0)
        self.guide = None
        if (guide := tile.guide) is not None:
            self.guide = layout.split(guide.owner), layout.split(guide.held)
            self.weights *= 1 if guide.weights is None else layout.split(guide.weights)

    def emissions(self, params: Tree, precise: bool, relative: bool = False) -> tuple[Array, Array]:
        """(blocks, k, t) log p(x_t | z_t) less its (blocks, t) largest value, and that. Both are 0 in padding.

        Unless `precise`, a fast kernel leaves out the family's `log_base`. With `relative`, only the differences
        between the states count.
        """

        def run(kernels: list[Kernel], fast: bool) -> tuple[Array, Array]:
            def visit(block: Tree) -> tuple[Array, Array]:
                x, labels, real, guide = block
                x = self.model.family.for_posterior(params.components, x) if relative else x
                logits = self._guided(self._log_densities(kernels[0], x, labels, fast and precise), guide)
                peak = lax.stop_gradient(logits.max(0))
                logits = jnp.maximum(logits - jnp.where(jnp.isneginf(peak), 0, peak), IMPOSSIBLE)
                return jnp.where(real, logits, 0), jnp.where(real, peak, 0)

            return self._map(visit, (self.x, self.labels, self.real, self.guide))

        return self.model.with_kernels([params], self.rows, run, precise)

    def smooth(
        self, params: Tree, chain: Array, precise: bool = False, relative: bool = False
    ) -> tuple[Smoothed, Array]:
        """Forward-backward for a table of log probabilities, and each sequence's log-likelihood."""
        emission, peak = self.emissions(params, precise, relative)
        recursion = smooth if self.scaled else smooth_in_logs
        if self.model.mixer.stochastic:
            smoothed = recursion(Trellis(chain[0], chain[1:], emission, self.onward), self.layout)
        else:
            # The recursions run on through the padding, so what a row lacks is charged to the steps that move on.
            lack = jax.nn.logsumexp(chain[1:], 1, keepdims=True)
            charge = jnp.where(self.layout.time[:, None] + 1 < self.layout.spread(self.tile.lengths), lack, 0)
            smoothed = recursion(Trellis(chain[0], chain[1:] - lack, emission + charge, self.onward), self.layout)
            smoothed = smoothed.replace(filtered=smoothed.filtered - charge)
        evidence = jnp.where(smoothed.evidence > IMPOSSIBLE / 2, smoothed.evidence + peak, -jnp.inf)
        return smoothed, self.layout.total(jnp.where(self.real, evidence, 0))

    def log_densities(self, params: Tree) -> Array:
        """(length, k, sequences) log p(x_t | z_t)."""
        logits, peak = self.emissions(params, precise=True)
        return self.layout.join(logits + peak[:, None])

    def filtered(self, params: Tree, chain: Array) -> Array:
        """(length, k, sequences) log p(z_t | x up to t)."""
        trellis = Trellis(chain[0], chain[1:], self.emissions(params, False, True)[0], self.onward)
        return jax.nn.log_softmax(self.layout.join(smooth_in_logs(trellis, self.layout).filtered), 1)

    def viterbi(self, params: Tree, chain: Array) -> Array:
        trellis = Trellis(chain[0], chain[1:], self.emissions(params, False, True)[0], self.onward)
        return viterbi(trellis, self.layout, self.tile.lengths)

    def posterior(self, params: Tree, chain: Array) -> Paths:
        smoothed = self.smooth(params, chain, relative=True)[0]
        marginals = self.layout.join(jnp.where(self.real[:, None], smoothed.marginals, 0))
        back = look_back(self.layout.join(smoothed.filtered)[:-1].swapaxes(0, 1), chain[1:])[0]
        return Paths(marginals, jnp.moveaxis(back, 2, 0) * marginals[1:, None])

    def expect(self, params: Tree, chain: Array) -> tuple[Array, Array, Array]:
        """The (blocks, k, t) marginals, the table of weighted counts, and the weighted log-likelihood.

        They are those of the tile's q, if it has one, and else of the posterior.
        """
        weights = self.tile.weights
        if self.tile.q is None:
            smoothed, log_prob = self.smooth(params, chain)
            first = jnp.sum(smoothed.marginals[0, :, : len(weights)] * weights, -1)
            return smoothed.marginals, stack(first, smoothed.moves), jnp.sum(weights * log_prob)
        q = self._given()
        counts = stack(jnp.sum(q.marginals[0] * weights, -1), jnp.sum(q.pairs * weights, (0, -1)))
        return self.layout.split(q.marginals), counts, jnp.zeros_like(weights, shape=())

    def statistics(self, about: Tree, marginals: Array) -> Stats:
        """The family's statistics."""

        def run(kernels: list[Kernel], fast: bool) -> Stats:
            kernel = kernels[0]
            return kernel.statistics(self._sum(lambda x, _, q: kernel.sums(kernel.view(x), q), marginals))

        return self.model.with_kernels([about], self.rows, run)

    def expected_emissions(self, params: Tree, marginals: Array) -> Array:
        """(k,) weighted totals of q · log p(x_t | z_t)."""
        kernel = self.model.family.kernel(params.components)

        def visit(x: Tree, labels: Array | None, q: Array) -> Array:
            logits = self._log_densities(kernel, x, labels, False)
            return jnp.sum(q * jnp.where(q > 0, logits, jnp.where(jnp.isfinite(logits), logits, 0)), 1)

        return self._sum(visit, marginals)

    def terms(self, params: Tree, chain: Array) -> Terms:
        """Weighted totals of the parts of F. The entropy is H(z_0) + Σ H(z_t+1 | z_t)."""
        marginals, counts, _ = self.expect(params, chain)
        q, weights = self._given(), self.tile.weights
        leaving = q.pairs.sum(2, keepdims=True)
        conditional = jnp.where(q.pairs > 0, q.pairs / jnp.where(leaving > 0, leaving, 1), 1)
        first = xlogy(q.marginals[0], jnp.where(q.marginals[0] > 0, q.marginals[0], 1))
        entropy = -jnp.sum(weights * (first.sum(0) + xlogy(q.pairs, conditional).sum((0, 1, 2))))
        components = -self.expected_emissions(params, marginals)
        return Terms(-expected_chain(counts, chain), components, entropy, jnp.zeros_like(entropy))

    def _given(self) -> Paths:
        """The tile's q, with zeros wherever it does not count."""
        q, tile = self.tile.q, self.tile
        counts = (jnp.arange(self.layout.length)[:, None] < tile.lengths) & (tile.weights > 0)
        pairs = jnp.where(counts[1:, None, None], q.pairs, 0)
        return Paths(jnp.where(counts[:, None], q.marginals, 0), pairs)

    def _log_densities(self, kernel: Kernel, x: Tree, labels: Array | None, with_base: bool) -> Array:
        """(k, t) for one block."""
        logits = kernel.log_prob(kernel.view(x))
        if with_base and (base := self.model.family.log_base(x)) is not None:
            logits += base
        if labels is not None:
            logits += log_factors(labels, self.model.k)
        return jnp.where(self.model.active[:, None], logits, -jnp.inf)

    def _guided(self, logits: Array, guide: tuple[Array, Array] | None) -> Array:
        """The barred states are made unlikely, but not impossible: a fixed chain may not allow the partition."""
        if guide is None:
            return logits
        barred = self.tile.guide.replace(owner=guide[0], held=guide[1]).bars()
        best = jnp.max(jnp.where(barred, -jnp.inf, logits), 0, keepdims=True)
        return jnp.where(barred & jnp.isfinite(best), jnp.minimum(logits, best - _BAR), logits)

    def _map(self, function: Any, blocks: Tree) -> Tree:
        return lax.map(jax.checkpoint(function, prevent_cse=False), blocks)

    def _sum(self, function: Any, marginals: Array) -> Tree:
        """The sum over blocks of `function(x, labels, weighted marginals)`."""

        def visit(block: Tree) -> Tree:
            x, labels, marginals, weights = block
            return function(x, labels, marginals * weights)

        parts = self._map(visit, (self.x, self.labels, marginals, self.weights))
        return jax.tree.map(lambda part: part.sum(0), parts)


def expected_chain(counts: Array, chain: Array) -> Array:
    """Σ counts · log probabilities, which is −∞ if something impossible was counted."""
    return jnp.sum(jnp.where(chain > IMPOSSIBLE / 2, counts * chain, jnp.where(counts > 0, -jnp.inf, 0)))
