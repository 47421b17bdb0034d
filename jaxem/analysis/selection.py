"""Choosing among models by an information criterion."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from jaxem.analysis.arguments import FitOptions
from jaxem.analysis.candidates import Fitted, fit_all
from jaxem.analysis.criteria import CRITERIA, require_criterion
from jaxem.analysis.frequencies import require_frequencies
from jaxem.analysis.table import Table, describe
from jaxem.entry import as_key
from jaxem.fitting.result import Flaw, Result, Status, warn_of_trouble
from jaxem.numerics.checks import one_of
from jaxem.numerics.control import is_concrete
from jaxem.protocols.model import Model
from jaxem.steps import require_components, require_model

_FLAWS = {
    Flaw.SOUND: "",
    Flaw.HANDFUL: "a component holds a handful of rows",
    Flaw.SPIKE: "a component is empty or a spike",
    Flaw.FAILED: "the fit failed",
    Flaw.ROUNDED: "the floats are too coarse for a component",
}
_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `select` returns. `models`, `results` and `table` are in the order in which the models were given.

    Attributes:
        results: Each model's `Result`, or None if it does not suit the data.
        table: A row for each model: model, k, log_likelihood, num_params, aic, bic, icl, status, flaw, rank, note.
        criterion: The name of the column that ranked them.
        index: The position of the best.
    """

    models: list[Model]
    results: list[Any]
    table: Table
    criterion: str
    index: int

    @property
    def model(self) -> Model:
        """The best model."""
        return self.models[self.index]

    @property
    def result(self) -> Result:
        """Its fit."""
        return self.results[self.index]

    def __repr__(self) -> str:
        return f"{self._title}\n{self._leaders}"

    def _repr_html_(self) -> str:
        return f"<p>{self._title}</p>{self._leaders._repr_html_()}"

    @property
    def _title(self) -> str:
        by_bound = self.criterion == "bic" and all(model.is_variational for model in self.models)
        name = "the evidence bound" if by_bound else self.criterion.upper()
        return f"The best {len(self._leaders)} of {len(self.table)} models, by {name}:"

    @property
    def _leaders(self) -> Table:
        return Table(sorted(self.table, key=lambda row: row["rank"])[:_SHOWN])


def select(
    models: Iterable[Model],
    data: Any,
    *,
    key: Array,
    criterion: str = "bic",
    progress: bool = False,
    **fit_options: Any,
) -> Selection:
    """Fit every model, and rank them: sound fits first (see `Result.flaw`), and then by the criterion.

    Mixtures that differ only in k share one compiled fit. A model that fails is a row of the table that says why.
    With 20,000 rows or more and no `fit_options`, a model that cannot win is left unfinished, as `DROPPED`.
    Autoregressions are all made conditional on as many first steps as the longest needs.

    Args:
        criterion: "aic", "bic" or "icl". The BIC of a `Variational` model is −2 times its evidence bound.
        progress: Show a bar, which needs tqdm.
        **fit_options: For `fit`.

    Raises:
        ValueError: If no model at all can be fitted, as when the data are bad.
    """
    if not isinstance(models, Iterable) or not (models := list(models)):
        raise ValueError("select needs a list of models, such as [Mixture(Gaussian(), k) for k in range(1, 6)].")
    criterion = one_of(criterion, CRITERIA, "criterion")
    for model in models:
        if criterion == "icl" or not require_model(model, "select").has_values:
            require_components(model, "select by ICL" if criterion == "icl" else "select")
        require_criterion(model, criterion)
    models, key = on_the_same_steps(models), as_key(key, "select")
    options = FitOptions.of(fit_options, "select")
    if not is_concrete((models, data, key, options)):
        raise ValueError("select returns a model, which is not an array. Call it outside jit, vmap and grad.")

    require_frequencies(data, "select")
    outcomes = fit_all(models, data, key, fit_options, criterion, progress)
    if all(isinstance(outcome, ValueError) for outcome in outcomes):
        raise outcomes[0]  # type: ignore[misc]
    table = Table(map(_row, models, outcomes))
    order = np.lexsort([[row[name] for row in table] for name in ("num_params", criterion, "flaw")])
    for rank, index in enumerate(order, 1):
        table[index]["rank"] = rank
    results = [outcome.result if isinstance(outcome, Fitted) else None for outcome in outcomes]
    best, result = next((int(index), found) for index in order if (found := results[index]) is not None)
    warn_of_trouble(models[best], result, fixed_length=fit_options.get("tol") == 0)
    return Selection(models, results, table, criterion, best)


def on_the_same_steps(models: list[Any]) -> list[Any]:
    """Likelihoods can be compared only if they are conditional on the same first steps of each series."""
    histories = [model.family.history if model.num_components else 0 for model in models]
    if not (most := max(histories)):
        return models
    if not all(histories):
        raise ValueError(
            "select cannot compare an Autoregression with a family that also models the first steps. For a model "
            "without dynamics, use Autoregression(1, fixed={'coefficients': 0.0})."
        )
    return [model.replace(family=model.family.holding_back(most)) for model in models]


def _row(model: Model, outcome: Fitted | ValueError) -> dict[str, Any]:
    row = {"model": describe(model), "k": getattr(model, "k", None), "log_likelihood": math.nan, "num_params": 0}
    row |= dict.fromkeys(CRITERIA, math.nan)
    if isinstance(outcome, ValueError):
        return row | {"status": Status.INVALID_DATA.name, "flaw": Flaw.FAILED, "rank": 0, "note": str(outcome)}
    result, scores = outcome.result, outcome.scores
    flaw = Flaw(int(result.flaw))
    row |= {name: float(getattr(scores, name)) for name in ("log_likelihood", *CRITERIA)}
    row |= {"num_params": int(scores.num_params), "status": Status(int(result.status)).name, "flaw": flaw, "rank": 0}
    if int(result.status) == Status.DROPPED:
        return row | {"note": "left unfinished, since it cannot win"}
    return row | {
        "note": _FLAWS[flaw] or ("a component rests on a floor" if np.any(np.asarray(result.collapsed)) else "")
    }
