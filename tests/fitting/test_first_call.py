"""What a plain call compiles, how it can be stopped, and that it agrees with the traced form."""

import _thread
import signal
import threading

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem
from jaxem import Gaussian, Mixture
from jaxem.sklearn import GaussianMixture


def use(model, x, key):
    params = jaxem.fit(model, x, key=key).params
    q = jaxem.e_step(model, params, x)
    jaxem.m_step(model, params, x, q)
    return [function(model, params, x) for function in (jaxem.predict, jaxem.log_prob, jaxem.bic)]


@pytest.mark.parametrize(
    ("kind", "family", "view"),
    [
        (Mixture, Gaussian(), lambda x: x),
        (Mixture, jaxem.Poisson(), lambda x: np.round(x**2)),
        (jaxem.HMM, Gaussian("diag"), lambda x: x),
    ],
    ids=["Gaussian", "Poisson", "HMM"],
)
@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
def test_a_new_size_or_a_nearby_k_compiles_nothing(kind, family, view, blobs, key, compilations):
    x = view(blobs)
    use(kind(family, 3), x, key)
    with compilations() as names:
        for n, k in (593, 3), (520, 2), (555, 4):
            labels, log_prob, _ = use(kind(family, k), x[:n], key)
            assert labels.size == n and np.asarray(labels).max() < k and np.isfinite(np.asarray(log_prob)).all()
    assert names == []


def test_the_estimator_compiles_no_fit_for_a_new_size(blobs, compilations):
    GaussianMixture(3, random_state=0).fit(blobs).predict(blobs)
    with compilations() as names:
        GaussianMixture(3, random_state=0).fit(blobs[:555]).predict(blobs[:100])
    assert names == []


def test_new_numbers_trace_nothing(blobs, key):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def fit(model, start, tol):
        return jaxem.fit(model, blobs, init=start, tol=tol).params.weights

    start = jaxem.init(Mixture(Gaussian(), 3), blobs, key=key)
    for concentration, tol in (2.0, 1e-4), (9.0, 1e-6):
        weights = fit(Mixture(Gaussian(), 3, prior=jaxem.priors.Dirichlet(concentration)), start, tol)
        assert_allclose(weights, 1 / 3, atol=1e-3)


def test_a_small_fit_is_a_few_small_pieces(rng, key, compilations):
    """Each fused kernel takes about 10 ms to compile, and the number of operations sets the number of those."""
    jax.clear_caches()
    with compilations() as names:
        jaxem.fit(Mixture(Gaussian(), 3), rng.normal(size=(500, 4)) + 4 * rng.integers(3, size=(500, 1)), key=key)
    assert len(names) == len(set(names)) <= 8
    whole = jax.jit(lambda x: jaxem.fit(Mixture(Gaussian(), 3), x, key=key).log_likelihood)
    assert whole.lower(np.zeros((500, 4), np.float32)).as_text().count(" = stablehlo.") < 6000


def test_bad_input_is_refused_before_the_loop_is_compiled(rng, key, compilations):
    x = rng.normal(size=(300, 7))
    x[5, 2] = np.nan
    with compilations() as names, pytest.raises(ValueError, match="Row 5 holds NaN"):
        jaxem.fit(Mixture(Gaussian(), 2), x, key=key)
    assert not any("proceed" in name for name in names)


def test_the_steps_copy_no_large_array(rng, monkeypatch):
    model, x = Mixture(Gaussian("diag"), 2), rng.normal(size=(700_001, 1)).astype("float32")
    params = model.params(weights=[0.5, 0.5], components={"mean": [[-1.0], [1.0]], "covariance": [[1.0]]})
    monkeypatch.setattr(jaxem.data.padding, "aligned_zeros", None)
    q = jaxem.e_step(model, params, x)
    assert_allclose(jaxem.m_step(model, params, x, q).weights, np.mean(np.float64(q), 0), rtol=1e-5)


def test_padding_changes_no_step(blobs, key):
    model, weights = Mixture(Gaussian(), 3), np.arange(600) % 3
    params, data = jaxem.init(model, blobs, key=key), jaxem.Data(blobs, weights)
    q = jaxem.e_step(model, params, data)
    for function, more in (jaxem.log_prob, ()), (jaxem.bic, ()), (jaxem.m_step, (q,)), (jaxem.free_energy, (q,)):
        plain, traced = function(model, params, data, *more), jax.jit(function)(model, params, data, *more)
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5), plain, traced)


@pytest.mark.parametrize("n", [600, 40_000])
def test_the_traced_search_finds_what_the_plain_one_does(n, rng, key):
    z = rng.choice(3, n, p=[0.6, 0.37, 0.03])
    x, model = np.float32(rng.normal(size=(n, 2)) + np.array([[0, 0], [5, 0], [0, 4]])[z]), Mixture(Gaussian(), 3)
    plain, traced = jaxem.fit(model, x, key=key), jax.jit(jaxem.fit)(model, x, key=key)
    assert plain.log_likelihood == pytest.approx(float(traced.log_likelihood), abs=0.1)
    assert_allclose(np.sort(plain.params.weights), np.sort(traced.params.weights), atol=2e-3)
    assert [leaf.shape for leaf in jax.tree.leaves(plain)] == [leaf.shape for leaf in jax.tree.leaves(traced)]


def test_pauses_change_nothing(overlapping, key, monkeypatch):
    model = Mixture(Gaussian(), 2)
    start = jaxem.init(model, overlapping, key=key)
    whole = jaxem.fit(model, overlapping, init=start, history=40)
    monkeypatch.setattr(jaxem.fitting.driver, "_PAUSE_WORK", 0)
    monkeypatch.setattr(jaxem.fitting.driver, "_PAUSE", 0)
    paused = jaxem.fit(model, overlapping, init=start, history=40)
    assert whole.num_steps == paused.num_steps > 4
    assert_allclose(whole.history, paused.history, rtol=1e-6)


def test_ctrl_c_ends_a_fit_that_would_run_for_hours(overlapping, key):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    model = Mixture(Gaussian(), 2)
    options = {"init": jaxem.init(model, overlapping, key=key), "tol": 0}
    jaxem.fit(model, overlapping, max_steps=1, **options)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        jaxem.fit(model, overlapping, max_steps=10**9, **options)
    assert jaxem.fit(model, overlapping, max_steps=1, **options).num_steps == 1  # nothing runs on behind it


def test_a_result_prints_its_status_likelihood_and_values(faithful, key):
    text = str(jaxem.fit(Mixture(Gaussian(), 2), faithful, key=key))
    assert "CONVERGED" in text and "-1130.26" in text and "components.mean" in text and len(text.splitlines()) < 12


def test_strict_broadcasting(blobs, key):
    with jax.numpy_rank_promotion("raise"):
        labels = use(Mixture(Gaussian(), 3), blobs, key)[0]
    assert np.bincount(labels).tolist() == [200] * 3


def test_the_search_of_a_vast_problem_has_bounded_memory(key):
    fit = jax.jit(lambda x: jaxem.fit(Mixture(Gaussian("spherical"), 1024), x, key=key).log_likelihood)
    compiled = fit.lower(jax.ShapeDtypeStruct((10**6, 128), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8e9
