"""Optimizers as optax means them, minibatches, modules as parameters, and priors on a user's own densities."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem
from jaxem import CustomFamily, CustomGate, Data, Mixture


def normal(theta, row):
    return norm.logpdf(row, theta["mean"], jnp.exp(theta["log_scale"])).sum()


def on_a_row(key, x):
    return {"mean": jax.random.choice(key, x), "log_scale": jnp.log(x.std(0))}


NORMALS = Mixture(CustomFamily(normal, on_a_row), 2)


def normals(model=NORMALS, unit=1.0):
    values = {"mean": unit * np.array([[-1.0], [3.0]]), "log_scale": np.full((2, 1), np.log(2 * unit))}
    return model.params(weights=[1, 1], components=values)


def log_likelihood(p, x):
    return np.log(stats.norm.pdf(x[:, None], p[:2], np.exp(p[2:4])) @ special.softmax([0, p[4]])).sum()


@pytest.fixture
def x(rng):
    return np.r_[rng.normal(0, 1, 300), rng.normal(4, 1.5, 100)]


@pytest.fixture
def best(x):
    return -optimize.minimize(lambda p: -log_likelihood(p, x), [0, 4, 0, 0, 0]).fun


OPTIMIZERS = {
    "schedule_free": optax.contrib.schedule_free_adamw(0.05),
    "adafactor": optax.adafactor(0.02),
    "dog": optax.contrib.dog(),
    "MultiSteps": optax.MultiSteps(optax.adam(0.05), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_that_read_their_position_reach_the_maximum_in_any_units(name, x, best):
    for unit in 1e-3, 1e3:
        algorithm = jaxem.Gradient(OPTIMIZERS[name])
        result = jaxem.fit(NORMALS, unit * x, init=normals(unit=unit), algorithm=algorithm, tol=0, max_steps=600)
        assert_allclose(result.log_likelihood + 400 * np.log(unit), best, atol=0.1)


def test_positions_in_an_optimizers_state_carry_over_between_partial_m_steps(x, best):
    model, optimizer = Mixture(jaxem.Gaussian(), 2), OPTIMIZERS["schedule_free"]
    params = model.params(weights=[1, 1], components={"mean": [[-100.0], [300.0]], "covariance": [[4e4]]})
    state = optimizer.init(params)
    for _ in range(300):
        params, state = jaxem.partial_m_step(
            model, params, 100 * x, jaxem.e_step(model, params, 100 * x), optimizer, state
        )
    assert_allclose(jaxem.log_prob(model, params, 100 * x).sum() + 400 * np.log(100), best, atol=0.1)


def test_lbfgs_keeps_its_memory_from_step_to_step(x, best):
    result = jaxem.fit(NORMALS, 1e3 * x, init=normals(unit=1e3), algorithm=jaxem.Gradient(optax.lbfgs()))
    assert result.converged and result.num_steps < 30
    assert_allclose(result.log_likelihood + 400 * np.log(1e3), best, atol=0.01)


def test_the_default_fit_takes_few_passes_and_counts_a_prior(x, best):
    result = jaxem.fit(NORMALS, x, init=normals())
    assert result.converged and result.num_passes < 30
    assert_allclose(result.log_likelihood, best, atol=0.01)

    model = Mixture(CustomFamily(normal, on_a_row, prior=lambda theta: norm.logpdf(theta["mean"], 2, 0.1).sum()), 2)
    mode = optimize.minimize(
        lambda p: -log_likelihood(p, x) - stats.norm.logpdf(p[:2], 2, 0.1).sum(), [0, 2, 0, 1, 0]
    ).x
    result = jaxem.fit(model, x, init=normals(model))
    assert_allclose(np.sort(result.params.components["mean"][:, 0]), np.sort(mode[:2]), atol=5e-3)


def test_a_prior_on_a_gate_is_ridge_regression(rng):
    u = rng.normal(size=100)
    z = (rng.random(100) < special.expit(2 * u)).astype(int)
    gate = CustomGate(lambda t, row: t * row * jnp.arange(2.0), lambda key, u: 0.0, prior=lambda t: -5 * t**2)
    model, data = Mixture(jaxem.Poisson(), 2, gate=gate), Data(np.ones(100), labels=z, gate=u)
    result = jaxem.fit(model, data, init=model.params(gate=0.0, components={"rate": np.ones((2, 1))}))
    mode = optimize.minimize_scalar(lambda t: 5 * t**2 - special.log_expit((2 * z - 1) * t * u).sum()).x
    assert_allclose(result.params.gate, mode, atol=5e-3)


def test_a_feature_of_one_row_is_fitted_though_the_scores_are_sampled(rng):
    marked, x = np.arange(2048) == 1001, rng.normal(size=2048)
    family = CustomFamily(lambda t, row: norm.logpdf(row[1], t[0] + t[1] * row[0]), lambda key, x: jnp.zeros(2))
    model, data = Mixture(family, 1), (1.0 * marked, x + 7 * marked)
    result = jaxem.fit(model, data, init=model.params(weights=[1], components=np.zeros((1, 2))))
    assert_allclose(result.params.components[0], [x[~marked].mean(), 7 + x[1001] - x[~marked].mean()], atol=0.05)


# Networks.


def expert(net, row):
    mean, log_scale = net(row[0])
    return norm.logpdf(row[1], mean, jnp.exp(log_scale))


@pytest.fixture
def curves(rng):
    u = rng.uniform(-2, 2, (256, 1))
    return Data((u, np.where(u[:, 0] < 0, np.sin(2 * u[:, 0]), 3) + rng.normal(0, 0.2, 256)), gate=u)


@pytest.fixture(scope="module")
def experts():
    eqx = pytest.importorskip("equinox")

    def new(key, x):
        return eqx.nn.MLP(1, 2, 12, 1, lambda h: jnp.tanh(h), key=key)

    return Mixture(CustomFamily(expert, new), 2, gate=CustomGate(lambda net, row: net(row), new))


def blank(model, data):
    return jax.jit(lambda: model.blank(jaxem.prepare(model, data), jax.random.key(0)))()


def test_one_batch_of_all_rows_is_plain_optax_with_its_weight_decay(experts, curves):
    optimizer, start = optax.adamw(0.02, weight_decay=0.5), blank(experts, curves)

    @jax.jit
    @jax.numpy_dtype_promotion("standard")  # optax needs it
    def step(params, state):
        gradient = jax.grad(lambda params: -jaxem.log_prob(experts, params, curves).mean())(params)
        update, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, update), state

    plain, state = start, optimizer.init(start)
    for _ in range(10):
        plain, state = step(plain, state)
    algorithm = jaxem.Gradient(optimizer, batch_size=256)
    ours = jaxem.fit(experts, curves, init=start, algorithm=algorithm, tol=0, max_steps=10).params
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), ours, plain)


def test_minibatches_take_many_steps_an_epoch_and_end_on_a_plateau(x, best):
    algorithm = jaxem.Gradient(optax.adam(optax.cosine_decay_schedule(0.1, 400)), batch_size=32)
    result = jaxem.fit(NORMALS, x, init=normals(), algorithm=algorithm)
    assert result.converged and result.num_steps < 100
    assert_allclose(result.log_likelihood, best, atol=0.1)


def test_weight_decay_leaves_the_maximum(rng):
    """Plain gradient steps with decay rest at mean / (1 + decay), the mode under a normal prior."""
    x = rng.normal(3, 1, (100, 40))
    model = Mixture(CustomFamily(lambda theta, row: norm.logpdf(row, theta).sum(), lambda key, x: x[0]), 1)
    algorithm = jaxem.Gradient(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.3)))
    result = jaxem.fit(model, x, init=model.params(weights=[1], components=x.mean(0)[None]), algorithm=algorithm)
    assert result.converged
    assert_allclose(result.params.components[0], x.mean(0) / 1.5, atol=1e-3)


def test_equinox_modules_are_fitted_called_and_saved(experts, curves, tmp_path):
    params = jaxem.fit(experts, curves, init=blank(experts, curves), tol=0, max_steps=15).params
    assert jaxem.log_prob(experts, params, curves).mean() > 0
    left = int(jnp.argmax(params.gate(jnp.array([-1.0]))))
    net = jax.tree.map(lambda leaf: leaf[left], params.components)
    assert_allclose(net(jnp.array([-1.0]))[0], np.sin(-2), atol=0.15)
    jaxem.save(tmp_path / "fit", experts, params)
    for like in None, params:
        jax.tree.map(assert_allclose, jaxem.load(tmp_path / "fit", experts, like=like)[1], params)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_flax_parameters_are_fitted_and_saved(api, rng, tmp_path):
    nn = pytest.importorskip(f"flax.{api}")
    if api == "linen":
        layer = nn.Dense(2)
        family = CustomFamily(
            lambda t, row: expert(lambda u: layer.apply(t, u), row), lambda key, x: layer.init(key, x[0][0])
        )
    else:
        family = CustomFamily(expert, lambda key, x: nn.Linear(1, 2, rngs=nn.Rngs(key)))
    u, model = rng.normal(size=(200, 1)), Mixture(family, 1)
    data = u, rng.normal(1 + 2 * u[:, 0], np.exp(0.3 * u[:, 0]))
    result = jaxem.fit(model, data, init=blank(model, data))
    best = optimize.minimize(
        lambda p: -stats.norm.logpdf(data[1], p[0] + p[1] * u[:, 0], np.exp(p[2] + p[3] * u[:, 0])).sum(), np.zeros(4)
    )
    assert_allclose(result.log_likelihood, -best.fun, atol=0.01)
    jaxem.save(tmp_path / "fit", model, result.params)
    jax.tree.map(assert_allclose, jaxem.load(tmp_path / "fit", model)[1], result.params)


def branching(theta, row):
    return normal(theta, row) if row[0] > 0 else 0.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_prob": lambda theta, row: jnp.ones(2)}, r"log_prob must return a scalar, not shape \(2,\)"),
        ({"log_prob": lambda theta, row: None}, "log_prob must return a scalar, not a NoneType"),
        ({"log_prob": branching}, "log_prob cannot be traced"),
        ({"init": lambda key, x: {"mean": np.median(x)}}, "init cannot be traced"),
        ({"init": lambda key, x: {"mean": object()}}, "init returns must be a pytree of floats"),
        ({"prior": lambda theta: jnp.ones(3)}, "prior must return a scalar"),
        ({"prior": jaxem.priors.Gamma(1, 1)}, "prior must be a function"),
    ],
)
def test_a_faulty_function_is_named(options, message, x, key):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(Mixture(CustomFamily(**{"log_prob": normal, "init": on_a_row} | options), 2), x, key=key, restarts=1)


def test_faulty_logits_are_named(x, key):
    model = Mixture(jaxem.Gaussian(), 2, gate=CustomGate(lambda theta, row: theta * row, lambda key, u: jnp.zeros(3)))
    with pytest.raises(ValueError, match=r"logits must return shape \(2,\)"):
        jaxem.fit(model, Data(x, gate=x), key=key, restarts=1)


LINES = Mixture(jaxem.PoissonRegression(fixed={"intercept": [0.5, np.nan]}), 2, gate=jaxem.LinearGate())
GATE = CustomGate(lambda theta, row: theta @ row, lambda key, u: jnp.zeros((2, 2)), prior=lambda t: -jnp.sum(t**2))
OWN = Mixture(CustomFamily(normal, on_a_row, prior=lambda theta: -(theta["mean"][0] ** 2)), 2, gate=GATE)


@pytest.mark.parametrize("algorithm", [None, jaxem.Gradient(optax.sgd(0.1), 2)], ids=["default", "optax"])
@pytest.mark.parametrize("model", [LINES, OWN], ids=["lines", "own"])
def test_batches_of_fits_trace_under_strict_promotion(model, algorithm):
    def fit(u):
        data = Data((u, u[:, 0]) if model is LINES else u, gate=u)
        return jaxem.fit(model, data, init=start, algorithm=algorithm).log_likelihood

    u = np.ones((400, 2), np.float32)
    start = blank(model, Data((u, u[:, 0]) if model is LINES else u, gate=u))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.vmap(fit), np.stack([u, u])).shape == (2,)
