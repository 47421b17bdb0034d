import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxem
from jaxem.analysis import resampling

COUNTS = jaxem.Mixture(jaxem.Poisson(), 1)
TABLE = jaxem.Data(np.arange(6.0), np.array([300.0, 100, 0, 20, 30, 150]))


def test_the_alignment_is_optimal_in_any_units(rng):
    model, orders = jaxem.Mixture(jaxem.Gaussian("diag"), 5), np.array(list(itertools.permutations(range(5))))
    scale = np.array([1e-6, 1e6])

    def build(mean):
        return model.params(weights=np.ones(5), components={"mean": mean * scale, "covariance": np.diag(scale**2)})

    for _ in range(10):
        mean, aim = rng.normal(size=(2, 5, 2))
        aligned, permutation = jaxem.align(model, build(mean), build(aim))
        assert_array_equal(permutation, orders[np.square(mean[orders] - aim).sum((1, 2)).argmin()])
        assert_allclose(aligned.components.mean, (mean * scale)[permutation], rtol=1e-6)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jaxem.align(model, jax.tree.map(lambda leaf: leaf[None], aligned), aligned)


def test_alignment_sees_through_a_boundary_and_keeps_fixed_values():
    model = jaxem.Mixture(jaxem.Bernoulli(fixed={"probs": [[np.nan, np.nan], [np.nan, np.nan]]}), 2)
    reference = model.params(weights=[0.5, 0.5], components={"probs": [[0.0, 0.8], [0.03, 0.2]]})
    params = model.params(weights=[0.5, 0.5], components={"probs": [[0.0, 0.25], [0.02, 0.75]]})
    assert_array_equal(jaxem.align(model, params, reference)[1], [1, 0])
    pinned = jaxem.Mixture(jaxem.Bernoulli(fixed={"probs": [[0.0, np.nan], [np.nan, np.nan]]}), 2)
    assert_array_equal(jaxem.align(pinned, params, reference)[1], [0, 1])


def test_the_bootstrap_agrees_with_the_sandwich(faithful, key):
    model = jaxem.Mixture(jaxem.Gaussian(), 2)
    start = model.params(weights=[0.5, 0.5], components={"mean": [[2, 55], [4, 80]], "covariance": np.diag([0.2, 30])})
    params = jaxem.fit(model, faithful, init=start).params
    replicates = jaxem.bootstrap(model, params, faithful, 400, key=key)
    errors = jaxem.standard_errors(model, params, faithful, method="sandwich")
    assert replicates.weights.shape == (400, 2)
    assert_allclose(replicates.weights.std(0), errors["weights"], rtol=0.15)
    assert_allclose(replicates.components.mean.std(0), errors["components"]["mean"], rtol=0.15)


@pytest.mark.parametrize("method", ["nonparametric", "parametric"])
def test_weights_are_frequencies(method, key):
    x = np.repeat(TABLE.x, TABLE.weights.astype(int))
    params = COUNTS.params(weights=[1.0], components={"rate": [[x.mean()]]})
    rates = jaxem.bootstrap(COUNTS, params, TABLE, 400, key=key, method=method).components.rate
    variance = x.var() if method == "nonparametric" else x.mean()
    assert_allclose(rates.mean(), x.mean(), rtol=0.01)
    assert_allclose(rates.std(), np.sqrt(variance / 600), rtol=0.12)


def test_frequencies_of_any_size_get_poisson_counts(key):
    weights = np.tile(np.float32([3, 1e8, 1e10]), 2000)
    drawn = jax.jit(resampling.resample_observations)(jaxem.Data(weights, weights), key).weights
    scores = ((drawn - weights) / np.sqrt(weights)).reshape(-1, 3)
    assert_allclose([scores.mean(0), scores.std(0)], [[0] * 3, [1] * 3], atol=0.07)


def test_survey_draws_keep_their_weights_and_skip_absent_rows(key):
    data = jax.device_put(TABLE)
    weights = jax.jit(
        lambda key: resampling.map_replicates(lambda k: resampling.resample_rows(data, k), key, 999, data)
    )
    counts = weights(key).weights / np.maximum(TABLE.weights, 1)
    assert_allclose(counts.sum(1), 5)
    assert_allclose(counts.mean(0), TABLE.weights > 0, atol=0.1)


def test_replicates_go_in_batches_that_change_nothing(key, monkeypatch):
    whole = resampling.map_replicates(jax.random.normal, key, 7, TABLE)
    for room in (1, 40):
        monkeypatch.setattr(resampling, "_ROOM", room)
        assert_allclose(resampling.map_replicates(jax.random.normal, key, 7, TABLE), whole, rtol=1e-6)


def test_a_regular_likelihood_ratio_is_chi_squared(key, rng):
    x = rng.poisson(4.2, 200)
    null = jaxem.Mixture(jaxem.Poisson(fixed={"rate": 4.0}), 1)
    test = jaxem.likelihood_ratio_test(null, COUNTS, x, 499, key=key, restarts=1)
    statistic = 2 * (stats.poisson(x.mean()).logpmf(x).sum() - stats.poisson(4).logpmf(x).sum())
    assert_allclose(test.statistic, statistic, atol=0.01)
    assert_allclose(test.p_value, stats.chi2(1).sf(statistic), atol=0.05)
    assert stats.kstest(test.replicates, stats.chi2(1).cdf).statistic < 0.08
    with pytest.raises(ValueError, match="more parameters"):
        jaxem.likelihood_ratio_test(COUNTS, null, x, 499, key=key, restarts=1)


def test_trouble_is_reported(key):
    params = COUNTS.params(weights=[1.0], components={"rate": [[1.0]]})
    with pytest.raises(ValueError, match="must be whole"):
        jaxem.bootstrap(COUNTS, params, TABLE.replace(weights=TABLE.weights / 7), 9, key=key, method="parametric")
    with pytest.raises(ValueError, match="Row 0"):
        jaxem.bootstrap(COUNTS, params, TABLE.replace(x=TABLE.x - 1), 9, key=key)
    with pytest.raises(ValueError, match="no use for"):
        jaxem.bootstrap(COUNTS, params, TABLE, 9, key=key, restarts=3)
    with pytest.raises(ValueError, match="n must be"):
        jaxem.bootstrap(COUNTS, params, TABLE, 0, key=key)
    with pytest.warns(jaxem.FitWarning, match="400 of 400 refits did not converge"):
        jaxem.bootstrap(COUNTS, params, TABLE, 400, key=key, max_steps=1)
