"""The 14 covariance structures: volume, shape and orientation (Banfield and Raftery, 1993)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.gaussian.params import GaussianParams
from jaxem.numerics.linalg import matmul, reflector_change, rotation, triangular
from jaxem.numerics.pytree import Params, static

CODES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
NAMES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
ONE_COLUMN = {"E": "EII", "V": "VII"}


class Structure(NamedTuple):
    """Each part is "E" if equal in all components, "V" if it varies, or "I" if it is the identity's."""

    volume: str
    shape: str
    orientation: str

    @classmethod
    def named(cls, name: str) -> "Structure":
        return cls(*(NAMES | ONE_COLUMN).get(name, name))

    @property
    def is_plain(self) -> bool:
        """Whether the components share all of their covariance or none of it, so that `GaussianParams` holds it."""
        return not {"E", "V"} <= set(self)

    @property
    def is_rotated(self) -> bool:
        """Whether shape and orientation are shared differently, so that the principal axes must be explicit."""
        return self.orientation not in ("I", self.shape)

    def owners(self, k: int) -> tuple[int, ...]:
        """How many volumes, shapes and orientations k components have."""
        return tuple({"I": 0, "E": 1, "V": k}[part] for part in self)

    def num_params(self, d: int, free: Array) -> Array:
        """The parameters in the covariances of `free` components."""
        counts: dict[str, Any] = {"I": 0, "E": jnp.minimum(free, 1), "V": free}
        sizes = (1, d - 1, d * (d - 1) // 2)
        return jnp.asarray(sum(counts[part] * size for part, size in zip(self, sizes, strict=True)))

    def diagonal_params(self, mean: Array, log_scale: Array) -> "NormalParams":
        """Components with these (k, d) means and, as nearly as they can, the same (d,) log standard deviations."""
        k, d = mean.shape
        volumes, shapes, orientations = self.owners(k)
        axes = jnp.zeros((orientations, d, d), mean.dtype) if orientations else None
        if self.is_plain:
            return GaussianParams(mean, jnp.tile(log_scale, (volumes, 1)), axes)
        volume = log_scale.mean()
        shape = jnp.tile(log_scale - volume, (shapes, 1))
        return ShapedParams(mean, jnp.full((volumes, 1), volume), shape, axes, self.is_rotated)


def standard_name(name: Any) -> str:
    """A structure's name in lower case, or its code in upper case."""
    if str(name).lower() in NAMES:
        return str(name).lower()
    if str(name).upper() not in (*CODES, *ONE_COLUMN):
        raise ValueError(
            f"covariance must be one of {(*NAMES, *CODES)}, or 'E' or 'V' for one column, not {name!r}."
            + ("" if isinstance(name, str) else " The number of components goes in Mixture(Gaussian(), k).")
        )
    return str(name).upper()


class ShapedParams(Params):
    """Means, and covariances B · diag(exp(2 · log_scale)) · Bᵀ of which the components share some parts.

    Attributes:
        mean: (k, d).
        log_volume: (k or 1, 1) the mean of `log_scale`.
        log_shape: (k or 1, d) `log_scale`, up to a constant.
        axes: (k or 1, d, d), of which the entries below the diagonal count. None if B is the identity.
        rotated: B is the orthogonal `rotation(axes)`, and not the unit lower-triangular matrix of `axes`.
    """

    mean: Array
    log_volume: Array
    log_shape: Array
    axes: Any = None
    rotated: bool = static(default=False)

    value_names = ("mean", "covariance")

    @property
    def log_scale(self) -> Array:
        """(k, d) log standard deviation along each column of B."""
        return self.log_volume + self.log_shape - self.log_shape.mean(-1, keepdims=True)

    @property
    def plain(self) -> GaussianParams:
        """The same components, sharing nothing."""
        if self.rotated:
            volume = self.log_volume  # taken out so that the squares stay in range
            slopes, pivots = triangular(rotation(self.axes) * jnp.exp(self.log_scale - volume)[..., None, :])
            log_scale = volume + 0.5 * jnp.log(pivots)
        else:
            slopes, log_scale = self.axes, self.log_scale
        shape = self.mean.shape
        slopes = None if slopes is None else jnp.broadcast_to(slopes, (*shape, shape[-1]))
        return GaussianParams(self.mean, jnp.broadcast_to(log_scale, shape), slopes)

    @property
    def cholesky(self) -> Array:
        """(k, d, d) lower-triangular factor of the covariance."""
        return self.plain.cholesky

    @property
    def covariance(self) -> Array:
        """(k, d, d)."""
        return self.plain.covariance

    @property
    def variance(self) -> Array:
        """(k, d) diagonal of the covariance."""
        return self.plain.variance

    def with_covariances(self, log_scale: Array, axes: Array | None) -> "ShapedParams":
        """These means with a (k, d) `log_scale` and axes that already share what they should."""
        volume = log_scale.mean(1, keepdims=True)
        return self.replace(
            log_volume=volume[: len(self.log_volume)],
            log_shape=(log_scale - volume)[: len(self.log_shape)],
            axes=None if axes is None else axes[: len(self.axes)],
        )

    def standardize(self, change: "ShapedParams") -> "ShapedParams":
        """A change of the leaves in units that one observation can just detect."""
        plain, axes = self.plain, None
        if self.rotated:
            basis, turn = jax.jvp(rotation, (self.axes,), (change.axes,))
            axes = jnp.tril(matmul(basis.mT, turn), -1) * self._turn_information() ** 0.5
        elif self.axes is not None:
            axes = plain.standardize_slopes(change.axes)
        volume = change.log_volume * (2 * self.mean.shape[1]) ** 0.5
        return ShapedParams(plain.whiten(change.mean), volume, change.log_shape * 2**0.5, axes, self.rotated)

    def unstandardize(self, step: "ShapedParams") -> "ShapedParams":
        """The inverse of `standardize`."""
        plain, axes = self.plain, None
        if self.rotated:
            angles = jnp.tril(step.axes, -1) / self._turn_information() ** 0.5
            axes = reflector_change(self.axes, matmul(rotation(self.axes), angles - angles.mT))
        elif self.axes is not None:
            axes = plain.unstandardize_slopes(step.axes)
        volume = step.log_volume / (2 * self.mean.shape[1]) ** 0.5
        return ShapedParams(plain.unwhiten(step.mean), volume, step.log_shape / 2**0.5, axes, self.rotated)

    def _turn_information(self) -> Array:
        """The Fisher information of the angle between each two axes, kept above 0 where they are equally long."""
        information = 4 * jnp.sinh(self.log_shape[:, :, None] - self.log_shape[:, None]) ** 2 + 0.1
        return information.mean(0, keepdims=True) if len(self.axes) == 1 else information


NormalParams = GaussianParams | ShapedParams
