"""Any latent-variable model whose formulas the user has."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.arrays import Data
from jaxem.data.rows import Rows
from jaxem.data.sampling import draw
from jaxem.data.tiling import Tile, Use
from jaxem.numerics.checks import Faults, positive_integer
from jaxem.numerics.pytree import Node, Tree, all_finite, cast, epsilon, same_shapes, static
from jaxem.numerics.row_totals import weighted_total
from jaxem.protocols.model import Coordinates, Model, Statistics, Update

_MOST_FOR_INIT = 2**16  # rows that a user's `init` is shown
_UNKNOWN = 1e30  # as a rounding error, it hides every change in F


class Formulas(Model):
    """What the two ways to write a model share: parameters of any structure, in units that nobody has stated."""

    init: Callable[[Array, Tree], Tree] | None = static()
    count: int | None = static()

    def ruler(self, about: Tree, rows: Rows) -> Callable[[Tree, Array], Array]:
        """Relative changes. Their worth in nats is unknown, so it is overstated, lest a run stop too soon."""

        def relative(leaf: Array, change: Array) -> Array:
            size = jnp.abs(leaf) + 1e-3 * jnp.max(jnp.abs(leaf), initial=0)
            return jnp.sum(jnp.square(change / jnp.where(size > 0, size, 1))) / epsilon(leaf)

        return lambda change, shares: jnp.asarray(sum(jax.tree.leaves(jax.tree.map(relative, about, change))))

    def num_params(self, params: Tree) -> Array:
        return super().num_params(params) if self.count is None else jnp.asarray(self.count)

    def _start(self, key: Array, x: Tree, dtype: Any) -> Tree:
        if self.init is None:
            raise ValueError("This CustomModel has no init function. Give it one, or pass parameters to fit as init=.")
        return cast(_call("init", self.init, key, x), dtype)


class Whole(Node):
    """Data that are not known to have rows. They count as one observation, so F is minus the log-likelihood."""

    x: Tree
    total: Array
    valid: Array
    key: Array | None = None

    axis_name = None

    @property
    def effective_size(self) -> Array:
        return self.total

    @property
    def dtype(self) -> Any:
        return self.total.dtype


class CustomModel(Formulas):
    """EM (Dempster, Laird and Rubin, 1977) from a user's own steps, on any pytrees.

    It gets the loop, acceleration, restarts, statuses and derivatives of `fit`, the criteria and standard errors.
    The parameters may be constrained: an extrapolation whose likelihood is not finite falls back to the plain step.
    If the likelihood is a sum over rows, `CustomModel.per_row` is shorter and gets more.

    Args:
        e_step: `(params, x) -> q`.
        m_step: `(params, x, q) -> params`. None leaves the M-step to `Gradient`.
        log_likelihood: `(params, x) ->` the total, a scalar.
        init: `(key, x) -> params`. Without it, `fit` needs parameters as `init=`.
        free_energy: `(params, x, q) ->` the total of Σ q(z) · [log q(z) − log p(x, z)]. Without `log_likelihood`,
            its negative after the E-step stands in for that, as in variational EM.
        draws: `e_step` takes a fresh key as its third argument, and F may rise: Monte Carlo EM.
        num_params: For the criteria. By default the number of entries in the parameters.
    """

    expect: Callable[..., Tree] = static()
    improve: Callable[[Tree, Tree, Tree], Tree] | None = static()
    likelihood: Callable[[Tree, Tree], Array] | None = static()
    energy: Callable[[Tree, Tree, Tree], Array] | None = static()
    random: bool = static()

    has_rows = False

    def __init__(
        self,
        e_step: Callable[..., Tree],
        m_step: Callable[[Tree, Tree, Tree], Tree] | None,
        log_likelihood: Callable[[Tree, Tree], Array] | None = None,
        init: Callable[[Array, Tree], Tree] | None = None,
        *,
        free_energy: Callable[[Tree, Tree, Tree], Array] | None = None,
        draws: bool = False,
        num_params: int | None = None,
    ) -> None:
        required = {"e_step": e_step} | ({"m_step": m_step} if free_energy is None else {})
        _check_functions(required, m_step=m_step, log_likelihood=log_likelihood, init=init, free_energy=free_energy)
        self._set(expect=e_step, improve=m_step, likelihood=log_likelihood, energy=free_energy, random=bool(draws))
        self._set(init=init, count=_checked_count(num_params))

    @staticmethod
    def per_row(
        expect: Callable[[Tree, Tree], tuple[Array, Tree]],
        maximize: Callable[[Tree, Tree], Tree],
        init: Callable[[Array, Tree], Tree] | None = None,
        *,
        num_params: int | None = None,
    ) -> "PerRow":
        """A model of independent rows, from the E-step of one row and the M-step from their mean statistics.

        It also gets weights, streams, shards, `Online`, `Incremental`, `log_prob` and the bootstrap.

        Args:
            expect: `(params, row) -> (log_likelihood, statistics)`: a scalar, and any pytree of arrays.
            maximize: `(params, statistics) -> params`, from the weighted means of the rows' statistics.
            init: `(key, x) -> params`, for a sample x of the rows. Without it, `fit` needs parameters as `init=`.
            num_params: For the criteria. By default the number of entries in the parameters.
        """
        _check_functions({"expect": expect, "maximize": maximize}, init=init)
        return PerRow(init, _checked_count(num_params), expect, maximize)

    @property
    def exact(self) -> bool:
        return self.improve is not None

    @property
    def draws(self) -> bool:
        return self.random

    @property
    def has_likelihood(self) -> bool:
        return self.likelihood is not None or self.energy is not None

    def prepare(
        self, data: Data, dtype: Any, axis_name: Any = None, most: int | None = None, use: Use = Use.MANY
    ) -> Whole:
        if axis_name is not None:
            raise ValueError(
                "This CustomModel has no rows to shard. Use CustomModel.per_row, or call jax.lax.psum in its functions."
            )
        return Whole(self.observe(data, dtype).x, jnp.ones((), dtype), jnp.array(True))

    def row_faults(self, data: Data) -> Faults:
        return {}

    def num_observations(self, rows: Whole) -> Array:
        lengths = {len(leaf) for leaf in jax.tree.leaves(rows.x) if leaf.ndim}
        if len(lengths) != 1:
            raise ValueError(
                f"BIC takes n from the first axis of x, but its arrays have the lengths {sorted(lengths)}. Let the "
                "model's functions close over those that do not hold one entry for each observation."
            )
        return jnp.asarray(lengths.pop(), rows.dtype)

    def start(self, rows: Whole, key: Array) -> Tree:
        return self._start(key, rows.x, rows.dtype)

    def posterior(self, params: Tree, rows: Whole) -> Tree:
        # Outside a run, as for the final bound, any one set of draws will do.
        key = [jax.random.key(0) if rows.key is None else rows.key] if self.draws else []
        return _call("e_step", self.expect, params, rows.x, *key)

    def maximize_given(self, params: Tree, rows: Whole, q: Tree) -> Tree:
        if self.improve is None:
            raise ValueError("This CustomModel has no m_step. Give it one, or fit with jaxem.Gradient(optimizer).")
        return _like(params, _call("m_step", self.improve, params, rows.x, q), "m_step", rows.dtype)

    def free_energy(self, params: Tree, rows: Whole, q: Tree) -> Array:
        if self.energy is None:
            return super().free_energy(params, rows, q)
        return _scalar(_call("free_energy", self.energy, params, rows.x, q), "free_energy", rows.dtype)

    def m_step_objective(self, params: Tree, rows: Whole, total: Array) -> Callable[[Tree], Array]:
        if self.energy is None and self.likelihood is not None:
            return super().m_step_objective(params, rows, total)
        q = self.posterior(params, rows)
        return lambda theta: self.free_energy(theta, rows, q)

    def log_likelihood(self, params: Tree, rows: Whole, q: Tree = None) -> Array:
        """The user's, or else the bound for q, which by default is that of the E-step. NaN if there is neither."""
        if self.likelihood is not None:
            return _scalar(_call("log_likelihood", self.likelihood, params, rows.x), "log_likelihood", rows.dtype)
        if self.energy is not None:
            return -self.free_energy(params, rows, self.posterior(params, rows) if q is None else q)
        return jnp.full((), jnp.nan, rows.dtype)

    def score(self, params: Tree, rows: Whole) -> Tree:
        """F is least in q, so q may be held (Oakes, 1999). The E-step then needs no reverse-mode derivative."""
        if self.likelihood is None and self.draws:
            raise ValueError("Standard errors cannot be taken from random draws. Give the model a log_likelihood.")
        return jax.grad(self.log_likelihood)(params, rows, self.posterior(params, rows))

    def update(self, params: Tree, rows: Whole) -> Update:
        q = self.posterior(params, rows)
        new = self.maximize_given(params, rows, q)
        if not self.has_likelihood:  # F says only whether the step is valid, and progress is read from the parameters
            level = jnp.where(all_finite(new), 0, jnp.nan).astype(rows.dtype)
            return Update.of(new, Statistics(rows.total, level, jnp.asarray(_UNKNOWN, rows.dtype)))
        total = self.log_likelihood(params, rows, q)
        terms = max((leaf.size for leaf in jax.tree.leaves(rows.x)), default=1)
        return Update.of(new, Statistics(rows.total, total, 2 * epsilon(total) * (jnp.abs(total) + terms)))


