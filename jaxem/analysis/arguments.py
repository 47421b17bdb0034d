"""Checks of the arguments that the analyses share."""

import inspect
from collections.abc import Sequence
from typing import Any

from jaxem.data.arrays import Data, Derived
from jaxem.fitting.fit import fit, make_plan
from jaxem.fitting.result import Result
from jaxem.numerics.pytree import Node, Tree, static
from jaxem.protocols.model import Model

_TRACED = ("algorithm", "tol", "max_steps")


def as_given(x: Tree) -> Tree:
    """Observations that a model has seen, in a form that it reads."""
    return x.raw if isinstance(x, Derived) else x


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

    def fit(self, model: Model, data: Data, **more: Any) -> Result:
        return fit(model, data, **self.traced, **dict(self.structural), **more)
