"""M-steps by optax, and a user's own EM."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.mixture import GaussianMixture

import jaxem

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)
ADAM = optax.adam(0.02)


def start(model=MODEL, scale=1.0):
    values = {"mean": scale * np.array([[-1.0, 1.0], [3.0, 3.0]]), "covariance": np.diag(np.ones(2) * scale**2)}
    return model.params(weights=[0.5, 0.5], components=values)


@pytest.fixture
def best(overlapping):
    peer = GaussianMixture(2, tol=1e-10, max_iter=5000, reg_covar=0, means_init=[[-1, 1], [3, 3]], random_state=0)
    return peer.fit(overlapping).score(overlapping) * len(overlapping)


def test_a_wild_chain_never_raises_the_free_energy_and_its_state_is_carried(overlapping):
    optimizer = optax.chain(optax.trace(0.9), optax.scale_by_learning_rate(optax.linear_schedule(1e3, 1e2, 9)))
    params, state, energies = start(), optimizer.init(start()), []
    for _ in range(4):
        q = jaxem.e_step(MODEL, params, overlapping)
        energies.append(jaxem.free_energy(MODEL, params, overlapping, q))
        params, state = jaxem.partial_m_step(MODEL, params, overlapping, q, optimizer, state, steps=2)
        energies.append(jaxem.free_energy(MODEL, params, overlapping, q))
    assert np.diff(energies).max() < 1e-6 and energies[-1] < energies[0] - 0.1
    assert state[1].count == 8
    assert_allclose(params.weights, q.mean(0), rtol=1e-5)


def test_lbfgs_solves_the_m_step_and_forgets_it(overlapping, rng, x64):
    x, q, optimizer = overlapping.astype("float32"), rng.dirichlet([1, 1], 600), optax.lbfgs()
    first = jax.tree.map(lambda leaf: leaf.astype("float32"), start())
    params, state = jaxem.partial_m_step(MODEL, first, x, q, optimizer, optimizer.init(first), steps=25)
    assert params.components.mean.dtype == np.float32
    assert_allclose(params.components.covariance[0], np.cov(x.T, aweights=q[:, 0], ddof=0), atol=5e-3)
    again, _ = jaxem.partial_m_step(MODEL, first, x, q, optimizer, state, steps=25)
    assert np.array_equal(again.components.mean, params.components.mean)


def test_gradient_em_converges_in_any_units(overlapping, best):
    for scale in (np.array([1.0, 1.0]), np.array([1e-3, 1e4])):
        algorithm = jaxem.Gradient(ADAM, steps=3)
        result = jaxem.fit(MODEL, scale * overlapping, init=start(scale=scale), algorithm=algorithm, history=200)
        assert result.converged and np.nanmax(np.diff(result.history)) < 1e-5
        assert_allclose(result.log_likelihood + 600 * np.log(scale).sum(), best, atol=0.02)


@pytest.mark.parametrize("stop", ["gain", "energy"])
def test_a_stall_is_not_convergence(stop, overlapping):
    algorithm = jaxem.Gradient(optax.sgd(optax.linear_schedule(0.5, 0.0, 5)))
    with pytest.warns(jaxem.FitWarning, match="max_steps"):
        jaxem.fit(MODEL, overlapping, init=start(), algorithm=algorithm, stop=stop, max_steps=200)


def test_fixed_values_and_floors_hold(rng):
    x = np.concatenate([rng.normal(1, 1, 100), np.full(10, 10.0)])
    model = jaxem.Mixture(jaxem.Gaussian(fixed={"mean": [[0.0], [np.nan]]}, min_variance=0.01), 2)
    first = model.params(weights=[1, 1], components={"mean": [[0.0], [9.0]], "covariance": np.ones((2, 1, 1))})
    result = jaxem.fit(model, x, init=first, algorithm=jaxem.Gradient(ADAM))
    assert result.converged and result.params.components.mean[0, 0] == 0
    assert_allclose(result.params.components.variance[:, 0], [np.mean(x[:100] ** 2), 0.01], rtol=1e-3)


def test_gradient_em_fits_a_hidden_markov_model(rng):
    z = np.repeat([0, 1, 0, 1], 50)
    x, model = rng.poisson(3 + 40 * z), jaxem.HMM(jaxem.Poisson(), 2)
    first = model.params(initial=[0.5, 0.5], transition=np.full((2, 2), 0.5), components={"rate": [[5.0], [30.0]]})
    result = jaxem.fit(model, x, init=first, algorithm=jaxem.Gradient(optax.sgd(1.0)))
    assert_allclose(result.params.components.rate[:, 0], [x[z == 0].mean(), x[z == 1].mean()], rtol=2e-3)


# A user's own EM: a normal sample, censored from above.


def moments(params, x):
    mean, sd = params["mean"], jnp.sqrt(params["variance"])
    a = (x["value"] - mean) / sd
    hazard = jnp.exp(jax.scipy.stats.norm.logpdf(a) - jax.scipy.stats.norm.logsf(a))
    first = jnp.where(x["censored"], mean + sd * hazard, x["value"])
    return first, jnp.where(x["censored"], sd**2 * (1 + a * hazard - hazard**2), 0)


def refit(params, x, q):
    return {"mean": q[0].mean(), "variance": q[0].var() + q[1].mean()}


def total(params, x):
    at = (x["value"], params["mean"], jnp.sqrt(params["variance"]))
    return jnp.where(x["censored"], jax.scipy.stats.norm.logsf(*at), jax.scipy.stats.norm.logpdf(*at)).sum()


def guess(key, x):
    return {"mean": jax.random.choice(key, x["value"]), "variance": x["value"].var()}


CENSORED = jaxem.CustomModel(moments, refit, total, guess)


def test_a_custom_model_gets_restarts_and_acceleration_in_any_units(rng, key):
    y = rng.normal(1, 2, 2000)
    expected = stats.norm.fit(stats.CensoredData.right_censored(np.minimum(y, 0), y > 0))
    for scale in (1e-6, 1.0):
        x = {"value": scale * np.minimum(y, 0), "censored": y > 0}
        result = jaxem.fit(CENSORED, x, key=key, restarts=3)
        assert result.converged and result.runs.status.shape == (3,)
        assert_allclose(
            np.array([result.params["mean"], result.params["variance"] ** 0.5]) / scale, expected, atol=0.01
        )
    stepped = jaxem.m_step(CENSORED, result.params, x, jaxem.e_step(CENSORED, result.params, x))
    assert_allclose(stepped["mean"], result.params["mean"], atol=1e-3)


def test_quasi_newton_accelerates_a_custom_model(rng):
    y = rng.normal(1, 2, 2000)
    x, init = {"value": np.minimum(y, -2), "censored": y > -2}, {"mean": -2.0, "variance": 1.0}
    expected = stats.norm.fit(stats.CensoredData.right_censored(x["value"], x["censored"]))
    result = jaxem.fit(CENSORED, x, init=init, algorithm=jaxem.QuasiNewton())
    assert result.converged and result.num_passes < 100
    assert_allclose([result.params["mean"], result.params["variance"] ** 0.5], expected, atol=0.03)


def test_an_extrapolation_out_of_bounds_falls_back(x64):
    """The map p ↦ p^1.2 heads for 0 faster and faster, so that leaps overshoot it."""
    model = jaxem.CustomModel(lambda p, x: p, lambda p, x, q: q**1.2, lambda p, x: -jnp.sqrt(p))
    result = jaxem.fit(model, jnp.zeros(1), init=jnp.array(0.9))
    assert result.converged and 0 <= result.params < 1e-4


def test_a_wrong_m_step_is_reported():
    model = jaxem.CustomModel(lambda p, x: p, lambda p, x, q: q + 1, lambda p, x: -(p**2))
    with pytest.warns(jaxem.FitWarning, match="decreased"):
        assert jaxem.fit(model, jnp.zeros(1), init=jnp.array(1.0)).status == jaxem.Status.DECREASED
    with pytest.raises(ValueError, match="no init function"):
        jaxem.fit(model, jnp.zeros(1), key=jax.random.key(0))
    with pytest.raises(ValueError, match="m_step must return"):
        jaxem.fit(jaxem.CustomModel(lambda p, x: p, lambda p, x, q: x, lambda p, x: p), jnp.zeros(2), init=1.0)


@pytest.mark.parametrize("function", [jaxem.log_prob, jaxem.predict, jaxem.statistics])
def test_functions_of_components_refuse_a_custom_model(function):
    with pytest.raises(ValueError, match=f"{function.__name__} needs a model with components"):
        function(CENSORED, {"mean": 0.0, "variance": 1.0}, np.zeros(3))
