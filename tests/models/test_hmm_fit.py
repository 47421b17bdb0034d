"""Fitting HMMs, and the rest of the library on them."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem

MODEL = jaxem.HMM(jaxem.Gaussian("diag"), 2)
TRANSITION = np.array([[0.9, 0.1], [0.3, 0.7]])


def gaussians(*means):
    return {"mean": np.array(means, float)[:, None], "covariance": np.ones((len(means), 1, 1))}


@pytest.fixture(scope="module")
def truth():
    return MODEL.params(initial=[0.2, 0.8], transition=TRANSITION, components=gaussians(0, 3))


@pytest.fixture(scope="module")
def data(truth):
    x, _ = jaxem.sample(MODEL, truth, 12, key=jax.random.key(1), given=40)
    return jaxem.Data(np.asarray(x), lengths=np.arange(29, 41))


@pytest.fixture(scope="module")
def best(truth, data):
    return jaxem.fit(MODEL, data, init=truth)


def test_samples_follow_the_chain(truth, key):
    x, z = map(np.asarray, jaxem.sample(MODEL, truth, 4000, key=key, given=10))
    assert x.shape == (4000, 10, 1)
    assert_allclose(z[:, 0].mean(), 0.8, atol=0.02)
    assert_allclose([z[:, 1:][z[:, :-1] == state].mean() for state in (0, 1)], TRANSITION[:, 1], atol=0.01)
    assert_allclose([x[z == state].mean() for state in (0, 1)], [0, 3], atol=0.03)


def test_the_search_on_windows_finds_a_rare_state_and_rare_moves(key):
    model, rare = jaxem.HMM(jaxem.Gaussian("diag"), 3), 2e-4
    transition = [[0.99 - rare, 0.01, rare], [0.01, 0.99 - rare, rare], [0.05, 0.05, 0.9]]
    truth = model.params(initial=[1, 0, 0], transition=transition, components=gaussians(0, 1, 6))
    x, _ = jaxem.sample(model, truth, 1, key=key, given=30_000)
    result = jaxem.fit(model, x[0], key=key)
    assert result.converged and result.log_likelihood > jaxem.log_prob(model, truth, x[0])[0]
    assert_allclose(np.sort(result.params.components.mean[:, 0]), [0, 1, 6], atol=0.4)


def test_a_left_to_right_model_keeps_its_zeros_and_finds_the_order(key, rng):
    fixed = {"initial": [1, 0, 0, 0], "transition": np.where(np.eye(4) + np.eye(4, k=1), np.nan, 0)}
    model, levels = jaxem.HMM(jaxem.Gaussian("diag"), 4, fixed=fixed), [5, 0, 9, 5]
    sequences = [rng.normal(np.repeat(levels, rng.integers(4, 12, 4))) for _ in range(10)]
    result = jaxem.fit(model, sequences, key=key)
    assert_allclose(result.params.components.mean[:, 0], levels, atol=0.4)
    assert_array_equal(result.params.transition == 0, fixed["transition"] == 0)
    assert jaxem.num_params(model, result.params) == 3 + 8


def test_priors_and_fixed_probabilities_give_the_closed_form(rng):
    """With every state known, the M-step is counting."""
    z = rng.integers(3, size=(5, 30))
    held = np.full((3, 3), np.nan)
    held[0, 0] = 0.5
    fixed = {"transition": held, "components": gaussians(0, 1, 2)}
    model = jaxem.HMM(jaxem.Gaussian("diag"), 3, prior=jaxem.priors.Dirichlet(3.0), fixed=fixed)
    start = model.params(initial=np.ones(3) / 3, transition=np.ones((3, 3)) / 3)
    result = jaxem.fit(model, jaxem.Data(rng.normal(z)[..., None], labels=z), init=start, history=3)
    counts = 2 + np.histogram2d(z[:, :-1].ravel(), z[:, 1:].ravel(), 3)[0]
    expected = counts / counts.sum(1, keepdims=True)
    expected[0] = [0.5, *(0.5 * counts[0, 1:] / counts[0, 1:].sum())]
    assert_allclose(result.params.transition, expected, rtol=1e-5)
    assert_allclose(result.params.initial, (2 + np.bincount(z[:, 0], minlength=3)) / 11, rtol=1e-5)
    assert_array_equal(result.params.components.mean[:, 0], [0, 1, 2])
    assert result.converged and jaxem.num_params(model, start) == 2 + 5


def test_inactive_states_change_nothing(data, best):
    padded = jaxem.HMM(jaxem.Gaussian("diag"), 3, num_active=2)
    start = padded.params(initial=np.ones(3) / 3, transition=np.ones((3, 3)) / 3, components=gaussians(0, 3, 1))
    result = jaxem.fit(padded, data, init=start)
    assert_allclose(result.log_likelihood, best.log_likelihood, atol=0.02)
    assert_allclose(padded.take(result.params, np.arange(2)).transition, best.params.transition, atol=5e-3)


def test_gradient_em_reaches_the_maximum(truth, data, best):
    result = jaxem.fit(MODEL, data, init=truth, algorithm=jaxem.Gradient(optax.adam(0.02), steps=3))
    assert result.converged
    assert_allclose(result.log_likelihood, best.log_likelihood, atol=0.05)


def test_a_stream_of_sequences_equals_the_batch(truth, data, best):
    sequences = [x[:length] for x, length in zip(data.x, data.lengths, strict=True)]
    result = jaxem.fit_stream(
        MODEL, lambda: iter([jaxem.pad(sequences[::-1][:5]), jaxem.pad(sequences[:7])]), init=truth
    )
    assert_allclose(result.log_likelihood, best.log_likelihood, atol=0.02)


def test_vmap_over_padded_sequences(truth, rng):
    """These are long enough to be cut into chunks."""
    sequences = [rng.normal(3 * (np.arange(t) // 20 % 2)) for t in (900, 300)]
    each = jax.vmap(lambda data: jaxem.log_prob(MODEL, truth, data))(jaxem.pad(sequences))
    assert_allclose(each[:, 0], jaxem.log_prob(MODEL, truth, sequences), rtol=1e-6)


def test_a_list_of_sequences_may_have_equal_lengths(truth, data):
    expected = jaxem.log_prob(MODEL, truth, data.replace(lengths=np.full(12, 40)))
    assert_allclose(jaxem.log_prob(MODEL, truth, list(data.x[..., 0])), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="that many sequences, or the steps of one"):
        jaxem.log_prob(MODEL, truth, list(data.x[..., 0].T))


def test_standard_errors_with_clear_states_are_binomial(truth, key):
    clear = MODEL.params(initial=[0.2, 0.8], transition=TRANSITION, components=gaussians(0, 30))
    x, z = map(np.asarray, jaxem.sample(MODEL, clear, 1, key=key, given=1000))
    params = jaxem.m_step(MODEL, clear, x, jaxem.e_step(MODEL, clear, x))
    errors, p, visits = jaxem.standard_errors(MODEL, params, x), params.transition, np.bincount(z[0, :-1]) * 1.0
    assert_allclose(errors["transition"], np.sqrt(p * (1 - p) / visits[:, None]), rtol=0.01)
    assert_allclose(errors["components"]["mean"] ** 2, params.components.variance / visits[:, None], rtol=0.02)


def test_bic_counts_time_steps_and_a_saved_model_loads(data, best, tmp_path):
    assert_allclose(jaxem.bic(MODEL, best.params, data), 7 * np.log(data.lengths.sum()) - 2 * best.log_likelihood, 1e-5)
    model = jaxem.HMM(MODEL.family, 2, prior=jaxem.priors.Dirichlet(2.0), fixed={"initial": [1, 0]})
    jaxem.save(tmp_path / "hmm.npz", model, best.params)
    loaded, params = jaxem.load(tmp_path / "hmm.npz")
    assert_array_equal(params.initial, [1, 0])
    assert_allclose(params.transition, best.params.transition, rtol=1e-5)
    assert loaded.prior["transition"].concentration == 2


def test_a_product_with_missing_values_and_a_regression(key, rng):
    z = np.arange(400) // 25 % 2
    covariates = rng.normal(size=(400, 1))
    x = {"size": rng.normal(3.0 * z), "line": (covariates, rng.normal((4 * z - 2) * covariates[:, 0]))}
    x["size"][::3] = np.nan
    model = jaxem.HMM(jaxem.Product({"size": jaxem.Gaussian(missing=True), "line": jaxem.LinearRegression()}), 2)
    params = jaxem.fit(model, x, key=key, restarts=1, init="kmeans").params
    assert_allclose(np.sort(params.components["line"].coefficients[:, 0]), [-2, 2], atol=0.25)
    assert_allclose(np.diag(params.transition), 0.96, atol=0.02)


def test_a_custom_family_reaches_the_same_maximum(data, best):
    def log_prob(theta, row):
        return jax.scipy.stats.norm.logpdf(row[0], theta["loc"], jax.numpy.exp(theta["log_scale"]))

    model = jaxem.HMM(jaxem.CustomFamily(log_prob, lambda key, x: {"loc": x.mean(), "log_scale": 0 * x.mean()}), 2)
    components = {"loc": [1.0, 2.0], "log_scale": [0.0, 0.0]}
    result = jaxem.fit(model, data, init=model.params(initial=[0.5, 0.5], transition=TRANSITION, components=components))
    assert result.converged
    assert_allclose(result.log_likelihood, best.log_likelihood, atol=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.full(12, 41)}, "length that is not a whole number from 1 to 40"),
        ({"x": np.where(np.arange(480).reshape(12, 40, 1) == 87, np.nan, 1)}, "Row 2 .* step 7, holds NaN"),
        ({"x": np.ones((480, 1))}, "not end to end"),
        ({"labels": np.zeros(12)}, "labels must have shape"),
        ({"gate": np.ones(12)}, "no gate"),
    ],
)
def test_bad_data_are_named(changes, message, truth, data):
    with pytest.raises(ValueError, match=message):
        jaxem.log_prob(MODEL, truth, data.replace(**changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"transition": [[0.5, 0.6], [np.nan, 0]]}}, "sum to 1"),
        ({"fixed": {"initial": [1, 0, 0]}}, "must have shape"),
        ({"fixed": {"weights": [1, 0]}}, "takes the values"),
        ({"prior": 2.0}, "Dirichlet"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.HMM(jaxem.Gaussian(), 2, **options)


def test_a_rare_regime_that_differs_only_in_spread_is_found():
    z, found = np.arange(120_000) // 400 % 2, 0
    z[5000:5250] = z[70_000:70_250] = 2
    for seed in range(4):
        x = np.random.default_rng(seed).normal(0, np.array([1.0, 1.5, 2.6])[z])
        params = jaxem.fit(jaxem.HMM(jaxem.Gaussian(), 3), x, key=jax.random.key(seed)).params
        found += np.allclose(np.sort(params.components.variance[:, 0]) ** 0.5, [1, 1.5, 2.6], rtol=0.12)
    assert found >= 3
