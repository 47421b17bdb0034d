"""The order of a search: varied starts, then repairs of the best fit, then swaps and a last run on all rows."""

from typing import Any

import jax
import numpy as np

from jaxem.algorithms.default import default_algorithm
from jaxem.algorithms.quasi_newton import QuasiNewton
from jaxem.fitting.driver import Outcome, Plan, Start, drive, finish
from jaxem.fitting.lanes import side_by_side
from jaxem.fitting.result import Flaw, Runs, Status
from jaxem.fitting.search import settings
from jaxem.fitting.search.partitions import Repair, scramble, uniform
from jaxem.fitting.search.problem import Candidate, Problem, Sample, better, blank
from jaxem.fitting.search.pruning import ordered, prune
from jaxem.fitting.search.settings import Effort
from jaxem.fitting.search.swaps import merge_costs, rank, swap
from jaxem.numerics.control import branch, choose, compiled, fetch, placeholder, repeat
from jaxem.numerics.pytree import Node, Tree, epsilon, same_structure
from jaxem.protocols.model import Model, Prepared


class _Search(Node):
    """A search under way.

    Attributes:
        number, repairs: The runs so far, and how many of them were repairs.
        failures: Repairs since the last one that helped.
        hits: The fresh starts that reached the best fit.
    """

    best: Any
    runs: Runs
    sample: Sample
    number: Any
    repairs: Any
    failures: Any
    hits: Any


def search(problem: Problem, plan: Plan, method: str | None) -> Outcome:
    """The best fit that the search finds."""
    model, survey, xp = problem.model, problem.survey, problem.xp
    effort = settings.effort(
        problem.size, survey.width, problem.k, problem.sample_size, survey.from_few_rows, problem.has_many_columns
    )
    if problem.is_wide:
        effort = Effort(effort.sample, 1, 0, 1, race=False)
        if same_structure(plan.algorithm, default_algorithm(model)):
            plan = plan.replace(algorithm=problem.algorithm)
    prunes, cheap = model.is_variational, not effort.race
    race, effort = plan, settings.pruning_effort(effort) if prunes else effort
    if effort.race:
        tol = xp.maximum(settings.RACE_TOLERANCE / problem.number(effort.sample or problem.size), survey.tolerance)
        steps = settings.RACE_STEPS * (1 if model.exact else 8)  # a step of L-BFGS takes one pass, and goes less far
        steps = settings.PRUNING_STEPS if prunes and not cheap else steps
        race = plan.replace(algorithm=problem.algorithm, tol=tol, max_steps=steps, stop="gain")
        race = race.replace(max_steps=xp.minimum(steps, xp.maximum(plan.max_steps, 2)))

    state = _explore(problem, race, method, effort)
    sample, best = state.sample, state.best
    rows = sample.rows if effort.sample is None else problem.rows
    if effort.sample is not None and problem.size * survey.width >= settings.PARALLEL_WORK:
        rows = side_by_side(model, rows, survey.width)
    if prunes and effort.sample is not None:
        best = problem.run(sample, rows, problem.resumed(sample, rows, best.params, effort.most), race)
        best = prune(problem, sample, rows, best, race)
    elif problem.k > 1 and not problem.is_wide and not prunes:
        wanted = plan.max_steps >= settings.RACE_STEPS
        if effort.sample is not None and problem.k >= settings.MANY_COMPONENTS:
            best = swap(problem, sample, sample.rows, best, race, wanted)
        if effort.sample is not None and isinstance(plan.algorithm, QuasiNewton) and model.exact:
            # All rows then need only the last run's compiled loop. Its step takes one pass, and Squarem's three.
            race = race.replace(algorithm=plan.algorithm, max_steps=3 * race.max_steps)
        best = swap(problem, sample, rows, best, race, wanted)
    if effort.race:
        params = ordered(model, best.params) if prunes else best.params
        last = problem.run(sample, rows, problem.resumed(sample, rows, params, effort.most), plan)
        # In a collapsed fit, further steps can follow rounding errors and lower the likelihood. Keep the better one.
        if effort.sample is None:
            fell = best.beats(last, 1 / survey.effective_size) & (best.score < last.score)
            last = choose(fell & fetch(best.outcome.result.collapsed).any(), best, last)
        best = last
    return best.outcome.replace(result=best.outcome.result.replace(runs=state.runs))


