"""The analyses on models other than a plain mixture."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxem
from jaxem.models.components import num_active_params

HMM = jaxem.HMM(jaxem.Gaussian("diag", missing=True), 2)
INITIAL, TRANSITION = np.array([0.4, 0.6]), np.array([[0.9, 0.1], [0.3, 0.7]])


def chain(mean, initial=INITIAL, transition=TRANSITION, variance=(1.0, 1.0)):
    components = {"mean": np.reshape(mean, (2, 1)), "covariance": np.reshape(variance, (2, 1, 1))}
    return HMM.params(initial=initial, transition=transition, components=components)


def test_an_hmm_against_all_its_paths():
    x, lengths, weights = np.array([[0.3, np.nan, 1.9, 0.8], [1.0, np.nan, 9, 9]]), [4, 2], [1, 3]
    total, best, means = 0, 0, []
    for sequence, length, weight in zip(x, lengths, weights, strict=True):
        z = np.array(list(itertools.product([0, 1], repeat=length)))
        joint = INITIAL[z[:, 0]] * TRANSITION[z[:, :-1], z[:, 1:]].prod(1)
        joint *= np.nanprod(stats.norm.pdf(sequence[:length], 2 * z), 1)
        total, best = total + weight * np.log(joint.sum()), best + weight * np.log(joint.max())
        means.append(2 * joint @ z[:, 1] / joint.sum())
    params, data = chain([0.0, 2.0]), jaxem.Data(x, weights, lengths=lengths)
    fit = jaxem.summary(HMM, params, data, method=None).fit[0]
    assert fit["n"] == 10
    assert_allclose([fit["bic"], fit["icl"]], 7 * np.log(10) - 2 * np.array([total, best]), rtol=1e-5)
    x[:, 1] = means
    assert_allclose(jaxem.impute(HMM, params, jaxem.Data(np.where([0, 1, 0, 0], np.nan, x), lengths=lengths)), x, 1e-5)


def test_the_errors_of_an_hmm_whose_states_are_plain_to_see(key):
    x, z = (np.asarray(part[0]) for part in jaxem.sample(HMM, chain([0.0, 30.0]), 1, key=key, given=300))
    counts = np.histogram2d(z[:-1], z[1:], bins=2)[0]
    transition = counts / counts.sum(1, keepdims=True)
    mean, variance = np.array([(x[z == j].mean(), x[z == j].var()) for j in range(2)]).T
    params = chain(mean, np.eye(2)[z[0]], transition, variance)
    errors = jaxem.standard_errors(HMM, params, x)
    expected = np.sqrt(transition * (1 - transition) / counts.sum(1, keepdims=True))
    assert_allclose(errors["transition"], expected, rtol=1e-3)
    assert_allclose(errors["components"]["mean"][:, 0], np.sqrt(variance / np.bincount(z)), rtol=1e-3)
    assert_allclose(errors["initial"], 0, atol=1e-4)
    assert_allclose(jaxem.bootstrap(HMM, params, x, 100, key=key).transition.std(0), expected, rtol=0.4)
    with pytest.raises(ValueError, match="there is one"):
        jaxem.standard_errors(HMM, params, x, method="sandwich")
    with pytest.raises(ValueError, match="cannot be resampled"):
        jaxem.bootstrap(HMM, params, x, 9, key=key, method="nonparametric")


def test_aligning_an_hmm_permutes_its_chain():
    aligned, permutation = jaxem.align(HMM, chain([0.0, 2.0]), chain([2.1, 0.2]))
    assert_array_equal(permutation, [1, 0])
    assert_allclose(aligned.transition, TRANSITION[::-1, ::-1], rtol=1e-5)


def test_a_gate_on_far_off_inputs_has_the_errors_of_logistic_regression(rng):
    year = np.round(rng.normal(2000, 3, (400, 1)))
    z = rng.random(400) < 1 / (1 + np.exp(-0.3 * (year[:, 0] - 2000)))
    design, beta = np.c_[np.ones(400), year], np.zeros(2)
    for _ in range(20):
        p = 1 / (1 + np.exp(-design @ beta))
        inverse = np.linalg.inv(design.T * p * (1 - p) @ design)
        beta += inverse @ design.T @ (z - p)
    x = rng.poisson(5 + 95 * z)
    model = jaxem.Mixture(jaxem.Poisson(), 2, gate=jaxem.LinearGate())
    gate = {"intercept": [0, beta[0]], "coefficients": [[0], [beta[1]]]}
    params = model.params(gate=gate, components={"rate": [[x[~z].mean()], [x[z].mean()]]})
    errors = jaxem.standard_errors(model, params, jaxem.Data(x, gate=year))["gate"]
    assert_allclose(np.c_[errors["intercept"], errors["coefficients"]], [[0, 0], np.diag(inverse) ** 0.5], rtol=0.01)
    alike = model.params(gate=gate, components={"rate": np.ones((2, 2))})
    assert_allclose(jaxem.condition(model, alike, 4, [0], gate=year[0])[1].weights[1], p[0], rtol=1e-3)


def test_unlike_components(key, rng):
    x = np.r_[rng.exponential(2, 280), rng.normal(60, 1, 120)]
    model = jaxem.Mixture([jaxem.Exponential(missing=True), jaxem.Gaussian(missing=True)])
    params = model.params(weights=[0.7, 0.3], components=[{"rate": [0.5]}, {"mean": [60.0], "covariance": [[1.0]]}])
    assert_allclose(jaxem.impute(model, params, [np.nan, 3.0]), [19.4, 3], rtol=1e-5)
    names = [(row["component"], row["name"]) for row in jaxem.summary(model, params, x, method=None).estimates]
    assert names == [(0, "weights"), (0, "rate[0]"), (1, "weights"), (1, "mean[0]"), (1, "covariance[0, 0]")]
    x[::2] = np.nan
    replicates = jaxem.bootstrap(model, params, x, 100, key=key, method="parametric")
    assert_allclose(replicates.components[1].mean.std(), 60**-0.5, rtol=0.2)


SOME_MEANS = [[np.nan, 0], [np.nan, np.nan], [1, 1], [np.nan, np.nan]]


@pytest.mark.parametrize(
    ("family", "counts"),
    [
        (jaxem.Gaussian(), [5, 10, 15, 20]),
        (jaxem.Gaussian("tied", fixed={"mean": SOME_MEANS}), [4, 6, 6, 8]),
        (jaxem.Gaussian("VEE"), [5, 8, 11, 14]),
        (jaxem.StudentT(fixed={"df": 4.0}), [5, 10, 15, 20]),
        (jaxem.Product({"a": jaxem.Poisson(fixed={"rate": [1, np.nan]}), "b": jaxem.Categorical(3)}), [5, 10, 15, 20]),
    ],
    ids=["full", "tied", "VEE", "t", "product"],
)
def test_shared_and_fixed_values_count_as_for_the_active_components_alone(family, counts, key, rng):
    x = rng.integers(3, size=(30, 2))
    model = jaxem.Mixture(family, 4)
    rows = jaxem.prepare(model, {"a": x, "b": x} if isinstance(family, jaxem.Product) else x)
    count = jax.vmap(lambda active: num_active_params(family, model.blank(rows, key).components, active))
    assert_array_equal(jax.jit(count)(np.tri(4, dtype=bool)), counts)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda a: jaxem.Mixture(jaxem.Poisson(), 4, num_active=a), lambda a: 3 * a - 1),
        (lambda a: jaxem.Mixture(jaxem.Poisson(), 4, gate=jaxem.LinearGate(), num_active=a), lambda a: 4 * a - 2),
        (lambda a: jaxem.Mixture([jaxem.Poisson()] * 4, num_active=a), lambda a: 3 * a - 1),
        (lambda a: jaxem.HMM(jaxem.Poisson(), 4, num_active=a), lambda a: a * a - 1 + 2 * a),
    ],
    ids=["mixture", "gate", "unlike", "hmm"],
)
def test_inactive_components_are_not_parameters(build, count, key):
    model = build(None)
    data = jaxem.Data(np.ones((9, 2)), gate=np.ones(9) if getattr(model, "gate", None) else None)
    params = jax.jit(model.blank)(jaxem.prepare(model, data), key)
    active = np.arange(1, 5)
    assert_array_equal(jax.vmap(lambda a: jaxem.num_params(build(a), params))(active), count(active))
