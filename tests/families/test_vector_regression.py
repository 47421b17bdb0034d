"""Regressions with several responses, and with categorical ones."""

import jax
import laws
import numpy as np
import pytest
from laws import Case, hide_cells, name
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem

NAN = np.nan
PLANES = {
    "intercept": [[1.0, 0.0], [-2.0, 3.0]],
    "coefficients": [[[2.0, 0.5, 0.0], [0.0, -1.0, 1.0]], [[-1.0, 1.0, 0.0], [0.5, 0.5, -2.0]]],
    "covariance": [[[1.0, 0.6], [0.6, 0.5]], [[0.5, -0.2], [-0.2, 1.0]]],
}


def planes(values, x):
    """Of the responses that were seen."""
    residuals, covariance = x[1] - values["intercept"] - x[0] @ values["coefficients"].T, values["covariance"]
    alone = np.nansum(stats.norm.logpdf(residuals, 0, np.sqrt(np.diag(covariance))), 1)
    return np.where(np.isnan(residuals).any(1), alone, stats.multivariate_normal(cov=covariance).logpdf(residuals))


def covariates(rng, n):
    return rng.normal(1, 2, (n, 3))


VECTOR = Case(
    "vector", jaxem.LinearRegression(), PLANES, planes, 22, covariates, 0.15, hide=lambda x: (x[0], hide_cells(x[1]))
)


LAWS = [
    laws.the_density_is_scipys,
    laws.the_m_step_is_stationary,
    laws.values_round_trip_and_are_counted,
    laws.missing_cells_are_integrated_out,
]


@pytest.mark.parametrize("law", LAWS, ids=name)
def test_laws_of_several_responses(law, x64):
    law(VECTOR)


def test_a_prior_and_responses_that_differ_in_what_is_fixed(x64):
    prior = jaxem.priors.NormalInverseGamma(0.5, [1.0, 20.0, 30.0, 40.0], 3.0, [2.0, 0.5])
    fixed = {"intercept": [NAN, 1.0], "coefficients": [[0.0, NAN, 0.3], [NAN, NAN, 0.2]]}
    model = jaxem.Mixture(jaxem.LinearRegression(prior=prior, fixed=fixed), 2)
    params = model.params(weights=laws.WEIGHTS, components=PLANES)
    for _ in range(8):
        params = jaxem.m_step(model, params, VECTOR.data, VECTOR.q)
    found = jax.tree.map(np.asarray, jaxem.values(model, params)["components"])
    assert_allclose(found["coefficients"][:, :, 2], [[0.3, 0.2]] * 2)
    slopes = jax.grad(jaxem.free_energy, 1)(model, params, VECTOR.data, VECTOR.q).components
    laws.assert_close(slopes, jax.tree.map(np.zeros_like, slopes), 1e-6)

    expected = 0.0
    for intercept, coefficients, covariance in zip(*(found[key] for key in PLANES), strict=True):
        expected += stats.invwishart(7, np.diag([4.0, 1.0])).logpdf(covariance)
        columns = np.diag(1 / np.asarray(prior.strength))
        expected += stats.matrix_normal(np.full((2, 4), 0.5), covariance, columns).logpdf(
            np.c_[intercept, coefficients]
        )
    assert_allclose(jax.jit(model.log_prior)(params), expected)


def test_several_responses_in_odd_units_and_float32(rng):
    u = rng.normal(size=(500, 3)) * [1e-3, 1.0, 10.0] + [0, 0, 2000]
    y = (u @ rng.normal(size=(3, 2)) + rng.normal(size=(500, 2)) @ [[1.0, 0.9], [0.0, 0.3]]) * [1e4, 1e-4]
    u, y = np.float32(u), np.float32(y)
    model = jaxem.Mixture(jaxem.LinearRegression(), 1)
    start = model.params(weights=[1.0], components={key: value[:1] for key, value in PLANES.items()})
    result = jaxem.fit(model, (u, y), init=start, algorithm=jaxem.EM())
    design = np.c_[np.ones(500), u].astype(float)
    residuals = y - design @ np.linalg.lstsq(design, y.astype(float))[0]
    covariance = residuals.T @ residuals / 500
    assert_allclose(result.params.components.covariance[0], covariance, rtol=2e-3)
    assert_allclose(result.log_likelihood, -250 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + 2), atol=0.05)


def test_a_missing_response_is_imputed_from_the_others(x64):
    model = jaxem.Mixture(jaxem.LinearRegression(missing=True), 1)
    params = model.params(weights=[1.0], components={key: value[:1] for key, value in PLANES.items()})
    filled = jaxem.impute(model, params, (np.ones((2, 3)), np.array([[4.5, NAN], [NAN, NAN]])))[1]
    assert_allclose(filled, [[4.5, 0.6], [3.5, 0.0]], atol=1e-12)


def classes(rng, n):
    u = rng.normal(size=(n, 2))
    return u, np.argmax(u @ [[0.0, 1.0, -1.0], [0.0, 0.5, 2.0]] + [0.0, 0.3, -0.5] + rng.gumbel(size=(n, 3)), 1)


@pytest.mark.parametrize("held", [None, [[NAN, NAN], [0.0, NAN], [NAN, 2.0]]])
def test_a_categorical_response_reaches_the_optimum_in_odd_units(held, rng, key):
    (u, y), free = classes(rng, 800), np.isnan(np.c_[np.full(3, NAN), held or np.full((3, 2), NAN)])
    free[0] = False

    def table(theta):
        entries = np.c_[np.zeros(3), np.nan_to_num(held or np.zeros((3, 2)))]
        entries[free] = theta
        return entries

    def cost(theta):
        return -special.log_softmax(np.c_[np.ones(800), u] @ table(theta).T, 1)[np.arange(800), y].sum()

    best, unit = optimize.minimize(cost, np.zeros(free.sum())), np.array([1e3, 1e-3])
    model = jaxem.Mixture(jaxem.LogisticRegression(3, fixed=held and {"coefficients": held / unit}), 1)
    start = model.params(weights=[1.0], components={"intercept": np.ones((1, 3)), "coefficients": np.zeros((1, 3, 2))})
    result = jaxem.fit(model, ((u + np.array([200, 0])) * unit, y), init=start)
    assert result.converged and jaxem.num_params(model, result.params) == free.sum()
    assert_allclose(result.log_likelihood, -best.fun, atol=0.01)
    assert_allclose(result.params.components.coefficients[0] * unit, table(best.x)[:, 1:], atol=0.01)


def test_a_multinomial_glm_hmm_decodes_its_draws(rng, key):
    model, slopes = jaxem.HMM(jaxem.LogisticRegression(3), 2), np.array([[0.0, 2.0, -2.0], [0.0, -2.0, 1.0]])[..., None]
    components = {"intercept": np.zeros((2, 3)), "coefficients": slopes}
    truth = model.params(initial=[0.5, 0.5], transition=[[0.98, 0.02], [0.02, 0.98]], components=components)
    x, z = jaxem.sample(model, truth, 4, key=key, given=rng.normal(size=(4, 500, 1)))
    assert np.mean(jaxem.predict(model, truth, x) == z) > 0.9
    with pytest.raises(ValueError, match=r"at step 0, has a response that is not a whole number from 0 to 2"):
        jaxem.predict(model, truth, (x[0], x[1] + 3))
