"""Linear predictors that Newton's method fits: those of generalised linear models and of a linear gate.

Float32 cannot hold the raw moments of a column such as a year, still less those of a year and its square. So the
statistics are taken on a `Basis` of uncorrelated features, and only the steps are carried back to the coefficients.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.control import across
from jaxem.numerics.linalg import diagonal, diagonal_matrix, invert_unit_lower, ldl, matmul, matvec, tile_product
from jaxem.numerics.metric import Information
from jaxem.numerics.pytree import Node, Params, Tree, cast, epsilon, float_type

_MOST_ROUNDS = 4  # each resolves features that are about √ε of those before, and the data hold only ε


class Linear:
    """A family or a gate with a linear predictor."""

    def covariates(self, x: Tree) -> np.ndarray:
        """(n, p) the covariates among its observations or inputs, as the user gave them."""
        return np.asarray(x).reshape(len(x), -1)


class LinearParams(Params):
    """`intercept` (k,) and `coefficients` (k, p); with several predictors a component, (k, m) and (k, m, p)."""

    intercept: Array
    coefficients: Array

    value_names = ("intercept", "coefficients")

    @classmethod
    def of(cls, values: Any, k: int, owner: str, each: tuple[int, ...] = ()) -> "LinearParams":
        """`each` is the shape of one component's intercept."""
        check_names(values, cls.value_names, owner)
        intercept, coefficients = (as_floats(values[name]) for name in cls.value_names)
        if intercept.shape != (shape := (k, *each)) or coefficients.shape[:-1] != shape:
            raise ValueError(
                f"{owner} needs an intercept of shape {shape} and coefficients of shape "
                f"({', '.join(map(str, shape))}, p), but got {intercept.shape} and {coefficients.shape}."
            )
        return cast(cls(intercept, coefficients), float_type(intercept, coefficients))


def predictor(params: LinearParams, x: Array, basis: "Basis | None" = None) -> Array:
    """(k, t) or (k, m, t) intercept + coefficients · x, for a (p, t) tile. The rows' `basis` saves time."""
    intercept, coefficients = params.intercept.reshape(-1), params.coefficients.reshape(params.intercept.size, -1)
    centre = _offset(lax.stop_gradient(x)) if basis is None else basis.offset[0]
    level = level_at(intercept, coefficients, centre[None])
    return (level[:, None] + tile_product(coefficients, x - centre[:, None])).reshape(*params.intercept.shape, -1)


def _offset(x: Array, axis_name: Any = None) -> Array:
    """The point of each column's range that is nearest to 0. Unlike the mean, taking it off makes no cell larger."""
    return jnp.nan_to_num(jnp.clip(0, across(lax.pmin, x.min(1), axis_name), across(lax.pmax, x.max(1), axis_name)))


