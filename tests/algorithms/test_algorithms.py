"""The algorithms beside EM written out by hand, and beside each other."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import logsumexp, softmax

import jaxem
from jaxem.algorithms.blocks import deal
from jaxem.numerics.lbfgs import Secants

N, HISTORY = 1200, 300
MODEL = jaxem.Mixture(jaxem.Gaussian("diag"), 3)
WEIGHTS, MEANS, SCALES = np.full(3, 1 / 3), np.array([-1.0, 2.0, 8.0]), np.full(3, 1.5)
MONOTONE = [jaxem.QuasiNewton(), jaxem.Incremental(20), jaxem.Sparse(1)]
ALGORITHMS = [*MONOTONE, jaxem.Online(100), jaxem.Annealed(), jaxem.Stochastic()]


def name(algorithm):
    return type(algorithm).__name__


def start(unit=1.0, offset=0.0):
    values = {"mean": unit * MEANS[:, None] + offset, "covariance": (unit * SCALES[:, None, None]) ** 2}
    return MODEL.params(weights=WEIGHTS, components=values)


def fit(algorithm, x, weights=None, init=None, seed=0, **options):
    """One compilation for each algorithm."""
    data = jaxem.Data(x, np.ones(N) if weights is None else weights)
    init, key = start() if init is None else init, jax.random.key(seed)
    return jaxem.fit(MODEL, data, init=init, algorithm=algorithm, key=key, history=HISTORY, **options)


def logits(x, weights=WEIGHTS, means=MEANS, scales=SCALES):
    return np.log(weights) + stats.norm(means, scales).logpdf(x[:, None])


def m_step(x, q):
    count = q.sum(0)
    means = x @ q / count
    return count / count.sum(), means, np.sqrt(np.sum(q * (x[:, None] - means) ** 2, 0) / count)


def values(params):
    return params.weights, params.components.mean[:, 0], np.sqrt(params.components.variance[:, 0])


def maximum(x, weights):
    """The greatest log-likelihood near the truth, by SciPy."""

    def loss(theta):
        return -weights @ logsumexp(logits(x, softmax(theta[:3]), theta[3:6], np.exp(theta[6:])), 1)

    return -optimize.minimize(loss, np.r_[np.log([3, 2, 1]), 0, 2.5, 7, 0, 0, 0]).fun


@pytest.fixture(scope="module")
def x():
    """Sorted rows of three clusters, two of which overlap."""
    rng = np.random.default_rng(0)
    return np.sort(np.r_[rng.normal(0, 1, 600), rng.normal(2.5, 1, 400), rng.normal(7, 1, 200)])


@pytest.fixture(scope="module")
def best(x):
    return maximum(x, np.ones(N))


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=name)
class TestEachAlgorithm:
    def test_converges_to_the_maximum_on_sorted_rows(self, algorithm, x, best):
        result = fit(algorithm, x)
        assert result.converged
        assert_allclose(result.log_likelihood, best, atol=0.02)
        assert_allclose(result.log_likelihood, logsumexp(logits(x, *values(result.params)), 1).sum(), atol=0.005)

    def test_weights_count_and_absent_rows_do_not(self, algorithm, x, rng):
        weights = rng.integers(0, 4, N).astype(float)
        result = fit(algorithm, np.where(weights > 0, x, np.nan), weights)
        assert_allclose(result.log_likelihood, maximum(x, weights), atol=0.02)

    @pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0.0), (1e6, 0.0), (1.0, 1e3)])
    def test_units_do_not_matter(self, algorithm, unit, offset, x, best):
        result = fit(algorithm, unit * x + offset, init=start(unit, offset))
        assert_allclose(result.log_likelihood + N * np.log(unit), best, atol=0.05)

    def test_a_rare_distant_cluster_survives(self, algorithm, x):
        rare = np.r_[x[:995], np.linspace(29, 31, 5), x[:200]]
        result = fit(algorithm, rare, np.r_[np.ones(1000), np.zeros(200)])
        assert_allclose(result.params.components.mean[2], 30, atol=0.01)


@pytest.mark.parametrize("algorithm", [*MONOTONE, jaxem.Hard()], ids=name)
def test_the_energy_never_rises(algorithm, x):
    history = fit(algorithm, x, tol=0, max_steps=40).history[:40]
    assert np.diff(history).max() < 2e-6 and history[-1] < history[0] - 0.1


def test_passes_are_saved(x):
    plain = fit(jaxem.EM(), x).num_passes
    assert int(fit(jaxem.Incremental(20), x).num_passes) <= 0.6 * int(plain)
    assert 5 * fit(jaxem.QuasiNewton(), x).num_passes <= plain


def test_quasi_newton_steps_keep_fixed_weights_and_a_least_variance(x):
    model = jaxem.Mixture(jaxem.Gaussian("diag", min_variance=1.2), 3, fixed={"weights": [0.3, np.nan, np.nan]})

    def loss(theta):
        weights = np.r_[0.3, 0.7 * softmax([0, theta[0]])]
        return -logsumexp(logits(x, weights, theta[1:4], theta[4:] ** 0.5), 1).sum()

    best = optimize.minimize(loss, [0, 0, 2.5, 7, 2, 2, 2], bounds=[(None, None)] * 4 + [(1.2, None)] * 3)
    for steps in range(4, 24):
        with warnings.catch_warnings(action="ignore", category=jaxem.FitWarning):
            result = jaxem.fit(model, x, init=start(), algorithm=jaxem.QuasiNewton(), tol=0, max_steps=steps)
        assert_allclose(result.params.weights[0], 0.3, rtol=2e-6)
        assert result.params.components.variance.min() > 1.2 - 1e-6
    assert_allclose(result.log_likelihood, -best.fun, atol=0.02)


@pytest.mark.parametrize("algorithm", [jaxem.QuasiNewton(), jaxem.Gradient(optax.adam(0.05), 3)], ids=name)
def test_probabilities_of_zero_are_reached(algorithm):
    """With every row labelled, the maximum is each class's own frequencies."""
    codes, labels = np.repeat([0, 1, 1, 2], [30, 70, 40, 60]), np.repeat([0, 1], 100)
    model = jaxem.Mixture(jaxem.Categorical(3), 2)
    init = model.params(weights=[0.5, 0.5], components={"probs": np.full((2, 1, 3), 1 / 3)})
    result = jaxem.fit(model, jaxem.Data(codes, labels=labels), init=init, algorithm=algorithm, max_steps=300)
    assert result.converged
    assert_allclose(result.params.components.probs[:, 0], [[0.3, 0.7, 0], [0, 0.4, 0.6]], atol=1e-3)


