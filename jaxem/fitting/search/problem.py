"""What all the runs of one fit share, and the making and judging of one of them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.default import default_algorithm
from jaxem.algorithms.em import EM
from jaxem.data.rows import Rows
from jaxem.fitting.driver import Outcome, Plan, Start, drive, finish, scored
from jaxem.fitting.result import Runs
from jaxem.fitting.search import settings
from jaxem.fitting.search.partitions import Repair, Space, partition, scramble, space_of
from jaxem.fitting.search.soundness import review
from jaxem.fitting.survey import Survey
from jaxem.numerics.control import array_module, choose, compiled, fetch, placeholder
from jaxem.numerics.pytree import Node, Tree, epsilon, same_structure
from jaxem.protocols.algorithm import Algorithm
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Prepared
from jaxem.protocols.starts import Guide

_UNRUN = 9  # ranks behind every `Flaw`


class Candidate(Node):
    """A run that has ended, with its `Review` if it has components. Its `score` is F, plus a sample's optimism."""

    outcome: Outcome
    review: Any
    score: Any

    @property
    def params(self) -> Tree:
        return self.outcome.result.params

    @property
    def flaw(self) -> Any:
        return self.outcome.result.flaw

    @property
    def entry(self) -> Runs:
        return Runs(self.outcome.result.log_likelihood, self.outcome.result.status, self.flaw)

    def beats(self, other: "Candidate", margin: Any = None) -> Any:
        """The one ranking of runs: by flaw, and then by score. A `margin` is widened by the score's rounding error."""
        margin = 0 if margin is None else margin + 4 * epsilon(other.score.dtype) * (1 + abs(other.score))
        return (self.flaw < other.flaw) | ((self.flaw == other.flaw) & (self.score < other.score - margin))

    def forgotten(self) -> "Candidate":
        """The same, but beaten by any run."""
        result = self.outcome.result
        return self.replace(outcome=self.outcome.replace(result=result.replace(flaw=0 * result.flaw + _UNRUN)))


class Sample(Node):
    """The rows that starts are made from, and the same as points."""

    rows: Rows
    space: Space


