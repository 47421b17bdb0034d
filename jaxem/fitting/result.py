"""What a fit returns."""

import enum
import warnings
from typing import Any

import numpy as np
from jax import Array

from jaxem.core.pytree import Node, Tree


class Status(enum.IntEnum):
    """Why a run ended. `DROPPED` is for runs that the search gave up or skipped, and models that `select` did."""

    CONVERGED = 0
    MAX_STEPS = 1
    DECREASED = 2
    NON_FINITE = 3
    INVALID_DATA = 4
    DROPPED = 5


class FitWarning(UserWarning):
    """A fit did not converge, or a component collapsed."""


class Runs(Node):
    """Every start's `log_likelihood` and `status`. For large data the search scores its runs on a sample."""

    log_likelihood: Array
    status: Array


class Result(Node):
    """The best run of a fit.

    Attributes:
        params: Its last finite parameters.
        log_likelihood: The weighted total at exactly those parameters, with all constants.
        status: An int32 that compares with `Status`.
        num_steps: The steps that it took.
        num_passes: The passes over the data that those steps took.
        collapsed: (k,) whether each component is empty or rests on the variance floor.
        history: F after the E-step of each of the first steps, padded with NaN.
        recorded: `record(params)` at the same points.
        runs: All the runs that were tried.
        flaw: 0 for a sound maximum; 1 if a component holds a mere handful of rows in the midst of others;
            2 if one is empty or a spike there; 3 for a failed run. Runs are ranked by this, then by F.
    """

    params: Tree
    log_likelihood: Array
    status: Array
    num_steps: Array
    num_passes: Array
    collapsed: Array
    history: Array
    recorded: Tree
    runs: Any
    flaw: Array

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED


_ADVICE = {
    Status.MAX_STEPS: "it reached max_steps. Raise that, or go on with init=result.params",
    Status.DECREASED: "the likelihood decreased, so an E-step or M-step does not match the model's density",
    Status.NON_FINITE: "the likelihood or a parameter was not finite. Check the start and the model's formulas",
}


def warn_of_trouble(result: Result, fixed_length: bool) -> None:
    """Warn about a concrete result. A run of fixed length is not expected to converge."""
    status = Status(int(result.status))
    if status in _ADVICE and not (fixed_length and status == Status.MAX_STEPS):
        warnings.warn(f"The fit did not converge: {_ADVICE[status]}.", FitWarning, stacklevel=3)
    if collapsed := np.flatnonzero(result.collapsed).tolist():
        warnings.warn(
            f"Components {collapsed} collapsed: they are empty, or rest on the variance floor. Tied values, "
            "constant or copied columns, or too few rows cause this. Consider fewer components or a prior.",
            FitWarning,
            stacklevel=3,
        )
