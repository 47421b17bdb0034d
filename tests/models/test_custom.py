"""Users' own latent-variable models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxem
from jaxem import CustomModel, Data
from jaxem.numerics.row_totals import weighted_total

# A meta-analysis: x = u + e, where u ~ N(mean, variance) is hidden and each row's error is known.

RNG = np.random.default_rng(0)
ERROR = RNG.uniform(0.3, 2, 1500)
X = RNG.normal(1, np.hypot(0.8, ERROR))
START = {"mean": 0.0, "variance": 2.0}


def expect(params, row):
    x, error = row
    total = params["variance"] + error**2
    u = params["mean"] + params["variance"] / total * (x - params["mean"])
    return norm.logpdf(x, params["mean"], jnp.sqrt(total)), (u, u**2 + params["variance"] * error**2 / total)


def maximize(params, means):
    return {"mean": means[0], "variance": means[1] - means[0] ** 2}


PER_ROW = CustomModel.per_row(expect, maximize, lambda key, x: {"mean": x[0].mean(), "variance": x[0].var()})


def exact(weights=1.0):
    """The maximum, the log-likelihood there and the observed standard errors, by SciPy."""
    best = optimize.minimize(
        lambda p: -np.sum(weights * stats.norm.logpdf(X, p[0], np.sqrt(p[1] + ERROR**2))),
        [1.0, 0.6],
        method="Nelder-Mead",
        tol=1e-9,
    )
    total, residual = best.x[1] + ERROR**2, X - best.x[0]
    terms = [[1 / total, residual / total**2], [residual / total**2, residual**2 / total**3 - 0.5 / total**2]]
    errors = np.diag(np.linalg.inv(np.sum(weights * np.array(terms), -1))) ** 0.5
    return dict(zip(START, best.x, strict=True)), -best.fun, errors


BEST, TOTAL, ERRORS = exact()


def flat(params):
    return np.array([params["mean"], params["variance"]])


@pytest.mark.parametrize("algorithm", [None, jaxem.Online(100), jaxem.Incremental(5)], ids=repr)
def test_weighted_rows_reach_the_maximum(algorithm, rng):
    weights = rng.integers(0, 4, len(X)) * 1.0
    best, total, _ = exact(weights)
    data = Data((np.where(weights > 0, X, np.nan), ERROR), weights)
    result = jaxem.fit(PER_ROW, data, init=START, algorithm=algorithm)
    assert result.converged
    assert_allclose(result.log_likelihood, total, atol=0.02)
    assert_allclose(flat(result.params), flat(best), atol=5e-3)


def test_the_steps_of_a_model_of_one_row(rng, key):
    data = Data((X, ERROR), weights := rng.integers(0, 4, len(X)) * 1.0)
    assert_allclose(jaxem.log_prob(PER_ROW, START, data), stats.norm.logpdf(X, 0, np.sqrt(2 + ERROR**2)), rtol=1e-5)
    q, share = jaxem.e_step(PER_ROW, START, data), 2 / (2 + ERROR**2)
    assert_allclose(q[0], share * X, atol=1e-6)
    mean = np.average(share * X, weights=weights)
    expected = [mean, np.average((share * X - mean) ** 2 + share * ERROR**2, weights=weights)]
    assert_allclose(flat(jaxem.m_step(PER_ROW, START, data, q)), expected, rtol=1e-5)
    assert_allclose(flat(jaxem.maximize(PER_ROW, START, jaxem.statistics(PER_ROW, START, data))), expected, rtol=1e-5)
    first = jaxem.init(PER_ROW, Data((X, ERROR), 1.0 * (X > 1)), key=key)
    assert_allclose(first["mean"], X[X > 1].mean(), rtol=0.01)


def test_criteria_errors_and_the_bootstrap(key):
    data = X, ERROR
    assert_allclose(jaxem.bic(PER_ROW, BEST, data), 2 * np.log(len(X)) - 2 * TOTAL, rtol=1e-6)
    assert_allclose(jaxem.aic(CustomModel.per_row(expect, maximize, num_params=5), BEST, data), 10 - 2 * TOTAL, 1e-6)
    assert_allclose(flat(jaxem.standard_errors(PER_ROW, BEST, data)), ERRORS, rtol=2e-3)
    assert_allclose(flat(jaxem.bootstrap(PER_ROW, BEST, data, 200, key=key)).std(1), ERRORS, rtol=0.15)


@pytest.mark.parametrize("method", ["observed", "sandwich"])
def test_errors_keep_to_the_constraints_of_the_m_step(method, rng):
    """Probabilities that sum to 1, one of them 0; a symmetric matrix; a constant; and what no row tells of."""

    def expect(params, row):
        code, x = row
        log_density = jax.scipy.stats.multivariate_normal.logpdf(x, params["zero"], params["covariance"])
        statistics = jax.nn.one_hot(code, 4), jnp.outer(x, x), params["unused"]
        return jnp.log(params["probs"][code]) + log_density, statistics

    def maximize(params, means):
        return params | dict(zip(("probs", "covariance", "unused"), means, strict=True))

    code, x = rng.choice(3, 4000, p=[0.2, 0.3, 0.5]), rng.normal(size=(4000, 2)) @ [[1e-4, 500], [0, 1000]]
    probs, covariance = np.bincount(code, minlength=4) / 4000, x.T @ x / 4000
    params = {"probs": probs, "covariance": covariance, "zero": np.zeros(2), "unused": 0.3}
    errors = jaxem.standard_errors(CustomModel.per_row(expect, maximize), params, (code, x), method=method)
    assert_allclose(errors["probs"], np.where(probs > 0, np.sqrt(probs * (1 - probs) / 4000), np.nan), rtol=1e-3)
    wishart = np.sqrt((covariance**2 + np.outer(*[np.diag(covariance)] * 2)) / 4000)
    assert_allclose(
        errors["covariance"], wishart if method == "observed" else (x * x.T[..., None]).std(1) / 4000**0.5, 2e-3
    )
    assert np.all(errors["zero"] == 0) and np.isnan(errors["unused"])


def test_errors_follow_a_curved_constraint(rng):
    angle = rng.vonmises(1, 4, 2000)
    x = np.c_[np.cos(angle), np.sin(angle)]
    model = CustomModel.per_row(lambda unit, row: (4 * unit @ row, row), lambda _, mean: mean / jnp.linalg.norm(mean))
    length = np.linalg.norm(x.mean(0))
    unit = x.mean(0) / length
    assert_allclose(jaxem.standard_errors(model, unit, x), unit[::-1] / np.sqrt(4 * 2000 * length), rtol=1e-4)


def test_a_model_of_one_row_streams(key, tmp_path):
    batches = [Data(pair) for pair in zip(np.split(X, [1, 700]), np.split(ERROR, [1, 700]), strict=True)]
    assert_allclose(jaxem.fit_stream(PER_ROW, batches, key=key, restarts=1).log_likelihood, TOTAL, atol=0.02)
    for _ in range(2):  # the second goes on from the file
        result = jaxem.fit_stream(PER_ROW, batches, key=key, algorithm=jaxem.Online(50), checkpoint=tmp_path / "fit")
        assert_allclose(result.log_likelihood, TOTAL, atol=0.05)
    once = jaxem.fit_stream(PER_ROW, iter(batches * 10), init=START, algorithm=jaxem.Online(50))
    assert_allclose(flat(once.params), flat(BEST), atol=0.1)


def test_derivatives_and_vmap_under_strict_promotion():
    def mean(x):
        return jaxem.fit(PER_ROW, (x, ERROR.astype("float32")), init=START).params["mean"]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(mean)))(np.float32([X, X + 3]))
        errors = jaxem.standard_errors(PER_ROW, BEST, (X, ERROR))
    assert_allclose(values, BEST["mean"] + np.array([0, 3]), atol=2e-3)
    assert_allclose(slopes.sum(1), 1, rtol=1e-2)
    assert_allclose(flat(errors), ERRORS, rtol=2e-3)


TABLE = jnp.arange(1.0, 16).reshape(3, 5)
STATISTICS = {
    "outer": lambda a, b, index: (TABLE * jnp.outer(a, b)).T / 2 + 1,
    "einsum": lambda a, b, index: jnp.einsum("i,j->ji", a, b) + (jnp.outer(b, b) @ jnp.outer(b, a)),
    "scatter": lambda a, b, index: jnp.zeros((5, 3)).at[index].add(b[:4, None] * a),
    "scatter into columns": lambda a, b, index: TABLE.at[:, index].add(1.0) * TABLE,
    "one entry": lambda a, b, index: b.at[index[0]].add(a[0]),
    "others": lambda a, b, index: {"same": a, "count": index // 2, "flag": a > 0, "constant": 2.0, "ratio": 1 / b},
}


@pytest.mark.parametrize("name", STATISTICS)
def test_totals_equal_the_sum_over_rows(name, rng):
    rows = *(np.float32(rng.normal(size=(7, size))) for size in (3, 5)), rng.integers(5, size=(7, 4))
    weights = np.float32(rng.random(7))
    each = jax.jit(jax.vmap(STATISTICS[name]))(*rows)
    total = jax.jit(lambda rows: weighted_total(lambda row: STATISTICS[name](*row), rows, weights))
    expected = jax.tree.map(lambda leaf: np.tensordot(weights, leaf, 1), each)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), total([leaf.T for leaf in rows]), expected)


@pytest.mark.parametrize("name", ["outer", "scatter"])
def test_large_statistics_are_not_built_for_each_row(name):
    def function(row):
        return jnp.outer(row, row) * 2 if name == "outer" else jnp.zeros((200, 200)).at[row[:3].astype(int)].add(row)

    total = jax.jit(lambda rows, weights: weighted_total(function, rows, weights))
    memory = total.lower(jnp.ones((200, 512)), jnp.ones(512)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 512 * 200 * 200 / 20


class Mean(jaxem.Model):
    """The same model with a known variance, which is a field."""

    variance: float

    def statistics(self, params, rows, about=None):
        def visit(tile):
            log_prob, (u, _) = expect({"mean": params, "variance": self.variance}, tile.x)
            return log_prob @ tile.weights, u @ tile.weights

        return jaxem.Statistics.of(rows, *rows.sum(visit))

    def maximize(self, about, stats):
        return jaxem.Update.of(stats.means, stats)

    def log_prob(self, params, rows):
        return rows.map(lambda tile: expect({"mean": params, "variance": self.variance}, tile.x)[0])


def test_three_methods_make_a_model():
    model, precision = Mean(0.5), 1 / (0.5 + ERROR**2)
    result = jaxem.fit_stream(model, Data((X, ERROR)), init=0.0)
    assert_allclose(result.params, np.average(X, weights=precision), atol=2e-3)
    assert_allclose(jaxem.standard_errors(model, result.params, (X, ERROR)), precision.sum() ** -0.5, rtol=1e-3)


# The same model from whole steps. q is each u's mean and variance.


def e_step(params, x):
    first, second = expect(params, x)[1]
    return first, second - first**2


def m_step(params, x, q):
    return {"mean": q[0].mean(), "variance": q[0].var() + q[1].mean()}


def free_energy(params, x, q):
    def expected(centre, variance):
        return norm.logpdf(q[0], centre, jnp.sqrt(variance)) - q[1] / variance / 2

    entropy = 0.5 * jnp.log(2 * jnp.pi * jnp.e * q[1])
    return -jnp.sum(expected(params["mean"], params["variance"]) + expected(x[0], x[1] ** 2) + entropy)


def test_a_free_energy_stands_in_for_the_likelihood():
    def iterated(params, x):
        """An E-step that reverse mode cannot follow."""
        return jax.lax.while_loop(lambda q: q[1][0] < 0, lambda _: e_step(params, x), (x[0], -x[1]))

    model, data = CustomModel(iterated, m_step, free_energy=free_energy), (X, ERROR)
    result = jaxem.fit(model, data, init=START)
    assert result.converged
    assert_allclose(result.log_likelihood, TOTAL, atol=0.02)
    assert_allclose(jaxem.free_energy(model, BEST, data, jaxem.e_step(model, BEST, data)), -TOTAL, rtol=1e-6)
    assert jaxem.free_energy(model, BEST, data, jaxem.e_step(model, START, data)) > 10 - TOTAL
    assert_allclose(jaxem.bic(model, BEST, data), 2 * np.log(len(X)) - 2 * TOTAL, rtol=1e-6)
    assert_allclose(flat(jaxem.standard_errors(model, BEST, data)), ERRORS, rtol=2e-3)


@pytest.mark.parametrize(
    ("model", "algorithm"),
    [
        (CustomModel(e_step, None, free_energy=free_energy), jaxem.Gradient(optax.lbfgs(), 3)),
        (CustomModel(e_step, None, free_energy=free_energy), jaxem.Gradient(optax.adam(0.05))),
        (PER_ROW, jaxem.Gradient(optax.sgd(optax.exponential_decay(0.5, 100, 0.5)), batch_size=100)),
    ],
    ids=["lbfgs", "adam", "minibatches"],
)
def test_gradient_m_steps(model, algorithm):
    result = jaxem.fit(model, (X, ERROR), init=START, algorithm=algorithm)
    assert result.converged
    assert_allclose(result.log_likelihood, TOTAL, atol=0.02)


def test_a_fit_without_an_m_step_has_derivatives():
    model, algorithm = CustomModel(e_step, None, free_energy=free_energy), jaxem.Gradient(optax.lbfgs())
    slope = jax.grad(lambda shift: jaxem.fit(model, (X + shift, ERROR), init=START, algorithm=algorithm).params["mean"])
    assert_allclose(slope(0.0), 1, rtol=1e-2)


def test_a_constraint_that_only_the_whole_m_step_knows_gives_no_error(rng):
    x = rng.normal(2, 1, 500)
    model = CustomModel(
        lambda p, x: None, m_step, lambda p, x: jnp.sum(jnp.log(p["probs"]) + norm.logpdf(x, p["mean"]))
    )
    errors = jaxem.standard_errors(model, {"probs": np.array([1.0]), "mean": x.mean()}, x)
    assert np.isnan(errors["probs"][0])
    assert_allclose(errors["mean"], 500**-0.5, rtol=1e-3)


def test_steps_alone_converge_without_a_likelihood():
    model = CustomModel(e_step, m_step)
    result = jaxem.fit(model, (X, ERROR), init=START)
    assert result.converged and np.isnan(result.log_likelihood)
    assert_allclose(flat(result.params), flat(BEST), atol=1e-3)
    for function in jaxem.bic, jaxem.standard_errors:
        with pytest.raises(ValueError, match="needs a likelihood"):
            function(model, BEST, (X, ERROR))


@pytest.mark.parametrize("likelihood", [None, lambda params, x: expect(params, x)[0].sum()], ids=["bare", "scored"])
def test_monte_carlo_em_draws_anew_and_stops_when_it_only_wanders(likelihood, key):
    def draw(params, x, key):
        mean, variance = e_step(params, x)
        return mean + jnp.sqrt(variance) * jax.random.normal(key, (10, len(mean)))

    model = CustomModel(draw, lambda params, x, u: {"mean": u.mean(), "variance": u.var()}, likelihood, draws=True)
    options = {"init": {"mean": -5.0, "variance": 0.05}, "history": 500, "record": lambda params: params["variance"]}
    result = jaxem.fit(model, (X, ERROR), key=key, **options)
    assert result.converged and result.num_steps < 500
    assert_allclose(flat(result.params), flat(BEST), atol=0.04)
    assert np.std(result.recorded[result.num_steps - 15 : result.num_steps]) > 1e-3
    with pytest.raises(ValueError, match="pass key="):
        jaxem.fit(model, (X, ERROR), **options)
    with pytest.raises(ValueError, match="pass key="):
        jaxem.e_step(model, BEST, (X, ERROR))
    assert jaxem.e_step(model, BEST, (X, ERROR), key=key).shape == (10, len(X))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CustomModel.per_row(lambda p, row: expect(p, row)[0], maximize), "expect must return a pair"),
        (CustomModel.per_row(lambda p, row: (jnp.stack(row), row), maximize), r"expect must .* scalar.*\(2,\)"),
        (CustomModel.per_row(lambda p, row: (row[0] if row[0] > 0 else 0, row), maximize), "expect cannot be traced"),
        (CustomModel.per_row(expect, lambda p, means: means), "maximize must return parameters like"),
        (CustomModel.per_row(expect, lambda p, means: p | {"mean": jnp.tanh}), r"maximize must return arrays.*mean"),
        (CustomModel(e_step, m_step, lambda p, x: x[0]), "log_likelihood must return the total"),
        (CustomModel(e_step, m_step, free_energy=lambda p, x, q: q), "free_energy must return the total"),
        (CustomModel(lambda p, x: np.exp(x[0]), m_step), "e_step cannot be traced"),
        (CustomModel(e_step, None, free_energy=free_energy), "no m_step"),
    ],
)
def test_a_wrong_function_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(model, (X, ERROR), init=START)


def test_what_needs_rows_says_how_to_get_them(key):
    model, data = CustomModel(e_step, m_step, free_energy=free_energy), (X, ERROR)
    for call in (
        lambda: jaxem.fit_stream(model, [data], init=START),
        lambda: jaxem.fit(model, data, init=START, algorithm=jaxem.Online(10)),
        lambda: jaxem.bootstrap(model, BEST, data, 10, key=key),
        lambda: jaxem.standard_errors(model, BEST, data, method="sandwich"),
    ):
        with pytest.raises(ValueError, match="per_row"):
            call()
    with pytest.raises(ValueError, match="Row 2 has a weight"):
        jaxem.fit(PER_ROW, Data(data, np.where(np.arange(len(X)) == 2, -1.0, 1)), init=START)


def test_a_model_of_one_row_is_saved_without_its_functions(tmp_path):
    jaxem.save(tmp_path / "fit.npz", PER_ROW, jax.tree.map(jnp.asarray, BEST))
    assert_allclose(flat(jaxem.load(tmp_path / "fit.npz", PER_ROW)[1]), flat(BEST), rtol=1e-6)
    with pytest.raises(ValueError, match=r"load\(path, model\)"):
        jaxem.load(tmp_path / "fit.npz")
