"""Regressions and gates on constant, collinear and nearly collinear covariates, against Newton's method in float64."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxem
from jaxem import Data, Mixture
from jaxem.fitting.designs import check_designs

N = 1000
MODELS = {
    "linear": Mixture(jaxem.LinearRegression(), 1),
    "poisson": Mixture(jaxem.PoissonRegression(), 1),
    "logistic": Mixture(jaxem.LogisticRegression(), 1),
    # With every row labelled, and components that are held alike, a gate is a logistic regression.
    "gate": Mixture(jaxem.Poisson(), 2, gate=jaxem.LinearGate(), fixed={"components": {"rate": np.ones((2, 1))}}),
}
kinds = pytest.mark.parametrize("kind", MODELS)


def respond(kind, eta, rng):
    if kind == "linear":
        return eta + rng.normal(size=N)
    return 1.0 * (rng.poisson(np.exp(eta)) if kind == "poisson" else rng.random(N) < special.expit(eta))


def newton(kind, x, y):
    """The slopes and their errors, on an orthonormal basis."""
    basis, r = np.linalg.qr(np.c_[np.ones(N), x - x.mean(0)])
    b = np.zeros(len(r))
    for _ in range(40):
        mean = {"linear": lambda eta: eta, "poisson": np.exp}.get(kind, special.expit)(basis @ b)
        information = (basis.T * {"linear": 1, "poisson": mean}.get(kind, mean * (1 - mean))) @ basis
        b += np.linalg.solve(information, basis.T @ (y - mean))
    back, scale = np.linalg.inv(r), (y - mean).std() if kind == "linear" else 1
    return (back @ b)[1:], scale * np.sqrt(np.diag(back @ np.linalg.inv(information) @ back.T))[1:]


def data_of(kind, x, y):
    return Data(np.ones(N), labels=y.astype(int), gate=x) if kind == "gate" else (x, y)


def fitted(kind, x, y, **options):
    """The slopes and their errors."""
    model, data, k = MODELS[kind], data_of(kind, x, y), MODELS[kind].k
    line = {"intercept": np.zeros(k), "coefficients": np.zeros((k, x.shape[1]))}
    values = {"weights": [1], "components": line | ({"scale": [1.0]} if kind == "linear" else {})}
    result = jaxem.fit(model, data, init=model.params(**{"gate": line} if kind == "gate" else values), **options)
    assert result.converged
    both = jaxem.values(model, result.params), jaxem.standard_errors(model, result.params, data)
    return [np.float64(part["gate" if kind == "gate" else "components"]["coefficients"][-1]) for part in both]


def powers(rng, degree):
    year = rng.integers(2015, 2025, N) * 1.0
    return year[:, None] ** np.arange(1, degree + 1), 0.2 * stats.zscore(year) ** degree


@kinds
def test_columns_that_add_nothing_leave_the_others_alone(kind, rng):
    u, v, w = rng.normal(size=(3, N))
    y = respond(kind, 0.5 * u + 0.3 * w, rng)
    slopes, errors = newton(kind, np.c_[u, v, w], y)
    for extra in np.ones(N), np.full(N, 0.1), np.full(N, 2024.0), np.zeros(N), 0.3 * u + v:
        found, found_errors = fitted(kind, np.c_[u, v, extra, w], y)
        assert_allclose(found, np.insert(slopes, 2, 0), atol=2e-3)
        assert_allclose(found_errors[3], errors[2], rtol=0.01)
        assert not found_errors[2] < 100


@kinds
def test_a_year_and_its_square_in_float32(kind, rng):
    (years, effect), others = powers(rng, 2), rng.normal(size=(N, 2))
    x, y = np.c_[years, others], respond(kind, effect + 0.5 * others[:, 0], rng)
    (slopes, errors), (found, found_errors) = newton(kind, x, y), fitted(kind, x, y)
    assert_allclose(found / errors, slopes / errors, atol=0.1)
    assert_allclose(found_errors, errors, rtol=0.15)
    check_designs(MODELS[kind], lambda: MODELS[kind].read(data_of(kind, x, y)), np.float32)


@kinds
def test_a_cubic_in_the_year_needs_float64(kind, rng):
    x, effect = powers(rng, 3)
    y = respond(kind, effect, rng)
    for dtype in np.float32, np.float64:
        with pytest.raises(ValueError, match=r"float32 is too coarse for column 2.*x64"):
            check_designs(MODELS[kind], partial(MODELS[kind].read, data_of(kind, x.astype(dtype), y)), np.float32)
    if kind in ("linear", "poisson"):
        with jax.enable_x64(True):
            assert_allclose(fitted(kind, x, y), newton(kind, x, y), rtol=1e-2)


def test_combinations_of_columns_are_not_refused(rng):
    celsius, year, age = rng.normal(20, 1, N), rng.integers(2000, 2020, N), rng.integers(20, 70, N)
    shares = rng.dirichlet(np.ones(3), N)
    for x in np.c_[celsius, celsius + 273.15], np.c_[year, age, year - age], shares.round(7), np.float32(shares):
        check_designs(MODELS["poisson"], partial(MODELS["poisson"].read, (x, age)), np.float32)


def test_an_optimizer_leaves_a_constant_column_alone(rng):
    u = rng.normal(size=(N, 1))
    y = respond("poisson", 0.5 * u[:, 0], rng)
    found, _ = fitted("poisson", np.c_[np.full(N, 7.0), u], y, algorithm=jaxem.Gradient(optax.adam(0.05)))
    assert_allclose(found, np.r_[0, newton("poisson", u, y)[0]], atol=2e-3)
