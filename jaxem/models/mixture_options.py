"""Checking what a user passed to `Mixture`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxem.core.family import check_names
from jaxem.core.gate import Gate
from jaxem.models.held import checked_components
from jaxem.models.unlike import Unlike
from jaxem.models.weights import ConstantGate, checked_fixed
from jaxem.priors import Dirichlet


def as_family(family: Any, k: Any) -> tuple[Any, Any]:
    """`(family, k)`, with a list of families made into one."""
    if isinstance(family, list | tuple):
        family = Unlike(list(family))
    if not isinstance(family, Unlike):
        return family, k
    if k is not None and k != len(family.families):
        raise ValueError(f"k is {k}, but the list holds {len(family.families)} families. Leave k out.")
    return family, len(family.families)


def checked_options(model: Any) -> dict[str, Any] | None:
    """Raise `ValueError` for options that make no sense. Returns `fixed` as arrays."""
    m = model.num_components
    if model.gate is not None and not isinstance(model.gate, Gate):
        raise ValueError(f"gate must be an instance such as jaxem.LinearGate(), not {model.gate!r}.")
    if model.background is not None:
        if not hasattr(model.background, "log_density"):
            raise ValueError(f"background must be jaxem.Uniform(low, high), not {model.background!r}.")
        if isinstance(model.family, Unlike):
            raise ValueError("With a list of families, put jaxem.Uniform(low, high) in the list, not in background.")
    if model.prior is not None:
        if not isinstance(model.prior, Dirichlet):
            raise ValueError(
                f"A mixture's prior is on its weights, so it must be a jaxem.priors.Dirichlet, not {model.prior!r}. "
                "Give other priors to the family."
            )
        if not isinstance(model.gate, ConstantGate | None):
            raise ValueError(f"{type(model.gate).__name__} has no weights for a Dirichlet prior to act on.")
        if np.shape(model.prior.concentration) not in ((), (m,)):
            raise ValueError(f"The prior needs one concentration, or {m}, not {np.shape(model.prior.concentration)}.")
    return None if model.fixed is None else _checked_fixed(model)


def _checked_fixed(model: Any) -> dict[str, Any]:
    if not isinstance(model.fixed, Mapping):
        raise ValueError(f"fixed must be a dict such as {{'weights': [0.5, 0.5]}}, not {model.fixed!r}.")
    check_names(model.fixed, ("weights", "components"), "fixed in Mixture", complete=False)
    fixed = dict(model.fixed)
    if "weights" in fixed:
        if model.gate is not None:
            raise ValueError("With a gate the weights depend on the row, so they cannot be fixed.")
        fixed["weights"] = checked_fixed(fixed["weights"], model.num_components)
    if "components" in fixed:
        fixed["components"] = checked_components(model.family, model.k, fixed["components"])
    return fixed
