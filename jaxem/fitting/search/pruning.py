"""Merging the components of a variational fit for as long as the bound rises."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.rows import Rows
from jaxem.fitting.driver import Plan
from jaxem.fitting.search import settings
from jaxem.fitting.search.problem import Candidate, Problem, Sample
from jaxem.numerics.control import branch, choose, compiled, fetch, repeat
from jaxem.numerics.pytree import Node, Tree
from jaxem.protocols.components import ComponentModel


class _Pruning(Node):
    """The merges so far.

    Attributes:
        spared: (k,) the components whose merge was tried alone, and failed.
        alone: The last merges failed together, so the next one is tried by itself.
        rounds: Those that are left.
    """

    best: Candidate
    spared: Any
    alone: Any
    rounds: Any


def prune(problem: Problem, sample: Sample, rows: Rows, best: Candidate, plan: Plan) -> Candidate:
    """The fit to `rows` after merges. They are proposed from the sample, and each batch must prove itself in a run."""
    xp, survey = problem.xp, problem.survey
    # A fit gains from a sample's noise as it would from a cluster, and by more than its score allows for.
    noise = problem.number(settings.SAMPLE_NOISE * (rows is sample.rows))
    unscored = xp.maximum(noise - 1, 0) * problem.model.rowwise

    def one_round(state: _Pruning) -> _Pruning:
        old = state.best
        allowance = noise * old.review.optimism * survey.effective_size
        params, *chosen = _propose(
            problem.model, sample.rows, old.params, old.review.overlap, allowance, state.spared, state.alone
        )
        touched, count = fetch(chosen)

        def try_run(state: _Pruning) -> _Pruning:
            start = problem.resumed(sample, rows, params, state.rounds)
            new = problem.run(sample, rows, start, plan, old.outcome.energy + noise * old.review.optimism.sum())
            wins = new.beats(old, unscored * (new.review.optimism.sum() - old.review.optimism.sum()))
            spared = state.spared | (touched & ~wins & (count == 1))
            rounds = xp.where(spared.sum() >= 2 * settings.FAILED_MERGES, 0, state.rounds - 1).astype(np.int32)
            return _Pruning(choose(wins, new, old), spared, ~wins & (count > 1), rounds)

        return branch(count > 0, try_run, state.replace(rounds=xp.where(count > 0, state.rounds, 0).astype(np.int32)))

    rounds = xp.where(survey.valid & (problem.k > 1), 2 * problem.k, 0).astype(np.int32)
    first = _Pruning(best, xp.zeros(problem.model.k, bool), xp.zeros((), bool), rounds)
    return repeat(xp, lambda state: state.rounds > 0, one_round, first).best


@compiled()
def _propose(
    model: ComponentModel, rows: Rows, params: Tree, overlap: Array, allowance: Array, spared: Array, alone: Array
) -> tuple[Tree, Array, Array]:
    """The parameters after all merges that promise a gain and share no component; those components; their number.

    If none does, the best is still worth a run, unless it loses far more than it saves.
    """
    used, index = model.used(params), jnp.arange(model.k)
    partner = jnp.argmax(jnp.where(used[None] & (index[:, None] != index[None]), overlap, -1), 1)
    merges = model.starts.merges(params, rows, partner)
    saving = merges.saving + jnp.stack([allowance[partner], allowance])
    gains = jnp.nan_to_num(saving - merges.loss, nan=-jnp.inf)
    unites, gain = gains[0] >= gains[1], gains.max(0)
    hopeful = used & ~spared & (used.sum() > 1) & jnp.any(merges.loss < settings.HOPEFUL_LOSS * saving, 0)

    gain, pairs = jnp.where(hopeful, gain, -jnp.inf), jnp.stack([index, partner])
    better = (gain[None] > gain[:, None]) | ((gain[None] == gain[:, None]) & (index[None] < index[:, None]))
    shared = (pairs[:, None, :, None] == pairs[None, :, None, :]).any((0, 1))
    chosen = hopeful & ~jnp.any(better & (shared | alone | (gain <= 0)[:, None]), 1)
    touched = chosen | jnp.any(chosen[:, None] & (partner[:, None] == index[None]), 0)
    return model.starts.merged(params, merges, partner, chosen & unites, chosen & ~unites), touched, chosen.sum()


@compiled()
def ordered(model: ComponentModel, params: Tree) -> Tree:
    return model.starts.ordered(params)