class PerRow(Formulas):
    """What `CustomModel.per_row` makes. Its q is each row's expected statistics."""

    expect: Callable[[Tree, Tree], tuple[Array, Tree]] = static()
    improve: Callable[[Tree, Tree], Tree] = static()

    anchored = False

    def _expect(self, params: Tree, row: Tree, dtype: Any) -> tuple[Array, Tree]:
        pair = _call("expect", self.expect, params, row)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"expect must return a pair (log_likelihood, statistics), not {jax.tree.map(jnp.shape, pair)}."
            )
        return _scalar(pair[0], "expect", dtype, "the log-likelihood of its one row first"), pair[1]

    def _improve(self, params: Tree, means: Tree, dtype: Any) -> Tree:
        return _like(params, _call("maximize", self.improve, params, means), "maximize", dtype)

    def _total(self, function: Callable[[Tree], Tree], rows: Rows) -> Tree:
        return rows.sum(lambda tile: weighted_total(function, tile.x, tile.weights))

    def _each(self, function: Callable[[Tree], Tree], rows: Rows) -> Tree:
        return rows.map(lambda tile: jax.vmap(function, -1, -1)(tile.x))

    def statistics(self, params: Tree, rows: Rows, about: Tree = None) -> Statistics:
        return Statistics.of(rows, *self._total(lambda row: self._expect(params, row, rows.dtype), rows))

    def maximize(self, about: Tree, stats: Statistics) -> Update:
        return Update.of(self._improve(about, stats.means, stats.weight.dtype), stats)

    def log_likelihood(self, params: Tree, rows: Rows) -> Array:
        return self._total(lambda row: self._expect(params, row, rows.dtype)[0], rows)

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        return self._each(lambda row: self._expect(params, row, rows.dtype)[0], rows)

    def posterior(self, params: Tree, rows: Rows) -> Tree:
        return self._each(lambda row: self._expect(params, row, rows.dtype)[1], rows)

    def maximize_given(self, params: Tree, rows: Rows, q: Tree) -> Tree:
        if not same_shapes(q, wanted := jax.eval_shape(self.posterior, params, rows)):
            shapes = (jax.tree.map(jnp.shape, tree) for tree in (wanted, q))
            raise ValueError("q must hold each row's statistics, as from e_step: {}, not {}.".format(*shapes))

        def visit(tile: Tile) -> Tree:
            shares = tile.weights / rows.total
            return jax.tree.map(lambda leaf: jnp.where(shares > 0, leaf, 0) @ shares, cast(tile.q, rows.dtype))

        return self._improve(params, rows.with_q(q).sum(visit), rows.dtype)

    def start(self, rows: Rows, key: Array) -> Tree:
        """`init` sees no weights, so it gets evenly spaced draws by weight: few rows of weight 1 stay as they are."""
        data = rows.data()
        if rows.size > _MOST_FOR_INIT or rows.axis_name is not None:
            data = draw(data, jnp.ones_like(data.weights), _MOST_FOR_INIT, jax.random.fold_in(key, 1), rows.axis_name)
        running, n = jnp.cumsum(data.weights), len(data.weights)
        index = jnp.searchsorted(running, (jnp.arange(n, dtype=rows.dtype) + 0.5) * (running[-1] / n))
        return self._start(key, jax.tree.map(lambda leaf: leaf[index], data.x), rows.dtype)

    def coordinates(self, params: Tree, rows: Rows) -> Coordinates:
        """The parameters as the M-step moves them when the rows are reweighted.

        A user's parameters may be constrained, as probabilities that sum to 1 are, and only `maximize` knows how.
        Steps that go through it keep to the constraints, and a step of 1 is about one row's pull on the M-step.
        """
        means, unravel_means = ravel_pytree(self.statistics(params, rows).means)
        flat, unravel = ravel_pytree(params)

        def m_step(means: Array) -> Array:
            return ravel_pytree(self._improve(params, unravel_means(means), rows.dtype))[0]

        def each(tile: Tile) -> Array:
            """(t, S) statistics."""
            found = jax.vmap(lambda row: self._expect(params, row, rows.dtype)[1], -1)(tile.x)
            return jax.vmap(lambda one: ravel_pytree(cast(one, rows.dtype))[0])(found)

        def visit(tile: Tile) -> tuple[Array, Array]:
            # Differences from one row, not from the rounded mean, are exactly 0 for a statistic that never varies.
            shifts, shares = each(tile) - first[None], tile.weights / rows.total
            return shares @ shifts, (shares[:, None] * shifts).T @ (shifts @ slopes.T)

        slopes, first = jax.jacrev(m_step)(means), each(rows.first)[0]
        sizes = jnp.abs(slopes) @ (jnp.abs(means) + jnp.abs(first))
        slopes /= jnp.where(sizes > 0, sizes, 1)[:, None]  # keeps squares in range, whatever the units
        shift, products = rows.sum(visit)
        covariances = products - jnp.outer(shift, slopes @ shift)  # (S, P) of the statistics with the rows' pulls
        directions = lax.stop_gradient(covariances @ _whitening(slopes @ covariances))

        def moved(step: Array) -> Tree:
            return unravel(flat + (m_step(means + directions @ step) - m_step(means)))

        return Coordinates(moved, constant=jnp.all(slopes == 0, 1))


