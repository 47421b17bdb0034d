"""Fitting many models with few compilations.

Mixtures that differ only in k are padded to the largest with inactive components, and share one compiled fit.
So do those that differ in the structure of their covariances. Each such group compiles in another thread,
while others are traced or run.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.arguments import FitOptions
from jaxem.analysis.criteria import Scores, complete_score
from jaxem.analysis.structures import AnyStructure, kinship
from jaxem.core.control import QUICK_CODE, compiled
from jaxem.core.data import Data, num_rows
from jaxem.core.entry import enter, explain, read
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree
from jaxem.core.tiling import Use
from jaxem.fitting.fit import fit_to_plan, make_plan, wants_quick_code
from jaxem.fitting.progress import require_tqdm
from jaxem.fitting.result import Result, Status
from jaxem.models.gates import CustomGate
from jaxem.models.hmm import HMM
from jaxem.models.mixture import Mixture

_AHEAD = 3  # groups that compile at once
_AT_ONCE = 2  # fits that run side by side
_LARGE = 20_000  # rows


class Fitted(Node):
    result: Result
    scores: Scores


class _Candidate(Node):
    """A model, its place in the user's list, the data as it reads them, and the model that is fitted in its stead."""

    index: int
    model: ComponentModel
    data: Data
    stand_in: ComponentModel


def fit_all(
    models: list[ComponentModel], data: Any, key: Array, options: FitOptions, criterion: str, progress: bool
) -> list[Fitted | ValueError]:
    """For each model its fit in NumPy arrays, or the reason why it does not suit the data.

    On large data every model is first fitted in haste, and only those that may win are then fitted in full.
    """
    outcomes: list[Any] = [None] * len(models)
    jobs: dict[int, tuple[_Candidate, Callable[[bool], Fitted]]] = {}
    with _progress_bar(progress, len(models)) as advance, ThreadPoolExecutor(_AT_ONCE) as pool:

        def report(index: int, outcome: Fitted | ValueError) -> None:
            outcomes[index] = outcome
            advance()

        def run(indices: list[int], hasty: bool) -> Iterator[tuple[int, Any]]:
            found = pool.map(lambda index: jobs[index][1](hasty), indices)
            return ((index, _trim(jobs[index][0], fit)) for index, fit in zip(indices, found, strict=True))

        chosen = options.traced | dict(options.structural)
        sees_params = chosen.get("record") is not None or callable(chosen.get("stop"))
        groups = _group(models, data, report, may_pad=not sees_params)
        if not sees_params and chosen["algorithm"] is None:
            groups = _merge(groups)
        hasty = len(models) > 2 and all(value is None for value in chosen.values())
        hasty = hasty and all(len(jax.tree.leaves(group[0].data.x)[0]) >= _LARGE for group in groups)
        given = None if hasty else options
        for group, executable in _compile_ahead(groups, key, given, report):
            for c in group:  # settings such as x64 hold only in this thread, so the arguments become arrays here
                arguments = jax.device_put((c.stand_in, c.data, key, given))
                jobs[c.index] = c, functools.partial(_run, executable, *arguments)
            for index, outcome in run([candidate.index for candidate in group], hasty):
                report(index, outcome)

        fits = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Fitted)}
        counts = jax.device_get(_count({index: (models[index], fit.result.params) for index, fit in fits.items()}))
        fits = {index: _counted(fit, counts[index]) for index, fit in fits.items()}
        unfinished = set(fits) if hasty else set()
        while unfinished and (again := sorted(unfinished & _contenders(models, fits, criterion))):
            fits |= {index: _counted(fit, counts[index]) for index, fit in run(again, False)}
            unfinished -= set(again)
    fits |= {index: _dropped(fits[index]) for index in unfinished}
    return [fits.get(index, outcome) for index, outcome in enumerate(outcomes)]


def _counted(fit: Fitted, count: Any) -> Fitted:
    return fit.replace(scores=fit.scores.replace(num_params=int(count)))