def _explore(problem: Problem, plan: Plan, method: str | None, effort: Effort) -> _Search:
    """Starts and repairs. The runs follow one another, so each can be dropped as soon as it lags."""
    xp, sampled, prunes = problem.xp, effort.sample is not None, problem.model.is_variational
    count = problem.number(effort.sample) if sampled else problem.survey.effective_size

    def is_confirmed(state: _Search) -> Any:
        """Whether the maximum is an easy one. Few random rows seldom start a narrow line, so for those it never is."""
        return (state.hits >= settings.CONFIRMING_HITS) & (not problem.survey.from_few_rows)

    def is_fresh(state: _Search) -> Any:
        starts = xp.where(is_confirmed(state), (effort.starts + 1) // 2, effort.starts)
        return (state.repairs == 0) & (state.number < starts)

    def attempt(state: _Search) -> _Search:
        fresh = is_fresh(state)
        rescoring = sampled & ~fresh & (state.repairs == 0)
        if sampled:
            state = branch(rescoring, lambda state: _resample(problem, state), state)
        sample, old = state.sample, state.best
        start = _next_start(problem, state, method, fresh).replace(guided=xp.asarray(~rescoring))

        margin, to_beat = xp.maximum(settings.MARGIN / count, 2 * problem.survey.tolerance), np.inf
        if old is not None:
            optimism = old.review.optimism
            margin += (0.5 / count + optimism.max() / 8) if sampled else 0
            # The new run's optimism is not known before it ends, so allow for the most that it could improve on the old
            # one's.
            bar = old.outcome.energy - margin + optimism.max() / 2
            comparable = (old.flaw == Flaw.SOUND.value) & plan.algorithm.monotone & plan.algorithm.tight
            to_beat = xp.where(comparable & (not prunes), bar, np.inf)
        new = problem.run(sample, sample.rows, start, plan, to_beat)
        new = prune(problem, sample, sample.rows, new, plan) if prunes else new
        best, wins = better(new, old, margin)
        hit = fresh & (best.flaw == Flaw.SOUND.value) & ~best.beats(new, 4 * margin)
        return _Search(
            best=best,
            runs=_logged(xp, state.runs, state.number, new.entry),
            sample=sample,
            number=state.number + 1,
            repairs=xp.where(fresh, 0, state.repairs + 1),
            failures=xp.where(wins | fresh, 0, state.failures + 1),
            hits=xp.where(wins & ~rescoring, 0, state.hits) + hit.astype(np.int32),
        )

    def goes_on(state: _Search) -> Any:
        patience = xp.where(is_confirmed(state), (effort.patience + 1) // 2, effort.patience)
        hopeful = is_fresh(state) | (state.failures < patience)
        return (state.number == 0) | (problem.survey.valid & hopeful & (state.number < effort.most))

    sample, zero = problem.sample(), xp.zeros((), np.int32)
    unrun, runs = problem.unrun(sample, sample.rows, plan), _no_runs(problem, effort.most)
    return repeat(xp, goes_on, attempt, _Search(unrun, runs, sample, zero, zero, zero, zero))


def _resample(problem: Problem, state: _Search) -> _Search:
    """Draw a sample that favours what the best fit explains badly. The next run scores that fit on it."""
    return state.replace(sample=problem.sample(state.best.params, 1), best=state.best.forgotten())


def _next_start(problem: Problem, state: _Search, method: str | None, fresh: Any) -> Start:
    xp, number, best = problem.xp, state.number, state.best
    move = fresh_move(problem, state.sample, method, number)
    if best is None:
        return problem.start(state.sample, number, move)
    usual = settings.REPAIRS if problem.model.rowwise else settings.REPAIRS_OF_SEQUENCES
    repairs = xp.asarray(usual if problem.size > settings.FEW_OBSERVATIONS else settings.REPAIRS_OF_FEW, np.int32)
    repairing = repairs[(state.repairs - int(problem.sample_size is not None)) % len(repairs)]
    vacant = _least_needed(problem, best, state.failures, number) & (settings.Move(*repairing).scatter == 0)
    repair = Repair(best.review.owner, best.review.misfit, xp.where(fresh, problem.survey.active, vacant))
    params = branch(fresh, lambda _: blank(problem.model, state.sample.rows, problem.key, number), best.params)
    return problem.start(state.sample, number, xp.where(fresh, move, repairing), repair, params)


def fresh_move(problem: Problem, sample: Sample, method: str | None, number: Any) -> Any:
    """The `Move` of the start of this number: by the given method, or by its turn among all of them."""
    moves: tuple[settings.Move, ...] = settings.STARTS
    if problem.has_many_columns and not problem.is_wide:
        moves = settings.STARTS_IN_MANY_COLUMNS
    if sample.space.seed_rows is not None:
        moves = settings.STARTS_FROM_FEW_ROWS
    if method is not None:
        moves = tuple(settings.METHODS[method]._replace(geometry=geometry) for geometry in (0, 1))
    return problem.xp.asarray(moves, np.int32)[number % len(moves)]


def _least_needed(problem: Problem, best: Candidate, failures: Any, number: Any) -> Any:
    """(k,) the components to seed anew. The more repairs have failed, the fewer they are and the more is chance."""
    xp, active, flawed = problem.xp, problem.survey.active, best.review.flaws > 0
    cost, confusion = merge_costs(xp, best.review.overlap)
    randomness = xp.minimum(failures.astype(np.float32) / (1 + problem.k / 8), min(3, 0.5 + 8 / problem.k))
    cost *= (uniform(scramble(problem.seed, number), -1, len(active)) ** -randomness).astype(cost.dtype)
    spare = xp.sum(active & (confusion > settings.SPARE_CONFUSION)) // (2 + 2 * (failures % 3).astype(int))
    count = xp.clip(xp.maximum(spare, flawed.sum()), 1, xp.maximum(active.sum() // 2, 1))
    vacant = active & (rank(xp.where(active, xp.where(flawed, 0, cost), np.inf)) < count)
    unused = active & ~best.review.used
    return xp.where(unused.any(), unused, vacant)


def _no_runs(problem: Any, count: int) -> Runs:
    xp = problem.xp
    status, flaw = (xp.full(count, code.value, np.int32) for code in (Status.DROPPED, Flaw.FAILED))
    return Runs(xp.full(count, -np.inf, problem.rows.dtype), status, flaw)


def _logged(xp: Any, runs: Runs, number: Any, entry: Runs) -> Runs:
    return jax.tree.map(
        lambda log, value: xp.where(xp.arange(len(log), dtype=np.int32) == number, value, log), runs, entry
    )


def restart(problem: Problem, plan: Plan, method: str | None, count: int | None) -> Outcome:
    """The best of `count` runs on all rows, each to its end. For None, of as many as the model asks for."""
    model, xp = problem.model, problem.xp
    count, enough = (model.num_starts, model.agreeing_starts) if count is None else (count, count)
    if not model.num_components:

        def run_one(number: Any) -> Candidate:
            start = Start(_own_start(model, problem.rows, problem.key, number), number)
            outcome = finish(model, problem.rows, drive(model, problem.rows, start, problem.key, plan))
            return Candidate(outcome, None, outcome.energy)
    else:
        sample = problem.sample()
        rows = sample.rows if problem.sample_size is None else side_by_side(model, problem.rows, problem.survey.width)

        def run_one(number: Any) -> Candidate:
            start = problem.start(sample, number, fresh_move(problem, sample, method, number))
            return problem.run(sample, rows, start, plan)

    def attempt(state: tuple[Any, Runs, Any]) -> tuple[Any, Runs, Any]:
        best, runs, number = state
        new = run_one(number)
        return better(new, best)[0], _logged(xp, runs, number, new.entry), number + 1

    def goes_on(state: tuple[Any, Runs, Any]) -> Any:
        found = xp.where(state[1].flaw == Flaw.SOUND.value, state[1].log_likelihood, -np.inf)
        least = (
            found.max() - settings.SAME_MAXIMUM - 4 * epsilon(found.dtype) * abs(xp.nan_to_num(found.max(), neginf=0))
        )
        return (state[2] < count) & (xp.sum(found > least) < enough)

    zero = xp.zeros((), np.int32)
    unrun = None if xp is np else placeholder(jax.eval_shape(run_one, zero)).forgotten()
    first: tuple[Any, Runs, Any] = unrun, _no_runs(problem, count), zero
    best, runs, _ = repeat(xp, goes_on, attempt, first)
    return best.outcome.replace(result=best.outcome.result.replace(runs=runs))


def first_start(problem: Problem, method: str | None) -> Tree:
    """The parameters that the first of the restarts begins from."""
    if not problem.model.num_components:
        return _own_start(problem.model, problem.rows, problem.key, np.int32(0))
    sample = problem.sample()
    return problem.guided(sample, problem.start(sample, 0, fresh_move(problem, sample, method, 0)))


@compiled()
def _own_start(model: Model, rows: Prepared, key: Any, number: Any) -> Tree:
    return model.numbered_start(rows, key, number)
