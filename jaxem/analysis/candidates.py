"""Fitting many models with few compilations: those that differ only in k are padded to the largest."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem.analysis.criteria import Scores, score
from jaxem.data.arrays import Data
from jaxem.data.padding import Widened
from jaxem.entry import call, read
from jaxem.fitting.fit import fit_quietly
from jaxem.fitting.progress import require_tqdm
from jaxem.fitting.result import Result, Status
from jaxem.numerics.pytree import Node
from jaxem.protocols.components import ComponentModel

_LARGE = 20_000  # rows, from which every model is first sized up
_FIRST_STEPS = 3


class Fitted(Node):
    result: Result
    scores: Scores


def fit_all(
    models: list[Any], data: Any, key: Array, options: dict[str, Any], criterion: str, progress: bool
) -> list[Fitted | ValueError]:
    """For each model its fit, or the reason why it does not suit the data.

    On large data every model first gets a few steps, and only those that may win are then fitted in full.
    """
    given = data if isinstance(data, Data) else Data(None)
    # A user's own functions must see the model's own parameters, and labels number the components.
    may_pad = options.get("record") is None and not callable(options.get("stop")) and given.labels is None
    largest: dict[Hashable, int] = {}
    for model in sorted((model for model in models if model.can_widen), key=lambda model: model.k):
        largest[_kind(model)] = model.k

    def attempt(model: ComponentModel, **options: Any) -> Fitted | ValueError:
        widened = Widened.of(model, largest[_kind(model)]) if may_pad and model.can_widen else Widened(model)
        try:
            result = fit_quietly(widened.model, data, key=key, **options)
            scores = call(score, widened.model, result.params, data, pads=True)
        except ValueError as error:
            return error
        scores = jax.tree.map(float, scores).replace(log_likelihood=float(result.log_likelihood))
        return Fitted(result.narrowed(widened), scores)

    sizes_up = (
        len(models) > 2 and not options and all(model.num_components for model in models) and _is_large(models[0], data)
    )
    outcomes = []
    with _progress_bar(progress, len(models)) as advance:
        for model in models:
            outcomes.append(attempt(model, **({"max_steps": _FIRST_STEPS} if sizes_up else options)))
            advance()
    fits = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Fitted)}
    unfinished = set(fits) if sizes_up else set()
    while unfinished and (again := sorted(unfinished & _contenders(models, fits, criterion))):
        fits |= {index: fit for index in again if isinstance(fit := attempt(models[index]), Fitted)}
        unfinished -= set(again)
    fits |= {index: _dropped(fits[index]) for index in unfinished}
    return [fits.get(index, outcome) for index, outcome in enumerate(outcomes)]


def _is_large(model: ComponentModel, data: Any) -> bool:
    with contextlib.suppress(ValueError):  # the model's own row of the table will say why
        return any(leaf.ndim and len(leaf) >= _LARGE for leaf in jax.tree.leaves(read(model, data).x))
    return False


def _dropped(fit: Fitted) -> Fitted:
    status = Status.DROPPED if int(fit.result.status) == Status.MAX_STEPS else fit.result.status
    return fit.replace(result=fit.result.replace(status=jax.device_put(np.int32(status))))


def _contenders(models: list[ComponentModel], fits: dict[int, Fitted], criterion: str) -> set[int]:
    """The models that a full fit might bring into the lead.

    Finishing a fit gains about a nat for each parameter of one component, and could clear all the doubt that ICL
    counts. A short fit may also have missed a cluster, so the leader's neighbours in k get their chance too.
    """
    values = {index: np.nan_to_num(getattr(fit.scores, criterion), nan=np.inf) for index, fit in fits.items()}
    leader = min(fits, key=lambda index: (int(fits[index].result.flaw), values[index]))
    kin = [index for index in fits if _kind(models[index]) == _kind(models[leader])]
    kin.sort(key=lambda index: models[index].k)
    near = kin[max(kin.index(leader) - 1, 0) : kin.index(leader) + 2]

    def at_best(index: int) -> float:
        scores = fits[index].scores
        return getattr(scores.replace(doubt=0), criterion) - 10 - 4 * scores.num_params / models[index].k

    return {*near, *(index for index in fits if at_best(index) <= values[leader])}


def _kind(model: ComponentModel) -> Hashable:
    """What a fit is compiled for, but for k. The shape of a value that is given for each component depends on k."""
    return jax.tree.structure(model.replace(k=0)), tuple(map(jax.typeof, jax.tree.leaves(model)))


@contextlib.contextmanager
def _progress_bar(shown: bool, total: int) -> Iterator[Callable[[], Any]]:
    if not shown:
        yield lambda: None
        return
    with require_tqdm()(total=total, desc="select", unit="model") as bar:
        yield bar.update
