import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxem
from jaxem.analysis import curvature

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)


def hessian(function, at, steps):
    """By central differences."""
    shifts = np.diag(steps)
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    rows = [[sum(s * t * function(at + s * a + t * b) for s, t in corners) for b in shifts] for a in shifts]
    return np.array(rows) / (4 * np.outer(steps, steps))


def flatten(values):
    """One weight, the means, and the upper triangles."""
    covariance = np.asarray(values["components"]["covariance"], float)[:, [0, 0, 1], [0, 1, 1]]
    return np.r_[values["weights"][0], np.ravel(values["components"]["mean"]), covariance.ravel()]


def log_densities(theta, x):
    covariances = theta[5:].reshape(2, 3)[:, [[0, 1], [1, 2]]]
    parts = [stats.multivariate_normal(m, c).pdf(x) for m, c in zip(theta[1:5].reshape(2, 2), covariances, strict=True)]
    return np.log(theta[0] * parts[0] + (1 - theta[0]) * parts[1])


def fit(x, weights, scale=1.0, shift=0.0):
    components = {"mean": shift + scale * np.array([[0.0, 0], [2, 2]]), "covariance": np.eye(2) * np.square(scale)}
    start, data = MODEL.params(weights=[0.5, 0.5], components=components), jaxem.Data(shift + scale * x, weights)
    return jaxem.fit(MODEL, data, init=start, tol=1e-9).params, data


def test_both_methods_match_finite_differences(overlapping, rng):
    weights = rng.integers(0, 4, 600).astype(float)
    params, data = fit(overlapping, weights)
    theta, steps = flatten(jaxem.values(MODEL, params)), np.full(11, 1e-4)
    inverse = np.linalg.inv(-hessian(lambda t: weights @ log_densities(t, overlapping), theta, steps))
    assert_allclose(flatten(jaxem.standard_errors(MODEL, params, data)), np.diag(inverse) ** 0.5, rtol=3e-3)

    scores = [log_densities(theta + h, overlapping) - log_densities(theta - h, overlapping) for h in np.diag(steps)]
    expected = np.linalg.norm(inverse @ (weights * np.array(scores) / 2e-4), axis=1)
    for factor in (1, 1e-3, 1e4):
        errors = jaxem.standard_errors(MODEL, params, data.replace(weights=factor * weights), method="sandwich")
        assert_allclose(flatten(errors), expected, rtol=3e-3)


@pytest.mark.parametrize(("scale", "shift"), [([1e-9, 1e9], 0), ([1e12, 1e12], 0), ([1, 1], 3000)])
def test_units_only_rescale_the_errors(scale, shift, overlapping):
    scale, ones = np.array(scale, float), np.ones(600)
    expected = jaxem.standard_errors(MODEL, *fit(overlapping, ones))
    errors = jaxem.standard_errors(MODEL, *fit(overlapping, ones, scale, shift))
    assert errors["weights"].dtype == np.float32
    assert_allclose(errors["weights"], expected["weights"], rtol=0.02)
    assert_allclose(errors["components"]["mean"] / scale, expected["components"]["mean"], rtol=0.02)
    covariance = errors["components"]["covariance"] / np.outer(scale, scale)
    assert_allclose(covariance, expected["components"]["covariance"], rtol=0.02)


def test_95_percent_intervals_cover_the_truth(key):
    truth = MODEL.params(weights=[0.35, 0.65], components={"mean": [[0.0], [3.5]], "covariance": [[[1.0]], [[1.4]]]})

    def covers(key):
        x = jaxem.sample(MODEL, truth, 500, key=key)[0]
        params = jaxem.fit(MODEL, x, init=truth).params
        trees = jaxem.values(MODEL, params), jaxem.values(MODEL, truth), jaxem.standard_errors(MODEL, params, x)
        return jax.tree.map(lambda value, true, error: abs(value - true) < 1.96 * error, *trees)

    hits = jax.jit(jax.vmap(covers))(jax.random.split(key, 400))
    rates = np.concatenate([np.ravel(leaf.mean(0)) for leaf in jax.tree.leaves(hits)])
    assert rates.min() > 0.9 and rates.max() < 0.985 and abs(rates.mean() - 0.945) < 0.02


