"""Denoising, factor scores and log q, against the formulas in NumPy."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxem
from jaxem import Mixture, NoisyGaussian

WEIGHTS, MEANS = np.array([0.3, 0.7]), np.array([[0.0, 1.0, 0.0], [3.0, 2.0, -1.0]])
MATRICES = np.array([np.eye(3) + 0.5, np.diag([2.0, 1.0, 0.5])])
NOISE, PROJECTION = np.array([[1.0, 0.3], [0.3, 0.5]]), np.array([[1.0, 1.0, 0.0], [0.0, 0.5, -1.0]])
MODEL = Mixture(NoisyGaussian(), 2)


@pytest.fixture
def params():
    return MODEL.params(weights=WEIGHTS, components={"mean": MEANS, "covariance": MATRICES})


def wiener(x, noise, projection):
    """The log densities of the rows, and their posterior means."""
    totals, centres = projection @ MATRICES @ projection.T + noise, MEANS @ projection.T
    joint = np.log(WEIGHTS)[:, None] + [
        stats.multivariate_normal(*c).logpdf(x) for c in zip(centres, totals, strict=True)
    ]
    means = MEANS[:, None] + (x - centres[:, None]) @ np.linalg.solve(totals, projection @ MATRICES)
    return special.logsumexp(joint, 0), np.einsum("kn,knd->nd", special.softmax(joint, 0), means)


def test_shared_noise_and_each_rows_own_agree(params, rng):
    x = rng.normal(1, 2, (40, 2))
    log_prob, expected = wiener(x, NOISE, PROJECTION)
    shared, own = (x, NOISE, PROJECTION), (x, np.tile(NOISE, (40, 1, 1)), PROJECTION[None])
    for data in shared, own:
        assert_allclose(jaxem.latent_mean(MODEL, params, data), expected, atol=2e-5)
    first, second = (jax.tree.leaves(jaxem.statistics(MODEL, params, data).components) for data in (shared, own))
    assert_allclose(np.hstack([np.ravel(a) for a in first]), np.hstack([np.ravel(a) for a in second]), atol=1e-3)
    law = jaxem.distribution(MODEL, params, given=(NOISE[None], PROJECTION[None]))
    assert_allclose(law.log_prob(x), log_prob, 1e-5)


def test_one_variance(params, rng, key, compilations):
    x = rng.normal(1, 2, (40, 3))
    assert_allclose(jaxem.latent_mean(MODEL, params, (x, 3)), wiener(x, 3 * np.eye(3), np.eye(3))[1], atol=2e-5)
    with compilations() as names:
        jaxem.latent_mean(MODEL, params, (x[:33], 2))
    assert names == []
    drawn, noise = jaxem.sample(MODEL, params, 4000, key=key, given=3.0)[0]
    assert noise.shape == (4000, 3)
    assert_allclose(drawn.var(0), jaxem.distribution(MODEL, params, given=0).variance + 3, 0.08)
    for data, words in [
        ((x, -1), "no covariance"),
        ((x, np.ones(2)), "For all rows it is"),
        ((x[:3], np.eye(3)), r"pass noise\[None\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            jaxem.latent_mean(MODEL, params, data)


def test_factor_scores(rng):
    loadings, noise, x = rng.normal(size=(2, 3, 2)), rng.uniform(0.5, 1, (2, 3)), rng.normal(size=(20, 3))
    model = Mixture(jaxem.FactorAnalyzer(2), 2)
    params = model.params(weights=WEIGHTS, components={"mean": MEANS, "loadings": loadings, "noise": noise})
    expected = (x - MEANS[:, None]) @ np.linalg.solve(loadings @ loadings.mT + noise[:, None] * np.eye(3), loadings)
    assert_allclose(jaxem.latent_mean(model, params, x), expected.swapaxes(0, 1), atol=1e-5)


def test_log_posterior_does_not_underflow():
    model = Mixture(jaxem.Gaussian(), 2)
    params = model.params(weights=[0.5, 0.5], components={"mean": [[0.0], [20.0]], "covariance": [[1.0]]})
    value, slope = jax.jit(jax.value_and_grad(lambda x: jaxem.log_posterior(model, params, x)[0, 1]))(np.zeros(1))
    assert_allclose([value, *slope], [-200, 20], 1e-5)
    with pytest.raises(ValueError, match="no continuous hidden variable"):
        jaxem.latent_mean(model, params, np.zeros(1))


def test_log_posterior_of_a_chain_is_the_sum_over_its_paths():
    initial, transition = np.array([1.0, 0.0]), np.array([[0.9, 0.1], [0.3, 0.7]])
    model, x = jaxem.HMM(jaxem.Gaussian(), 2), np.array([0.0, 19.0, 1.0, 10.0])
    components = {"mean": [[0.0], [20.0]], "covariance": [[1.0]]}
    params = model.params(initial=initial, transition=transition, components=components)
    paths = np.array(list(itertools.product([0, 1], repeat=4)))[:8]  # those that begin in state 0
    joint = np.log(transition[paths[:, :-1], paths[:, 1:]]).sum(1) + stats.norm.logpdf(x, 20 * paths).sum(1)
    expected = [[special.logsumexp(joint[states == z]) for z in (0, 1)] for states in paths.T[1:]]
    found = jaxem.log_posterior(model, params, x)[0]
    assert_allclose(found[1:], expected - special.logsumexp(joint), atol=1e-3)
    assert found[0, 1] < -100 and found[1:].min() < -150
