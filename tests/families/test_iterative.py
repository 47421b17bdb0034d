"""Families without a closed form: generalised linear models, and a user's own log density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem
from jaxem import Mixture


def gumbel(theta, row):
    z = (row - theta["loc"]) * jnp.exp(-theta["log_scale"])
    return jnp.sum(-z - jnp.exp(-z) - theta["log_scale"])


def laplace(theta, row):
    return jax.scipy.stats.laplace.logpdf(row, theta["loc"], jnp.exp(theta["log_scale"]))


def on_a_row(key, x):
    return {"loc": jax.random.choice(key, x), "log_scale": jnp.log(x.std(0))}


def draw_gumbel(key, theta):
    return theta["loc"] + jnp.exp(theta["log_scale"]) * jax.random.gumbel(key, (1,))


def lines(intercept, slopes):
    return {"intercept": np.array(intercept, float), "coefficients": np.array(slopes, float)[:, None]}


def test_poisson_regressions_reach_the_maximum_in_any_units(rng, key):
    u, z = rng.normal(size=400), rng.random(400) < 0.4
    y = rng.poisson(np.exp(np.where(z, 2 - 0.5 * u, 1.5 + 0.8 * u)))

    def loss(p):
        parts = stats.poisson(np.exp(p[:2] + p[2:4] * u[:, None])).pmf(y[:, None])
        return -np.log(parts @ special.softmax([0, p[4]])).sum()

    best = optimize.minimize(loss, [2, 1.5, -0.5, 0.8, 0])
    for scale, shift in [(1, 0), (1e-5, 0), (2, 2000)]:
        result = jaxem.fit(Mixture(jaxem.PoissonRegression(), 2), (scale * u + shift, y), key=key)
        assert result.converged
        assert_allclose(result.log_likelihood, -best.fun, atol=0.03)
        assert_allclose(np.sort(scale * result.params.components.coefficients[:, 0]), best.x[2:4], atol=0.01)


def test_a_logistic_m_step_honours_fixed_values_and_missing_responses(rng, x64):
    u, q = rng.normal(size=400), rng.dirichlet([1, 1], 400)
    y = np.where(rng.random(400) < 0.2, np.nan, rng.random(400) < special.expit(1 + u))
    model = Mixture(jaxem.LogisticRegression(fixed={"intercept": [0.5, np.nan]}, missing=True), 2)
    params = jaxem.m_step(model, model.params(weights=[1, 1], components=lines([0, 40], [-30, 0])), (u, y), q)

    def loss(p):
        probs = special.expit(np.r_[0.5, p[0]] + p[1:] * u[:, None])
        return -np.nansum(q * stats.bernoulli(probs).logpmf(y[:, None]))

    best = optimize.minimize(loss, np.zeros(3)).x
    assert_allclose(params.components.intercept, [0.5, best[0]], atol=1e-5)
    assert_allclose(params.components.coefficients[:, 0], best[1:], atol=1e-5)
    assert_allclose(params.weights, q.mean(0))
    assert jaxem.num_params(model, params) == 4


def test_a_short_newton_step_is_still_checked_if_a_remote_row_could_spoil_it(rng):
    u, model = np.r_[300, rng.normal(size=399)], Mixture(jaxem.PoissonRegression(), 1)
    y = np.r_[0, rng.poisson(np.exp(0.1 * u[1:]))]
    params, heights = model.params(weights=[1], components=lines([0], [-0.1])), []
    for _ in range(6):
        line = params.components
        heights.append(stats.poisson.logpmf(y, np.exp(line.intercept[0] + line.coefficients[0, 0] * u)).sum())
        params = jaxem.fit(model, (u, y), init=params, algorithm=jaxem.EM(), tol=0, max_steps=1).params
    assert np.diff(heights).min() > -1e-3 and heights[-1] > heights[0] + 1


def test_separated_classes_stay_finite_and_converge(rng):
    u, model = rng.normal(size=400), Mixture(jaxem.LogisticRegression(), 1)
    result = jaxem.fit(model, (u, u > 0.3), init=model.params(weights=[1], components=lines([0], [0])))
    assert result.converged and result.log_likelihood > -0.02
    with pytest.raises(ValueError, match="Row 0 has a response that is not 0 or 1"):
        jaxem.log_prob(model, result.params, (u, np.full(400, 2)))


def test_poisson_samples_follow_the_covariates(key):
    model = Mixture(jaxem.PoissonRegression(), 2)
    params = model.params(weights=[1, 1], components=lines([0, 2], [1, -1]))
    (_, y), z = jaxem.sample(model, params, 4000, key=key, given=np.full(4000, 2.0))
    assert_allclose([y[z == 0].mean(), y[z == 1].mean()], np.exp([2, 0]), rtol=0.08)


def test_a_log_density_alone_is_fitted_in_any_units(rng, key):
    x = np.concatenate([rng.gumbel(0, 1, 300), rng.gumbel(6, 2, 100)])
    model = Mixture(jaxem.CustomFamily(gumbel, on_a_row, draw_gumbel), 2)

    def loss(p):
        return -np.log(stats.gumbel_r(p[:2], np.exp(p[2:4])).pdf(x[:, None]) @ special.softmax([0, p[4]])).sum()

    best = optimize.minimize(loss, [0, 6, 0, 0.7, -1])
    for scale in (1e-5, 1e5, 1):
        result = jaxem.fit(model, scale * x, key=key, restarts=1, history=20)
        assert result.converged and np.nanmax(np.diff(result.history)) < 1e-5
        assert_allclose(result.log_likelihood + 400 * np.log(scale), -best.fun, atol=0.03)
    draws, z = jaxem.sample(model, result.params, 4000, key=key)
    theta = jax.tree.map(lambda leaf: leaf[0, 0], result.params.components)
    assert stats.kstest(draws[z == 0, 0], stats.gumbel_r(theta["loc"], np.exp(theta["log_scale"])).cdf).pvalue > 1e-3

    # Far to the left a Gumbel's log density overflows, which must not spoil the other rows' gradient.
    apart = np.concatenate([x[:300], x[300:] + 1e3])
    result = jaxem.fit(model, apart, key=key, restarts=1, history=20)
    expected = [stats.gumbel_r.fit(part)[0] for part in (apart[:300], apart[300:])]
    assert_allclose(np.sort(result.params.components["loc"][:, 0]), expected, atol=0.02)


def test_a_custom_part_of_a_product_with_a_kink_and_a_fixed_value(rng):
    z = np.repeat([0, 1], 200)
    x = {"a": rng.laplace(5.0 * z, 1 + z), "b": rng.normal(3.0 * z)}
    custom = jaxem.CustomFamily(laplace, on_a_row, fixed={"loc": [[np.nan], [4.0]]})
    model = Mixture(jaxem.Product({"a": custom, "b": jaxem.Gaussian()}), 2)
    values = {
        "a": {"loc": [[9.0], [0.0]], "log_scale": [[3.0], [-2.0]]},
        "b": {"mean": np.zeros((2, 1)), "covariance": np.ones((2, 1, 1))},
    }
    params = jaxem.m_step(model, model.params(weights=[1, 1], components=values), x, np.eye(2)[z])
    first, second = x["a"][:200], x["a"][200:]
    assert_allclose(params.components["a"]["loc"][:, 0], [np.median(first), 4], atol=0.02)
    spreads = [np.abs(first - np.median(first)).mean(), np.abs(second - 4).mean()]
    assert_allclose(np.exp(params.components["a"]["log_scale"][:, 0]), spreads, rtol=0.01)
    assert_allclose(params.components["b"].mean[:, 0], x["b"].reshape(2, -1).mean(1), atol=1e-5)
    assert jaxem.num_params(model, params) == 8


def test_a_custom_component_among_unlike_ones(rng):
    x, z = np.concatenate([rng.gumbel(0, 1, 300), rng.normal(9, 2, 100)]), np.repeat([0, 1], [300, 100])
    model = Mixture([jaxem.CustomFamily(gumbel, on_a_row), jaxem.Gaussian()])
    values = [{"loc": [3.0], "log_scale": [1.0]}, {"mean": [0.0], "covariance": [[1.0]]}]
    custom, normal = jaxem.m_step(model, model.params(weights=[1, 1], components=values), x, np.eye(2)[z]).components
    assert_allclose([custom["loc"][0], np.exp(custom["log_scale"][0])], stats.gumbel_r.fit(x[:300]), atol=1e-3)
    assert_allclose(normal.variance[0], x[300:].var(), rtol=1e-4)


def test_a_hidden_markov_model_gets_the_iterative_step(rng):
    z = np.repeat([0, 1, 0, 1], 100)
    x, model = rng.gumbel(30.0 * z, 1), jaxem.HMM(jaxem.CustomFamily(gumbel, on_a_row), 2)
    values = {"loc": [[2.0], [25.0]], "log_scale": [[1.0], [1.0]]}
    result = jaxem.fit(
        model, x, init=model.params(initial=[0.5, 0.5], transition=np.full((2, 2), 0.5), components=values)
    )
    assert_allclose(
        result.params.components["loc"][:, 0], [stats.gumbel_r.fit(x[z == j])[0] for j in (0, 1)], atol=0.01
    )


def test_a_broken_gradient_is_not_convergence(rng):
    family = jaxem.CustomFamily(lambda t, row: gumbel(t, row) + jnp.sqrt(t["loc"] - t["loc"]), on_a_row)
    model = Mixture(family, 1)
    start = model.params(weights=[1], components={"loc": [[2.0]], "log_scale": [[1.0]]})
    with pytest.warns(jaxem.FitWarning, match="not finite"):
        jaxem.fit(model, rng.normal(size=400), init=start, algorithm=jaxem.EM())


def test_memory_is_bounded_by_the_tile():
    model = Mixture(jaxem.CustomFamily(gumbel, on_a_row), 32)
    params = model.params(weights=np.ones(32), components={"loc": np.zeros((32, 1)), "log_scale": np.zeros((32, 1))})
    x = jax.ShapeDtypeStruct((2_000_000, 1), "float32")
    fit = jax.jit(lambda x: jaxem.fit(model, x, init=params, algorithm=jaxem.EM()))
    assert fit.lower(x).compile().memory_analysis().temp_size_in_bytes < 100e6  # an (n, k) array has 256e6
