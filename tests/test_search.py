"""The search among many components, and selection on large data."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import jaxem
from jaxem.fitting.probe import probe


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


def test_trials_measure_what_a_split_a_merge_and_a_regrouping_are_worth(rng):
    """Four clusters so far apart that a fit is the sum of its parts. The first component holds two of them."""
    z = np.repeat(np.arange(4), 100)
    x = np.array([0.0, 30, 36, 500])[z] + rng.normal(size=400) / 2

    def worth(*groups):
        parts = [x[np.isin(z, group)] for group in groups]
        logits = [norm.logpdf(x, part.mean(), part.std()) + np.log(len(part) / 400) for part in parts]
        return logsumexp(logits, 0).sum()

    model, owner = jaxem.Mixture(jaxem.Gaussian(), 3), np.array([0, 0, 1, 2])[z]
    params = jaxem.m_step(model, jaxem.init(model, x, key=jax.random.key(0)), x, np.eye(3)[owner])
    run = partial(probe, model, jaxem.prepare(model, x), params, params.weights)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))  # as within the search of sharded rows
    run = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
    parted, neighbour, now = np.where(z == 0, 0, -1), np.array([1, 0, 1]), worth([0, 1], 2, 3)
    plain, regrouped = run(parted, neighbour, False), run(parted, neighbour, True)
    # The ballast of the halves costs a far cluster some of its gain.
    assert 0.75 < 400 * plain.gain[0] / (worth(0, 1, 2, 3) - now) <= 1
    assert 0.75 < 400 * regrouped.gain[0] / (worth(0, [1, 2], 3) - now) <= 1
    assert 400 * plain.loss[0] == pytest.approx(now - worth([0, 1, 2], 3), rel=0.01)


def test_a_small_search_runs_on_constants_inside_jit(blobs, key):
    model = jaxem.Mixture(jaxem.Gaussian(), 3)
    inside = jax.jit(lambda: jaxem.fit(model, blobs, key=key).log_likelihood)()
    assert inside == pytest.approx(600 * GaussianMixture(3, random_state=0).fit(blobs).score(blobs), abs=0.05)
