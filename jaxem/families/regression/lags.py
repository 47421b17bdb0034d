"""The steps of series beside their lags, and an autoregression's work on a tile of them."""

import abc
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import Derived
from jaxem.families.gaussian.kernels import ExpandedKernel
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.regression.lines import Lines, ResidualKernel
from jaxem.numerics.linalg import matmul, tile_product, unit_lower
from jaxem.numerics.pytree import Stats, Tree, static
from jaxem.protocols.family import Kernel


class Lagged(Derived):
    """Steps of series, each with the ones before it.

    Attributes:
        raw: (d,) the step itself.
        window: (order · d + d,) the steps before it, the latest first, and then itself. NaN before the series begins.
        modelled: 1 if the step gets a density, and 0 if the likelihood is conditional on it.
    """

    window: Array
    modelled: Array

    @property
    def past(self) -> Array:
        """(n, order · d) the lags, of steps that have their rows first."""
        return self.window[:, : -self.raw.shape[1]]


def lagged(x: Array, order: int, history: int, position: Array | None = None) -> Lagged:
    """From (t, d, n) series, with the rows last. Several may lie end to end, each step at its (t, n) `position`.

    A step is modelled if the `history` steps before it are known.
    """
    position = jnp.arange(len(x))[:, None] if position is None else position

    def earlier(lag: int) -> Array:
        return jnp.where(position[:, None] >= lag, jnp.pad(x, [(lag, 0), (0, 0), (0, 0)])[: len(x)], jnp.nan)

    lags = [earlier(lag) for lag in range(1, history + 1)]
    modelled = ~jnp.isnan(jnp.concatenate(lags, 1)).any(1) & ~jnp.isnan(x).all(1)
    return Lagged(x, jnp.concatenate([*lags[:order], x], 1), modelled.astype(x.dtype))


class SeriesKernel(Kernel):
    """Its rows are `Lagged` steps, or whole series, over whose steps it adds."""

    order: int = static()
    history: int = static()

    @abc.abstractmethod
    def view_steps(self, window: Array, modelled: Array) -> Tree:
        """From (order · d + d, t) windows, of which (1, t) are modelled."""

    @abc.abstractmethod
    def step_log_prob(self, view: Tree) -> Array: ...

    @abc.abstractmethod
    def step_sums(self, view: Tree, q: Array) -> Tree: ...

    def view(self, x: Lagged | Array) -> tuple[Tree, Array]:
        """That of the steps, and which are modelled, as (steps in a row, rows)."""
        if isinstance(x, Lagged):
            window, modelled = x.window, x.modelled[None] > 0
        else:
            steps = lagged(x, self.order, self.history)
            window, modelled = lax.collapse(steps.window.swapaxes(0, 1), 1), steps.modelled > 0
        return self.view_steps(window, modelled.reshape(1, -1)), modelled

    def log_prob(self, view: tuple[Tree, Array]) -> Array:
        return jnp.where(view[1][None], self.step_log_prob(view[0]).reshape(-1, *view[1].shape), 0).sum(1)

    def sums(self, view: tuple[Tree, Array], q: Array) -> Stats:
        each = jnp.where(view[1][None], q[:, None], 0).reshape(len(q), -1)
        return {"count": q.sum(1), "moments": self.step_sums(view[0], each)}


class CarefulKernel(SeriesKernel):
    """That of a regression on the lags."""

    lines: ResidualKernel

    def view_steps(self, window: Array, modelled: Array) -> Tree:
        past, step = jnp.split(jnp.where(modelled, window, 0), [self.lines.whitening.shape[1]])
        return self.lines.view((past, step))

    def step_log_prob(self, view: Tree) -> Array:
        return self.lines.log_prob(view)

    def step_sums(self, view: Tree, q: Array) -> Array:
        return self.lines.sums(view, q)["moments"]

    def rounding_error(self) -> Array:
        return self.lines.rounding_error()


class FastKernel(SeriesKernel):
    """Takes all components about one centre, so that one matrix product serves them all.

    A frame and a line together are a normal distribution of the window, and the statistics are its whitened moments.

    Attributes:
        joint: The kernel of those distributions.
        log_normalizer: (k,) that of the errors.
    """

    joint: ExpandedKernel
    log_normalizer: Array

    @classmethod
    def of(cls, order: int, history: int, lines: Lines, log_weights: Array) -> tuple[Self, Array]:
        """The kernel, and whether it is accurate. Without a frame from an M-step that cannot be told."""
        lines = lines.replace(frame=lax.stop_gradient(lines.frame))
        frame, errors, (k, d, p) = lines.frame, lines.errors, lines.coefficients.shape
        lower = unit_lower(frame.slopes)
        own = jnp.broadcast_to(
            jnp.zeros_like(lines.intercept[:1, :1]) if lines.slopes is None else lines.slopes, (k, d, d)
        )
        window = GaussianParams(
            jnp.concatenate([frame.centre, lines.level], 1),
            jnp.concatenate([frame.log_spread, jnp.broadcast_to(errors.log_scale, (k, d))], 1),
            jnp.block([[lower, jnp.zeros((k, p, d), lower.dtype)], [matmul(lines.coefficients, lower), own]]),
        )
        joint = ExpandedKernel.of(window, log_weights)
        framed = jnp.all(jnp.any(frame.log_spread != 0, 1) | jnp.isneginf(log_weights))
        return cls(order, history, joint, errors.log_normalizer), framed & joint.is_accurate(precise=False)

    def view_steps(self, window: Array, modelled: Array) -> Array:
        return jnp.where(modelled, window, self.joint.centre[:, None])

    def step_log_prob(self, view: Array) -> Array:
        """From the residuals themselves, whose squares do not cancel."""
        joint, d = self.joint, len(view) // (self.order + 1)
        whitening = joint.whitening[:, -d:].swapaxes(0, 1) / joint.unit[None, None]
        z = tile_product(lax.collapse(whitening, 0, 2), view - joint.centre[:, None]).reshape(d, len(joint.offset), -1)
        squares: Any = sum(jnp.square(z[j] - joint.offset[:, j - d, None]) for j in range(d))
        return self.log_normalizer[:, None] - 0.5 * jnp.minimum(squares, jnp.finfo(z.dtype).max)

    def step_sums(self, view: Array, q: Array) -> Array:
        return self.joint.sums(self.joint.view(view), q)

    def statistics(self, sums: Stats) -> Stats:
        joint = self.joint.statistics(sums["moments"])
        count, first = joint["count"][:, None, None], joint["first"][:, None]
        return sums | {"moments": jnp.block([[count, first], [first.mT, joint["second"]]])}

    def rounding_error(self) -> Array:
        return self.joint.rounding_error()