def test_a_sweep_is_neal_and_hintons(x):
    """The first step only fills the statistics. The second refreshes them block by block."""
    rows = jaxem.prepare(MODEL, x)
    blocks = np.asarray(jax.jit(lambda rows: deal(MODEL, rows, 20).tiles)(rows).x).reshape(20, -1)[:, : N // 20]
    assert_allclose(np.sort(blocks.ravel()), x, atol=1e-6)
    q = [softmax(logits(block), 1) for block in blocks]
    for b, block in enumerate(blocks):
        q[b] = softmax(logits(block, *m_step(blocks.ravel(), np.vstack(q))), 1)
    result = fit(jaxem.Incremental(20), x, tol=0, max_steps=2)
    assert_allclose(values(result.params), m_step(blocks.ravel(), np.vstack(q)), atol=1e-4)


def test_batches_follow_the_stepwise_recursion(x, rng):
    online = jaxem.Online(300, optax.constant_schedule(0.5))
    batches = np.split(rng.permutation(x), 4)
    window = online.open(MODEL, start(), jaxem.prepare(MODEL, batches[0]))
    for batch in batches:
        window, _ = online.absorb(MODEL, window, jaxem.prepare(MODEL, batch), N)
    q = softmax(logits(np.concatenate(batches[:2])), 1)  # at a rate of 1/2, two batches come before an M-step
    for seen in (2, 3):
        q = np.vstack([q / 2, softmax(logits(batches[seen], *m_step(np.concatenate(batches[:seen]), q)), 1)])
    assert_allclose(values(window.update.params), m_step(np.concatenate(batches), q), atol=1e-4)


def test_an_epoch_beats_a_step_of_em(x):
    online, plain = (fit(a, x, tol=0, max_steps=1).log_likelihood for a in (jaxem.Online(100), jaxem.EM()))
    assert online > plain


def test_hard_em_ends_at_a_stable_partition(x):
    result = fit(jaxem.Hard(), x)
    joint = logits(x, *values(result.params))
    assert result.converged
    assert_allclose(values(result.params), m_step(x, np.eye(3)[joint.argmax(1)]), atol=1e-4)
    assert_allclose(result.log_likelihood, logsumexp(joint, 1).sum(), atol=0.005)
    assert_allclose(result.history[result.num_steps - 1], -joint.max(1).mean(), atol=1e-5)


def test_an_annealed_step_uses_the_tempered_posterior(x):
    result = fit(jaxem.Annealed(beta=0.25), x, tol=0, max_steps=1)
    assert_allclose(values(result.params), m_step(x, softmax(0.25 * logits(x), 1)), atol=1e-4)


@pytest.mark.parametrize("weight", [1.0, 9.0])
def test_draws_have_the_mean_and_variance_of_the_posterior(weight, x):
    runs = [fit(jaxem.Stochastic(), x, np.full(N, weight), seed=seed, tol=0, max_steps=1) for seed in range(200)]
    counts, q = np.array([N * run.params.weights for run in runs]), softmax(logits(x), 1)
    spread = np.sqrt(np.sum(q * (1 - q), 0) / weight)
    assert np.all(np.abs(counts.mean(0) - q.sum(0)) < 4 * spread / np.sqrt(200))
    assert_allclose(counts.std(0), spread, rtol=0.2)


def test_secants_give_the_bfgs_step(rng):
    """For a quadratic, and with more steps than slots."""
    root = rng.normal(size=(6, 6))
    hessian, steps, gradient = root @ root.T / 40 + 0.1 * np.eye(6), rng.normal(size=(5, 6)), rng.normal(size=6)
    secants = Secants.none(3, jnp.zeros(6))
    for s in steps:
        secants = jax.jit(Secants.add)(secants, s, -hessian @ s, hessian @ s, s @ hessian @ s)
    inverse = float(secants.stretch) * np.eye(6)
    for s in steps[-3:]:
        left = np.eye(6) - np.outer(s, hessian @ s) / (s @ hessian @ s)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ hessian @ s)
    assert_allclose(jax.jit(Secants.direction)(secants, -gradient, gradient), -inverse @ gradient, atol=1e-3)


