"""Multivariate normal components."""

from jax import Array

from jaxem.core.pytree import Tree
from jaxem.families.gaussian_base import Elliptical
from jaxem.families.gaussian_floor import without_idle_outliers


class Gaussian(Elliptical):
    """Normal components with values `mean` (k, d) and `covariance` (k, d, d). `variance` (k, d) can be read too.

    A code such as "VEV" constrains Σ = λ · D · A · Dᵀ (Banfield and Raftery, 1993; Celeux and Govaert, 1995). Its
    letters say whether the volume λ, the shape A and the orientation D are Equal in all components, Vary, or
    are the Identity.

    Attributes:
        covariance: "full", "tied" (one full matrix for all), "diag", "spherical", or one of the 14 codes.
            For one column, also "E" or "V".
        min_variance: The least eigenvalue that a fitted covariance may have. None follows the data's resolution.
        prior: A `NormalInverseWishart`.
        fixed: Entries of `mean`, or whole matrices as `covariance` or `cholesky`.
        missing: Whether NaN means missing at random.
    """

    def for_posterior(self, params: Tree, x: Array) -> Array:
        return without_idle_outliers(params.plain, x)
