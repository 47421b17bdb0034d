import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxem

MODEL = jaxem.Mixture(jaxem.Gaussian(missing=True), 2)
WEIGHTS, MEAN = np.array([0.3, 0.7]), np.array([[0.0, 1, 2], [2, 0, 3]])
COVARIANCE = np.array([[[2, 0.5, -1], [0.5, 1, 0], [-1, 0, 3]], [[1, -0.3, 0.6], [-0.3, 2, 0.4], [0.6, 0.4, 1]]])


@pytest.fixture
def params():
    return MODEL.params(weights=WEIGHTS, components={"mean": MEAN, "covariance": COVARIANCE})


def densities(x, columns):
    """(2, n) p(x, z) of some columns."""
    parts = zip(WEIGHTS, MEAN[:, columns], COVARIANCE[:, columns][:, :, columns], strict=True)
    return np.array([w * stats.multivariate_normal(m, c).pdf(x[:, columns]) for w, m, c in parts])


def test_the_joint_is_the_marginal_times_the_conditional(params, rng):
    x = rng.normal(1, 1.5, (20, 3))
    seen = np.log(densities(x, [2, 0]).sum(0))
    assert_allclose(jaxem.log_prob(*jaxem.marginal(MODEL, params, np.array([2, 0])), x[:, [2, 0]]), seen, rtol=1e-5)

    def rest(row):
        return jaxem.log_prob(*jaxem.condition(MODEL, params, row[np.array([2, 0])], [2, 0]), row[1:2])[0]

    assert_allclose(jax.jit(jax.vmap(rest))(x), np.log(densities(x, [0, 1, 2]).sum(0)) - seen, atol=1e-4)


def test_imputation_is_the_conditional_mean(params, rng):
    x = rng.normal(1, 1.5, (20, 3))
    q = densities(x, [0, 1]) / densities(x, [0, 1]).sum(0)
    lines = [
        m[2] + (x[:, :2] - m[:2]) @ np.linalg.solve(c[:2, :2], c[2, :2]) for m, c in zip(MEAN, COVARIANCE, strict=True)
    ]
    expected = np.c_[x[:, :2], np.sum(q * lines, 0)]
    x[:, 2] = np.nan
    x[0], expected[0] = np.nan, WEIGHTS @ MEAN
    expected[1] = x[1]  # no row at all
    assert_allclose(jaxem.impute(MODEL, params, jaxem.Data(x, np.arange(20) != 1)), expected, atol=1e-5)


def test_a_background_takes_part():
    model = jaxem.Mixture(jaxem.Gaussian("diag", missing=True), 1, background=jaxem.Uniform([-10, 0], [10, 50]))
    params = model.params(weights=[0.9, 0.1], components={"mean": [[0.0, 5.0]], "covariance": np.eye(2)})
    q = np.array([0.9 * stats.norm.pdf(3), 0.1 / 20])
    q /= q.sum()
    given = jaxem.condition(model, params, 3.0, 0)
    assert_allclose(jaxem.log_prob(*given, [6.0]), np.log(q @ [stats.norm.pdf(1), 1 / 50]), rtol=1e-5)
    assert_allclose(jaxem.impute(model, params, [[3, np.nan]]), [[3, q @ [5, 25]]], rtol=1e-5)


def test_frames_go_by_name():
    frame = pd.DataFrame({"mass": [1.0, 2.0, 4.0], "kind": ["a", "b", "b"]})
    model = jaxem.Mixture(jaxem.family_for(frame), 2)
    components = {
        "numeric": {"mean": [[1.0], [3.0]], "covariance": [[1.0]]},
        "categorical": {"probs": [[[0.9, 0.1]], [[0.2, 0.8]]]},
    }
    params = model.params(weights=[0.5, 0.5], components=components)
    rest, given = jaxem.condition(model, params, frame.iloc[[1]], ["kind"])
    assert_allclose(given.weights, [1 / 9, 8 / 9], rtol=1e-5)
    assert_array_equal([column.name for column in rest.family.columns], ["mass"])


def test_bad_arguments_are_named(params):
    for columns in ([], [0, 0], [True, False], [3]):
        with pytest.raises(ValueError, match="column"):
            jaxem.marginal(MODEL, params, columns)
    with pytest.raises(ValueError, match="one row"):
        jaxem.condition(MODEL, params, np.zeros((20, 2)), [2, 0])
    with pytest.raises(ValueError, match="needs a Mixture"):
        jaxem.condition(jaxem.HMM(jaxem.Gaussian(), 2), params, 0.0, [0])
    with pytest.raises(ValueError, match="just the values of the columns"):
        jaxem.condition(MODEL, params, np.zeros(3), [2, 0])
    for model in (jaxem.Mixture(jaxem.Gaussian(), 3), jaxem.Mixture(jaxem.Gaussian("diag"), 2)):
        with pytest.raises(ValueError, match="one fit of this model"):
            jaxem.marginal(model, params, [0])
        with pytest.raises(ValueError, match="one fit of this model"):
            jaxem.align(model, params, params)