def test_sparse_passes_serve_labels_a_gate_and_a_background(rng):
    centres = 3.0 * np.arange(12)
    z = rng.integers(12, size=N)
    x = np.r_[centres[z[50:]] + rng.normal(size=N - 50), rng.uniform(-20, 60, 50)]
    data = jaxem.Data(x, labels=np.r_[z[50:150], np.full(N - 100, -1)], gate=rng.integers(2, size=N))
    model = jaxem.Mixture(jaxem.Gaussian("tied"), 12, gate=jaxem.GroupGate(2), background=jaxem.Uniform(-20, 60))
    components = {"mean": centres[:, None] + 0.5, "covariance": [[2.0]]}
    init = model.params(gate={"weights": np.ones((2, 13))}, components=components)
    sparse, plain = (jaxem.fit(model, data, init=init, algorithm=a) for a in (jaxem.Sparse(2), jaxem.EM()))
    assert_allclose(sparse.log_likelihood, plain.log_likelihood, atol=0.02)
    assert 2 * sparse.num_steps < plain.num_steps


def test_a_familys_own_hidden_variables_keep_up_with_the_anchor(rng):
    x = np.r_[rng.standard_t(3, 400), 5 + rng.standard_t(3, 200)]
    model = jaxem.Mixture(jaxem.StudentT(fixed={"df": 3.0}), 2)
    init = model.params(weights=[0.5, 0.5], components={"mean": [[-2.0], [3.0]], "scale": [[9.0]], "df": [3.0, 3.0]})

    def loss(theta):
        densities = stats.t(3, theta[2:4], np.exp(theta[4:])).pdf(x[:, None])
        return -np.log(densities @ softmax(theta[:2])).sum()

    result = jaxem.fit(model, x, init=init, algorithm=jaxem.Incremental(5))
    assert_allclose(result.log_likelihood, -optimize.minimize(loss, [0, 0, 0, 5, 0, 0]).fun, atol=0.02)


def test_a_users_own_loop_takes_the_steps_of_fit(x):
    algorithm, rows = jaxem.Online(100), jaxem.prepare(MODEL, x)
    state = algorithm.init(MODEL, start(), rows)
    for _ in range(3):
        state = algorithm.step(MODEL, state, rows)
    assert_allclose(values(state.params), values(fit(algorithm, x, tol=0, max_steps=3).params), atol=1e-4)


