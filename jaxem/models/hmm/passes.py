"""The work on one tile of sequences: emissions by the family's kernels, then a recursion, then sums."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from jaxem.data.devices import device
from jaxem.data.tiling import Tile, tile_size
from jaxem.models.hmm import recursions
from jaxem.models.hmm.chunks import map_blocks
from jaxem.models.hmm.layout import Layout, is_shared, lanes_for_logs
from jaxem.models.hmm.packing import Steps
from jaxem.models.hmm.recursions import IMPOSSIBLE, Smoothed, Trellis
from jaxem.models.hmm.sequences import Sequences
from jaxem.models.labels import log_factors
from jaxem.numerics.pytree import Node, Stats, Tree
from jaxem.protocols.components import Terms
from jaxem.protocols.family import Kernel

# Steps in a sequence and in all, up to which compiling both forms of forward-backward would cost more than it saves.
_SHORT, _FEW = 512, 4096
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
    """A tile of `rows`, laid out for the recursions. `in_logs` lays it out for those that work in logarithms.

    Attributes:
        real: (blocks, t) which steps are not padding.
        begins, weights: (blocks, t) as in a `Trellis`.
        observed: What the emissions depend on: x, the labels, and the guide's owners and held steps.
    """

    def __init__(self, model: Any, rows: Sequences, tile: Tile, in_logs: bool = False) -> None:
        self.model, self.rows, self.tile = model, rows, tile
        short = rows.length <= _SHORT and (rows.careful or (rows.small and rows.size * rows.length <= _FEW))
        self.scaled = not in_logs and (rows.connected or not short)
        lanes = 1 if short else device().sequence_lanes if self.scaled else lanes_for_logs(model.k)
        step = jax.tree.map(lambda leaf: leaf[..., 0], (tile.x, tile.gate))
        width, steps_in_all = model.step_width(*step), len(tile.weights) * rows.length
        # A loop over blocks costs more than it saves while all the steps fit in the cache.
        block = steps_in_all if steps_in_all * width <= 2 * device().piece and device().narrow else tile_size(width)
        self.layout = layout = Layout.of(len(tile.weights), rows.length, block, lanes)

        weights = layout.spread(tile.weights)
        if isinstance(steps := tile.lengths, Steps):
            weights *= layout.split(steps.weights, 0)
            self.real = layout.split(steps.remaining > 0, False)
            self.begins = layout.split(steps.position == 0, True) | (layout.time == 0)
        else:
            self.real = layout.time < layout.spread(tile.lengths)
            self.begins = (layout.time == 0) | ~self.real
        self.weights = jnp.where(self.real, weights, 0)
        guide = None if tile.guide is None else (tile.guide.owner, tile.guide.held)
        self.observed, self.inputs = jax.tree.map(layout.split, ((tile.x, tile.labels, guide), tile.gate))

    # The factors of p(x, z).

    def table(self, params: Tree) -> Array:
        """The chain's log probabilities, as in a `Trellis`."""
        if self.inputs is None:
            return self.model.log_table(params, self.rows)[..., None]
        return map_blocks(lambda inputs: self.model.log_table(params, self.rows, inputs), self.inputs)

    def _log_joint(self, params: Tree, kernel: Kernel, observed: Tree, with_base: bool = False) -> Array:
        """(k m, t) for one block: log p(x_t, component | z_t), for the m components of each state."""
        model, (x, labels, guide) = self.model, observed
        logits = kernel.log_prob(kernel.view(x))
        if model.m > 1:
            logits += model.family.log_weights(params.components).reshape(-1, 1)
        if with_base and (base := model.family.log_base(x)) is not None:
            logits += base
        if labels is not None:
            logits += jnp.repeat(log_factors(labels, model.k), model.m, 0)
        if model.num_active is not None:
            logits = jnp.where(model.active[:, None], logits, -jnp.inf)
        if guide is None:
            return logits
        # The barred components are made unlikely, but not impossible: a fixed chain may not allow the partition.
        barred = self.tile.guide.replace(owner=guide[0], held=guide[1]).bars()
        best = jnp.max(jnp.where(barred, -jnp.inf, logits), 0, keepdims=True)
        return jnp.where(barred & jnp.isfinite(best), jnp.minimum(logits, best - _BAR), logits)

    def _by_state(self, joint: Array) -> tuple[Array, Array]:
        """(k, t) log p(x_t | z_t), and (k, m, t) the posterior of the components within each state."""
        joint = joint.reshape(self.model.k, self.model.m, -1)
        if self.model.m == 1:
            return joint[:, 0], jnp.ones_like(joint)
        joint = jnp.maximum(joint, IMPOSSIBLE)
        peak = lax.stop_gradient(joint.max(1))
        odds = jnp.exp(joint - peak[:, None])
        total = odds.sum(1)
        return jnp.where(peak > IMPOSSIBLE, peak + jnp.log(total), -jnp.inf), odds * (1 / total)[:, None]

    def _over_joint(
        self, params: Tree, function: Callable[[Array, Array], Tree], precise: bool, relative: bool
    ) -> Tree:
        """`function` of each block's `_log_joint` and real steps.

        Unless `precise`, a fast kernel leaves out the family's `log_base`. With `relative`, only the differences
        between the states count.
        """

        def run(kernels: list[Kernel], fast: bool) -> Tree:
            def visit(observed: Tree, real: Array) -> Tree:
                x = self.model.family.for_posterior(params.components, observed[0]) if relative else observed[0]
                return function(self._log_joint(params, kernels[0], (x, *observed[1:]), fast and precise), real)

            return map_blocks(visit, self.observed, self.real)

        return self.model.with_kernels([params], self.rows, run, precise)

    def log_joint(self, params: Tree) -> Array:
        """(length, k m, sequences) log p(x_t, component | z_t)."""
        return self.layout.join(self._over_joint(params, lambda joint, _: joint, True, False))

    def trellis(self, params: Tree, precise: bool = False, relative: bool = False) -> tuple[Trellis, Array]:
        """The factors, and the (blocks, t) logs that were taken off the emissions."""

        def emission(joint: Array, real: Array) -> tuple[Array, Array]:
            logits = self._by_state(joint)[0]
            peak = lax.stop_gradient(recursions.largest(logits))
            logits = jnp.maximum(logits - jnp.where(jnp.isneginf(peak), 0, peak), IMPOSSIBLE)
            return jnp.where(real, logits, 0), peak

        logits, peak = self._over_joint(params, emission, precise, relative)
        # A window's first step says nothing of `initial`, if it was not drawn from that.
        weights = jnp.where(self.begins, 0, self.weights) if self.rows.any_first else self.weights
        return Trellis(self.table(params), logits, self.begins, weights), peak

    # The recursions.

    def smooth(self, params: Tree, precise: bool = False, relative: bool = False) -> Smoothed:
        """Forward-backward. Its `evidence` is whole, and 0 in padding."""
        trellis, peak = self.trellis(params, precise, relative)
        if self.scaled:
            smoothed = recursions.smooth(trellis, self.layout, not self.rows.connected)
        else:
            smoothed = recursions.smooth_in_logs(trellis, self.layout)
        evidence = jnp.where(smoothed.evidence > IMPOSSIBLE / 2, smoothed.evidence + peak, -jnp.inf)
        return smoothed.replace(evidence=jnp.where(self.real, evidence, 0))

    def log_likelihood(self, smoothed: Smoothed) -> Array:
        """The weighted total."""
        return self.layout.total(self.weights * smoothed.evidence).sum()

    def filtered(self, params: Tree) -> Array:
        """(length, k, sequences) log p(z_t | x up to t), and −∞ in padding."""
        log_probs = recursions.filter_in_logs(self.trellis(params, relative=True)[0], self.layout)
        return self.layout.join(jnp.where(self.real[:, None], log_probs, -jnp.inf))

    def log_posterior(self, params: Tree) -> Array:
        """(length, k, sequences) log p(z_t | x). It is −∞ in padding and for impossible states."""
        log_probs = recursions.log_marginals(self.trellis(params, relative=True)[0], self.layout)
        return self.layout.join(jnp.where(self.real[:, None] & ~(log_probs < IMPOSSIBLE / 2), log_probs, -jnp.inf))

    def viterbi(self, params: Tree) -> Array:
        """(length, sequences) the most probable paths, and −1 in padding."""
        path = recursions.viterbi(self.trellis(params, relative=True)[0], self.layout)
        return self.layout.join(jnp.where(self.real, path, -1))

    def posterior(self, params: Tree) -> Paths:
        def pairs(before: Array, table: Array, marginals: Array, begins: Array) -> Array:
            return jnp.where(begins, 0, recursions.look_back(before, table)[0] * marginals)

        smoothed, join = self.smooth(params, relative=True), self.layout.join
        both = map_blocks(pairs, smoothed.before, self.table(params), smoothed.marginals, self.begins)
        return Paths(join(jnp.where(self.real[:, None], smoothed.marginals, 0)), join(both)[1:])

    def expect(self, params: Tree) -> tuple[Array, Array, Array]:
        """The (blocks, k, t) marginals, the weighted counts of the table's entries, and the weighted log-likelihood.

        They are those of the tile's q, if it has one, and else of the posterior.
        """
        if self.tile.q is None:
            smoothed = self.smooth(params)
            return smoothed.marginals, smoothed.counts, self.log_likelihood(smoothed)
        marginals, counts = self._given()
        counts = counts.sum(-1, keepdims=True).sum(0) if self.inputs is None else counts
        return marginals, counts, jnp.zeros_like(self.weights, shape=())

    def _given(self) -> tuple[Array, Array]:
        """The marginals and each step's counts, from the tile's q. They are 0 wherever it does not count."""
        q, counted = self.tile.q, (self.weights > 0)[:, None]
        marginals = jnp.where(counted, self.layout.split(q.marginals, 0), 0)
        pairs = jnp.where(counted[:, None], self.layout.split(jnp.pad(q.pairs, [(1, 0)] + 3 * [(0, 0)]), 0), 0)
        return marginals, jax.vmap(recursions.step_counts)(marginals, pairs, self.begins, self.weights)

    # Sums.

    def chain_statistics(self, about: Tree, counts: Array) -> Tree:
        if self.inputs is None:
            return counts[..., 0]
        return _sum(lambda inputs, counts: self.model.mixer.sums(about.mixing, inputs, counts), self.inputs, counts)

    def statistics(self, params: Tree, about: Tree, marginals: Array) -> Stats:
        """The family's statistics, centred on `about`. Within each state, q is the posterior at `params`."""

        def run(kernels: list[Kernel], fast: bool) -> Stats:
            def visit(observed: Tree, marginals: Array, weights: Array) -> Tree:
                q = marginals * weights
                if self.model.m > 1:
                    within = self._by_state(self._log_joint(params, kernels[0], observed))[1]
                    q = lax.collapse(q[:, None] * within, 0, 2)
                return kernels[-1].sums(kernels[-1].view(observed[0]), q)

            return kernels[-1].statistics(_sum(visit, self.observed, marginals, self._emission_weights()))

        both = self.model.m > 1 and about is not params
        return self.model.with_kernels([params, about] if both else [about], self.rows, run)

    def expected_emissions(self, params: Tree, marginals: Array) -> Array:
        """(k,) weighted totals of q · log p(x_t | z_t)."""
        kernel = self.model.family.kernel(params.components)

        def visit(observed: Tree, marginals: Array, weights: Array) -> Array:
            logits, q = self._by_state(self._log_joint(params, kernel, observed))[0], marginals * weights
            return jnp.sum(q * jnp.where((q > 0) | jnp.isfinite(logits), logits, 0), 1)

        return _sum(visit, (*self.observed[:2], None), marginals, self._emission_weights())

    def _emission_weights(self) -> Array:
        guide = self.tile.guide
        return self.weights * (1 if guide is None or guide.weights is None else self.layout.split(guide.weights))

    def expected_chain(self, params: Tree, counts: Array) -> Array:
        """Σ counts · log probabilities, which is −∞ if something impossible was counted."""
        table = self.table(params)
        terms = jnp.where(table > IMPOSSIBLE / 2, counts * table, jnp.where(counts > 0, -jnp.inf, 0))
        return terms.sum() if is_shared(table) else terms.sum(-1).sum()

    def terms(self, params: Tree) -> Terms:
        """Weighted totals of the parts of F. The entropy is H(z_0) + Σ H(z_t+1 | z_t)."""
        (marginals, counts, _), each = self.expect(params), self._given()[1]
        leaving = each.sum(2, keepdims=True)
        entropy = -xlogy(each, jnp.where(each > 0, each / jnp.where(leaving > 0, leaving, 1), 1)).sum(-1).sum()
        components = -self.expected_emissions(params, marginals)
        return Terms(-self.expected_chain(params, counts), components, entropy, jnp.zeros_like(entropy))


def _sum(function: Callable[..., Tree], *inputs: Tree) -> Tree:
    """The sum of `function` over the blocks."""
    return jax.tree.map(lambda part: part.sum(0), map_blocks(function, *inputs))
