"""The parameters of a state-space model, their values by name, and the values that a user fixes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.names import NamedParams
from jaxem.models.state_space.equation import Constraint, Equation
from jaxem.numerics.checks import check_names
from jaxem.numerics.control import is_concrete
from jaxem.numerics.linalg import diagonal_matrix

WEIGHTS = {
    "initial": ("initial_mean",),
    "transition": ("transition", "transition_coefficients", "transition_offset"),
    "emission": ("emission", "emission_coefficients", "emission_offset"),
}
"""For each equation, the values that make up its weights."""

NAMES = tuple(name for part, weights in WEIGHTS.items() for name in (*weights, f"{part}_covariance"))


class Sizes(NamedTuple):
    """The numbers of state variables, observed columns and inputs."""

    dim: int
    columns: int
    inputs: int

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        m, d, p = self
        shapes = [(m,), (m, m), (m, m), (m, p), (m,), (m, m), (d, m), (d, p), (d,), (d, d)]
        return dict(zip(NAMES, shapes, strict=True))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in NAMES if self.inputs or not name.endswith("coefficients"))


class StateSpaceParams(NamedParams):
    """The equations of the first state, of each later state, and of each observation."""

    first: Equation
    dynamics: Equation
    observation: Equation

    @property
    def value_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.sizes.names

    @property
    def equations(self) -> tuple[Equation, Equation, Equation]:
        return self.first, self.dynamics, self.observation

    @property
    def sizes(self) -> Sizes:
        dim, (columns, width) = self.first.lower.shape[-1], self.observation.weights.shape[-2:]
        return Sizes(dim, columns, width - dim - 1)

    @property
    def initial_mean(self) -> Array:
        return self.first.weights[..., 0]

    @property
    def initial_covariance(self) -> Array:
        return self.first.covariance

    @property
    def transition(self) -> Array:
        return self.dynamics.weights[..., : self.sizes.dim]

    @property
    def transition_coefficients(self) -> Array:
        return self.dynamics.weights[..., self.sizes.dim : -1]

    @property
    def transition_offset(self) -> Array:
        return self.dynamics.weights[..., -1]

    @property
    def transition_covariance(self) -> Array:
        return self.dynamics.covariance

    @property
    def emission(self) -> Array:
        return self.observation.weights[..., : self.sizes.dim]

    @property
    def emission_coefficients(self) -> Array:
        return self.observation.weights[..., self.sizes.dim : -1]

    @property
    def emission_offset(self) -> Array:
        return self.observation.weights[..., -1]

    @property
    def emission_covariance(self) -> Array:
        return self.observation.covariance


def in_full(name: str, value: Array, shape: tuple[int, ...]) -> Array:
    """A value in its full shape. A number fills it. For a square matrix, a number or a vector is the diagonal."""
    if (name == "transition" or name.endswith("covariance")) and value.shape in ((), shape[:1]):
        return diagonal_matrix(jnp.broadcast_to(value, shape[:1]))
    if value.shape not in ((), shape):
        raise ValueError(f"{name} must have shape {shape} for this model and these data, but has {value.shape}.")
    return jnp.broadcast_to(value, shape)


def joined(part: str, values: Mapping[str, Array], sizes: Sizes, dtype: Any) -> tuple[Array, Array]:
    """The weights and the covariance of one equation, with NaN for the values that are not given."""
    *weights, covariance = (
        in_full(name, values[name].astype(dtype), shape) if name in values else jnp.full(shape, jnp.nan, dtype)
        for name in (*WEIGHTS[part], f"{part}_covariance")
        for shape in [sizes.shapes[name]]
    )
    return jnp.column_stack(weights), covariance


class Pattern(NamedTuple):
    """What is known of the fixed values before compiling.

    Attributes:
        diagonal: The equations whose covariance is diagonal.
        free: The fixed values that are known to have free entries too.
        traced: Those whose entries are not known.
        has_noiseless: Some state variable has a transition variance of 0.
    """

    diagonal: tuple[str, ...] = ()
    free: tuple[str, ...] = ()
    traced: tuple[str, ...] = ()
    has_noiseless: bool = False

    def constraints(self, fixed: Mapping[str, Array], sizes: Sizes, dtype: Any) -> list[Constraint]:
        """One for each equation."""
        if not sizes.inputs and (extra := sorted(fixed.keys() - sizes.names)):
            raise ValueError(f"{extra[0]} is fixed, but there are no inputs. Pass the data as a tuple (inputs, x).")
        if sizes.inputs and self.has_noiseless and "transition_coefficients" not in fixed:
            raise ValueError(_STUCK.format("transition_coefficients"))
        found = []
        for part, names in WEIGHTS.items():
            weights, covariance = joined(part, fixed, sizes, dtype)
            is_diagonal, is_uniform = (
                part in self.diagonal or len(weights) == 1,
                {*self.free, *self.traced}.isdisjoint(names),
            )
            held = weights if fixed.keys() & names else None, covariance if f"{part}_covariance" in fixed else None
            found.append(Constraint(*held, is_diagonal, is_uniform))
        return found


_STUCK = "EM cannot estimate {} for a state variable whose transition variance is fixed at 0. Fix its row there too."


def read_fixed(fixed: Any, dim: int) -> tuple[dict[str, Array], Pattern]:
    """A user's fixed values as arrays, checked as far as they are not traced."""
    if not isinstance(fixed, Mapping):
        raise ValueError(f"fixed must be a dict from the names of values to the values, not {fixed!r}.")
    check_names(fixed, NAMES, "fixed in StateSpace", complete=False)
    values = {name: read_value(name, value, partial=True) for name, value in fixed.items()}
    known = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, shape in Sizes(dim, 0, 0).shapes.items():
        if name in values and 0 not in shape:  # the other shapes depend on the data
            jax.eval_shape(functools.partial(in_full, name, shape=shape), values[name])

    def is_diagonal(name: str) -> bool:
        if name not in known or known[name].ndim < 2:
            return name in values and values[name].ndim < 2
        return not np.any(known[name][~np.eye(len(known[name]), dtype=bool)])

    def free_rows(name: str) -> Any:
        free = np.isnan(known[name]) if name in known else np.asarray(name not in values)
        return free.any(1) if free.ndim == 2 else free

    noise = known.get("transition_covariance", np.ones(()))
    noiseless = (np.diagonal(noise) if noise.ndim == 2 else noise) == 0
    for name in WEIGHTS["transition"]:
        if (name in values or not name.endswith("coefficients")) and np.any(free_rows(name) & noiseless):
            raise ValueError(_STUCK.format(name))
    diagonal = tuple(part for part in WEIGHTS if is_diagonal(f"{part}_covariance"))
    free = tuple(name for name in sorted(known) if np.isnan(known[name]).any())
    return values, Pattern(diagonal, free, tuple(sorted(values.keys() - known.keys())), bool(noiseless.any()))


