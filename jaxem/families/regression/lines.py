"""The parameters of lines with normal errors, and their work on a tile.

The mathematics is written once, for r responses. One response, and an autoregression, only lay the leaves out in
another shape: `lines` is the common form, and `like` leads back from it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.families.gaussian.kernels import CentredKernel
from jaxem.families.gaussian.missing import Conditioned, MissingKernel
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.regression.base import Pair
from jaxem.numerics.design import level_at
from jaxem.numerics.linalg import diagonal_matrix, invert_unit_lower, matmul, tile_product, unit_lower
from jaxem.numerics.pytree import Node, Params, Stats, epsilon, static
from jaxem.protocols.family import Kernel


class Frame(Node):
    """Where each component's covariates lay at the last M-step. It does not enter the density.

    Statistics and steps are taken in this frame, because float32 cannot hold the raw moments of a column such as
    a year, and a step in a coefficient means nothing without the spread of its covariate.

    Attributes:
        centre, log_spread: (k, p). Each spread is conditional on the columns before it.
        slopes: (k, p, p), of which the entries below the diagonal are those of a unit triangular factor.
    """

    centre: Array
    log_spread: Array
    slopes: Array

    @classmethod
    def upright(cls, centre: Array, log_spread: Array) -> "Frame":
        return cls(centre, log_spread, jnp.zeros((*centre.shape, centre.shape[1]), centre.dtype))

    @property
    def unwhitening(self) -> Array:
        return unit_lower(self.slopes) * jnp.exp(self.log_spread)[:, None]

    @property
    def whitening(self) -> Array:
        return invert_unit_lower(unit_lower(self.slopes)) * jnp.exp(-self.log_spread)[:, :, None]


class Lines(Params):
    """`intercept` (k, r), `coefficients` (k, r, p), and the errors' `covariance` (k, r, r).

    Attributes:
        log_scale, slopes: Those of the errors, as in `GaussianParams`.
    """

    intercept: Array
    coefficients: Array
    log_scale: Array
    frame: Frame
    slopes: Any = None

    value_names = ("intercept", "coefficients", "covariance")

    @property
    def lines(self) -> "Lines":
        """The form that kernels and the M-step take, which these parameters already have."""
        return self

    @classmethod
    def like(cls, lines: "Lines") -> "Lines":
        """The inverse of `lines`."""
        return lines

    @property
    def errors(self) -> GaussianParams:
        """The distribution of the responses where the covariates are 0."""
        return GaussianParams(self.intercept, self.log_scale, self.slopes)

    @property
    def covariance(self) -> Array:
        return self.errors.covariance

    @property
    def cholesky(self) -> Array:
        return self.errors.cholesky

    def whiten(self, offsets: Array) -> Array:
        """(k, r, m) changes of the responses, in units of the errors."""
        whitening = self.errors.whitening
        return offsets * whitening[:, :, None] if self.slopes is None else matmul(whitening, offsets)

    def unwhiten(self, z: Array) -> Array:
        """The inverse of `whiten`."""
        return z * self.errors.scale[:, :, None] if self.slopes is None else matmul(self.cholesky, z)

    @property
    def level(self) -> Array:
        """(k, r) the responses' means at the centre of the frame."""
        k, r, p = self.coefficients.shape
        centres = jnp.repeat(self.frame.centre, r, 0)
        return level_at(self.intercept.reshape(-1), self.coefficients.reshape(k * r, p), centres).reshape(k, r)

    @property
    def locations(self) -> Array:
        """(k, r, 1 + p) the intercepts and then the coefficients."""
        return jnp.concatenate([self.intercept[:, :, None], self.coefficients], 2)


class RegressionParams(Params):
    """For one response: `intercept` (k,), `coefficients` (k, p) and `scale` (k,)."""

    intercept: Array
    coefficients: Array
    log_scale: Array
    frame: Frame

    value_names = ("intercept", "coefficients", "scale")

    @property
    def scale(self) -> Array:
        """(k,) standard deviation of the errors."""
        return jnp.exp(self.log_scale)

    @property
    def lines(self) -> Lines:
        return Lines(self.intercept[:, None], self.coefficients[:, None], self.log_scale[:, None], self.frame)

    @classmethod
    def like(cls, lines: Lines) -> "RegressionParams":
        return cls(lines.intercept[:, 0], lines.coefficients[:, 0], lines.log_scale[:, 0], lines.frame)


