"""Each step of a series as a regression on the steps before it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.families.gaussian.structures import NAMES, Structure
from jaxem.families.gaussian.values import out_of_range
from jaxem.families.regression.lags import CarefulKernel, FastKernel, Lagged, lagged
from jaxem.families.regression.least_squares import LeastSquares
from jaxem.families.regression.lines import Lines
from jaxem.numerics.checks import Faults, as_matrix, one_of, positive_integer
from jaxem.numerics.dynamics import Dynamics
from jaxem.numerics.pytree import Stats, Tree, epsilon, static
from jaxem.protocols.family import Kernel, Recurrent, Values

_NEARBY = 15  # steps over which a start measures the dynamics around each one
_MOST_CORRELATIONS = 64  # beyond them a start looks only at each column's own lags


class AutoregressionParams(Lines):
    """`intercept` (k, d), `coefficients` (k, order, d, d) with the latest lag first, and `covariance` (k, d, d)."""

    @property
    def lines(self) -> Lines:
        k, order, d, _ = self.coefficients.shape
        coefficients = self.coefficients.swapaxes(1, 2).reshape(k, d, order * d)
        return Lines(self.intercept, coefficients, self.log_scale, self.frame, self.slopes)

    @classmethod
    def like(cls, lines: Lines) -> "AutoregressionParams":
        k, d, p = lines.coefficients.shape
        coefficients = lines.coefficients.reshape(k, d, p // d, d).swapaxes(1, 2)
        return cls(lines.intercept, coefficients, lines.log_scale, lines.frame, lines.slopes)


class Autoregression(LeastSquares, Recurrent):
    """x_t = intercept + Σ_j coefficients[j] · x_t−1−j + normal noise (Hamilton, 1990).

    It takes the series itself. In an `HMM` each step has a state; in a `Mixture` each row is a whole (t, d) series.
    The likelihood is conditional on each series' first `order` steps. The values are `intercept` (k, d),
    `coefficients` (k, order, d, d) and `covariance` (k, d, d). The prior is `NormalInverseGamma`.

    Attributes:
        order: The number of lags.
        covariance: "full", "tied" (one full matrix for all), "diag" or "spherical".
        hold_back: Condition on this many first steps, at least `order`, so that different orders can be compared.
        missing: Whether cells may be NaN. After a gap the likelihood is conditional again, as at the start.
    """

    order: int = static()
    covariance: str = static(default="full")
    _: dataclasses.KW_ONLY
    hold_back: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        covariance = one_of(self.covariance, tuple(NAMES), "covariance")
        self._set(order=positive_integer(self.order, "order"), covariance=covariance)
        if self.hold_back is not None:
            self._set(hold_back=positive_integer(self.hold_back, "hold_back", least=self.order))
        self.check_fixed((*Lines.value_names, "cholesky"), covariance)

    @property
    def structure(self) -> Structure:
        return Structure.named(self.covariance)

    def kernel(self, params: AutoregressionParams) -> Kernel:
        return CarefulKernel(self.order, self.history, self.residual_kernel(params))

    def fast_kernel(self, params: Tree, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        if {"intercept", "coefficients"} & set(self.fixed or {}) or (self.missing and params.intercept.shape[1] > 1):
            return None
        return FastKernel.of(self.order, self.history, params.lines, log_weights)

    def width(self, x: Lagged | Array, k: int) -> int:
        d, size = _columns(x), (self.order + 1) * _columns(x)
        each = self.lines_width(size - d, d, k) if self.missing or self.fixed else k * (d + 1) + size * (size + 5) // 2
        return _steps_in_row(x) * each

    # Time.

    @property
    def history(self) -> int:
        return self.hold_back or self.order

    def holding_back(self, steps: int) -> "Autoregression":
        return self if steps == self.history else self.replace(hold_back=steps)

    def with_history(self, x: Tree, position: Array, dtype: Any) -> Lagged:
        if isinstance(x, Lagged):
            return x
        steps = lagged(jnp.moveaxis(_as_series(x, dtype), 0, -1), self.order, self.history, position.T)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), steps)

    def dynamics(self, params: AutoregressionParams) -> Dynamics:
        return Dynamics(params.intercept, params.lines.coefficients, params.cholesky)

    def next_past(self, x: Lagged) -> Array:
        return jnp.concatenate([x.raw, x.past], 1)[:, : x.past.shape[1]]

    def _steps(self, x: Lagged | Array) -> Lagged:
        """All steps, one a row."""
        if isinstance(x, Lagged):
            return x
        steps = self.with_history(x, jnp.arange(x.shape[1])[None], x.dtype)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), steps)

    # Observations.

    def observe(self, x: Tree, dtype: Any) -> Lagged | Array:
        if isinstance(x, Lagged):
            return x.replace(raw=as_matrix(x.raw, dtype, "Autoregression"))
        return _as_series(x, dtype)

    def faults(self, x: Lagged | Array) -> Faults:
        cells, steps = self.measured(x), self._steps(x)
        if not isinstance(x, Lagged):  # NaN after a series has ended only pads it
            ended = lax.cummin(jnp.isnan(x).all(2, keepdims=True).astype(jnp.int8), 1, reverse=True)
            cells = jnp.where(ended > 0, 0, x)
        sizes = {cause: mask.reshape(len(cells), -1).any(1) for cause, mask in out_of_range(steps.raw).items()}
        nothing = f"has nothing to model. No series has a step that follows {self.history} known ones"
        return super().faults(cells) | sizes | {nothing: jnp.broadcast_to(~jnp.any(steps.modelled > 0), len(cells))}

    def modelled(self, x: Lagged | Array) -> Array | float:
        return x.modelled if isinstance(x, Lagged) else 1.0

    def measured(self, x: Lagged | Array) -> Array:
        return x.raw if isinstance(x, Lagged) else x

    def with_floor(self, stats: Stats, floor: Tree) -> Stats:
        """Whole series have a floor for each step and column."""
        d = (stats["moments"].shape[1] - 1) // (self.order + 1)
        return super().with_floor(stats, None if floor is None else floor.reshape(-1, d).min(0))

    def given(self, x: Lagged | Array) -> Array:
        return self.measured(x)

    def sample(self, params: AutoregressionParams, z: Array, key: Array, given: Tree) -> Array:
        """Series that keep the first steps of the `given` ones. Where those are NaN, they start from rest."""
        dynamics, n, d = self.dynamics(params), len(z), params.intercept.shape[1]
        given = given[:, :, None] if isinstance(given, Array) and given.ndim == 2 else given
        if not isinstance(given, Array) or given.ndim != 3 or len(given) not in (1, n) or given.shape[2] not in (1, d):
            raise ValueError(
                f"Autoregression needs given= the length, or ({n}, t, {d}) series whose first steps the draws keep."
            )
        first = jnp.arange(length := given.shape[1])[None, :, None] < self.history
        kept = jnp.broadcast_to(jnp.where(first, given.astype(params.intercept.dtype), jnp.nan), (n, length, d))
        z = jnp.broadcast_to(z.reshape(n, -1), (n, length))
        return dynamics.simulate(dynamics.at_rest()[z[:, 0]], z, key, kept)

    # Starts.

    def blank(self, x: Lagged | Array, weights: Array, k: int, key: Array) -> AutoregressionParams:
        steps = self._steps(x)
        weights = jnp.repeat(weights, _steps_in_row(x)) * steps.modelled
        return AutoregressionParams.like(self.blank_lines(steps.past, steps.raw, weights, k))

    def points(self, x: Lagged | Array) -> Array:
        """The level, the size of the moves and their correlations with the past: of a series, or around a step."""
        steps, d = self._steps(x), _columns(x)
        known = (steps.modelled[:, None] > 0) & ~jnp.isnan(steps.raw).any(1, keepdims=True)
        origin = steps.raw[jnp.argmax(known)][None]
        past = jnp.where(known, steps.past - jnp.tile(origin, (1, self.order)), 0)
        move = jnp.where(known, steps.raw - steps.past[:, :d], 0)

        def total(cells: Array) -> Array:
            if isinstance(x, Lagged):
                return lax.reduce_window(cells, 0.0, lax.add, (_NEARBY, 1), (1, 1), "SAME")
            return cells.reshape(len(x), -1, cells.shape[1]).sum(1)

        columns, (i, j) = jnp.column_stack([move, past]), jnp.indices((d, self.order * d)).reshape(2, -1)
        if len(i) > _MOST_CORRELATIONS:
            i, j = j[: self.order * d] % d, j[: self.order * d]
        count = total(known.astype(move.dtype))
        mean, squares, products = (total(cells) / count for cells in (columns, columns**2, move[:, i] * past[:, j]))
        spread = jnp.sqrt(jnp.maximum(squares - mean**2, 16 * epsilon(squares) * squares))
        correlation = (products - mean[:, i] * mean[:, d + j]) / (spread[:, i] * spread[:, d + j])
        points = jnp.column_stack([mean[:, d : 2 * d], jnp.log(spread[:, :d]), correlation])
        return jnp.where(jnp.isfinite(points), points, jnp.nan)

    def min_rows(self, x: Lagged | Array) -> int:
        return math.ceil((2 * (self.order + 1) * _columns(x) + 1) / max(_steps_in_row(x) - self.history, 1))

    # Parameters.

    def params(self, values: Values, k: int) -> AutoregressionParams:
        arrays, name = self.read_values(values, "covariance")
        intercept, coefficients = arrays["intercept"], arrays["coefficients"]
        d = intercept.shape[-1] if intercept.ndim == 2 else "d"
        if intercept.shape != (k, d) or coefficients.shape != (k, self.order, d, d):
            raise ValueError(
                f"Autoregression needs an intercept of shape ({k}, {d}) and coefficients of shape "
                f"({k}, {self.order}, {d}, {d}), but got {intercept.shape} and {coefficients.shape}."
            )
        coefficients = coefficients.swapaxes(1, 2).reshape(*intercept.shape, -1)
        return AutoregressionParams.like(self.lines_of(intercept, coefficients, arrays[name], name, self.covariance))


def _as_series(x: Tree, dtype: Any) -> Array:
    """(n, t, d) floats."""
    if not isinstance(x, Array) or x.ndim not in (2, 3) or 0 in x.shape[1:]:
        raise ValueError(
            f"Autoregression needs n series, as (n, t, d) or (n, t), but got {jax.tree.map(jnp.shape, x)}. "
            "For the regimes within one series, use it in an HMM."
        )
    return (x[:, :, None] if x.ndim == 2 else x).astype(dtype)


def _columns(x: Lagged | Array) -> int:
    """Of observations with the rows first."""
    return (x.raw if isinstance(x, Lagged) else x).shape[-1]


def _steps_in_row(x: Lagged | Array) -> int:
    return 1 if isinstance(x, Lagged) else x.shape[1]