def read_value(name: str, value: Any, partial: bool) -> Any:
    """One value as floats, in NumPy unless it is traced. If it is `partial`, NaN marks its free entries."""
    if isinstance(value, str):
        if not (partial and value == "diagonal" and (name == "transition" or name.endswith("covariance"))):
            raise ValueError(f'{name} must hold numbers, not {value!r}. Only a fixed square matrix can be "diagonal".')
        value = np.nan
    if not is_concrete(value):
        return 1.0 * jnp.asarray(value)
    value = np.asarray(value)
    value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype if value.dtype == np.float32 else float))
    if np.isinf(value).any() or (not partial and np.isnan(value).any()):
        raise ValueError(f"{name} must be finite, but is {value}.")
    if name.endswith("covariance"):
        _check_covariance(name, np.diag(np.atleast_1d(value)) if value.ndim < 2 else value)
    return value


def _check_covariance(name: str, matrix: np.ndarray) -> None:
    if matrix.shape != (len(matrix),) * 2 or not np.allclose(matrix, matrix.T, 1e-4, 0, equal_nan=True):
        raise ValueError(f"{name} must be a symmetric matrix, a vector of variances or one variance, but is {matrix}.")
    free = np.isnan(matrix)
    in_block = np.diagonal(free)
    fixed_beside = np.any(np.nan_to_num(matrix)[in_block])
    if fixed_beside or np.any((free.astype(int) @ free > 0) != free):
        raise ValueError(
            f"The free entries of {name} must form blocks on the diagonal, in some order of the rows, with zeros in "
            f"the rest of their rows. Other patterns have no closed-form M-step, and this is one:\n{matrix}"
        )
    held = matrix[~in_block][:, ~in_block].astype(float)
    scale = np.sqrt(np.where(np.diagonal(held) == 0, 1, np.abs(np.diagonal(held))))
    least = np.linalg.eigvalsh(held / scale / scale[:, None]).min(initial=1)
    if least <= 0 if name == "emission_covariance" else least < -1e-5:
        kind = "definite. For noiseless data use a small variance" if name.startswith("emission") else "semidefinite"
        raise ValueError(f"{name} must be positive {kind}. It is {matrix}.")
