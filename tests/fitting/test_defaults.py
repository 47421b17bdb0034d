"""The default call on the kinds of data that trouble other libraries. Most cases share one compiled fit."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import jaxem

MODEL = jaxem.Mixture(jaxem.Gaussian(), 3)
THIRDS = np.repeat([0, 1, 2], 200)
seeds = pytest.mark.parametrize("seed", range(3))


def fit(x, seed=0, weights=None, model=MODEL):
    weights = np.ones(len(x)) if weights is None else weights
    return jaxem.fit(model, jaxem.Data(x, weights=weights), key=jax.random.key(seed))


def agreement(result, x, truth, model=MODEL):
    return adjusted_rand_score(truth, np.asarray(jaxem.predict(model, result.params, x)))


def clusters(seed, distance=9.0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(600, 3)) + distance * np.array([[0, 0, 0], [1, 0, 1], [0, 1, 1]])[THIRDS]


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e12, 0), ([1e-6, 1, 1e7], 0), (1, 2e4), (-1e-2, 70)])
def test_units_do_not_matter(scale, shift):
    x = clusters(0, distance=3)
    base, moved = fit(x), fit(x * scale + shift)
    jacobian = 600 * np.log(np.abs(np.broadcast_to(scale, 3))).sum()
    assert moved.log_likelihood + jacobian == pytest.approx(float(base.log_likelihood), abs=0.1)


@seeds
@pytest.mark.parametrize("distance", [1e3, 1e5, 1e6])
def test_tight_distant_clusters_keep_their_variances(distance, seed):
    x = clusters(seed, distance).astype(np.float32)
    params = fit(x, seed).params
    order = np.asarray(jaxem.predict(MODEL, params, x))[::200]
    assert_allclose(params.components.variance[order], x.astype(float).reshape(3, 200, 3).var(1), rtol=5e-3)


@seeds
@pytest.mark.parametrize("aspect", [1e2, 1e4])
def test_parallel_thin_clusters(aspect, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(600, 3)) * [aspect, 1, 1] + np.outer(THIRDS, [0, 12, 0])
    x = x @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    assert agreement(fit(x, seed), x, THIRDS) > 0.98


@seeds
def test_nested_clusters(seed):
    x = np.random.default_rng(seed).normal(size=(600, 3)) * np.array([1, 20, 400])[THIRDS, None]
    assert agreement(fit(x, seed), x, THIRDS) > 0.95


@seeds
@pytest.mark.parametrize("code", [-999.0, 0.0, 1e9])
@pytest.mark.parametrize("columns", [[0], [0, 1, 2]], ids=["a cell", "a row"])
def test_sentinel_codes_get_a_component_of_their_own(code, columns, seed):
    truth = np.repeat([0, 1, 2], [300, 290, 10])
    x = np.random.default_rng(seed).normal(size=(600, 3)) + 40 + 6.0 * (truth == 1)[:, None]
    x[np.ix_(truth == 2, columns)] = code
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        result = fit(x, seed)
    assert result.converged and result.collapsed.sum() == 1 and agreement(result, x, truth) > 0.99


@seeds
@pytest.mark.parametrize(
    "column",
    [lambda x: 0 * x[:, 0], lambda x: 0 * x[:, 0] + 2024, lambda x: x[:, 0], lambda x: 1.8 * x[:, 1] - x[:, 0] + 32],
    ids=["zero", "constant", "copy", "combination"],
)
def test_a_redundant_column_changes_nothing(column, seed):
    x = clusters(seed, distance=4)[:, :2] * np.array([1, 0.5, 1.5])[THIRDS, None]
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        result = fit(np.column_stack([x, column(x)]), seed)
    assert result.converged
    assert_allclose(np.sort(result.params.weights), np.sort(fit(x, seed).params.weights), atol=5e-3)


@seeds
def test_one_hot_columns(seed):
    x = np.column_stack([clusters(seed)[:, :2], np.eye(3)[THIRDS]])
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        result = fit(x, seed)
    assert result.converged and agreement(result, x, THIRDS) == 1


@seeds
def test_rounded_values_do_not_become_spikes(seed):
    x = np.rint(0.8 * clusters(seed, distance=6))
    result = fit(x, seed)
    assert not result.collapsed.any() and agreement(result, x, THIRDS) > 0.97


@pytest.mark.parametrize("total", [1e-9, 1.0, 1e12])
def test_the_scale_of_the_weights_does_not_matter(total):
    x, weights = clusters(1, distance=3), np.random.default_rng(0).uniform(0.5, 1.5, 600)
    base, scaled = fit(x, weights=weights), fit(x, weights=weights * total / weights.sum())
    assert scaled.log_likelihood * weights.sum() / total == pytest.approx(float(base.log_likelihood), abs=0.02)


@seeds
def test_weights_that_span_many_orders(seed):
    x, weights = clusters(seed, distance=30), 10 ** np.random.default_rng(seed).uniform(-8, 2, 600)
    params = fit(x, seed, weights).params
    order = np.asarray(jaxem.predict(MODEL, params, x))[::200]
    means = [np.average(x[j == THIRDS], 0, weights[j == THIRDS]) for j in range(3)]
    assert_allclose(params.components.mean[order], means, atol=1e-4)


def test_rows_of_weight_zero_may_hold_anything():
    x, weights = clusters(0), np.arange(600) % 3
    spoiled = np.where(weights[:, None] == 0, [np.nan, np.inf, 1e30], x)
    repeated = fit(np.repeat(x, weights, 0))
    assert fit(spoiled, weights=weights).log_likelihood == pytest.approx(float(repeated.log_likelihood), abs=0.02)


def test_identical_rows_stay_finite():
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        result = fit(np.full((600, 3), 5.0))
    assert result.converged and np.isfinite(result.log_likelihood)
    assert_allclose(result.params.components.mean, 5)


@seeds
@pytest.mark.parametrize("offset", [12, 1e5])
def test_a_cluster_a_thousand_times_smaller_in_sorted_rows(offset, seed):
    truth = np.repeat([0, 1, 2], [30_000, 30_000, 30])
    x = np.random.default_rng(seed).normal(size=(len(truth), 2)) + np.array([[0, 0], [7, 0], [3, offset]])[truth]
    weights = jaxem.fit(MODEL, x, key=jax.random.key(seed)).params.weights
    assert_allclose(np.sort(weights) * len(x), [30, 30_000, 30_000], rtol=0.02)


@seeds
def test_iris_gets_the_published_maximum_and_not_a_spike(seed):
    """Its likelihood is unbounded: 29 of the rows have the same petal width."""
    assert jaxem.fit(MODEL, load_iris().data, key=jax.random.key(seed)).log_likelihood == pytest.approx(
        -180.19, abs=0.01
    )


def test_each_of_many_uneven_clusters_is_found(rng, key):
    centres = 9.0 * np.indices((5, 4)).reshape(2, -1).T
    x = np.repeat(centres, rng.integers(15, 200, 20), 0)
    result = jaxem.fit(jaxem.Mixture(jaxem.Gaussian("diag"), 20), x + rng.normal(size=x.shape), key=key)
    assert np.linalg.norm(centres[:, None] - np.asarray(result.params.components.mean), axis=2).min(1).max() < 1
