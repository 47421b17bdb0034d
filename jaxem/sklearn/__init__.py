"""scikit-learn's `GaussianMixture` and `BayesianGaussianMixture`, fitted by jaxem. Needs scikit-learn."""

from jaxem.sklearn.bayesian import BayesianGaussianMixture
from jaxem.sklearn.estimator import GaussianMixture

__all__ = ["BayesianGaussianMixture", "GaussianMixture"]
