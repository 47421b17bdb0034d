"""The search among many components, and selection on large data."""

import jax
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import jaxem


@pytest.mark.parametrize("seed", range(2))
def test_many_clusters_of_uneven_sizes_are_all_found(seed):
    rng = np.random.default_rng(seed)
    centres = 7.0 * np.array([(i, j) for i in range(4) for j in range(4)])
    z = np.repeat(np.arange(16), rng.permutation([780, 500, 200, 100, 60, 50, 40] + 9 * [30]))
    x, model = centres[z] + rng.normal(size=(2000, 2)), jaxem.Mixture(jaxem.Gaussian("spherical"), 16)
    result = jaxem.fit(model, x, key=jax.random.key(seed))
    truth = GaussianMixture(16, covariance_type="spherical", means_init=centres, init_params="random", tol=1e-8)
    truth.set_params(precisions_init=np.ones(16), weights_init=np.bincount(z) / 2000)
    assert result.log_likelihood > 2000 * truth.fit(x).score(x) - 0.1
    assert adjusted_rand_score(z, jaxem.predict(model, result.params, x)) > 0.99


def test_select_finishes_only_the_models_that_may_win(rng, key):
    x = rng.normal(size=21_000) + np.repeat([0, 4, 9], 7000)
    chosen = jaxem.select([jaxem.Mixture(jaxem.Gaussian(), k) for k in (2, 3, 4, 7)], x, key=key)
    exact = GaussianMixture(3, tol=1e-9, random_state=0).fit(x[:, None]).bic(x[:, None])
    assert chosen.model.k == 3 and chosen.table[1]["bic"] == pytest.approx(exact, abs=0.1)
    assert [row["status"] for row in chosen.table] == ["CONVERGED"] * 3 + ["DROPPED"]


def test_groups_that_the_sample_misses_keep_all_their_components(rng, key):
    groups, z = rng.integers(600, size=12_000), rng.integers(2, size=12_000)
    model = jaxem.Mixture(jaxem.Gaussian("diag"), 2, gate=jaxem.GroupGate(600))
    params = jaxem.fit(model, jaxem.Data(rng.normal(12 * z), gate=groups), key=key).params
    shares = np.bincount(groups, z) / np.bincount(groups)
    np.testing.assert_allclose(params.gate.weights[:, params.components.mean.argmax()], shares, atol=1e-3)


def test_a_small_search_runs_on_constants_inside_jit(blobs, key):
    model = jaxem.Mixture(jaxem.Gaussian(), 3)
    inside = jax.jit(lambda: jaxem.fit(model, blobs, key=key).log_likelihood)()
    assert inside == pytest.approx(600 * GaussianMixture(3, random_state=0).fit(blobs).score(blobs), abs=0.05)


def test_a_rare_cluster_in_the_skirts_of_a_common_one_is_found_in_large_data(key):
    """A sample of the rows holds too few of it to show."""
    model, sizes = jaxem.Mixture(jaxem.Gaussian(), 3), [70_000, 49_700, 300]
    centres = np.array([[0, 0, 0, 0], [6, 0, 0, 0], [0, 3.5, 0, 0]])
    for seed in range(3):
        x = np.repeat(centres, sizes, 0) + np.random.default_rng(seed).normal(size=(sum(sizes), 4))
        truth = GaussianMixture(3, means_init=centres, weights_init=np.divide(sizes, len(x)), init_params="random")
        truth.set_params(precisions_init=[np.eye(4)] * 3, tol=1e-6).fit(x)
        assert jaxem.fit(model, x, key=key).log_likelihood > len(x) * truth.score(x) - 1


def test_a_small_tight_cluster_among_many_columns_is_sound(rng, key):
    """EM from the true parameters gives the small cluster 82 rows."""
    x = np.vstack([rng.normal(size=(1500, 20)), 0.7 * rng.normal(size=(80, 20)) + 1.2])
    result = jaxem.fit(jaxem.Mixture(jaxem.Gaussian(), 2), x, key=key)
    assert result.flaw == jaxem.Flaw.SOUND and 1580 * result.params.weights.min() == pytest.approx(82, abs=3)


def test_a_rare_regime_in_a_long_series(rng, key):
    z = np.arange(60_000) // 500 % 2
    z[2100:2300] = z[40_100:40_300] = 2
    result = jaxem.fit(jaxem.HMM(jaxem.Gaussian(), 3), rng.normal(0, np.array([2.0, 3.0, 5.0])[z]), key=key)
    np.testing.assert_allclose(np.sort(result.params.components.variance[:, 0] ** 0.5), [2, 3, 5], rtol=0.1)