def level_at(intercept: Array, coefficients: Array, x: Array) -> Array:
    """(k,) intercept + coefficients · x for (k or 1, p) points, accurate even if the terms nearly cancel."""
    plain = intercept + jnp.sum(coefficients * x, 1)
    a, b = (
        lax.stop_gradient(jnp.column_stack(parts)) for parts in ((intercept, coefficients), (jnp.ones_like(x[:, 0]), x))
    )
    floats = jnp.finfo(plain.dtype)
    # Products of the factors' upper halves are exact, and so is their sum once they lie on one grid.
    upper_a, upper_b = (lax.reduce_precision(v, floats.nexp, (floats.nmant - 1) // 2) for v in (a, b))
    terms = upper_a * upper_b
    grid = 2 * epsilon(plain) * lax.reduce_precision(jnp.abs(terms).sum(1, keepdims=True), floats.nexp, 0)
    whole = jnp.round(terms / grid) * grid
    exact = whole.sum(1) + jnp.sum((terms - whole) + (upper_a * (b - upper_b) + (a - upper_a) * b), 1)
    return jnp.where(jnp.isfinite(exact), exact + (plain - lax.stop_gradient(plain)), plain)


class Weighting(NamedTuple):
    """How the rows count: their (n,) weights, and the mapped axis over which they are sharded."""

    weights: Array
    axis_name: Any


class Basis(Node):
    """Uncorrelated features of p covariates: `unmixing · (x − centre) / spread`. There are b bases, 1 or k.

    Attributes:
        centre, spread, reach: (b, p). No cell is further than `reach` from the centre.
        offset: (b, p) what `predictor` takes off the columns.
        unmixing: (b, p, p) unit lower triangular. It takes from each column what the ones before it explain.
        free: (b, 1 + p) which of the intercept and the coefficients are not fixed.
        determined: (b, p) the columns of which more than rounding is left. The others are only standardised.
    """

    centre: Array
    spread: Array
    reach: Array
    offset: Array
    unmixing: Array
    free: Array
    determined: Array

    @classmethod
    def of(cls, x: Array, weighting: Weighting, free: Array) -> "Basis":
        """By Cholesky QR of the (n, p) rows, repeated on its own result (Fukaya and others, 2014)."""
        x, weights = lax.stop_gradient((x.T, weighting.weights))
        eps, identity = epsilon(x), jnp.eye(len(x), dtype=x.dtype)[None]

        def total(value: Array) -> Array:
            return across(lax.psum, value, weighting.axis_name)

        shares = weights / total(weights.sum())
        mean = total(x @ shares)
        mean += total((x - mean[:, None]) @ shares)  # which makes it exact for a constant column
        distance = jnp.abs(x - mean[:, None])
        deviation, reach = total(distance @ shares)[None], across(lax.pmax, distance.max(1), weighting.axis_name)[None]
        size = jnp.abs(mean)[None] + deviation
        # The intercept absorbs a shift of a column, so both must be free. A constant is left as a second intercept.
        shifts = free[:, :1] & free[:, 1:]
        constant = shifts & (deviation <= eps * size)
        centre = jnp.where(shifts & ~constant, mean[None], 0)
        unit = jnp.where(shifts & ~constant, deviation, jnp.where(size > 0, size, eps))
        used = free[:, 1:] & ~constant

        def rounding(unmixing: Array) -> Array:
            """The spread that a feature could get from the rounding of the columns, and of their coefficients."""
            return 2 * eps * matvec(jnp.abs(unmixing), size)

        def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
            unmixing, spread, _, count = state
            features = matmul(
                jnp.where(used[:, :, None], unmixing / spread[:, :, None], 0), x[None] - centre[..., None]
            )
            gram = total((features * shares[None, None]) @ features.mT)
            squares, least = diagonal(gram), jnp.square(rounding(unmixing) / spread)
            lower, pivots = ldl(gram, jnp.maximum(64 * eps * squares, least))
            unmixing = matmul(invert_unit_lower(lower) * (spread[:, :, None] / spread[:, None]), unmixing)
            spread *= jnp.sqrt(jnp.where(squares > 0, jnp.maximum(pivots, 64 * eps * squares), 1))
            return unmixing, spread, jnp.any((squares > least) & (64 * pivots < squares)), count + 1

        first: tuple[Array, ...] = (identity + 0 * unit[:, None], unit, jnp.any(unit > 0), jnp.int32(0))
        unmixing, spread, *_ = lax.while_loop(lambda state: state[2] & (state[3] < _MOST_ROUNDS), refine, first)
        determined = used & (size > 0) & (spread > rounding(unmixing))
        return cls(
            centre=centre,
            spread=jnp.where(determined, spread, unit),
            reach=reach + jnp.abs(mean[None] - centre),
            offset=jnp.broadcast_to(_offset(x, weighting.axis_name), centre.shape),
            unmixing=jnp.where(determined[:, :, None], unmixing, identity),
            free=free,
            determined=determined,
        )

    @classmethod
    def plain(cls, free: Array, dtype: Any) -> "Basis":
        """The covariates as they are."""
        ones = jnp.ones(free[:, 1:].shape, dtype)
        return cls(0 * ones, ones, ones, 0 * ones, diagonal_matrix(ones), free, free[:, 1:])

    def features(self, x: Array) -> Array:
        """(b, 1 + p, t) ones and the features of a (p, t) tile, with zeros for those that are not determined."""
        whitening = jnp.where(self.determined[:, :, None], self.unmixing / self.spread[:, :, None], 0)
        features = tile_product(jnp.pad(whitening, [(0, 0), (1, 0), (0, 0)]), x[None] - self.centre[:, :, None])
        return jnp.where((jnp.arange(len(x) + 1) == 0)[None, :, None], 1, features)

    def maps(self) -> tuple[Array, Array, Array, Array]:
        """What `carried_back` needs, for the intercept and the coefficients of one predictor."""
        first = (jnp.arange(self.free.shape[1]) == 0)[None]

        def bordered(matrix: Array) -> Array:
            return jnp.where(first[:, :, None] & first[:, None], 1, jnp.pad(matrix, [(0, 0), (1, 0), (1, 0)]))

        return (
            bordered(self.unmixing.mT / self.spread[:, None]),
            bordered(invert_unit_lower(self.unmixing).mT * self.spread[:, :, None]),
            jnp.where(first[:, :, None], -jnp.pad(self.centre, [(0, 0), (1, 0)])[:, None], 0),
            self.free & ~first & ~jnp.pad(self.determined, [(0, 0), (1, 0)]),
        )


def carried_back(information: Information, forth: Array, back: Array, shear: Array, open_: Array) -> Information:
    """Information about the coefficients of a basis, as information about those of the covariates.

    Args:
        forth, back: (b, f, f) from the former to the coefficients of the centred covariates, and the inverse.
        shear: (b, f, f) as `Information` has it.
        open_: (b, f) coefficients that are free but not determined. They get a coordinate, in which a standard
            error can find out that they have none.
    """
    unit = (open_[:, None] & jnp.eye(open_.shape[1], dtype=bool)[None]).astype(forth.dtype)
    unwhitening, whitening = matmul(forth, information.unwhitening + unit), matmul(information.whitening, back)
    return information.replace(unwhitening=unwhitening, whitening=whitening, shear=shear)


def steadied(variance: Array, residual: Array) -> Array:
    """Newton's working weights. Where a row is predicted confidently and wrongly, they keep the step bounded."""
    return jnp.maximum(variance, 0.01 * jnp.abs(residual))
