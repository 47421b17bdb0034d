"""Transitions that depend on inputs, against enumeration of all paths and against counting."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxem

K, T = 3, 4
MEANS = np.array([-1.0, 0.5, 2.0])
NORMALS = {"mean": MEANS[:, None], "covariance": [[1.0]]}
MODEL = jaxem.HMM(jaxem.Gaussian("diag"), K, gate=jaxem.LinearGate())


@pytest.fixture
def values(rng):
    gate = {"intercept": rng.normal(size=(K, K)), "coefficients": rng.normal(size=(K, K, 2))}
    return {"initial": rng.dirichlet(np.ones(K)), "gate": gate, "components": NORMALS}


@pytest.fixture
def data(rng):
    inputs, lengths = rng.normal(size=(3, T, 2)), np.array([4, 1, 3])
    inputs[np.arange(T) >= lengths[:, None]] = np.nan
    return jaxem.Data(rng.normal(size=(3, T, 1)), gate=inputs, lengths=lengths)


def log_moves(values, inputs):
    """(t, k, k)."""
    gate = values["gate"]
    return special.log_softmax(gate["intercept"] + np.einsum("ijg,tg->tij", gate["coefficients"], inputs), 2)


def enumerate_paths(values, data, i, t):
    """All paths of the first t steps of a sequence, and their log p(x, z)."""
    paths = np.array(list(itertools.product(range(K), repeat=t)))
    moves = log_moves(values, data.gate[i, 1:t])[np.arange(t - 1), paths[:, :-1], paths[:, 1:]]
    emissions = stats.norm.logpdf(data.x[i, :t, 0], MEANS[paths])
    return paths, np.log(values["initial"])[paths[:, 0]] + moves.sum(1) + emissions.sum(1)


def test_all_steps_are_those_of_enumeration(values, data, rng):
    params, future = MODEL.params(**values), rng.normal(size=(3, 2, 2))
    steps = jaxem.e_step, jaxem.log_prob, jaxem.predict, jaxem.filtered
    q, log_prob, best, filtered = jax.device_get([step(MODEL, params, data) for step in steps])
    means = np.asarray(jaxem.forecast(MODEL, params, data, 2, given=future).mean)
    for i, t in enumerate(data.lengths):
        for seen in range(1, t + 1):
            paths, joint = enumerate_paths(values, data, i, seen)
            hot, posterior = np.eye(K)[paths], special.softmax(joint)
            assert_allclose(filtered[i, seen - 1], posterior @ hot[:, -1], atol=1e-5)
        assert_allclose(log_prob[i], special.logsumexp(joint), rtol=1e-5)
        assert_allclose(q.pairs[i, : t - 1], np.einsum("p,pti,ptj->tij", posterior, hot[:, :-1], hot[:, 1:]), atol=1e-5)
        assert_array_equal(best[i, :t], paths[joint.argmax()])
        first, second = np.exp(log_moves(values, future[i]))
        assert_allclose(means[i, 1, 0], filtered[i, t - 1] @ first @ second @ MEANS, atol=1e-5)
    assert_allclose(jaxem.free_energy(MODEL, params, data, q), -log_prob.mean(), rtol=1e-5)


def test_samples_follow_the_inputs_and_a_fit_recovers_the_gate(key, rng, tmp_path):
    model = jaxem.HMM(jaxem.Gaussian("diag"), 2, gate=jaxem.LinearGate())
    gate = {"intercept": [[0, -2.0], [0, 1.0]], "coefficients": [[[0], [1.5]], [[0], [-1.0]]]}
    rest = {"initial": [0.5, 0.5], "components": {"mean": [[0.0], [4.0]], "covariance": [[1.0]]}}
    inputs = rng.normal(size=4000)
    x, _ = jaxem.sample(model, model.params(gate=gate, **rest), 1, key=key, given=inputs)
    start = model.params(gate={"intercept": np.zeros((2, 2)), "coefficients": np.zeros((2, 2, 1))}, **rest)
    result = jaxem.fit(model, jaxem.Data(np.asarray(x)[0], gate=1000 * inputs), init=start)
    assert result.converged
    jaxem.save(tmp_path / "gated.npz", model, result.params)
    found = jaxem.load(tmp_path / "gated.npz")[1].gate
    assert_allclose(found.intercept, gate["intercept"], atol=0.2)
    assert_allclose(1000 * np.asarray(found.coefficients), gate["coefficients"], atol=0.2)


def test_a_group_gate_counts_the_moves_of_each_group(rng):
    z, groups = rng.integers(K, size=(2, 60)), rng.integers(2, size=(2, 60))
    model = jaxem.HMM(MODEL.family, K, gate=jaxem.GroupGate(2), prior=jaxem.priors.Dirichlet(2.0))
    start = model.params(initial=np.ones(K) / K, gate={"weights": np.ones((K, 2, K))}, components=NORMALS)
    data = jaxem.Data(rng.normal(z)[..., None], labels=z, gate=groups)
    stepped, counts = jaxem.maximize(model, start, jaxem.statistics(model, start, data)), np.ones((K, 2, K))
    np.add.at(counts, (z[:, :-1], groups[:, 1:], z[:, 1:]), 1)
    assert_allclose(stepped.gate.weights, counts / counts.sum(2, keepdims=True), rtol=1e-5)
    assert jaxem.num_params(model, stepped) == 2 + K * 2 * 2 + 2 * K


def test_bad_inputs_are_named(values, data):
    params = MODEL.params(**values)
    with pytest.raises(ValueError, match=r"Row 1 .* step 1, has a gate input that is NaN"):
        jaxem.log_prob(MODEL, params, data.replace(lengths=np.array([4, 2, 3])))
    with pytest.raises(ValueError, match="has no inputs"):
        jaxem.log_prob(MODEL, params, data.x)
    with pytest.raises(ValueError, match="gate must begin with the axes of x"):
        jaxem.log_prob(MODEL, params, data.replace(gate=np.ones((3, 2))))
    with pytest.raises(ValueError, match="pass its inputs"):
        jaxem.forecast(MODEL, params, data, 2)
    with pytest.raises(ValueError, match=r"NaN or infinite, at \[1, 0\]"):
        jaxem.forecast(MODEL, params, data, 2, given=[[0, 0], [np.nan, 0]])
    with pytest.raises(ValueError, match="cannot be fixed"):
        jaxem.HMM(MODEL.family, 2, gate=MODEL.gate, fixed={"transition": np.eye(2)})
