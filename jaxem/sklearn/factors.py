"""Covariances, precisions and their factors, between NumPy and jaxem's parameters.

They are stacks of matrices, (k or 1, d, d), or of diagonals, (k, d or 1), which take k d numbers and not k d².
"""

import jax.numpy as jnp
import numpy as np

import jaxem
from jaxem.families.gaussian.params import GaussianParams
from jaxem.models.mixture import MixtureParams
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Tree
from jaxem.protocols.family import Values


@compiled()
def as_params(model: jaxem.Mixture, values: Values) -> Tree:
    weights, mean, factor = values["weights"], values["mean"], values["cholesky"]
    if factor.ndim == 2:
        return MixtureParams(model.mixer.params(weights, model.k), GaussianParams(mean, jnp.log(factor)))
    factor = factor[0] if len(factor) == 1 else factor
    return model.params(weights=weights, components={"mean": mean, "cholesky": factor})


@compiled()
def as_values(params: Tree) -> Values:
    normal = params.components
    factor = jnp.exp(normal.log_scale) if normal.slopes is None else normal.cholesky[: len(normal.slopes)]
    return {"weights": params.weights, "mean": normal.mean, "cholesky": factor}


def squared(factor: np.ndarray) -> np.ndarray:
    return factor**2 if factor.ndim == 2 else factor @ factor.mT


def checked_factor(precisions: np.ndarray, name: str = "precisions_init") -> np.ndarray:
    if precisions.ndim == 2:
        if precisions.min() <= 0:
            raise ValueError(f"{name} must be positive.")
        return precisions**0.5
    try:
        factor = np.linalg.cholesky(precisions)
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} must be positive definite.") from None
    size = np.linalg.norm(factor, axis=2)
    if np.any(np.abs(precisions - precisions.mT) > 1e-3 * size[:, :, None] * size[:, None]):
        raise ValueError(f"{name} must be symmetric.")
    return factor


def draw(random: np.random.RandomState, mean: np.ndarray, covariance: np.ndarray, n: int) -> np.ndarray:
    if covariance.ndim == 1:
        return mean + covariance**0.5 * random.standard_normal((n, len(mean)))
    spread = np.diag(covariance) ** 0.5  # NumPy's SVD of the covariance would lose the columns on a small scale
    correlation = covariance / spread / spread[:, None]
    return mean + spread * random.multivariate_normal(np.zeros(len(mean)), correlation, n, check_valid="ignore")


def covariance_factor(factor: np.ndarray) -> np.ndarray:
    """The Cholesky factors of (F Fᵀ)⁻¹, without squaring the condition of F."""
    if factor.ndim == 2:
        return 1 / factor
    upper = np.linalg.qr(np.linalg.inv(factor)).R
    return upper.mT * np.sign(np.diagonal(upper, axis1=1, axis2=2))[:, None]
