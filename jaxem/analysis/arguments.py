"""Checks of the arguments that the analyses share."""

import inspect
from collections.abc import Sequence
from typing import Any

from jaxem.core.data import Data
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree, static
from jaxem.fitting.fit import fit, make_plan
from jaxem.fitting.result import Result
from jaxem.models.unlike import Views

_TRACED = ("algorithm", "tol", "max_steps")


def require_components(model: Any, caller: str) -> None:
    """Raise `ValueError` unless the model has components, and with them named values and a parameter count."""
    if not isinstance(model, ComponentModel):
        raise ValueError(
            f"{caller} needs a model with components, such as jaxem.Mixture(jaxem.Gaussian(), 3) or an HMM, "
            f"not a {type(model).__name__}."
        )


def one_of(value: Any, choices: Sequence[str], name: str) -> str:
    """An option in lower case."""
    if str(value).lower() not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
    return str(value).lower()


def as_given(x: Tree) -> Tree:
    """Observations that a model has seen, in a form that it reads. Unlike components keep a copy for each family."""
    return x.raw if isinstance(x, Views) else x


class FitOptions(Node):
    """A user's options for `fit`, as a pytree that can enter compiled code."""

    traced: dict[str, Any]
    structural: tuple[tuple[str, Any], ...] = static()

    @classmethod
    def of(cls, options: dict[str, Any], caller: str, without: Sequence[str] = ()) -> "FitOptions":
        """The options, checked. Those named in `without` have no meaning for the caller."""
        refused = {"model", "data", "key", "axis_name", "progress", *without}
        known = [name for name in inspect.signature(fit).parameters if name not in refused]
        if unknown := sorted(options.keys() - known):
            raise ValueError(f"{caller} has no use for {unknown}. The options that it hands to fit are {known}.")
        if not isinstance(options.get("init"), str | None):
            raise ValueError(f"{caller} fits several models, so init must name a starting method, not hold parameters.")
        traced = {name: options.get(name) for name in _TRACED}
        # Once traced, a bad number would pass.
        make_plan(traced["algorithm"], traced["tol"], traced["max_steps"], "gain", 0, None)
        return cls(traced, tuple(sorted((name, value) for name, value in options.items() if name not in _TRACED)))

    def fit(self, model: ComponentModel, data: Data, **more: Any) -> Result:
        return fit(model, data, **self.traced, **dict(self.structural), **more)