def test_twin_components_leave_their_weights_undetermined(overlapping):
    components = {"mean": np.tile(overlapping.mean(0), (2, 1)), "covariance": np.cov(overlapping.T, ddof=0)}
    params = MODEL.params(weights=[0.5, 0.5], components=components)
    errors = jaxem.standard_errors(MODEL, params, jaxem.Data(overlapping, np.ones(600)))
    assert not np.any(errors["weights"] < 10) and np.isnan(errors["components"]["mean"]).all()


def test_a_spike_rests_on_its_floor_and_spoils_nothing(overlapping):
    x = np.vstack([overlapping[:400], np.full((200, 2), -999.0)])
    start = MODEL.params(weights=[0.5, 0.5], components={"mean": x[[0, -1]], "covariance": np.eye(2)})
    with pytest.warns(jaxem.FitWarning):
        params = jaxem.fit(MODEL, data := jaxem.Data(x, np.ones(600)), init=start).params
    errors = jaxem.standard_errors(MODEL, params, data)
    assert_allclose(errors["weights"], np.sqrt(2 / 9 / 600), rtol=1e-3)
    assert_allclose(errors["components"]["mean"], [x[:400].std(0) / 20, [0, 0]], rtol=1e-3, atol=1e-3)
    assert_allclose(errors["components"]["covariance"][1], 0, atol=1e-3)


def test_shared_and_fixed_values(rng):
    x = np.r_[rng.normal(0, 2, 300), rng.normal(50, 2, 100)]
    model = jaxem.Mixture(jaxem.Gaussian("tied", fixed={"mean": [[0.0], [np.nan]]}), 2)
    mean = x[300:].mean()
    variance = np.mean(np.r_[x[:300], x[300:] - mean] ** 2)
    params = model.params(weights=[0.75, 0.25], components={"mean": [[0], [mean]], "covariance": [[variance]]})
    errors = jaxem.standard_errors(model, params, x)["components"]
    assert_allclose(errors["mean"][:, 0], [0, np.sqrt(variance / 100)], rtol=1e-3)
    assert_allclose(errors["covariance"].ravel(), variance * np.sqrt(2 / 400), rtol=1e-3)


def test_boundaries_redundant_logits_and_a_prior(rng):
    x = {
        "code": np.c_[rng.choice(3, 200, p=[0.3, 0, 0.7]), np.ones(200)],
        "flag": np.c_[rng.random(200) < 0.2, np.zeros(200), np.ones(200)],
        "visits": rng.poisson(3, 200),
    }
    families = {
        "code": jaxem.Categorical(3),
        "flag": jaxem.Bernoulli(),
        "visits": jaxem.Poisson(prior=jaxem.priors.Gamma(51.0, 100.0)),
    }
    model = jaxem.Mixture(jaxem.Product(families), 1)
    p, r, total = np.mean(x["code"][:, 0] == 0), x["flag"][:, 0].mean(), x["visits"].sum() + 50
    components = {
        "code": {"probs": np.array([[[p, 0, 1 - p], [0, 1, 0]]])},
        "flag": {"probs": np.array([[r, 0, 1]])},
        "visits": {"rate": np.array([[total / 300]])},
    }
    errors = jaxem.standard_errors(model, model.params(weights=[1.0], components=components), x)
    assert errors["weights"] == 0
    errors, p, r = errors["components"], np.sqrt(p * (1 - p) / 200), np.sqrt(r * (1 - r) / 200)
    assert_allclose(errors["code"]["probs"][0], [[p, 0, p], [0, 0, 0]], atol=1e-4)
    assert_allclose(errors["flag"]["probs"][0], [r, 0, 0], atol=1e-4)
    assert_allclose(errors["visits"]["rate"], total**0.5 / 300, rtol=1e-3)


