"""scikit-learn's `GaussianMixture`, fitted by jaxem. Needs scikit-learn."""

from jaxem.sklearn.estimator import GaussianMixture

__all__ = ["GaussianMixture"]