@pytest.mark.parametrize("algorithm", [jaxem.QuasiNewton(), jaxem.Sparse(1)], ids=name)
def test_vmap_gives_each_lane_its_own_fit(algorithm, x, best):
    def run(x):
        return jaxem.fit(MODEL, x[::6], init=start(), algorithm=algorithm).log_likelihood

    lanes = np.stack([np.roll(x, shift) for shift in range(8)])
    assert_allclose(jax.vmap(run)(lanes)[:2], [maximum(lane[::6], np.ones(N // 6)) for lane in lanes[:2]], atol=0.03)


def test_the_default_search_runs_an_algorithm_that_draws(x, best, key):
    result = jaxem.fit(MODEL, x, key=key, algorithm=jaxem.Stochastic(10))
    assert result.converged and result.log_likelihood > best - 0.02


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxem.Incremental(0), "num_blocks"),
        (lambda: jaxem.Online(2.5), "batch_size"),
        (lambda: jaxem.Online(10, 0.1), "schedule"),
        (lambda: jaxem.Online(10, optax.constant_schedule(2.0)), "between 0 and 1"),
        (lambda: jaxem.Sparse(-1), "top"),
        (lambda: jaxem.Annealed(beta=0), "beta"),
        (lambda: jaxem.Stochastic(steps=0), "steps"),
        (lambda: jaxem.QuasiNewton(0), "memory"),
        (lambda: jaxem.fit(MODEL, np.arange(9.0), init=start(), algorithm=jaxem.Stochastic()), "key"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("algorithm", [jaxem.Incremental(2), jaxem.Online(4), jaxem.Sparse(1)], ids=name)
def test_an_iterative_m_step_is_refused(algorithm):
    model = jaxem.Mixture(jaxem.PoissonRegression(), 2)
    init = model.params(weights=[0.5, 0.5], components={"intercept": [0.0, 1.0], "coefficients": [[0.0], [1.0]]})
    with pytest.raises(ValueError, match="iterative"):
        jaxem.fit(model, (np.ones((9, 1)), np.arange(9)), init=init, algorithm=algorithm)


@pytest.mark.parametrize("algorithm", [jaxem.Hard(), jaxem.Annealed(), jaxem.Stochastic(), jaxem.Sparse(1)], ids=name)
def test_a_model_without_a_component_for_each_row_is_refused(algorithm, key):
    model = jaxem.HMM(jaxem.Poisson(), 2)
    init = model.params(initial=[0.5, 0.5], transition=np.full((2, 2), 0.5), components={"rate": [[1.0], [3.0]]})
    with pytest.raises(ValueError, match="row by row"):
        jaxem.fit(model, np.arange(9), init=init, algorithm=algorithm, key=key)


class Shrunk(jaxem.Algorithm):
    """A user's algorithm that does not end at EM's maximum: it shrinks each M-step by a matrix."""

    matrix: jax.Array

    monotone = False

    def step(self, model, state, rows):
        update = model.update(state.params, rows)
        return state.after(update.replace(params=self.matrix @ update.params))

    def fixed_point(self, model, params, rows):
        return self.matrix @ model.update(params, rows).params


class Loose(Shrunk):
    """The same, which only says that its maximum is not EM's."""

    tight = False
    fixed_point = jaxem.Algorithm.fixed_point


HALFWAY = jaxem.CustomModel(lambda p, x: p, lambda p, x, q: (q + x) / 2, lambda p, x: -((p - x) ** 2).sum())


@pytest.mark.parametrize("algorithm", [Shrunk, Loose])
def test_a_users_algorithm_states_its_own_fixed_point(algorithm):
    matrix = np.float32([[0.8, 0.1], [0.0, 0.5]])

    def fitted(x):
        return jaxem.fit(HALFWAY, x, init=np.zeros(2), algorithm=algorithm(matrix), stop="params").params

    assert_allclose(jax.jacfwd(fitted)(np.float32([1, 2])), np.linalg.solve(2 * np.eye(2) - matrix, matrix), atol=1e-4)


def test_an_algorithm_that_oscillates_has_not_converged():
    class Circling(jaxem.Algorithm):
        monotone = False

        def step(self, model, state, rows):
            turn = np.float32([[np.cos(0.7), np.sin(0.7)], [-np.sin(0.7), np.cos(0.7)]])
            return state.after(model.update(state.params, rows).replace(params=turn @ state.params))

    model = jaxem.CustomModel(lambda p, x: p, lambda p, x, q: (q + x) / 2, lambda p, x: -jnp.sum((p - x) ** 2))
    with pytest.warns(jaxem.FitWarning):
        result = jaxem.fit(model, np.ones(2), init=np.float32([3, 0]), algorithm=Circling(), max_steps=200)
    assert result.status == jaxem.Status.MAX_STEPS


def test_a_users_step_keeps_full_precision_in_their_own_loop():
    algorithm, rows = Shrunk(np.eye(2, dtype="float32")), jaxem.prepare(HALFWAY, np.ones(2))
    step = jax.jit(lambda state: algorithm.step(HALFWAY, state, rows))
    text = step.lower(algorithm.init(HALFWAY, np.zeros(2), rows)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