def test_batches_that_skip_what_is_dead_change_nothing():
    table = jax.numpy.array([0.0, 3, 0, 0, 1, 0, 0, 2, 5, 0, 0])
    assert_allclose(curvature.map_live(lambda index: table[index], table != 0, curvature._ROOM // 3), table)


def test_bad_arguments_are_named(overlapping):
    params, data = fit(overlapping, np.ones(600))
    with pytest.raises(ValueError, match="method must be one of"):
        jaxem.standard_errors(MODEL, params, data, method="robust")
    with pytest.raises(ValueError, match="Row 3 has a weight"):
        jaxem.standard_errors(MODEL, params, data.replace(weights=np.where(np.arange(600) == 3, -1.0, 1)))
    with pytest.raises(ValueError, match="needs a model with components"):
        jaxem.standard_errors(jaxem.Gaussian(), params, data)


@pytest.mark.parametrize("method", ["observed", "sandwich"])
def test_a_coefficient_that_the_data_do_not_bound_has_no_small_error(method, rng):
    u, model = rng.normal(size=(1000, 3)), jaxem.Mixture(jaxem.LogisticRegression(), 1)
    for slope in (1e4, 1e5, 1e6, 1e9):  # separated, up to where the information underflows
        params = model.params(weights=[1.0], components={"intercept": [0.0], "coefficients": [[slope, 0, 0]]})
        errors = jaxem.standard_errors(model, params, (u, 1.0 * (u[:, 0] > 0)), method=method)["components"]
        assert not errors["coefficients"][0, 0] < slope

    # A group without any counts, and a column of zeros, leave the other errors as they are without them.
    model = jaxem.Mixture(jaxem.PoissonRegression(), 1)
    start = model.params(weights=[1.0], components={"intercept": [0.0], "coefficients": np.zeros((1, 3))})
    for _ in range(4):
        group, u = rng.random(1000) < 0.1, rng.normal(size=1000)
        y = ~group * rng.poisson(np.exp(u / 2))
        data = np.c_[group, np.zeros(1000), u], y
        params = jaxem.fit(model, data, init=start).params
        errors = jaxem.standard_errors(model, params, data, method=method)["components"]["coefficients"][0]
        design = np.c_[np.ones(1000), u][~group]
        rate = np.exp(design @ [params.components.intercept[0], params.components.coefficients[0, 2]])
        inverse = np.linalg.inv(design.T * rate @ design)
        scatter = design.T * (rate if method == "observed" else (y[~group] - rate) ** 2) @ design
        assert not errors[0] < abs(params.components.coefficients[0, 0]) and not errors[1] < 1e6
        assert_allclose(errors[2], np.sqrt((inverse @ scatter @ inverse)[1, 1]), rtol=0.02)


def test_weights_that_cannot_be_frequencies_are_refused(overlapping, rng, key):
    params, data = fit(overlapping, np.ones(600))
    uneven = rng.dirichlet(np.ones(600))
    functions = [jaxem.aic, jaxem.bic, jaxem.icl, jaxem.standard_errors, jaxem.summary]
    for weights in (np.full(600, 1 / 600), uneven, 100 * uneven, np.r_[0.9, 0.1, np.zeros(598)]):
        for function in (*functions, lambda *args: jaxem.bootstrap(*args, 9, key=key)):
            with pytest.raises(ValueError, match="reads weights as frequencies"):
                function(MODEL, params, data.replace(weights=weights))
    scaled = data.replace(weights=uneven)
    assert np.isnan(jax.jit(jaxem.bic)(MODEL, params, scaled))
    assert np.isnan(jax.jit(jaxem.standard_errors)(MODEL, params, scaled)["weights"]).all()
    assert np.isnan(jaxem.summary(MODEL, params, scaled, method="sandwich").fit[0]["bic"])

    # Weights of mean 1, responsibilities, and expected counts with a long tail near 0 are all taken as they are.
    log_prob = np.asarray(jaxem.log_prob(MODEL, params, overlapping), float)
    for weights in (600 * uneven, rng.random(600), 5 * np.exp(-np.arange(600) / 20)):
        expected = 11 * np.log(weights.sum()) - 2 * weights @ log_prob
        assert_allclose(jaxem.bic(MODEL, params, data.replace(weights=weights)), expected, rtol=1e-5)


def test_a_separated_gate_has_no_small_error(rng):
    model = jaxem.Mixture(jaxem.Poisson(), 2, gate=jaxem.LinearGate())
    gate = {"intercept": [0.0, 0.0], "coefficients": np.zeros((2, 3))}
    start = model.params(gate=gate, components={"rate": [[5.0], [100.0]]})
    for u in rng.normal(size=(4, 1000, 3)):
        data = jaxem.Data(rng.poisson(5 + 95 * (u[:, 0] > 0)), gate=u)
        params = jaxem.fit(model, data, init=start).params
        errors = jaxem.standard_errors(model, params, data)
        assert not errors["gate"]["coefficients"][1, 0] < params.gate.coefficients[1, 0]
        expected = np.sqrt(np.asarray(params.components.rate[:, 0]) / np.bincount(u[:, 0] > 0))
        assert_allclose(errors["components"]["rate"][:, 0], expected, rtol=1e-3)
