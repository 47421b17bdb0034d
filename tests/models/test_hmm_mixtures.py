"""A mixture as each state's emission, against hmmlearn."""

import jax
import numpy as np
import pytest
from hmmlearn.hmm import GMMHMM
from numpy.testing import assert_allclose, assert_array_equal

import jaxem

MODEL = jaxem.HMM(jaxem.Mixture(jaxem.Gaussian("diag"), 2), 2)
TRANSITION, WEIGHTS = np.array([[0.95, 0.05], [0.1, 0.9]]), np.array([[0.3, 0.7], [0.6, 0.4]])
MEANS = np.array([[0.0, 8.0], [4.0, 12.0]])[..., None]  # interleaved, so that nearness does not tell the states


def values(variance):
    normals = {"mean": MEANS, "covariance": np.full((2, 2, 1, 1), variance)}
    return {"initial": [0.4, 0.6], "transition": TRANSITION, "components": {"weights": WEIGHTS, "components": normals}}


@pytest.fixture(scope="module")
def x():
    return np.asarray(jaxem.sample(MODEL, MODEL.params(**values(1.0)), 1, key=jax.random.key(0), given=1000)[0])[0]


def test_the_steps_agree_with_hmmlearn(x):
    peer = GMMHMM(2, 2, n_iter=1, init_params="")
    peer.startprob_, peer.transmat_, peer.weights_ = np.array([0.4, 0.6]), TRANSITION, WEIGHTS
    peer.means_, peer.covars_ = MEANS, np.full((2, 2, 1), 4.0)
    params, exact = MODEL.params(**values(4.0)), x.astype(float)
    assert_array_equal(jaxem.predict(MODEL, params, x)[0], peer.predict(exact))
    states = peer.predict_proba(exact)[-1] @ TRANSITION
    assert_allclose(
        jaxem.forecast(MODEL, params, x, 1).mean[0, 0], states @ np.sum(WEIGHTS[..., None] * MEANS, 1), 1e-5
    )

    stats = jaxem.statistics(MODEL, params, x)
    stepped = jaxem.maximize(MODEL, params, stats)
    assert_allclose(stats.log_likelihood, peer.score(exact), rtol=1e-6)
    peer.fit(exact)
    assert_allclose(stepped.transition, peer.transmat_, atol=1e-5)
    assert_allclose(stepped.components.weights, peer.weights_, atol=1e-5)
    assert_allclose(stepped.components.components.mean, peer.means_, atol=1e-4)
    # hmmlearn takes the variances about the old means.
    assert_allclose(stepped.components.components.variance, peer.covars_ - (peer.means_ - MEANS) ** 2, rtol=1e-4)


def test_the_search_sorts_interleaved_components_into_states(x, key, tmp_path):
    result = jaxem.fit(MODEL, x, key=key)
    jaxem.save(tmp_path / "mixtures.npz", MODEL, result.params)
    model, params = jaxem.load(tmp_path / "mixtures.npz")
    means = np.sort(params.components.components.mean, 1)
    assert result.converged and repr(model) == repr(MODEL)
    assert_allclose(means[np.argsort(means[:, 0, 0])], MEANS, atol=0.3)
    assert jaxem.num_params(model, params) == 1 + 2 + 2 + 8


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="takes no gate"):
        jaxem.HMM(jaxem.Mixture(jaxem.Gaussian(), 2, gate=jaxem.LinearGate()), 2)
    with pytest.raises(ValueError, match="a first axis for the 3 states"):
        jaxem.HMM(jaxem.Mixture(jaxem.Gaussian(), 2), 3, fixed={"components": values(1.0)["components"]})
    with pytest.raises(ValueError, match="weights must be at least 0"):
        MODEL.params(**values(1.0) | {"components": values(1.0)["components"] | {"weights": -WEIGHTS}})
