"""The Kalman recursions and the M-step, against statsmodels and against the likelihood's own gradient."""

import jax
import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxem
from jaxem import Data, StateSpace

FREE = np.nan
VALUES = {
    "initial_mean": [1.0, -2.0],
    "initial_covariance": [[2.0, 0.5], [0.5, 1.0]],
    "transition": [[0.9, 0.2], [-0.3, 0.7]],
    "transition_coefficients": [[0.5], [-1.0]],
    "transition_offset": [0.3, 0.1],
    "transition_covariance": [[1.0, 0.3], [0.3, 0.5]],
    "emission": [[1.0, 0.5], [-0.7, 1.2], [0.4, 0.0]],
    "emission_coefficients": [[0.2], [0.0], [-1.5]],
    "emission_offset": [3.0, -1.0, 0.5],
    "emission_covariance": [[1.0, 0.4, -0.2], [0.4, 0.8, 0.1], [-0.2, 0.1, 1.5]],
}
VALUES = {name: np.array(value) for name, value in VALUES.items()}


def smoothed(values, inputs, x):
    """By statsmodels, in float64."""
    d, m = values["emission"].shape
    kalman = KalmanSmoother(d, m, m, tolerance=0)
    kalman.bind(np.ascontiguousarray(x, float))
    kalman["design"], kalman["transition"], kalman["selection"] = values["emission"], values["transition"], np.eye(m)
    kalman["state_cov"], kalman["obs_cov"] = values["transition_covariance"], values["emission_covariance"]
    kalman["obs_intercept"] = (inputs @ values["emission_coefficients"].T + values["emission_offset"]).T
    drive = np.roll(inputs, -1, 0) @ values["transition_coefficients"].T
    kalman["state_intercept"] = (drive + values["transition_offset"]).T
    kalman.initialize_known(values["initial_mean"], values["initial_covariance"])
    return kalman.smooth()


def ragged(missing):
    """Two tiles of several blocks, with one long sequence and one of a single step."""
    rng, model = np.random.default_rng(0), StateSpace(2)
    given = rng.normal(size=(18, 4000, 1))
    inputs, x = map(np.array, jaxem.sample(model, model.params(**VALUES), 18, key=jax.random.key(0), given=given)[0])
    lengths = np.r_[30, 250, 1, rng.integers(2, 12, 15)]
    x[(rng.random(x.shape) < missing) | (np.arange(4000) >= lengths[:, None])[..., None]] = np.nan
    return Data((inputs, x), weights=rng.integers(1, 4, 18), lengths=lengths)


@pytest.mark.parametrize("missing", [0, 0.3])
def test_the_recursions_and_the_steps(missing):
    model, data = StateSpace(2, missing=bool(missing)), ragged(missing)
    params, (inputs, x) = model.params(**VALUES), data.x
    log_prob, q = np.asarray(jaxem.log_prob(model, params, data)), jax.device_get(jaxem.e_step(model, params, data))
    coming = np.linspace(-1, 1, 3)[:, None]
    future = jax.device_get(jaxem.forecast(model, params, data, 3, given=coming))
    for i, t in enumerate(data.lengths[:4]):
        right = smoothed(VALUES, np.r_[inputs[i, :t], coming], np.r_[x[i, :t], np.full((3, 3), np.nan)])
        assert log_prob[i] == pytest.approx(right.llf, rel=1e-5)
        assert np.allclose(q.mean[i, :t], right.smoothed_state.T[:t], atol=1e-4) and not q.mean[i, t:].any()
        assert np.allclose(q.covariance[i, :t], right.smoothed_state_cov.T[:t], atol=1e-5)
        assert np.allclose(q.cross_covariance[i, : t - 1], right.smoothed_state_autocov.T.mT[: t - 1], atol=1e-5)
        assert np.allclose(future.mean[i], right.forecasts.T[t:], atol=1e-4)
        assert np.allclose(future.covariance[i], right.forecasts_error_cov.T[t:], atol=1e-4)

    tight = -np.average(log_prob, weights=data.weights)
    assert float(jaxem.free_energy(model, params, data, q)) == pytest.approx(tight, rel=1e-5)
    stepped = jaxem.m_step(model, params, data, q)
    assert jaxem.free_energy(model, stepped, data, q) < tight - 1e-3
    summed = jaxem.maximize(model, params, jaxem.statistics(model, params, data))
    assert all(np.allclose(getattr(stepped, name), getattr(summed, name), atol=1e-4) for name in VALUES)


