"""What a fit returns."""

import enum
import warnings
from typing import Any

import numpy as np
from jax import Array

from jaxem.data.padding import Widened
from jaxem.data.resolution import chosen_floors
from jaxem.data.rounding import ADVICE
from jaxem.numerics.control import fetch, is_concrete, on_device
from jaxem.numerics.pytree import Node, Params, Tree
from jaxem.protocols.model import Model


class Status(enum.IntEnum):
    """Why a run ended. `DROPPED` is for runs that the search gave up or skipped, and models that `select` did."""

    CONVERGED = 0
    MAX_STEPS = 1
    DECREASED = 2
    NON_FINITE = 3
    INVALID_DATA = 4
    DROPPED = 5


class Flaw(enum.IntEnum):
    """What is wrong with a maximum. Runs are ranked by this, and then by F."""

    SOUND = 0
    HANDFUL = 1
    """A component holds a mere handful of rows, in the midst of others."""
    SPIKE = 2
    """A component is empty, or has shrunk onto tied values or a few close rows in the midst of others."""
    FAILED = 3
    ROUNDED = 4
    """A component is so narrow that the floats which hold the data cannot resolve it."""


class FitWarning(UserWarning):
    """A fit did not converge, or a component collapsed."""


class Runs(Node):
    """Every start's `log_likelihood`, `status` and `flaw`. For large data the search scores its runs on a sample."""

    log_likelihood: Array
    status: Array
    flaw: Array

    @classmethod
    def of_one(cls, result: "Result") -> "Runs":
        return cls(*(entry[None] for entry in fetch((result.log_likelihood, result.status, result.flaw))))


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
        flaw: An int32 that compares with `Flaw`.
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
        return self.status == Status.CONVERGED.value

    def narrowed(self, widened: Widened) -> "Result":
        """The result of a plain call, in JAX's arrays and without the idle components."""
        k, collapsed = getattr(widened.model, "k", 0), np.asarray(self.collapsed)
        own = self.replace(collapsed=np.delete(collapsed, np.s_[k - widened.idle : k])) if widened.idle else self
        return on_device(widened.narrow(own))

    def __repr__(self) -> str:
        if not (
            isinstance(self.status, Array | np.ndarray | np.generic) and is_concrete(self) and self.status.ndim == 0
        ):
            return super().__repr__()
        head = f"{Status(int(self.status)).name} after {self.num_steps} steps, log-likelihood {self.log_likelihood:.8g}"
        head += f", flaw {Flaw(int(self.flaw)).name}" if self.flaw else ""
        head += f", collapsed {np.flatnonzero(self.collapsed).tolist()}" if np.any(self.collapsed) else ""
        with np.printoptions(precision=4, threshold=64, edgeitems=2):
            return "\n".join([f"Result: {head}", *_lines("", self.params)])


def _lines(name: str, value: Any) -> list[str]:
    """The values, each under the name by which it is read."""
    if isinstance(value, Params):
        parts = {f"{name}.{key}".lstrip("."): part for key, part in value._shown().items()}
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = {f"{name or 'params'}[{key!r}]": part for key, part in items}
    else:
        label = f"  {name or 'params'}: "
        return [label + (np.array2string(np.asarray(value), prefix=label) if hasattr(value, "shape") else repr(value))]
    return [line for key, part in parts.items() for line in _lines(key, part)]


_ADVICE = {
    Status.MAX_STEPS: "it reached max_steps. Raise that, or go on with init=result.params",
    Status.DECREASED: "the likelihood decreased, so an E-step or M-step does not match the model's density",
    Status.NON_FINITE: "the likelihood or a parameter was not finite. Check the start and the model's formulas",
}


def warn_of_trouble(model: Model, result: Result, fixed_length: bool) -> None:
    """Warn about a concrete result. A run of fixed length is not expected to converge."""
    status = Status(int(result.status))
    if status in _ADVICE and not (fixed_length and status == Status.MAX_STEPS):
        warnings.warn(f"The fit did not converge: {_ADVICE[status]}.", FitWarning, stacklevel=3)
    if int(result.flaw) == Flaw.ROUNDED:
        warnings.warn(f"The floats are too coarse to resolve a component. {ADVICE}", FitWarning, stacklevel=3)
    elif (collapsed := np.flatnonzero(result.collapsed).tolist()) and not (chosen_floors(model) and result.flaw == 0):
        warnings.warn(
            f"Components {collapsed} collapsed: they are empty, or rest on the variance floor. Tied values, "
            "constant or copied columns, or too few rows cause this. Consider fewer components or a prior.",
            FitWarning,
            stacklevel=3,
        )