class Residuals(Node):
    """A tile as the lines see it.

    Attributes:
        seen: (t,) the rows that have any response.
        offsets: (k, p, t) of the covariates from the frame's centre.
        z: (k, r, t) whitened residuals.
        conditioned: What is known of the residuals if only some of a row's responses may be missing, or None.
    """

    seen: Array
    offsets: Array
    z: Array
    conditioned: Conditioned | None


class ResidualKernel(Kernel):
    """Its "moments" are (k, 1 + p + r, 1 + p + r) Σ q v vᵀ, for v = (1, free covariates, residuals), both whitened.

    Attributes:
        whitening: (k, p, p) that of the frame, with zeros for the covariates whose coefficients are fixed.
        partly_missing: Whether a row may lack some responses and have others.
    """

    params: Lines
    whitening: Array
    partly_missing: bool = static()

    @property
    def _missing(self) -> MissingKernel:
        return MissingKernel(CentredKernel(self.params.errors, self.params.errors.whitening))

    def view(self, x: Pair) -> Residuals:
        params, response = self.params, jnp.atleast_2d(x[1])
        hidden, offsets = jnp.isnan(response), x[0][None] - params.frame.centre[:, :, None]
        residuals = jnp.where(hidden, 0, response)[None] - params.level[:, :, None]
        if len(response) == 1:
            residuals -= jnp.sum(params.coefficients.mT * offsets, 1, keepdims=True)
        else:
            residuals -= tile_product(params.coefficients, offsets)
        if self.partly_missing:
            conditioned = self._missing.conditioned(residuals, hidden)
            return Residuals(~hidden.all(0), offsets, conditioned.z, conditioned)
        largest = float(jnp.finfo(residuals.dtype).max) ** 0.4
        return Residuals(~hidden[0], offsets, jnp.clip(params.whiten(residuals), -largest, largest), None)

    def log_prob(self, view: Residuals) -> Array:
        if view.conditioned is not None:
            return jnp.where(view.seen[None], self._missing.log_prob(view.conditioned), 0)
        log_prob = self.params.errors.log_normalizer[:, None] - 0.5 * jnp.sum(view.z**2, 1)
        return jnp.where(view.seen[None], log_prob, 0)

    def sums(self, view: Residuals, q: Array) -> Stats:
        weights, r = jnp.where(view.seen[None], q, 0), view.z.shape[1]
        moments = self.moments(jnp.ones_like(q), view.offsets, view.z, weights)
        if view.conditioned is not None:  # the missing responses add their conditional covariance
            second = self._missing.sums(view.conditioned, weights)["second"]
            moments = moments.at[:, -r:, -r:].set(diagonal_matrix(second) if second.ndim == 2 else second)
        return {"count": q.sum(-1), "moments": moments}

    def moments(self, constant: Array, offsets: Array, z: Array, weights: Array) -> Array:
        """Σ weights · v vᵀ, where v begins with the (k, t) `constant`."""
        p, r = offsets.shape[1], z.shape[1]
        # A concatenation would not be vectorised.
        identity = jnp.eye(1 + p + r, dtype=offsets.dtype)[None]
        v = matmul(jnp.pad(self.whitening, [(0, 0), (1, r), (0, 0)]), offsets)
        v += identity[:, :, :1] * constant[:, None] + matmul(identity[:, :, -r:], z)
        return (weights[:, None] * v) @ v.mT

    def rounding_error(self) -> Array:
        params, eps, scale = self.params, epsilon(self.whitening), self.params.errors.scale
        level = jnp.abs(params.intercept) + jnp.sum(jnp.abs(params.coefficients * params.frame.centre[:, None]), 2)
        swing = matmul(jnp.abs(params.coefficients), jnp.abs(params.frame.unwhitening)).sum(2)
        return jnp.sum(jnp.square(eps * level / scale) + eps * (swing / scale + jnp.abs(params.log_scale)), 1)