def _dropped(fit: Fitted) -> Fitted:
    status = Status.DROPPED if fit.result.status == Status.MAX_STEPS else fit.result.status
    return fit.replace(result=fit.result.replace(status=np.int32(status)))


def _contenders(models: list[ComponentModel], fits: dict[int, Fitted], criterion: str) -> set[int]:
    """The models that a full fit might bring into the lead.

    Finishing a fit gains about a nat for each parameter of one component, and could clear all the doubt that ICL
    counts. Haste may also have missed a cluster, so the leader's neighbours in k get their chance too.
    """
    values = {index: np.nan_to_num(getattr(fit.scores, criterion), nan=np.inf) for index, fit in fits.items()}
    leader = min(fits, key=lambda index: (int(fits[index].result.flaw), values[index]))
    kin = [index for index in fits if _kind(models[index].replace(k=0)) == _kind(models[leader].replace(k=0))]
    kin.sort(key=lambda index: models[index].k)
    near = kin[max(kin.index(leader) - 1, 0) : kin.index(leader) + 2]

    def at_best(index: int) -> float:
        scores = fits[index].scores
        return getattr(scores.replace(doubt=0), criterion) - 10 - 4 * scores.num_params / models[index].k

    return {*near, *(index for index in fits if at_best(index) <= values[leader])}


def _group(
    models: list[ComponentModel], data: Any, report: Callable[[int, ValueError], None], may_pad: bool
) -> list[list[_Candidate]]:
    """The models that differ only in their numbers, or in a k that can be padded."""
    groups: dict[Hashable, list[_Candidate]] = {}
    readings: dict[Hashable, Data] = {}
    for index, model in enumerate(models):
        kind = _kind(model.replace(k=0))
        try:
            if kind not in readings:
                readings[kind] = jax.device_put(read(model, data))
            size = None if may_pad and _can_pad(model, readings[kind]) else model.k
        except ValueError as error:
            report(index, error)
        else:
            groups.setdefault((kind, size), []).append(_Candidate(index, model, readings[kind], model))
    return [_pad(group) for group in groups.values()]


def _kind(model: ComponentModel) -> Hashable:
    """What a fit is compiled for. The shape of a value that is given for each component depends on k."""
    return jax.tree.structure(model), tuple(map(jax.typeof, jax.tree.leaves(model)))


def _can_pad(model: Any, data: Data) -> bool:
    """Labels number the components, and a user's gate counts them."""
    if not isinstance(model, Mixture | HMM) or model.num_active is not None or data.labels is not None:
        return False
    # A start needs a row, or a time step, for each component.
    cells = max((leaf.size if isinstance(model, HMM) else num_rows(data)) for leaf in jax.tree.leaves(data.x))
    return model.k <= cells and not isinstance(getattr(model, "gate", None), CustomGate)


def _pad(group: list[_Candidate]) -> list[_Candidate]:
    sizes = {candidate.model.k for candidate in group}
    if len(sizes) == 1:
        return group
    return [c.replace(stand_in=c.model.replace(k=max(sizes), num_active=np.int32(c.model.k))) for c in group]


def _merge(groups: list[list[_Candidate]]) -> list[list[_Candidate]]:
    """Groups that differ only in their covariance structure, made into one. The slowest to compile come first."""
    related: dict[Hashable, list[list[_Candidate]]] = {}
    for number, group in enumerate(groups):
        model, x = group[0].stand_in, _unit_shapes(group[0])
        kin = None if x is None else kinship(model.family, x)
        related.setdefault(number if kin is None else (kin, _kind(model.replace(family=None))), []).append(group)
    merged = [parts[0] if len(parts) == 1 else _as_one(parts) for parts in related.values()]
    return sorted(merged, key=lambda group: (getattr(group[0].model.family, "has_slopes", False), len(group)))[::-1]


