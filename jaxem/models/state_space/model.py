"""The linear Gaussian state-space model."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.arrays import Data, as_arrays
from jaxem.data.padding import Padded, Slack
from jaxem.data.rows import Rows
from jaxem.data.tiling import Use
from jaxem.models.distributions import Normal
from jaxem.models.hmm import sequences
from jaxem.models.hmm.sequences import Length, Sequences, for_each_step, length_of
from jaxem.models.state_space import m_step
from jaxem.models.state_space.equation import Constraint, Equation
from jaxem.models.state_space.layout import Tiles, split
from jaxem.models.state_space.m_step import Metric
from jaxem.models.state_space.params import (
    NAMES,
    WEIGHTS,
    Pattern,
    Sizes,
    StateSpaceParams,
    joined,
    read_fixed,
    read_value,
)
from jaxem.models.state_space.passes import GaussianPaths, Passes, Sums
from jaxem.models.state_space.start import subspace_start
from jaxem.models.state_space.symmetry import count_params
from jaxem.numerics.checks import Faults, any_in_row, as_matrix, check_names, positive_integer
from jaxem.numerics.control import across, compiled, is_concrete
from jaxem.numerics.linalg import diagonal, unit_lower
from jaxem.numerics.pytree import Tree, cast, float_type, static
from jaxem.protocols.family import Values
from jaxem.protocols.model import Coordinates, Model, Statistics, Update

_TILE = 2**16  # time steps that an analysis reads at once


class Series(Sequences):
    """Sequences, with a copy of them that is `arranged` for repeated passes, and the mean of their inputs."""

    arranged: Any = None
    input_mean: Any = None


class _Cells:
    """Reads and checks the time steps, as a family does for an HMM."""

    history = 0

    history = 0

    def __init__(self, missing: bool) -> None:
        self.missing = missing

    def read(self, x: Any) -> Any:
        return x

    def observe(self, x: Tree, dtype: Any) -> Tree:
        if isinstance(x, tuple) and len(x) != 2:
            raise ValueError(f"StateSpace reads x or a tuple (inputs, x), but got a tuple of {len(x)}.")
        parts = tuple(as_matrix(part, dtype, "StateSpace") for part in (x if isinstance(x, tuple) else [x]))
        return parts if isinstance(x, tuple) else parts[0]

    def faults(self, x: Tree) -> Faults:
        inputs, x = split(x)
        faults = {"holds infinity": any_in_row(jnp.isinf, x)}
        if inputs.size:
            faults["has an input that is NaN or infinite"] = ~jnp.isfinite(inputs).all(1)
        if not self.missing:
            faults["holds NaN. If that means missing, give StateSpace missing=True"] = any_in_row(jnp.isnan, x)
        return faults


class StateSpace(Model):
    """A linear Gaussian state-space model, fitted by EM with a Kalman smoother (Shumway and Stoffer, 1982).

        z_0 ~ N(initial_mean, initial_covariance)
        z_t = transition · z_t−1 + transition_offset + N(0, transition_covariance)
        x_t = emission · z_t + emission_offset + N(0, emission_covariance)

    A row of the data is a sequence, as for an HMM. With data `(inputs, x)`, the inputs of step t add to the last two
    lines through `transition_coefficients` and `emission_coefficients`.

    Attributes:
        dim: The number of state variables.
        fixed: Values to hold, by name. NaN entries stay free. A square matrix may also be given as its diagonal, or
            as "diagonal" for a free one.
        missing: NaN in x marks a missing cell.
    """

    dim: int = static()
    _: dataclasses.KW_ONLY
    fixed: Mapping[str, Any] | None = None
    missing: bool = static(default=False)
    pattern: Pattern = static(default=Pattern(), init=False, repr=False)

    sequential = True
    has_values = True

    def __post_init__(self) -> None:
        self._set(dim=positive_integer(self.dim, "dim, the number of state variables,"), missing=bool(self.missing))
        fixed, pattern = (None, Pattern()) if self.fixed is None else read_fixed(self.fixed, self.dim)
        self._set(fixed=fixed, pattern=pattern)

    @property
    def has_metric(self) -> bool:
        return True

    @property
    def is_slow(self) -> bool:
        return True

    @property
    def num_starts(self) -> int:
        return 12

    @property
    def agreeing_starts(self) -> int:
        return 3

    def _constraints(self, params: StateSpaceParams) -> list[Constraint]:
        return self.pattern.constraints(self.fixed or {}, params.sizes, params.first.lower.dtype)

    def _passes(self, params: StateSpaceParams) -> Passes:
        return Passes(params, self.missing, self._constraints(params)[2].is_diagonal)

    # Data.

    @property
    def _cells(self) -> Any:
        return _Cells(self.missing)

    def read(self, data: Any) -> Data:
        return super().read(sequences.stack_listed(self._cells, data))

    def observe(self, data: Data, dtype: Any) -> Data:
        if data.gate is not None or data.labels is not None:
            raise ValueError("StateSpace takes no gate and no labels. Pass inputs as a tuple (inputs, x).")
        return sequences.observe(self._cells, 0, data, dtype)

    def row_faults(self, data: Data) -> Faults:
        return sequences.faults(self._cells, self.active, data)

    def width(self, data: Data) -> int:
        return length_of(data.x) * (split(data.x)[1].shape[2] + 16 * self.dim**2)

    def padded(self, data: Data, slack: Slack) -> Padded:
        return sequences.padded(data, slack)

    def prepare(
        self, data: Data, dtype: Any, axis_name: Any = None, most: int | None = None, use: Use = Use.MANY
    ) -> Series:
        data = self.observe(data, dtype)
        most = min(len(data.lengths), max(_TILE // length_of(data.x), 1), 255)
        rows = self.tile(data, dtype, axis_name, most, use)
        data = rows.data()
        weights = jnp.where(sequences.present(data), data.weights[:, None], 0)
        sums = jnp.where(data.weights > 0, data.lengths, 0).sum(dtype=dtype), jnp.sum(data.weights * data.lengths)
        count, steps, inputs = across(lax.psum, (*sums, jnp.einsum("nt,ntp->p", weights, split(data.x)[0])), axis_name)
        rows = rows.replace(count=count)
        return Series(**vars(rows), steps=steps, arranged=self._tiles(data), input_mean=inputs / steps)

    def _tiles(self, data: Data) -> Tiles:
        return Tiles.of(data, self.dim, self.missing)

    def num_observations(self, rows: Series) -> Array:
        return rows.steps

    # The steps.

    def _centre(self, params: StateSpaceParams, rows: Series | None = None) -> Array:
        """What the state and the inputs are taken about. Statistics that are to add cannot use their own rows."""
        inputs = jnp.zeros_like(params.emission_coefficients[0]) if rows is None else rows.input_mean
        return lax.stop_gradient(jnp.concatenate([params.initial_mean, inputs]))

    def _statistics(self, params: StateSpaceParams, rows: Series, centre: Array) -> Statistics:
        log_likelihood, sums = across(lax.psum, self._passes(params).sums(rows.arranged, centre), rows.axis_name)
        rounding_error = m_step.rounding_error(*lax.stop_gradient((params, sums, centre, log_likelihood)))
        return Statistics(rows.total, log_likelihood, rounding_error, sums=sums)

    def _maximize(self, about: StateSpaceParams, stats: Statistics, centre: Array) -> Update:
        params, metric = m_step.em_step(about, self._constraints(about), stats.sums, centre)
        return Update.of(params, stats).replace(shares=metric)

    def statistics(self, params: Tree, rows: Any, about: Tree = None) -> Statistics:
        centre = self._centre(params if about is None else about)
        stats = self._statistics(params, rows, centre)
        if about is None:
            return stats
        sums = stats.sums
        moved = map(Equation.recentred, params.equations, sums.equations, about.equations, m_step.centres(centre))
        score = sums.score + sums.information @ (params.initial_mean - about.initial_mean)
        return stats.replace(sums=Sums(tuple(moved), score, sums.information))

    def maximize(self, about: Tree, stats: Statistics) -> Update:
        return self._maximize(about, stats, self._centre(about))

    def update(self, params: Tree, rows: Any) -> Update:
        centre = self._centre(params, rows)
        return self._maximize(params, self._statistics(params, rows, centre), centre)

    def can_maximize(self, params: Tree, shares: Any, count: Array, rows: Rows) -> Array:
        return count >= 4 * sum(params.sizes)

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        tiles = self._tiles(rows.data())  # an analysis may have cut `rows` down to some of them
        return tiles.by_sequence(self._passes(params).log_prob(tiles), rows.size)

    def log_likelihood(self, params: Tree, rows: Any) -> Array:
        total = jnp.sum(rows.arranged.weights * self._passes(params).log_prob(rows.arranged))
        return across(lax.psum, total, rows.axis_name)

    def posterior(self, params: Tree, rows: Any) -> GaussianPaths:
        return self._passes(params).smoothed(rows.arranged, rows.data().lengths)[0]

    def maximize_given(self, params: Tree, rows: Any, q: Tree) -> Tree:
        q = self._checked(q, rows)

        def step(params: StateSpaceParams, _: None) -> tuple[StateSpaceParams, None]:
            centre = self._centre(params, rows)
            sums = across(lax.psum, self._passes(params).sums_given(rows.data(), q, centre), rows.axis_name)
            return m_step.maximize(params, self._constraints(params), sums, centre), None

        # Residuals from parameters that are far off lose digits, which a second step wins back.
        return lax.scan(step, params, length=1 if self.missing else 2)[0]

    def free_energy(self, params: Tree, rows: Any, q: Tree) -> Array:
        total = self._passes(params).free_energy(rows.data(), self._checked(q, rows), self._centre(params, rows))
        return across(lax.psum, total, rows.axis_name) / rows.total

    def _checked(self, q: Tree, rows: Series) -> GaussianPaths:
        n, t, m = rows.size, rows.length, self.dim
        expected = {"mean": (n, t, m), "covariance": (n, t, m, m), "cross_covariance": (n, t - 1, m, m)}
        parts: Any = {name: q.get(name) if isinstance(q, Mapping) else getattr(q, name, None) for name in expected}
        if (found := {name: None if part is None else jnp.shape(part) for name, part in parts.items()}) != expected:
            raise ValueError(f"A StateSpace's q must have the parts {expected}, as from e_step, but has {found}.")
        return cast(GaussianPaths(**parts), rows.dtype)

    # The state, missing cells and the future.

    def latent_mean(self, params: Tree, rows: Rows) -> Array:
        return self.posterior(params, rows).mean

    def filtered(self, params: Tree, rows: Any) -> Normal:
        return Normal(*self._passes(params).filtered(rows.arranged, rows.data().lengths))

    def impute(self, params: Tree, rows: Any) -> Tree:
        data = rows.data()
        x = self._passes(params).smoothed(rows.arranged, data.lengths)[1]
        x = jnp.where((sequences.present(data) & (data.weights[:, None] > 0))[..., None], x, jnp.nan)
        return (data.x[0], x) if isinstance(data.x, tuple) else x

    def forecast(self, params: Tree, rows: Rows, steps: int, given: Tree) -> Normal:
        inputs = _inputs(params, given if given is None else for_each_step(given, rows.size, steps), rows.size, steps)
        present, last = self.filtered(params, rows), (jnp.arange(rows.size), rows.data().lengths - 1)

        def advance(state: tuple[Array, Array], inputs: Array) -> tuple[Any, Any]:
            def through(equation: Equation, mean: Array, covariance: Array) -> tuple[Array, Array]:
                slopes = equation.weights[:, : self.dim]
                return _predicted(equation, mean, inputs), slopes @ covariance @ slopes.T + equation.covariance

            state = through(params.dynamics, *state)
            return state, through(params.observation, *state)

        coming = lax.scan(advance, (present.mean[last], present.covariance[last]), inputs.swapaxes(0, 1))[1]
        return Normal(*(part.swapaxes(0, 1) for part in coming))

    # Drawing.

    def read_given(self, given: Any) -> Tree:
        if given is None:
            raise ValueError("To sample from a StateSpace, pass given= the length, or the (n, t, p) inputs.")
        if isinstance(given, numbers.Number) or getattr(given, "ndim", None) == 0:
            return Length(positive_integer(given, "The length"))
        return as_arrays(given, "given")

    def given(self, data: Data) -> Tree:
        return data.x[0] if isinstance(data.x, tuple) else Length(length_of(data.x))

    def sample(self, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        if isinstance(given, Length):
            inputs = _inputs(params, None, n, given.steps)
        else:
            length = given.shape[given.ndim == 3]
            inputs = _inputs(
                params, given if given.ndim == 3 else jnp.broadcast_to(given, (n, *given.shape)), n, length
            )
        shapes = (n,), (inputs.shape[1], n), inputs.shape[:2]
        first, moves, noise = (
            jax.random.normal(key, (*shape, len(equation.lower)), inputs.dtype) @ equation.factor.T
            for key, shape, equation in zip(jax.random.split(key, 3), shapes, params.equations, strict=True)
        )

        def advance(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return _predicted(params.dynamics, state, now[0]) + now[1], state

        z = lax.scan(advance, params.initial_mean + first, (jnp.roll(inputs, -1, 1).swapaxes(0, 1), moves))[1]
        x = _predicted(params.observation, z := z.swapaxes(0, 1), inputs) + noise
        return (inputs, x) if inputs.size else x, z

    # Parameters.

    def start(self, rows: Sequences, key: Array) -> Tree:
        return self.numbered_start(rows, key, jnp.int32(0))

    def check_size(self, rows: Any) -> None:
        """With no more steps than regressors and correlated columns, some covariance must turn singular."""
        sizes = self._sizes(rows)
        is_full = not self.pattern.constraints(self.fixed or {}, sizes, rows.dtype)[2].is_diagonal
        least = sizes.dim + sizes.inputs + 2 + (sizes.columns if is_full else 1)
        if is_concrete(rows.count) and 0 < (steps := int(rows.count)) < least:
            raise ValueError(
                f"The data have {steps} time steps of {sizes.columns} columns, but this model needs {least}. Steps go "
                "in rows; if they are in columns, transpose the array. For many columns, pass "
                'fixed={"emission_covariance": "diagonal"}.'
            )

    def numbered_start(self, rows: Any, key: Array, number: Array) -> Tree:
        constraints = self.pattern.constraints(self.fixed or {}, self._sizes(rows), rows.dtype)
        key = jax.random.fold_in(key, number)
        return subspace_start(rows.data(), self.dim, constraints, number, key, rows.axis_name)

    def _sizes(self, rows: Series) -> Sizes:
        inputs, x = jax.eval_shape(lambda: split(rows.data().x))
        return Sizes(self.dim, x.shape[2], inputs.shape[2])

    def check(self, params: Tree, rows: Any) -> None:
        if not isinstance(params, StateSpaceParams) or params.first.lower.ndim != 2:
            raise ValueError(
                "These are not the parameters of one fit of a StateSpace. The order is (model, params, data). Pass "
                "result.params or what model.params returns, and use jax.vmap for a batch of them."
            )
        if params.sizes != self._sizes(rows):
            raise ValueError(f"The parameters have {params.sizes}, but the model and the data {self._sizes(rows)}.")

    def constrain(self, params: Tree) -> Tree:
        first, dynamics, observation = map(Constraint.apply, self._constraints(params), params.equations)
        return params.replace(first=first, dynamics=dynamics, observation=observation)

    def params(self, **values: Any) -> StateSpaceParams:
        """Parameters from their values. Offsets and `initial_mean` default to 0, and fixed values may be left out."""
        check_names(values, NAMES, "StateSpace.params", complete=False)
        fixed = {name: value for name, value in (self.fixed or {}).items() if name not in self.pattern.free}
        values = fixed | {name: read_value(name, value, partial=False) for name, value in values.items()}
        if absent := [name for name in NAMES if name not in values and not name.endswith(("offset", "mean", "ients"))]:
            raise ValueError(f"StateSpace.params needs the values {absent}.")
        columns = max(
            values[name].shape[0] if values[name].ndim else 1 for name in values if name.startswith("emission")
        )
        inputs = max(
            (value.shape[-1] for name, value in values.items() if name.endswith("ients") and value.ndim), default=0
        )
        return _from_values(self, values, Sizes(self.dim, columns, inputs))

    def values(self, params: Tree, stored: bool = False) -> Values:
        return {name: getattr(params, name) for name in params.value_names}

    def num_params(self, params: Tree) -> Array:
        return count_params(params, self._constraints(params))

    # The geometry of the parameters.

    def first_shares(self, params: Tree, dtype: Any) -> Metric:
        return Metric.rough(params)

    def squared_length(self, about: Tree, change: Tree, shares: Any) -> Array:
        return shares.squared_length(about, change, [part.is_diagonal for part in self._constraints(about)])

    def coordinates(self, params: Tree, rows: Sequences) -> Coordinates:
        """Each weight moves in units of its noise over its regressor, and pivots on the regressors' mean."""
        metric, unravel = lax.stop_gradient(self.update(params, rows).shares), ravel_pytree(params)[1]

        def moved(old: Equation, step: Equation, constraint: Constraint, moments: Array, centre: Array) -> Equation:
            scale, free = lax.stop_gradient(jnp.sqrt(diagonal(old.covariance))), constraint.free_weights(old)
            mean = moments[-1, :-1] / moments[-1, -1]
            spread = jnp.sqrt(jnp.pad(diagonal(moments)[:-1] / moments[-1, -1] - mean**2, (0, 1)))
            change = jnp.where(free, jnp.where(scale > 0, scale, 1)[:, None] * step.weights, 0)
            change /= jnp.where(spread > 0, spread, 1)
            weights = old.weights + change.at[:, -1].add(-change[:, :-1] @ (mean + centre))
            ratios = lax.stop_gradient(jnp.exp(jnp.clip(old.log_scale[:, None] - old.log_scale, -30, 30)))
            lower = old.lower + unit_lower(old.lower) @ jnp.tril(ratios * step.lower, -1)
            return constraint.apply(Equation(weights, lower, old.log_scale + step.log_scale))

        def at(step: Array) -> StateSpaceParams:
            parts = params.equations, unravel(step).equations, self._constraints(params), metric.moments
            first, dynamics, observation = map(moved, *parts, m_step.centres(metric.centre))
            return params.replace(first=first, dynamics=dynamics, observation=observation)

        return Coordinates(at)


