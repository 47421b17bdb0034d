"""Fitting many models with few compilations.

Mixtures that differ only in k are padded to the largest with inactive components, and share one compiled fit.
Each such group compiles in another thread, while the next is traced and the last one runs.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.arguments import FitOptions
from jaxem.analysis.criteria import Scores, score
from jaxem.core.control import compiled
from jaxem.core.data import Data, num_rows
from jaxem.core.entry import enter, explain
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree
from jaxem.fitting.result import Result, Status
from jaxem.models.mixture import Mixture

_AHEAD = 2  # groups that compile at once


class Fitted(Node):
    result: Result
    scores: Scores


class _Candidate(Node):
    """A model, its place in the user's list, the data as it reads them, and the model that is fitted in its stead."""

    index: int
    model: ComponentModel
    data: Data
    padded: ComponentModel


def fit_all(
    models: list[ComponentModel], data: Any, key: Array, options: FitOptions, progress: bool
) -> list[Fitted | ValueError]:
    """For each model its fit in NumPy arrays, or the reason why it does not suit the data."""
    outcomes: list[Any] = [None] * len(models)
    with _progress_bar(progress, len(models)) as advance:

        def report(index: int, outcome: Fitted | ValueError) -> None:
            outcomes[index] = outcome
            advance()

        groups = _group(models, data, "record" not in dict(options.structural), report)
        for group, run in _compile_ahead(groups, key, options, report):
            for candidate in group:
                report(candidate.index, _trim(candidate, run(candidate.padded, candidate.data, key, options)))

    fitted = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, Fitted)]
    counts = _count([models[index] for index in fitted], [outcomes[index].result.params for index in fitted])
    for index, count in zip(fitted, jax.device_get(counts), strict=True):
        outcomes[index] = outcomes[index].replace(scores=outcomes[index].scores.replace(num_params=int(count)))
    return outcomes


def _group(
    models: list[ComponentModel], data: Any, may_pad: bool, report: Callable[[int, ValueError], None]
) -> list[list[_Candidate]]:
    groups: dict[Hashable, list[_Candidate]] = {}
    readings: dict[Hashable, Data] = {}
    for index, model in enumerate(models):
        # A value given for each component has a shape that depends on k, which keeps such models apart.
        kind = jax.tree.structure(model.replace(k=0)), tuple(map(jax.typeof, jax.tree.leaves(model)))
        try:
            if kind not in readings:
                readings[kind] = jax.device_put(model.read(data))
            pads = may_pad and _can_pad(model, readings[kind])
        except ValueError as error:
            report(index, error)
        else:
            groups.setdefault((kind, None if pads else model.k), []).append(
                _Candidate(index, model, readings[kind], model)
            )
    return [_pad(group) for group in groups.values()]


def _can_pad(model: ComponentModel, data: Data) -> bool:
    return isinstance(model, Mixture) and model.num_active is None and data.labels is None and model.k <= num_rows(data)


def _pad(group: list[_Candidate]) -> list[_Candidate]:
    sizes = {candidate.model.k for candidate in group}
    if len(sizes) == 1:
        return group
    return [c.replace(padded=c.model.replace(k=max(sizes), num_active=np.int32(c.model.k))) for c in group]


def _compile_ahead(
    groups: list[list[_Candidate]], key: Array, options: FitOptions, report: Callable[[int, ValueError], None]
) -> Iterator[tuple[list[_Candidate], Callable[..., Fitted]]]:
    """Each group with its compiled fit. Tracing stays in this thread, whose JAX settings it must see."""
    waiting = collections.deque(groups)
    started: collections.deque[tuple[list[_Candidate], Future[Any]]] = collections.deque()
    with ThreadPoolExecutor(_AHEAD) as pool:
        while waiting or started:
            while waiting and len(started) <= _AHEAD:
                group = waiting.popleft()
                try:
                    lowered = _fit.lower(group[0].padded, group[0].data, key, options)  # type: ignore[attr-defined]
                except ValueError as error:
                    if any(c.padded is not c.model for c in group):  # the fault may lie with the largest k alone
                        waiting.extend([c.replace(padded=c.model)] for c in group)
                    else:
                        for candidate in group:
                            report(candidate.index, error)
                else:
                    started.append((group, pool.submit(lowered.compile)))
            if started:
                group, future = started.popleft()
                yield group, future.result()


@compiled()
def _fit(model: ComponentModel, data: Data, key: Array, options: FitOptions) -> Fitted:
    result = options.fit(model, data, key=key)
    scores = score(model, *enter(model, result.params, data))
    return Fitted(result, scores.replace(log_likelihood=result.log_likelihood, num_params=None))


def _trim(candidate: _Candidate, fitted: Fitted) -> Fitted | ValueError:
    """The fit without its inactive components. In NumPy, since JAX would compile for every shape."""
    fitted, model, padded = jax.device_get(fitted), candidate.model, candidate.padded
    result = fitted.result
    if result.status == Status.INVALID_DATA:
        try:
            explain(model, candidate.data)
        except ValueError as error:
            return error
    if padded.k > model.k:
        collapsed = np.delete(result.collapsed, np.s_[model.k : padded.k])
        result = result.replace(params=padded.take(result.params, np.arange(model.k)), collapsed=collapsed)  # type: ignore[arg-type]
    return Fitted(result, jax.tree.map(float, fitted.scores))


@compiled()
def _count(models: list[ComponentModel], params: list[Tree]) -> list[Array]:
    return [jnp.asarray(model.num_params(own)) for model, own in zip(models, params, strict=True)]


@contextlib.contextmanager
def _progress_bar(shown: bool, total: int) -> Iterator[Callable[[], Any]]:
    if not shown:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="select", unit="model") as bar:
        yield bar.update
