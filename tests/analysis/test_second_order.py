"""Standard errors from the closed forms of normal components, against those from differentiating the kernel twice."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem
from jaxem import Gaussian, Mixture, NoisyGaussian

RNG = np.random.default_rng(0)
N, MEANS = 400, np.array([[0.0, 0.0, 0.0], [3.5, 2.0, -2.5]])
Z = RNG.integers(2, size=N)
X = MEANS[Z] + RNG.normal(size=(N, 3)) @ [[1.0, 0.4, 0.0], [0.0, 0.8, 0.3], [0.0, 0.0, 1.3]]
GAPS = np.where(RNG.random((N, 3)) < 0.2, np.nan, X)
PROJECTION = np.eye(3) + 0.3 * RNG.normal(size=(N, 3, 3))
SEEN = np.einsum("npd,nd->np", PROJECTION, X) + 0 * GAPS

CASES = {
    "missing": (Mixture(Gaussian(missing=True), 2), GAPS, "observed"),
    "diagonal, with a background": (
        Mixture(Gaussian("VEI", missing=True), 2, background=jaxem.Uniform(-9.0, 9.0)),
        np.where(np.arange(N)[:, None] < 20, RNG.uniform(-9, 9, (N, 3)), GAPS),
        "sandwich",
    ),
    "noise": (Mixture(NoisyGaussian("diag", missing=True), 2), (SEEN, RNG.random((N, 3)) / 2, PROJECTION), "observed"),
}


class ByProducts(Mixture):
    def second_order(self, params):
        return None


@pytest.mark.parametrize("name", CASES)
def test_the_closed_form_is_the_second_derivative(name, x64):
    """The two agree at any parameters, and away from the maximum the curvature of the coordinates counts too."""
    model, x, method = CASES[name]
    data = jaxem.Data(x, np.arange(N) % 3, labels=np.where(np.arange(N) % 10 == 0, Z, -1))
    covariance = np.cov((X - MEANS[Z]).T) * (1 if model.family.has_slopes else np.eye(3))
    weights = [0.47, 0.48, 0.05] if model.background else [0.5, 0.5]
    params = model.params(weights=weights, components={"mean": MEANS, "covariance": covariance})
    reference = ByProducts(model.family, 2, background=model.background)
    errors, expected = (jaxem.standard_errors(m, params, data, method=method) for m in (model, reference))
    assert (expected["components"]["mean"] > 0).all()
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-7, equal_nan=False), errors, expected)


def test_many_coordinates_give_the_errors_of_one_normal_sample(rng):
    """Of the 211 coordinates here, those that move nothing are left out of the eigenvalue problem."""
    x, model = rng.normal(size=(2000, 14)) @ (np.eye(14) + 0.2 * rng.normal(size=(14, 14))), Mixture(Gaussian(), 1)
    covariance = np.cov(x.T, bias=True)
    params = model.params(weights=[1.0], components={"mean": [x.mean(0)], "covariance": covariance})
    errors, variance = jaxem.standard_errors(model, params, x)["components"], np.diag(covariance)
    assert_allclose(errors["mean"][0] ** 2, variance / 2000, rtol=1e-3)
    assert_allclose(errors["covariance"][0] ** 2, (np.outer(variance, variance) + covariance**2) / 2000, rtol=1e-3)