@dataclasses.dataclass(frozen=True)
class Problem:
    """One fit. Its `model` may be padded beyond the user's `k`, and its rows beyond `size` rows or time steps."""

    model: Any
    rows: Any
    survey: Survey
    key: Any
    seed: Any
    k: int
    size: int

    @classmethod
    def of(cls, model: Any, rows: Prepared, survey: Survey, key: Any, shape: Any = None) -> "Problem":
        """`shape` is that of the observations before they were padded."""
        k, model = model.num_components, model if survey.family is None else model.replace(family=survey.family)
        if k and isinstance(survey.active, np.ndarray):
            k -= model.num_fitted - int(survey.active.sum())
        words = () if key is None else fetch(jax.random.key_data(key))
        seed = functools.reduce(scramble, words, np.zeros(1, np.uint32))
        return cls(model, rows, survey, key, seed, k, survey.size if shape is None else math.prod(shape))

    @functools.cached_property
    def xp(self) -> Any:
        """NumPy in a plain call, where small decisions then compile nothing."""
        return array_module(self.rows.total)

    @functools.cached_property
    def sample_size(self) -> int | None:
        return settings.sample_size(self.size, self.k, self.survey.min_rows, self.rows.axis_name is not None)

    @property
    def has_many_columns(self) -> bool:
        """Whether each component needs many rows for its covariance."""
        return self.survey.min_rows // 2 > settings.MANY_COLUMNS

    @property
    def is_wide(self) -> bool:
        """Whether components have too few rows for their covariances. The likelihood then cannot rank partitions."""
        columns = self.survey.min_rows // 2
        return columns > 2 * settings.WIDE_PARAMS and self.size < self.k * columns

    @property
    def algorithm(self) -> Algorithm:
        """The one for the search's own runs. On wide data a row never leaves its component, so EM ends at once."""
        return EM() if self.is_wide and self.model.exact else default_algorithm(self.model)

    def number(self, value: Any) -> Any:
        return self.xp.asarray(value, self.rows.dtype)

    def sample(self, params: Tree = None, number: int = 0) -> Sample:
        """All rows, or a sample that favours those that `params` explain badly; by default, the outlying ones."""
        rows = self.rows
        if self.sample_size is not None:
            params = blank(self.model, rows, self.key, np.int32(0)) if params is None else params
            rows = _subsample(self.model, params, rows, scramble(self.seed, -1 - number), self.sample_size)
        return Sample(rows, space_of(self.model, rows))

    def start(self, sample: Sample, number: Any, move: Any, repair: Repair | None = None, params: Tree = None) -> Start:
        """A start by a `Move`: a fresh one, or else a repair of the fit with these `params`."""
        xp, active, number = self.xp, self.survey.active, self.xp.asarray(number, np.int32)
        if repair is None:
            repair = Repair(xp.zeros(sample.space.shares.shape, np.int32), sample.space.shares, active)
        tries, seed = settings.WIDE_TRIES if self.is_wide else 1, scramble(self.seed, number)
        guide = partition(sample.space, repair, active, xp.asarray(move, np.int32), seed, tries)
        return Start(blank(self.model, sample.rows, self.key, number) if params is None else params, number, guide)

    def resumed(self, sample: Sample, rows: Rows, params: Tree, number: Any) -> Start:
        """A start from these parameters. On the sample it has an idle partition, and so shares the compiled run."""
        xp, shares, guide = self.xp, sample.space.shares, None
        if rows is sample.rows:
            owner, weights = xp.zeros(shares.shape, np.int32), None if sample.space.seed_rows is None else shares
            guide = Guide(owner, owner > 0, xp.zeros(self.model.num_components, bool), weights)
        return Start(params, xp.asarray(number, np.int32), guide, np.False_)

    def guided(self, sample: Sample, start: Start) -> Tree:
        """The parameters that a start's partition leads to."""
        plan = Plan(self.algorithm, self.survey.tolerance, 0)
        return drive(self.model, sample.rows, start, self.key, plan, np.inf).result.params

    def run(self, sample: Sample, rows: Rows, start: Start, plan: Plan, to_beat: Any = np.inf) -> Candidate:
        """A run on `rows`, which are the sample's or all of them, judged on the sample."""
        model, xp, on_sample = self.model, self.xp, rows is sample.rows
        # One compiled loop serves both the partition and the run, if they take the same rows and algorithm.
        if start.guide is not None and not (on_sample and same_structure(plan.algorithm, self.algorithm)):
            start = Start(self.guided(sample, start), start.number)
        outcome, sizes = drive(model, rows, start, self.key, plan, to_beat), None
        if self.sample_size is not None:
            sizes = fetch(outcome.shares) * (self.number(np.nan) if on_sample else self.survey.effective_size)
        seen = review(model, sample.rows, outcome.result.params, outcome.floored, self.survey, sizes)
        seen = seen.replace(**fetch({name: vars(seen)[name] for name in ("overlap", "flaws", "optimism", "used")}))
        outcome = scored(model, rows, outcome, seen.log_likelihood) if on_sample else finish(model, rows, outcome)
        result = outcome.result.replace(flaw=xp.maximum(outcome.result.flaw, seen.flaws.max()))
        score = outcome.energy + (seen.optimism.sum() if on_sample else 0)
        if on_sample and self.sample_size is not None and not model.rowwise:
            # In a sample of windows a few have large weights, and a needless state can fit just those. Sequences get no
            # swaps to remove it later, so they are scored on all the data.
            score = finish(model, self.rows, outcome).energy
        return Candidate(outcome.replace(result=result), seen, score)

    def unrun(self, sample: Sample, rows: Rows, plan: Plan) -> Candidate | None:
        """The best run before there is one. A traced loop needs a stand-in of the same shapes."""
        if self.xp is np:
            return None
        shapes = jax.eval_shape(lambda: self.run(sample, rows, self.start(sample, 0, settings.Move()), plan))
        return placeholder(shapes).forgotten()


def better(new: Candidate, old: Candidate | None, margin: Any = None) -> tuple[Candidate, Any]:
    """The better run, and whether that is the new one."""
    if old is None:
        return new, np.True_
    wins = new.beats(old, margin)
    return choose(wins, new, old), wins


@compiled()
def blank(model: ComponentModel, rows: Rows, key: Array, number: Any) -> Tree:
    # A user's own init sees rows without their weights.
    return model.blank(rows if model.exact else rows.recycled(), jax.random.fold_in(key, number))


@compiled("size")
def _subsample(model: ComponentModel, params: Tree, rows: Rows, seed: Array, size: int) -> Rows:
    key = jax.random.wrap_key_data(jnp.concatenate([seed, seed]), impl="threefry2x32")
    return model.starts.subsample(params, rows, size, key).replace(valid=rows.valid, floor=rows.floor)
