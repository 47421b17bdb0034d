"""The steps of an HMM, against enumeration of all paths."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxem

K, T = 3, 5
PATHS = np.array(list(itertools.product(range(K), repeat=T)))
MODEL = jaxem.HMM(jaxem.Gaussian("diag"), K)


def random_values(seed):
    rng = np.random.default_rng(seed)
    covariance = rng.uniform(0.5, 2, (K, 2, 1)) * np.eye(2)
    return {
        "initial": rng.dirichlet(np.ones(K)),
        "transition": rng.dirichlet(np.ones(K), K),
        "components": {"mean": rng.normal(size=(K, 2)), "covariance": covariance},
    }


@pytest.fixture
def data(rng):
    """Unequal lengths, weights and some known states, with rubbish in all that does not count."""
    x, lengths = 1.5 * rng.normal(size=(6, T, 2)), np.array([5, 1, 3, 5, 4, 2])
    labels = np.where(rng.random((6, T)) < 0.2, rng.integers(K, size=(6, T)), -1)
    padding = np.arange(T) >= lengths[:, None]
    x[padding], labels[padding], x[3] = np.nan, 99, np.inf
    return jaxem.Data(x, weights=np.array([1, 2, 0.5, 0, 3, 1]), labels=labels, lengths=lengths)


def enumerate_paths(values, data):
    """For each sequence that counts: its number, all its paths, and their log p(x, z)."""
    mean, covariance = values["components"]["mean"], values["components"]["covariance"]
    for i in np.flatnonzero(data.weights):
        t = data.lengths[i]
        paths, labels = np.unique(PATHS[:, :t], axis=0), data.labels[i, :t]
        paths = paths[np.all((labels < 0) | (paths == labels), 1)]
        emission = stats.norm(mean, np.sqrt(np.einsum("kii->ki", covariance))).logpdf(data.x[i, :t, None]).sum(-1)
        with np.errstate(divide="ignore"):
            chain = np.log(values["initial"])[paths[:, 0]]
            chain += np.log(values["transition"])[paths[:, :-1], paths[:, 1:]].sum(1)
        yield i, paths, chain + emission[np.arange(t), paths].sum(1)


@pytest.mark.parametrize("seed", range(4))
def test_the_posterior_likelihood_and_best_path_are_those_of_enumeration(seed, data):
    values = random_values(seed)
    if seed == 3:
        data = data.replace(labels=np.full((6, T), -1))
        values["transition"] = np.array([[0.5, 0.5, 0], [0, 0.2, 0.8], [0, 0, 1]])
    params = MODEL.params(**values)
    q, log_prob, best = (step(MODEL, params, data) for step in (jaxem.e_step, jaxem.log_prob, jaxem.predict))
    for i, paths, joint in enumerate_paths(values, data):
        t, hot, posterior = data.lengths[i], np.eye(K)[paths], special.softmax(joint)
        assert_allclose(log_prob[i], special.logsumexp(joint), rtol=1e-5)
        assert_allclose(q.marginals[i, :t], np.einsum("p,ptk->tk", posterior, hot), atol=1e-5)
        assert_allclose(q.pairs[i, : t - 1], np.einsum("p,pti,ptj->tij", posterior, hot[:, :-1], hot[:, 1:]), atol=1e-5)
        assert_array_equal(best[i], np.r_[paths[joint.argmax()], [-1] * (T - t)])
        assert not np.any(q.marginals[i, t:]) and not np.any(q.pairs[i, t - 1 :])


def test_the_free_energy_holds_for_any_markov_q(data):
    values, other = random_values(0), random_values(1)
    params, q = MODEL.params(**values), jaxem.e_step(MODEL, MODEL.params(**other), data)
    energy = gap = 0
    for (i, _, joint), (_, _, others) in zip(enumerate_paths(values, data), enumerate_paths(other, data), strict=True):
        share, log_q = data.weights[i] / data.weights.sum(), special.log_softmax(others)
        energy += share * np.sum(np.exp(log_q) * (log_q - joint))
        gap += share * np.sum(np.exp(log_q) * (log_q - special.log_softmax(joint)))
    assert_allclose(jaxem.free_energy(MODEL, params, data, q), energy, rtol=1e-5)
    assert_allclose(jaxem.kl_gap(MODEL, params, data, q), gap, rtol=1e-4)


def test_the_m_step_is_stationary_and_equals_the_fused_step(data):
    params = MODEL.params(**random_values(0))
    q = jaxem.e_step(MODEL, params, data)
    stepped = jaxem.m_step(MODEL, params, data, q)
    for leaf in jax.tree.leaves(jax.grad(jaxem.free_energy, 1)(MODEL, stepped, data, q)):
        assert_allclose(leaf, 0, atol=1e-4)
    fused = jaxem.maximize(MODEL, params, jaxem.statistics(MODEL, params, data))
    for a, b in zip(*(jax.tree.leaves(jaxem.values(MODEL, p)) for p in (stepped, fused)), strict=True):
        assert_allclose(a, b, atol=1e-4)