def test_a_fit_with_fixed_entries_is_where_the_likelihood_is_level():
    fixed = {"transition": [[FREE, FREE], [-0.3, FREE]], "emission": [[1, 0.5], [-0.7, 1.2], [FREE, FREE]]}
    fixed |= {"emission_offset": [3, -1, FREE], "emission_covariance": [[FREE, FREE, 0], [FREE, FREE, 0], [0, 0, 1.5]]}
    model, data = StateSpace(2, fixed=fixed, missing=True), ragged(0.3)
    result = jaxem.fit(model, data, init=model.params(**VALUES), history=40)
    found = {name: np.float64(value) for name, value in jaxem.values(model, result.params).items()}
    assert result.converged and np.nanmax(np.diff(result.history)) < 1e-4

    def total(values):
        parts = zip(*data.x, data.lengths, data.weights, strict=True)
        return sum(weight * smoothed(values, inputs[:t], x[:t]).llf for inputs, x, t, weight in parts)

    best, rng = total(found), np.random.default_rng(1)
    assert float(result.log_likelihood) == pytest.approx(best, abs=0.02)
    step = {name: 0.01 * rng.normal(size=value.shape) for name, value in found.items()}
    step = {
        name: (s + s.T if "covariance" in name else s) * np.isnan(fixed.get(name, FREE)) for name, s in step.items()
    }
    up, down = (total({name: found[name] + sign * step[name] for name in found}) - best for sign in (1, -1))
    assert max(up, down) < 0 and (up - down) ** 2 / -(up + down) / 8 < 0.01  # the gain that is left along this line
    for name, value in fixed.items():
        assert np.allclose(np.where(np.isnan(value), found[name], value), found[name], rtol=1e-5)


def test_a_diffuse_start_and_a_noiseless_state_in_float32(rng):
    values = {"transition": np.array([[1.0, 1], [0, 1]]), "emission": np.array([[1.0, 0]])}
    values |= {"transition_covariance": np.diag([0, 1e-3]), "emission_covariance": np.eye(1)}
    values |= {"initial_mean": np.zeros(2), "initial_covariance": 1e7 * np.eye(2)}
    x, model = 1000 + np.cumsum(np.cumsum(rng.normal(0, 0.03, 200))) + rng.normal(size=200), StateSpace(2)
    none = {"transition_coefficients": np.zeros((2, 0)), "emission_coefficients": np.zeros((1, 0))}
    right = smoothed(values | none | {"transition_offset": 0, "emission_offset": 0}, np.zeros((200, 0)), x[:, None])
    q, present = (function(model, model.params(**values), x) for function in (jaxem.e_step, jaxem.filtered))
    assert np.allclose(q.mean[0], right.smoothed_state.T, rtol=0, atol=2e-3)
    assert np.allclose(q.covariance[0, 2:], right.smoothed_state_cov.T[2:], rtol=1e-3, atol=1e-6)
    assert np.allclose(present.mean[0], right.filtered_state.T, rtol=0, atol=2e-3)
    assert np.allclose(present.covariance[0], right.filtered_state_cov.T, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("fixed", "count"),
    [
        (None, 2 + 3 + 4 + 2 + 3 + 6 + 3 + 6 - 6),
        ({"emission_covariance": "diagonal", "transition_covariance": 1}, 2 + 3 + 4 + 2 + 6 + 3 + 3 - 3),  # turn, shift
        ({"emission": [[1e4, 0], [0, 1e-4], [FREE, FREE]], "transition_offset": 0}, 2 + 3 + 4 + 3 + 2 + 3 + 6),
    ],
)
def test_the_count_allows_for_the_change_of_basis(fixed, count):
    model = StateSpace(2, fixed=fixed)
    params = model.params(**{name: value for name, value in VALUES.items() if "coefficients" not in name})
    assert jaxem.num_params(model, params) == count


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"loadings": 1}, "takes the values"),
        ({"transition": np.eye(3)}, r"transition must have shape \(2, 2\)"),
        ({"transition_covariance": [[1, FREE], [FREE, 1]]}, "must form blocks"),
        ({"transition_covariance": [[1, 2], [2, 1]]}, "positive semidefinite"),
        ({"transition_covariance": [0, FREE]}, "EM cannot estimate transition for"),
        ({"emission_covariance": 0}, "positive definite"),
        ({"emission": "diagonal"}, "must hold numbers"),
    ],
)
def test_bad_fixed_values(fixed, message):
    with pytest.raises(ValueError, match=message):
        StateSpace(2, fixed=fixed)


def test_bad_data(key):
    model, data = StateSpace(2), ragged(0)
    params = model.params(**VALUES)
    data.x[1][1, 17, 2] = np.nan
    with pytest.raises(ValueError, match=r"Row 1 \(a sequence\), at step 17, holds NaN.*missing=True"):
        jaxem.log_prob(model, params, data)
    with pytest.raises(ValueError, match=r"inputs=1.*inputs=0"):
        jaxem.log_prob(model, params, np.ones((9, 3)))
    with pytest.raises(ValueError, match="take 1 inputs a step"):
        jaxem.sample(model, params, 2, key=key, given=5)
    with pytest.raises(ValueError, match=r"3 time steps of 40 columns.*transpose"):
        jaxem.fit(model, np.ones((3, 40)), key=key)
    with pytest.raises(ValueError, match="no gate"):
        jaxem.fit(model, Data(np.ones(9), gate=np.ones(9)), key=key)
    with pytest.raises(ValueError, match="needs a model with components"):
        jaxem.select([model], data, key=key, criterion="icl")
