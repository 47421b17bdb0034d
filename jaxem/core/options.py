"""Checks of the sizes and names that users pass."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax


def positive_integer(value: Any, name: str, least: int = 1) -> int:
    """A size, which must be known before compiling."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced. Close over it or mark it static.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def one_of(value: Any, choices: Sequence[str], name: str) -> str:
    """An option in lower case."""
    if str(value).lower() not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
    return str(value).lower()
