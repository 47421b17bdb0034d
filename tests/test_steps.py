"""The laws of the pure steps for Gaussian mixtures, against SciPy and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax, xlogy
from scipy.stats import multivariate_normal

import jaxem
from jaxem.numerics.linalg import invert_unit_lower, ldl

structures = pytest.mark.parametrize("structure", ["full", "tied", "diag", "spherical"])


def moments(x, mass, structure):
    """The weighted maximum-likelihood values, by the textbook formulas."""
    count, d = mass.sum(0), x.shape[1]
    mean = mass.T @ x / count[:, None]
    covariance = np.stack([np.cov(x.T, aweights=column, bias=True).reshape(d, d) for column in mass.T])
    if structure == "tied":
        covariance[:] = np.average(covariance, 0, count)
    if structure == "diag":
        covariance *= np.eye(d)
    if structure == "spherical":
        covariance = np.trace(covariance, axis1=1, axis2=2)[:, None, None] * np.eye(d) / d
    return {"weights": count / count.sum(), "components": {"mean": mean, "covariance": covariance}}


def log_joint(values, x):
    parts = zip(values["weights"], *values["components"].values(), strict=True)
    return np.column_stack([np.log(w) + multivariate_normal(m, c).logpdf(x) for w, m, c in parts])


def setting(structure, n, d, rng, distance=3.0):
    z = rng.integers(3, size=n)
    x = (distance * rng.normal(size=(3, d)))[z] + rng.normal(size=(n, d)) @ (np.eye(d) + 0.5 * np.tri(d, k=-1) / d)
    x = x.astype(np.float32).astype(float)
    values = moments(x, np.eye(3)[z] * rng.uniform(0.2, 1, (n, 1)), structure)
    return jaxem.Mixture(jaxem.Gaussian(structure), 3), values, x


def assert_values(model, params, expected, tolerance):
    found, spread = jaxem.values(model, params), np.sqrt(np.diagonal(expected["components"]["covariance"], 0, 1, 2))
    assert_allclose(found["weights"], expected["weights"], atol=tolerance)
    mean, covariance = (found["components"][name] - expected["components"][name] for name in ("mean", "covariance"))
    resolution = np.spacing(np.abs(found["components"]["mean"]))
    assert (np.abs(mean) <= tolerance * spread + resolution).all()
    assert_allclose(covariance / spread[:, None] / spread[:, :, None], 0, atol=tolerance)


@structures
def test_the_steps_match_the_formulas(structure, rng, x64):
    model, values, x = setting(structure, 90, 3, rng)
    weights, q = rng.uniform(0, 2, len(x)), rng.dirichlet(np.ones(3), len(x))
    params, data, joint = model.params(**values), jaxem.Data(x, weights=weights), log_joint(values, x)
    posterior, mean = softmax(joint, 1), lambda rows: np.average(rows, 0, weights)

    @jax.jit
    def everything():
        functions = jaxem.log_prob, jaxem.e_step, jaxem.predict
        given_q = jaxem.free_energy, jaxem.free_energy_terms, jaxem.kl_gap, jaxem.m_step
        return [f(model, params, data) for f in functions] + [f(model, params, data, q) for f in given_q]

    log_prob, found_q, predicted, energy, terms, gap, stepped = everything()
    assert_allclose(log_prob, logsumexp(joint, 1), rtol=1e-10)
    assert_allclose(found_q, posterior, atol=1e-10)
    assert np.array_equal(predicted, joint.argmax(1))
    assert_allclose(energy, mean((xlogy(q, q) - q * joint).sum(1)), rtol=1e-10)
    assert_allclose(terms.weights, -mean(q) @ np.log(values["weights"]), rtol=1e-10)
    assert_allclose(terms.components, -mean(q * (joint - np.log(values["weights"]))), rtol=1e-10)
    assert_allclose(gap, mean((q * (np.log(q) - joint + logsumexp(joint, 1)[:, None])).sum(1)), rtol=1e-9)
    assert_values(model, stepped, moments(x, q * weights[:, None], structure), 1e-10)
    assert jaxem.num_params(model, params) == 2 + 9 + {"full": 18, "tied": 6, "diag": 9, "spherical": 3}[structure]


@pytest.mark.parametrize(("structure", "d"), [("full", 1), ("full", 5), ("full", 36), ("tied", 2), ("diag", 6)])
def test_the_tiled_float32_step_is_accurate_at_any_distance(structure, d):
    """Near clusters take the fast kernel and far ones the careful kernel, in one compiled program."""
    for distance in (0.5, 5, 20, 1e2, 1e4):
        model, values, x = setting(structure, 9001 if d < 36 else 1201, d, np.random.default_rng(d), distance)
        params = model.params(**values)
        values["components"]["mean"] = np.asarray(params.components.mean, float)
        joint = log_joint(values, x)
        stepped = jaxem.maximize(model, params, jaxem.statistics(model, params, x))
        assert_values(model, stepped, moments(x, softmax(joint, 1), structure), 5e-4)
        assert_allclose(jaxem.log_prob(model, params, x), logsumexp(joint, 1), rtol=2e-5, atol=2e-5)


def test_the_m_step_does_not_depend_on_the_parameters_it_is_given(rng):
    model, values, x = setting("full", 90, 3, rng, distance=1e4)
    q = softmax(log_joint(values, x), 1)
    far = model.params(weights=[1, 1, 1], components={"mean": np.full((3, 3), 1e6), "covariance": 1e-4 * np.eye(3)})
    assert_values(model, jaxem.m_step(model, far, x, q), moments(x, q, "full"), 1e-4)


def test_statistics_about_one_anchor_add(rng, x64):
    model, values, x = setting("full", 90, 3, rng)
    params = model.params(**values)
    about = jax.tree.map(lambda leaf: leaf + 0.3, params)
    parts = [jaxem.statistics(model, params, part, about=about) for part in np.split(x, 2)]
    stepped = jaxem.maximize(model, about, jax.tree.map(jnp.add, *parts))
    assert_values(model, stepped, moments(x, softmax(log_joint(values, x), 1), "full"), 1e-10)


@pytest.mark.parametrize("n", [90, 5000], ids=["one tile", "tiles"])
def test_gradients_match_finite_differences(n, rng, x64):
    model, values, x = setting("full", n, 3, rng, distance=1.0)

    @jax.jit
    def objective(params, x):
        q = jaxem.e_step(model, params, x)
        return jaxem.free_energy(model, jaxem.m_step(model, params, x, q), x, q)

    point = (model.params(**values), x)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), point)
    up, down = (objective(*jax.tree.map(lambda p, v, h=h: p + h * v, point, direction)) for h in (1e-5, -1e-5))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, jax.grad(objective, (0, 1))(*point), direction)))
    assert_allclose(slope, (up - down) / 2e-5, rtol=1e-5)


def test_steps_map_over_parameters_and_values_read_with_batch_axes(rng):
    model, values, x = setting("full", 90, 3, rng)
    batch = jax.tree.map(lambda leaf: leaf + 0.2 * rng.normal(size=(4, *leaf.shape)), model.params(**values))
    mapped = jax.vmap(jaxem.log_prob, (None, 0, None))(model, batch, x)
    last = {"mean": batch.components.mean[3], "covariance": batch.components.covariance[3]}
    expected = logsumexp(log_joint({"weights": batch.weights[3], "components": last}, x), 1)
    assert_allclose(mapped[3], expected, rtol=1e-4)
    assert "weights=" in repr(batch) and "covariance=" in repr(batch)


def test_cholesky_factors_keep_what_float32_covariances_lose():
    model, factor = jaxem.Mixture(jaxem.Gaussian(), 1), np.array([[[1.0, 0.0], [1.0, 1e-4]]])
    params = model.params(weights=[1], components={"mean": [[0, 0]], "cholesky": factor})
    assert_allclose(params.components.cholesky, factor, rtol=1e-5)


@pytest.mark.parametrize("structure", ["full", "spherical"])
def test_samples_have_the_models_moments(structure, rng, key):
    model, values, _ = setting(structure, 90, 3, rng)
    params = model.params(**values)
    x, z = jaxem.sample(model, params, 50_000, key=key)
    assert_values(model, params, moments(np.asarray(x, float), np.eye(3)[z], structure), 0.04)


@pytest.mark.parametrize("d", [1, 2, 7, 70])
def test_triangular_factors_match_numpy(d, rng, x64):
    root = rng.normal(size=(2, d, 2 * d))
    matrix = root @ root.swapaxes(1, 2)
    lower, pivots = jax.jit(ldl)(matrix)
    assert_allclose(lower * np.sqrt(pivots)[:, None], np.linalg.cholesky(matrix), atol=1e-10)
    assert_allclose(jax.jit(invert_unit_lower)(lower), np.linalg.inv(lower), atol=1e-10)
