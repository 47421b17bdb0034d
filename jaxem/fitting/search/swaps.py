"""Splitting one component and merging two, where partial EM on all rows shows that it pays (Ueda and others, 2000).

A sample hides a rare cluster in the skirts of a common one. But a fit that misses a cluster has a component to
spare, so swaps are tried only while merging some pair would cost little. A split starts from the rows around a badly
explained one, as in greedy EM (Verbeek, Vlassis and Kröse, 2003).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile
from jaxem.fitting.driver import Plan
from jaxem.fitting.search import settings
from jaxem.fitting.search.partitions import Space, scramble, uniform
from jaxem.fitting.search.problem import Candidate, Problem, Sample, better
from jaxem.numerics.control import array_module, branch, compiled, fetch, repeat
from jaxem.numerics.linalg import each_matrix
from jaxem.numerics.pytree import Node, Tree
from jaxem.numerics.simplex import softmax
from jaxem.protocols.rowwise import RowwiseModel


class Trials(Node):
    """c trials, each of which puts two new components in the place of one or two old ones.

    The second starts from the rows for which direction · (x − centre) + tilt · misfit exceeds `threshold`.

    Attributes:
        parent, partner: (c,) the components that are replaced. They are the same for a split.
    """

    parent: Array
    partner: Array
    direction: Array
    centre: Array
    tilt: Array
    threshold: Array


class Measured(Node):
    """What the trials found.

    Attributes:
        params: k + 2c components: the fit's, then each trial's first, then each trial's second.
        gain: (c,) the rise in the log-likelihood of each trial, in nats.
        sizes: (2, c) the observations in its components.
        floored: (2, c) in how many directions they rest on a floor.
    """

    params: Tree
    gain: Array
    sizes: Array
    floored: Array


class _Swapping(Node):
    """The swaps so far. `failures` counts the rounds since the last one that gained more than chance would."""

    best: Candidate
    number: Any
    failures: Any


def swap(problem: Problem, sample: Sample, rows: Rows, best: Candidate, plan: Plan, wanted: Any) -> Candidate:
    """The fit after swaps on all `rows`, if it may have a component to spare; else `best` as it is."""
    model, survey, xp = problem.model, problem.survey, problem.xp
    if not (isinstance(model, RowwiseModel) and model.interchangeable and rows.tiles.labels is None):
        return best
    if problem.size < settings.FEWEST_SWAP_ROWS:
        return best
    chance = settings.CHANCE_GAIN * survey.component_params
    # An upper bound on the gain from a missed cluster: a larger one would have been found on the sample.
    hidden = chance * problem.size / (problem.sample_size or problem.size)
    on_sample = problem.sample_size is not None and rows is sample.rows
    chance = hidden if on_sample else chance  # a fit gains from the sample's noise as it would from a cluster
    # With many columns a needless component overfits its rows, so `merge_costs` overstates what merging it would lose.
    # The threshold grows to make up for that.
    suspect = hidden * xp.maximum(survey.component_params / settings.PLAIN_PARAMS, 1)
    if rows is sample.rows:
        hidden = hidden * settings.MISSED_BY_REPAIRS
        suspect = xp.maximum(suspect, hidden) if problem.k >= settings.MANY_COMPONENTS else suspect
    most_patience = settings.SWAP_PATIENCE * (2 if problem.sample_size is None else 1)
    most_patience = 2 if problem.has_many_columns else most_patience  # there a round costs as much as two runs
    most = settings.MOST_SWAP_ROUNDS + problem.k // 4
    measured = rows.replace(small=True) if on_sample else rows  # a second fast kernel would not repay its compilation

    def run(params: Tree, number: Any, to_beat: Any = np.inf) -> Candidate:
        return problem.run(sample, rows, problem.resumed(sample, rows, params, number), plan, to_beat)

    def one_round(state: _Swapping) -> _Swapping:
        old, seed = state.best, scramble(problem.seed, -3 - state.number)
        splits = _plan_splits(
            sample.space, old.review.owner, old.review.misfit, survey.active, seed, model.num_components
        )
        merges = _plan_merges(xp, splits, old.review.overlap, survey.active)
        merged = fetch(measure(model, measured, old.params, merges, np.int32(settings.MERGE_ROUNDS), problem.number(0)))
        optimism = old.review.optimism * survey.effective_size * problem.number(on_sample)
        cost = xp.where(old.review.flaws > 0, 0, xp.maximum(-merged.gain[: model.num_components] - optimism, 0))
        cost = xp.where(survey.active & ~xp.isnan(cost), cost, np.inf)
        patience = xp.where(cost.min() < chance, most_patience, xp.where(cost.min() < hidden, most_patience // 2, 0))

        def try_splits(state: _Swapping) -> _Swapping:
            shrinkage = problem.number(survey.min_rows)
            split = fetch(measure(model, measured, old.params, splits, np.int32(settings.SPLIT_ROUNDS), shrinkage))
            parent, partner = fetch((splits.parent, merges.partner[: model.num_components]))
            gain = _sound_gains(problem, old, split) - optimism[parent]
            params, worthwhile = _swapped(problem, split, merged, parent, partner, gain, cost, state.failures)

            def try_run(state: _Swapping) -> _Swapping:
                margin = problem.number(settings.MARGIN) / survey.effective_size
                new = run(
                    params,
                    state.number,
                    xp.where(old.flaw == 0, old.outcome.energy + optimism.max() / survey.effective_size, np.inf),
                )
                progress = new.beats(old, chance / 2 / survey.effective_size)
                return state.replace(best=better(new, old, margin)[0], failures=xp.where(progress, 0, state.failures))

            return branch(worthwhile, try_run, state.replace(failures=state.failures + 1))

        state = branch(state.failures < patience, try_splits, state.replace(number=state.number + 1))
        return state.replace(number=xp.where(state.failures < patience, state.number, most))

    def swap_all(best: Candidate) -> Candidate:
        zero = xp.zeros((), np.int32)
        best = best if rows is sample.rows else run(best.params, zero)
        return repeat(xp, lambda state: state.number < most, one_round, _Swapping(best, zero, zero)).best

    spare = xp.where(survey.active, merge_costs(xp, best.review.overlap)[0], np.inf).min() < suspect
    return branch(wanted & survey.valid & (spare | (best.flaw > 0)), swap_all, best)


def merge_costs(xp: Any, overlap: Any) -> tuple[Any, Any]:
    """(k,) roughly the nats lost by merging each component with its neighbours, and its share of confused rows."""
    size = overlap.sum(1)
    confusion = xp.where(xp.eye(len(size), dtype=bool), 0, overlap).sum(1) / xp.maximum(size, 1e-30)
    return size * xp.exp(-settings.CONFUSION_DECAY * confusion) * -xp.log(xp.clip(confusion, 1e-20, 0.5)), confusion


def rank(values: Any) -> Any:
    """The position of each value in sorted order."""
    xp = array_module(values)
    return xp.argsort(xp.argsort(values, stable=True))


@compiled()
def measure(model: RowwiseModel, rows: Rows, params: Tree, trials: Trials, rounds: Any, shrinkage: Array) -> Measured:
    """Run the trials side by side, each as if it were the only change to the fit.

    They are further components of one mixture, so a round is one pass and one M-step.

    Args:
        shrinkage: The rows that a component needs. Each new one keeps some of its parent's, so that it cannot collapse.
    """
    k, c = model.num_components, len(trials.parent)
    bank = model.replace(k=k + 2 * c, num_active=None)
    rows, merging = rows.replace(parallel=False), (trials.parent != trials.partner)[:, None]

    def shares_of(params: Tree) -> Array:
        log_shares = bank.log_shares(params)
        return jnp.exp(log_shares - jax.nn.logsumexp(jnp.where(model.active, log_shares[:k], -jnp.inf)))

    def one_round(number: Array, last: Measured) -> Measured:
        shares, progress = shares_of(last.params), (number / rounds).astype(rows.dtype)
        kept = shrinkage * settings.FIRST_SHRINKAGE * (settings.LAST_SHRINKAGE / settings.FIRST_SHRINKAGE) ** progress
        kept = jnp.minimum(kept / jnp.maximum(shares[trials.parent] * rows.effective_size, 1), 0.02)[:, None]

        def assign(logits: Array, tile: Tile) -> tuple[Array, Array]:
            q, log_prob = softmax(jnp.where(model.active[:, None], logits[:k], -jnp.inf))
            replaced = q[trials.parent] + jnp.where(merging, q[trials.partner], 0)
            # Each trial's components, and its whole density, over the density of the fit.
            odds = jnp.exp(jnp.minimum(logits[k:] - log_prob[None], 60)).reshape(2, c, -1)
            density = jnp.maximum(1 - replaced, 1e-30) + odds[0] + odds[1]

            def opening() -> Array:
                points = model.family.points(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tile.x))
                along = trials.direction @ jnp.nan_to_num(points.astype(rows.dtype) - trials.centre[None]).T
                worse = jnp.log(shares[trials.parent])[:, None] - logits[trials.parent]
                usual = jnp.sum(replaced * jnp.where(replaced > 0, worse, 0), 1) / jnp.maximum(replaced.sum(1), 1e-30)
                side = along + trials.tilt[:, None] * (worse - usual[:, None]) > trials.threshold[:, None]
                return jnp.stack([jnp.where(side, 0, replaced), jnp.where(side, replaced, 0)])

            own = lax.cond(number == 0, opening, lambda: odds / density[None]) + (kept * replaced)[None]
            return jnp.concatenate([q, own.reshape(2 * c, -1)]) * tile.weights[None], jnp.log(density)

        stats = bank.statistics(last.params, rows.replace(base=0 * rows.base), assign=assign)
        update = bank.maximize(last.params, stats.replace(log_likelihood=0 * rows.base, rounding_error=0 * rows.base))
        # Charge each trial for the weight that it takes from the other components, since their weights are held.
        taken = shares[k:].reshape(2, c).sum(0) - shares[trials.parent] - merging[:, 0] * shares[trials.partner]
        gain = (stats.log_likelihood / rows.total - taken) * rows.effective_size
        sizes = stats.components["count"][k:].reshape(2, c) * (rows.effective_size / rows.total)
        return Measured(update.params, gain, sizes, update.floored[k:].reshape(2, c))

    first = bank.take(params, jnp.concatenate([jnp.arange(k, dtype=jnp.int32), trials.parent, trials.parent]))
    zeros = jnp.zeros((2, c), rows.dtype)
    end = lax.fori_loop(jnp.int32(0), rounds, one_round, Measured(first, zeros[0], zeros, zeros.astype(jnp.int32)))
    mixing = end.params.mixing.replace(logits=jnp.log(jnp.maximum(shares_of(end.params), 1e-30)))
    return end.replace(params=end.params.replace(mixing=mixing))


@compiled("k")
def _plan_splits(space: Space, owner: Array, misfit: Array, active: Array, seed: Array, k: int) -> Trials:
    """A split of each component, and further ones of the large components, in three kinds.

    A half parts a component through its centre. A cap takes the rows beyond a badly explained one. A shell takes all
    badly explained rows.
    """
    c, points, shares = max(k, settings.FEWEST_TRIALS), space.points, space.shares
    index, dtype = jnp.arange(c, dtype=jnp.int32), shares.dtype
    kind, depth, place = (uniform(seed, stream, c).astype(dtype) for stream in (c, c + 1, c + 2))
    half, shell = kind < (0.5 if k >= settings.MANY_COMPONENTS else 0.2), kind > 0.85
    sizes = jnp.where(active, jnp.where(owner[None] == index[:k, None], shares[None], 0).sum(1), 0)
    running = jnp.tri(k, dtype=dtype) @ sizes
    drawn = jnp.sum(running[None] < place[:, None] * running[-1], 1, dtype=jnp.int32)
    parent = jnp.where((index < k) & active[index], index, drawn)

    def plan_one(parent: Array, number: Array, half: Array, depth: Array) -> tuple[Array, Array, Array]:
        members = jnp.where(owner == parent, shares, 0)
        members /= jnp.maximum(members.sum(), 1e-30)
        mean = points @ members
        offsets, excess = points - mean[:, None], jnp.clip(misfit, 1e-2, 1e3)
        appeal = jnp.where(half, jnp.sum(offsets**2, 0), excess ** (2 + 6 * depth))
        row = jnp.argmax(members * appeal / uniform(seed, number, len(shares)).astype(dtype))
        if space.whitening is None:
            normal = offsets[:, row] / (offsets**2 @ members + 1e-6)
        else:
            covariance = (offsets * members[None]) @ offsets.T
            covariance += jnp.diag(1e-4 * jnp.diagonal(covariance) + 1e-12)
            normal = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(covariance), True), offsets[:, row])
        direction = jnp.where(half, offsets[:, row], jnp.nan_to_num(normal))
        reach = jnp.where(half, 0, 0.6 * direction @ offsets[:, row])
        return direction, direction @ mean + reach, jnp.sqrt(members @ jnp.minimum(misfit**2, 1e6))

    direction, threshold, spread = each_matrix(plan_one, parent, index, half, depth)
    direction = jnp.where(shell[:, None], 0, direction / space.scale[None])
    threshold = jnp.where(shell, 3 * depth * spread, threshold)
    return Trials(parent, parent, direction, space.centre, shell.astype(dtype), threshold)


def _plan_merges(xp: Any, like: Trials, overlap: Any, active: Any) -> Trials:
    """A merge of each component with the one that it overlaps most, in the shapes of the splits."""
    k, index = len(active), xp.arange(len(like.parent), dtype=np.int32)
    others = active[None] & ~xp.eye(k, dtype=bool)
    neighbour = xp.argmax(xp.where(others, overlap, -1), 1).astype(np.int32)
    never = xp.full(like.threshold.shape, np.inf, like.threshold.dtype)
    return like.replace(parent=index % k, partner=neighbour[index % k], threshold=never)


def _sound_gains(problem: Problem, old: Candidate, split: Measured) -> Any:
    """(c,) the gains, with −∞ for the splits that make a spurious component."""
    xp, survey = problem.xp, problem.survey
    allowed = xp.maximum(xp.where(survey.active, fetch(old.outcome.floored), 2**30).min(), survey.supported)
    sound = (split.sizes >= survey.min_rows) & (split.floored <= allowed)
    return xp.where(sound.all(0) & xp.isfinite(split.gain), split.gain, -np.inf)


def _swapped(
    problem: Problem, split: Measured, merged: Measured, parent: Any, partner: Any, gain: Any, cost: Any, failures: Any
) -> tuple[Tree, Any]:
    """The parameters after the best splits have been paired with the cheapest merges, and whether any pair pays."""
    xp, k, c = problem.xp, len(cost), len(gain)
    index, order = xp.arange(k, dtype=np.int32), rank(cost)
    # A component takes part in only its cheapest merge, and in only its best split.
    pairs = xp.stack([index, partner])
    shared = (pairs[:, None, :, None] == pairs[None, :, None, :]).any((0, 1))
    cost = xp.where((shared & (order[None] < order[:, None])).any(1), np.inf, cost)
    order = rank(-gain)
    gain = xp.where(((parent[None] == parent[:, None]) & (order[None] < order[:, None])).any(1), -np.inf, gain)

    turn = rank(cost)
    trial = xp.argsort(-gain, stable=True)[turn]  # (k,) the split that each merge would pay for
    pays = gain[trial] > cost
    # Trials understate a gain and overstate a cost, since the other components would adapt too.
    chosen = xp.where(turn == 0, gain[trial] > cost / 2, pays & (turn < pays.sum() // failures.clip(1).astype(int)))

    # The union of a pair takes the partner's place, the second half of a split takes the other's, and the first
    # half takes the parent's unless that is merged.
    unites = chosen[None] & (partner[None] == index[:, None])
    parts = chosen[None] & (parent[trial][None] == index[:, None])
    source = xp.where(chosen, k + c + trial, xp.where(parts.any(1), k + trial[parts.argmax(1)], index))

    def splice(of_split: Any, of_merge: Any) -> Any:
        if len(of_split) == 1:  # all components share it
            return of_split
        takes_union = unites.any(1).reshape(k, *[1] * (of_split.ndim - 1))
        return xp.where(takes_union, of_merge[k + unites.argmax(1)], of_split[source])

    return jax.tree.map(splice, split.params, merged.params), chosen.any()