def _unit_shapes(candidate: _Candidate) -> Tree:
    """The shapes of the observations, as the family sees them; None if the model does not suit them."""

    def observations(data: Data) -> Tree:
        rows = enter(candidate.stand_in, None, data)[1]
        candidate.stand_in.blank(rows, jax.random.key(0))
        return candidate.stand_in.units(rows).x

    try:
        return jax.eval_shape(observations, candidate.data)
    except ValueError:
        return None


def _as_one(groups: list[list[_Candidate]]) -> list[_Candidate]:
    first = groups[0][0]
    members: list[Any] = [group[0].model.family for group in groups]
    family = AnyStructure.of(members, _unit_shapes(first), first.stand_in.k)
    return [
        c.replace(stand_in=c.stand_in.replace(family=family.choose(choice, c.model.family)))  # type: ignore[arg-type]
        for choice, group in enumerate(groups)
        for c in group
    ]


def _compile_ahead(
    groups: list[list[_Candidate]], key: Array, options: FitOptions | None, report: Callable[[int, ValueError], None]
) -> Iterator[tuple[list[_Candidate], Callable[..., Fitted]]]:
    """Each group with its compiled fit. Tracing stays in this thread, whose JAX settings it must see."""
    waiting = collections.deque(groups)
    started: dict[Future[Any], list[_Candidate]] = {}
    with ThreadPoolExecutor(_AHEAD) as pool:
        while waiting or started:
            while waiting and len(started) <= _AHEAD:
                group = waiting.popleft()
                try:
                    lowered = _fit.lower(group[0].stand_in, group[0].data, key, options, True)  # type: ignore[attr-defined]
                except ValueError as error:
                    if any(c.stand_in is not c.model for c in group):  # the fault may lie with the largest k alone
                        waiting.extend([c.replace(stand_in=c.model)] for c in group)
                    else:
                        for candidate in group:
                            report(candidate.index, error)
                else:
                    quick = wants_quick_code(group[0].stand_in, group[0].data)
                    started[pool.submit(lowered.compile, QUICK_CODE if quick else None)] = group
            for future in wait(started, return_when=FIRST_COMPLETED).done:
                yield started.pop(future), future.result()


@compiled()
def _fit(model: ComponentModel, data: Data, key: Array, options: FitOptions | None, hasty: bool) -> Fitted:
    if options is None:
        result = fit_to_plan(model, data, make_plan(None, None, None, "gain", 0, None).replace(hasty=hasty), key)
    else:
        result = options.fit(model, data, key=key)
    return Fitted(
        result, complete_score(model, *enter(model, result.params, data, use=Use.ONCE), result.log_likelihood, None)
    )


def _run(executable: Callable[..., Fitted], *arguments: Any) -> Fitted:
    return jax.device_get(executable(*arguments))


def _trim(candidate: _Candidate, fitted: Fitted) -> Fitted | ValueError:
    """The fit without its inactive components. In NumPy, since JAX would compile for every shape."""
    model, padded = candidate.model, candidate.stand_in
    result = fitted.result
    if result.status == Status.INVALID_DATA:
        try:
            explain(model, candidate.data)
        except ValueError as error:
            return error
    if isinstance(family := padded.family, AnyStructure):
        components = family.unpack(result.params.components, int(family.choice))
        result, padded = (
            result.replace(params=result.params.replace(components=components)),
            padded.replace(family=model.family),
        )
    if padded.k > model.k:
        collapsed = np.delete(result.collapsed, np.s_[model.k : padded.k])
        result = result.replace(params=padded.take(result.params, np.arange(model.k)), collapsed=collapsed)  # type: ignore[arg-type]
    return Fitted(result, jax.tree.map(float, fitted.scores))


@compiled()
def _count(fits: dict[int, tuple[ComponentModel, Tree]]) -> dict[int, Array]:
    return {index: jnp.asarray(model.num_params(params)) for index, (model, params) in fits.items()}


@contextlib.contextmanager
def _progress_bar(shown: bool, total: int) -> Iterator[Callable[[], Any]]:
    if not shown:
        yield lambda: None
        return
    with require_tqdm()(total=total, desc="select", unit="model") as bar:
        yield bar.update