def _whitening(covariance: Array) -> Array:
    """W with Wᵀ C W the projection onto the directions that vary."""
    varies = jnp.diagonal(covariance) > 0
    unit = jnp.where(varies, lax.rsqrt(jnp.diagonal(covariance)), 0)
    spreads, axes = jnp.linalg.eigh(unit[:, None] * covariance * unit[None])
    roots = jnp.where(spreads > 8 * epsilon(spreads) * spreads[-1], lax.rsqrt(spreads), 0)
    return jnp.where(varies[None], unit[:, None] * ((axes * roots[None]) @ axes.T), 0)


def _check_functions(required: dict[str, Any], **optional: Any) -> None:
    for name, function in (optional | required).items():
        if not callable(function) and (name in required or function is not None):
            raise ValueError(f"CustomModel takes functions, but {name} is {function!r:.60}.")


def _checked_count(num_params: Any) -> int | None:
    return None if num_params is None else positive_integer(num_params, "num_params", least=0)


def _call(name: str, function: Callable[..., Tree], *args: Any) -> Tree:
    """A user's function, with errors that say which it was. It must return only arrays and numbers."""
    try:
        result = function(*args)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"{name} cannot be traced by JAX. Write it with jax.numpy, and use jnp.where or lax.cond in place of if. "
            f"{str(error).splitlines()[0]}"
        ) from error
    except Exception as error:
        error.add_note(f"This was in the model's {name}, whose arguments had the shapes {_shapes(args)}.")
        raise
    for path, leaf in jax.tree.leaves_with_path(result):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
            raise ValueError(
                f"{name} must return arrays, but its result{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. "
                "Split a module with equinox.partition, and close over the part that is not arrays."
            )
    return result


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(jnp.shape, tree)


def _scalar(value: Any, name: str, dtype: Any, what: str = "the total") -> Array:
    if not jax.tree_util.all_leaves([value]) or jnp.shape(value) != ():
        raise ValueError(f"{name} must return {what}, a scalar, but returned shape {_shapes(value)}.")
    return jnp.asarray(value, dtype)


def _like(params: Tree, new: Tree, name: str, dtype: Any) -> Tree:
    if not same_shapes(params, new):
        raise ValueError(
            f"{name} must return parameters like those it was given: {_shapes(params)}, not {_shapes(new)}."
        )
    return cast(new, dtype)
