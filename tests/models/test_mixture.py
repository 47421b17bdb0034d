"""Labels, priors, fixed values, a background, unlike components and gates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem
from jaxem import Data, Gaussian, Mixture

NORMALS = {"mean": np.array([[0.0], [3.0], [8.0]]), "covariance": np.array([1.0, 2.0, 0.5]).reshape(3, 1, 1)}
WEIGHTS = np.array([0.5, 0.3, 0.2])


@pytest.fixture
def z():
    return np.repeat([0, 1, 2], [200, 120, 80])


@pytest.fixture
def x(rng, z):
    return rng.normal(NORMALS["mean"][z, 0], np.sqrt(NORMALS["covariance"][z, 0, 0]))


@pytest.fixture
def q(rng):
    return rng.dirichlet([3, 2, 1], 400)


def densities(x):
    return stats.norm(NORMALS["mean"][:, 0], np.sqrt(NORMALS["covariance"][:, 0, 0])).pdf(x[:, None])


def start(model):
    return model.params(weights=WEIGHTS, components=NORMALS)


@pytest.mark.parametrize("soft", [False, True])
def test_labels_are_factors_on_the_joint(soft, x, z, rng):
    hard = np.where(rng.random(400) < 0.3, z, -1)
    factors = np.where(hard[:, None] < 0, 1, np.eye(3)[z]) * (rng.uniform(0.1, 2, (400, 3)) if soft else 1)
    model, data = Mixture(Gaussian(), 3), Data(x, labels=factors if soft else hard)
    joint = densities(x) * WEIGHTS * factors
    q = jaxem.e_step(model, start(model), data)
    assert_allclose(q, joint / joint.sum(1, keepdims=True), atol=1e-5)
    energy, gradients = jax.value_and_grad(jaxem.free_energy, (1, 3))(model, start(model), data, q)
    assert_allclose(energy, -np.log(joint.sum(1)).mean(), rtol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_a_few_labels_name_the_components(x, z, key):
    labels = np.where(np.arange(400) % 40 == 0, (z + 1) % 3, -1)
    result = jaxem.fit(Mixture(Gaussian(), 3), Data(x, labels=labels), key=key)
    assert_allclose(result.params.components.mean[:, 0], [8, 0, 3], atol=0.6)


@pytest.mark.parametrize("bad", [3, -2, 0.5, np.nan])
def test_a_bad_label_names_its_row(bad, x):
    model = Mixture(Gaussian(), 3)
    with pytest.raises(ValueError, match="Row 7 has a label"):
        jaxem.e_step(model, start(model), Data(x, labels=np.where(np.arange(400) == 7, float(bad), -1)))


def test_a_prior_and_fixed_weights_give_the_constrained_maximum(x, q):
    alpha = np.array([5.0, 20.0, 50.0])
    model = Mixture(Gaussian(), 3, prior=jaxem.priors.Dirichlet(alpha), fixed={"weights": [np.nan, 0.25, np.nan]})
    params = jaxem.m_step(model, start(model), x, q)
    counts = (q.sum(0) + alpha - 1)[[0, 2]]
    assert_allclose(params.weights, np.insert(0.75 * counts / counts.sum(), 1, 0.25), rtol=1e-5)
    weights = np.asarray(params.weights, float)
    prior = -stats.dirichlet(alpha).logpdf(weights / weights.sum()) / 400
    assert_allclose(jaxem.free_energy_terms(model, params, x, q).prior, prior, rtol=1e-4)
    assert_allclose(jax.grad(jaxem.free_energy, 1)(model, params, x, q).mixing.logits, 0, atol=1e-6)
    assert jaxem.num_params(model, params) == 7


def test_fixed_components_leave_only_the_weights(x):
    model = Mixture(Gaussian(), 3, fixed={"components": NORMALS})
    result = jaxem.fit(model, x, init=model.params(weights=np.ones(3)))
    best = optimize.minimize(lambda logits: -np.log(densities(x) @ special.softmax(logits)).sum(), np.zeros(3))
    assert_allclose(result.params.weights, special.softmax(best.x), atol=2e-3)
    assert_allclose(result.params.components.covariance, NORMALS["covariance"], rtol=1e-6)
    assert jaxem.num_params(model, result.params) == 2


def test_a_background_takes_the_outliers(blobs, rng, key):
    x = np.vstack([blobs, rng.uniform(-60, 60, (60, 2))])
    model = Mixture(Gaussian(), 3, background=jaxem.Uniform(-60, 60))
    result = jaxem.fit(model, x, key=key)
    weights, components = result.params.weights, result.params.components
    assert_allclose(weights, np.array([200, 200, 200, 60]) / 660, atol=0.015)
    parts = [
        stats.multivariate_normal(m, c).pdf(x) for m, c in zip(components.mean, components.covariance, strict=True)
    ]
    assert_allclose(result.log_likelihood, np.log(weights[:3] @ np.array(parts) + weights[3] / 120**2).sum(), rtol=1e-5)
    draws, z = jaxem.sample(model, result.params, 5000, key=key)
    assert_allclose(draws[z == 3].std(0), 120 / 12**0.5, rtol=0.1)


def test_unlike_components_need_not_share_a_support(rng, key):
    x = np.concatenate([rng.exponential(10, 300), rng.normal(-1, 1, 100)])
    model = Mixture([jaxem.Exponential(), Gaussian()])
    result = jaxem.fit(model, x, key=key)
    weights, (decay, normal) = result.params.weights, result.params.components
    assert decay.rate.shape == (1,) and normal.covariance.shape == (1, 1)

    def total(weight, rate, mean, variance):
        return np.log(weight * stats.expon(0, 1 / rate).pdf(x) + (1 - weight) * stats.norm(mean, variance**0.5).pdf(x))

    best = optimize.minimize(lambda p: -total(*p).sum(), [0.75, 0.1, -1, 1], method="Nelder-Mead")
    assert_allclose(result.log_likelihood, -best.fun, atol=0.02)
    assert_allclose([weights[0], decay.rate[0], normal.mean[0], normal.variance[0]], best.x, rtol=0.02)
    assert jaxem.num_params(model, result.params) == 4
    rebuilt = model.params(**jaxem.values(model, result.params))
    assert_allclose(rebuilt.components[1].variance, normal.variance, rtol=1e-5)
    draws, z = jaxem.sample(model, rebuilt, 4000, key=key)
    assert_allclose([draws[z == 0].mean(), draws[z == 1].mean()], [1 / best.x[1], best.x[2]], rtol=0.15)


def test_a_group_gate_is_the_mean_of_q_in_each_group(x, q, rng):
    model, groups = Mixture(Gaussian(), 3, gate=jaxem.GroupGate(3)), rng.integers(0, 2, 400)
    params = model.params(gate={"weights": np.tile(WEIGHTS, (3, 1))}, components=NORMALS)
    params = jaxem.m_step(model, params, Data(x, gate=groups), q)
    assert_allclose(params.gate.weights, [q[groups == 0].mean(0), q[groups == 1].mean(0), WEIGHTS], rtol=1e-5)
    assert jaxem.num_params(model, params) == 12
    with pytest.raises(ValueError, match="Row 0 has a group"):
        jaxem.m_step(model, params, Data(x, gate=groups + 3), q)


def test_a_linear_gate_reaches_the_maximum_in_any_units(x, z, rng, key):
    inputs, model = rng.normal(z), Mixture(Gaussian(), 3, gate=jaxem.LinearGate())

    def loss(p):
        logits = np.r_[0, p[:2]] + np.r_[0, p[2:4]] * inputs[:, None]
        return -np.log((special.softmax(logits, 1) * stats.norm(p[4:7], np.exp(p[7:])).pdf(x[:, None])).sum(1)).sum()

    best = optimize.minimize(loss, [0, 0, 0, 0, 0, 3, 8, 0, 0, 0])
    blank = model.params(gate={"intercept": np.zeros(3), "coefficients": np.zeros((3, 1))}, components=NORMALS)
    for scale, shift in [(1e-4, 0), (1, 2000), (1, 0)]:
        result = jaxem.fit(model, Data(x, gate=scale * inputs + shift), init=blank)
        assert result.converged
        assert_allclose(result.log_likelihood, -best.fun, atol=0.03)
        assert_allclose(scale * result.params.gate.coefficients[:, 0], np.r_[0, best.x[2:4]], atol=0.06)
    z = jaxem.sample(model, result.params, 4000, key=key, given=np.ones(4000))[1]
    assert_allclose(np.bincount(z) / 4000, special.softmax(np.r_[0, best.x[:2] + best.x[2:4]]), atol=0.03)


def test_a_custom_gate_agrees_with_the_linear_one(x, q, rng):
    data = Data(x, gate=100 * rng.normal(3 * q[:, 0]))
    gate = jaxem.CustomGate(
        lambda t, row: t["a"] + t["b"] @ row, lambda key, u: {"a": jnp.zeros(3), "b": jnp.zeros((3, 1))}
    )
    energies = []
    for model, names in [
        (Mixture(Gaussian(), 3, gate=gate), "ab"),
        (Mixture(Gaussian(), 3, gate=jaxem.LinearGate()), ("intercept", "coefficients")),
    ]:
        params = model.params(gate=dict(zip(names, (np.zeros(3), np.zeros((3, 1))), strict=True)), components=NORMALS)
        energies.append(jaxem.free_energy(model, jaxem.m_step(model, params, data, q), data, q))
    assert_allclose(*energies, atol=2e-6)


def test_inactive_components_leave_the_smaller_model(x):
    options = {"prior": jaxem.priors.Dirichlet(3.0), "background": jaxem.Uniform(-10, 20)}
    small, padded = Mixture(Gaussian(), 2, **options), Mixture(Gaussian(), 3, num_active=2, **options)
    starts = (
        small.params(weights=[4, 4, 1], components={name: value[:2] for name, value in NORMALS.items()}),
        padded.params(weights=[4, 4, 4, 1], components=NORMALS),
    )
    first, second = (
        jaxem.fit(model, x, init=params, algorithm=jaxem.EM(), tol=0, max_steps=5, history=5)
        for model, params in zip((small, padded), starts, strict=True)
    )
    assert_allclose(first.history, second.history, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fixed": {"weights": [0.5, 0.6, np.nan]}}, "sum to 1"),
        ({"fixed": {"weights": [0.5, 0.5]}}, "shape"),
        ({"fixed": {"mean": 0}}, "weights"),
        ({"fixed": {"components": {"mean": NORMALS["mean"]}}}, "give fixed= to the family"),
        ({"fixed": {"weights": WEIGHTS}, "gate": jaxem.LinearGate()}, "cannot be fixed"),
        ({"prior": jaxem.priors.Dirichlet(2), "gate": jaxem.LinearGate()}, "no weights"),
        ({"prior": 2.0}, "Dirichlet"),
        ({"gate": jaxem.LinearGate}, "instance"),
        ({"background": Gaussian()}, "Uniform"),
    ],
)
def test_senseless_options_say_why(options, cause):
    with pytest.raises(ValueError, match=cause):
        Mixture(Gaussian(), 3, **options)


def test_gate_inputs_and_a_gate_come_together(x, key):
    with pytest.raises(ValueError, match="no gate"):
        jaxem.fit(Mixture(Gaussian(), 3), Data(x, gate=x), key=key)
    with pytest.raises(ValueError, match="no inputs"):
        jaxem.fit(Mixture(Gaussian(), 3, gate=jaxem.LinearGate()), x, key=key)


@pytest.mark.parametrize("function", [jaxem.m_step, jaxem.free_energy])
def test_a_bad_q_is_refused_unless_its_row_is_absent(function, x, q):
    model, weights = Mixture(Gaussian(), 3), np.arange(400.0)
    for bad in (np.nan, -0.1):
        q[0, 1] = bad
        with pytest.raises(ValueError, match="row 0"):
            function(model, start(model), Data(x, weights + 1), q)
        assert np.isfinite(jax.tree.leaves(function(model, start(model), Data(x, weights), q))[0]).all()
    assert np.isnan(jax.tree.leaves(jax.jit(function)(model, start(model), Data(x, weights + 1), q))[0]).all()