@compiled("sizes")
def _from_values(model: StateSpace, values: Values, sizes: Sizes) -> StateSpaceParams:
    dtype = float_type(values)
    parts = (joined(part, dict.fromkeys(NAMES, jnp.zeros((), dtype)) | values, sizes, dtype) for part in WEIGHTS)
    return model.constrain(StateSpaceParams(*(Equation.of(*part) for part in parts)))


def _predicted(equation: Equation, state: Array, inputs: Array) -> Array:
    return jnp.concatenate([state, inputs], -1) @ equation.weights[:, :-1].T + equation.weights[:, -1]


def _inputs(params: StateSpaceParams, given: Any, n: int, steps: int) -> Array:
    """(n, steps, p) inputs for drawing or forecasting."""
    shape, dtype = (n, steps, params.sizes.inputs), params.first.lower.dtype
    given = jnp.zeros((n, steps, 0)) if given is None else given
    if not isinstance(given, Array) or shape not in (given.shape, (*given.shape, 1)):
        raise ValueError(
            f"These parameters take {shape[2]} inputs a step, so given must have shape (n, steps, inputs) = {shape}, "
            f"or {shape[1:]} for all sequences. It has {jax.tree.map(jnp.shape, given)}."
        )
    return given.reshape(shape).astype(dtype)
