"""Families at the edges: float32 at large values, boundaries, fixed values, priors and bad input."""

import jax
import numpy as np
import optax
import pytest
from laws import assert_stationary
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem
from jaxem import priors

NAN = np.nan


def one(family, **values):
    """A model of one component, and its parameters."""
    model = jaxem.Mixture(family, 1)
    return model, model.params(weights=[1.0], components={name: [value] for name, value in values.items()})


def estimate(family, x, **start):
    model, params = one(family, **start)
    q = np.ones((len(jax.tree.leaves(x)[0]), 1))
    return model, jaxem.m_step(model, params, x, q), q


def rounded(x):
    return np.asarray(x, np.float32)


def test_large_counts_keep_their_digits(rng):
    rate = np.array([1e-3, 3.0, 1e6])
    x = rng.poisson(rate, (8000, 3))
    model, params = one(jaxem.Poisson(), rate=rate)
    expected = stats.poisson.logpmf(x, rate).sum(1)
    assert_allclose(jaxem.log_prob(model, params, x), expected, atol=5e-3)
    assert_allclose(jaxem.statistics(model, params, x).log_likelihood, expected.sum(), atol=1)


def test_rows_of_few_and_many_trials_share_a_pass(rng):
    trials = rng.choice([5, 10**6], (9000, 1))
    successes = rng.binomial(trials, 0.3)
    expected = stats.binom.logpmf(successes, trials, 0.3).sum()
    binomial = jaxem.statistics(*one(jaxem.Binomial(), probs=[0.3]), (successes, trials))
    counts = np.hstack([successes, trials - successes])
    multinomial = jaxem.statistics(*one(jaxem.Multinomial(), probs=[0.3, 0.7]), counts)
    assert_allclose([binomial.log_likelihood, multinomial.log_likelihood], expected, atol=0.5)


@pytest.mark.parametrize("form", [np.int64, np.float64, jax.numpy.int32])
def test_a_few_failures_in_very_many_trials(form, rng):
    trials = rng.integers(10**8, 10**8 + 50, (200, 1))
    failures = rng.binomial(trials, 3e-8)
    x = form(trials - failures), form(trials)
    model, params, _ = estimate(jaxem.Binomial(), x, probs=[0.5])
    expected = stats.binom.logpmf(failures[:, 0], trials[:, 0], failures.sum() / trials.sum())
    assert_allclose(jaxem.log_prob(model, params, x), expected, atol=1e-4)
    assert_allclose(jaxem.log_prob(model, params, jaxem.encode(model, x)), expected, atol=1e-4)
    with pytest.raises(ValueError, match="float32 rounded its failures away"):
        jaxem.log_prob(model, params, (rounded(x[0]), rounded(x[1])))
    few_successes = rounded(failures), rounded(trials)
    assert_allclose(
        jaxem.log_prob(*one(jaxem.Binomial(), probs=[failures.sum() / trials.sum()]), few_successes),
        expected,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("family", "values", "x"),
    [
        (jaxem.Bernoulli(), {"probs": [1 - 2e-8]}, [[0]]),
        (jaxem.Binomial(), {"probs": [1 - 2e-8]}, ([[0]], [[1]])),
        (jaxem.Categorical(2), {"probs": [[1 - 2e-8, 2e-8]]}, [[1]]),
        (jaxem.Multinomial(), {"probs": [1 - 2e-8, 2e-8]}, [[0, 1]]),
    ],
)
def test_a_probability_near_one_survives_a_file(family, values, x, tmp_path):
    jaxem.save(tmp_path / "fit", *one(family, **values))
    assert_allclose(jaxem.log_prob(*jaxem.load(tmp_path / "fit"), x), np.log(2e-8), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "values", "x"),
    [
        (jaxem.Beta(), {"alpha": [2.0], "beta": [0.5]}, [0.5, 1 - 1e-8]),
        (jaxem.Beta(), {"alpha": [0.1], "beta": [0.5]}, [0.5, 1e-50]),
        (jaxem.Poisson(), {"rate": [1e12]}, [0.0, 1e12]),
        (jaxem.Binomial(), {"probs": [0.5]}, ([1, 10**13], [2, 2 * 10**13])),
        (jaxem.Multinomial(), {"probs": [0.5, 0.5]}, [[1, 1], [1e13, 1e13]]),
    ],
)
def test_what_only_float64_holds_names_float32(family, values, x):
    with pytest.raises(ValueError, match=r"Row 1 .*float32"):
        jaxem.log_prob(*one(family, **values), x)
    with jax.enable_x64(True):
        assert np.isfinite(jaxem.log_prob(*one(family, **values), x)).all()


@pytest.mark.parametrize("trials", [50, 10**6])
def test_documents_of_few_and_many_words(trials, rng):
    probs = rng.dirichlet(np.ones(100))
    x = rng.multinomial(trials, probs, 20).astype(float)
    x[:, 0] = NAN
    expected = stats.multinomial.logpmf(x[:, 1:], x[:, 1:].sum(1), probs[1:] / probs[1:].sum())
    assert_allclose(jaxem.log_prob(*one(jaxem.Multinomial(missing=True), probs=probs), x), expected, rtol=1e-5)


def test_a_multinomials_marginal_rescales_a_fixed_probability():
    model, params = one(jaxem.Multinomial(fixed={"probs": [0.2, NAN, NAN]}), probs=[0.2, 0.3, 0.5])
    found = jaxem.log_prob(*jaxem.marginal(model, params, (0, 1)), [[3, 1]])
    assert_allclose(found, stats.binom.logpmf(3, 4, 0.4), rtol=1e-5)


def test_gamma_shapes_from_tiny_to_huge_and_a_constant_column(rng):
    x = rounded(rng.gamma([0.15, 2, 1e3, 1e6, 1], [1, 1e-9, 1e9, 1e-3, 0], (1000, 5)) + np.eye(5)[4])
    model, params, _ = estimate(jaxem.Gamma(), x, shape=np.ones(5), rate=1 / x[0].clip(1e-10))
    shapes = [stats.gamma.fit(column, floc=0)[0] for column in x.T[:4].astype(float)]
    assert_allclose(params.components.shape[0, :4], shapes, rtol=1e-3)
    assert_allclose(params.components.shape[0] / params.components.rate[0], x.mean(0, float), rtol=1e-5)
    assert np.isfinite(jaxem.log_prob(model, params, x)).all()


def test_beta_shapes_from_tiny_to_huge(rng):
    x = rounded(rng.beta([0.2, 2, 1e5, 1.5], [0.6, 5, 3e5, 1e7], (1000, 4))).clip(max=1 - 1e-7)
    model, params, _ = estimate(jaxem.Beta(), x, alpha=np.ones(4), beta=np.ones(4))
    alpha, beta = (np.asarray(value[0], float) for value in (params.components.alpha, params.components.beta))

    def total(a, b):
        return stats.beta.logpdf(x.astype(float), a * alpha, b * beta).sum(0)

    for a, b in [(1.01, 1.01), (0.99, 0.99), (1.005, 1), (0.995, 1)]:
        assert np.all(total(a, b) < total(1, 1))
    assert_allclose(np.sum(np.asarray(jaxem.log_prob(model, params, x), float)), total(1, 1).sum(), atol=0.05)


@pytest.mark.parametrize(("d", "kappa"), [(2, 0.3), (2, 1e6), (300, 200.0)])
def test_directions_in_few_and_many_dimensions(d, kappa, rng):
    truth = stats.vonmises_fisher(np.eye(d)[1], kappa)
    x = rounded(truth.rvs(300, random_state=rng))
    model, params, _ = estimate(jaxem.VonMisesFisher(), x, direction=np.eye(d)[0], concentration=1.0)
    x = x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    length = np.linalg.norm(x.mean(0))
    best = optimize.brentq(lambda c: special.ive(d / 2, c) / special.ive(d / 2 - 1, c) - length, kappa / 9, kappa * 9)
    fitted = stats.vonmises_fisher(x.mean(0) / length, best)
    assert_allclose(params.components.concentration, fitted.kappa, rtol=1e-3)
    assert_allclose(jaxem.log_prob(model, params, rounded(x)), fitted.logpdf(x), atol=2e-3)


def test_regression_ignores_offsets_units_and_copied_columns(rng):
    t, u = rng.normal(size=(2, 1000))
    covariates = rounded(np.column_stack([2e4 + t, 1e-6 * u, 1e-6 * u, np.full(1000, 7.0)]))
    response = rounded(3 * t - 2 * u + 0.5 * rng.normal(size=1000))
    start = {"intercept": 0.0, "coefficients": np.zeros(4), "scale": 1.0}
    fitted = estimate(jaxem.LinearRegression(), (covariates, response), **start)[1].components
    design = np.column_stack([np.ones(1000), covariates[:, 0] - 2e4, u])
    best, squares = np.linalg.lstsq(design, response.astype(float))[:2]
    assert_allclose(fitted.coefficients[0], [best[1], 1e6 * best[2], 0, 0], rtol=1e-3, atol=1e-3)
    assert_allclose(fitted.scale, np.sqrt(squares / 1000), rtol=1e-3)


def test_gradient_steps_on_a_line_ignore_units(rng):
    t = rng.normal(size=300)
    x = (1e4 * (t + 20), 3 * t + rng.normal(size=300))
    model, params = one(jaxem.LinearRegression(), intercept=0.0, coefficients=[0.0], scale=3.0)
    result = jaxem.fit(model, x, init=params, algorithm=jaxem.Gradient(optax.adam(0.05), steps=5))
    assert_allclose(result.params.components.coefficients[0, 0], np.polyfit(*x, 1)[0], rtol=0.01)


def test_a_negative_binomial_reaches_the_poisson_limit(rng):
    x = rng.binomial(20, [0.5, 0.0], (1000, 2))
    model, params = one(jaxem.NegativeBinomial(), mean=[3.0, 1.0], dispersion=[1.0, 1.0])
    result = jaxem.fit(model, x, init=params)
    assert_allclose(result.log_likelihood, stats.poisson.logpmf(x, x.mean(0)).sum(), atol=0.02)


@pytest.mark.parametrize("algorithm", [jaxem.Incremental(4), jaxem.Online(100)], ids=["Incremental", "Online"])
def test_a_negative_binomial_is_fitted_from_statistics_in_parts(algorithm, rng, key):
    x = rng.negative_binomial(2, 0.2, 400)
    model, params = one(jaxem.NegativeBinomial(), mean=[1.0], dispersion=[1e-3])
    result = jaxem.fit(model, x, init=params, key=key, algorithm=algorithm)
    best = optimize.minimize_scalar(lambda n: -stats.nbinom.logpmf(x, n, n / (n + x.mean())).sum(), bounds=(0.1, 50))
    assert_allclose(result.log_likelihood, -best.fun, atol=0.02)


def test_a_negative_binomial_step_climbs_from_anywhere(rng):
    mean, size = 10 ** rng.uniform(-1, 4, 300), 10 ** rng.uniform(-1, 4, 300)
    x = rng.negative_binomial(size, size / (size + mean), (40, 300))
    x[0, ::3] = 30 * x[0, ::3] + 20
    off, dispersion = np.exp(rng.uniform(-5, 5, 300) * (rng.random(300) < 0.5)), np.exp(rng.uniform(-14, 6, 300))
    model, params = one(jaxem.NegativeBinomial(), mean=(x.mean(0) + 1e-3) * off, dispersion=dispersion)
    heights = []
    for _ in range(8):
        mean, dispersion = np.float64([params.components.mean, params.components.dispersion])
        heights.append(stats.nbinom.logpmf(x, 1 / dispersion, 1 / (1 + mean * dispersion)).mean(0))
        params = jaxem.maximize(model, params, jaxem.statistics(model, params, x))
    assert np.diff(heights, axis=0).min() > -1e-4


@pytest.mark.parametrize("largest", [510, 511, 10**6])
def test_a_negative_binomial_is_right_on_both_sides_of_its_table(largest, rng):
    x = np.r_[largest, rng.negative_binomial(2, 0.1, 1999)]
    model, params = one(jaxem.NegativeBinomial(missing=True), mean=[20.0], dispersion=[0.5])
    assert_allclose(jaxem.log_prob(model, params, x), stats.nbinom.logpmf(x, 2, 1 / 11), rtol=1e-5)


def test_estimates_on_the_boundary_are_finite_and_converge(key):
    group = np.repeat([0, 1], 100)
    x = {"flags": np.column_stack([group, 1 - group, 0 * group]), "visits": 6 * group, "kind": 2 * group}
    family = jaxem.Product({"flags": jaxem.Bernoulli(), "visits": jaxem.Poisson(), "kind": jaxem.Categorical(3)})
    result = jaxem.fit(jaxem.Mixture(family, 2), x, key=key, restarts=1)
    assert result.converged and not result.collapsed.any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.params))
    assert_allclose(result.log_likelihood, 200 * np.log(0.5) + 100 * stats.poisson.logpmf(6, 6), atol=1e-3)


def positive(rng):
    return rng.gamma(3, 1, (40, 3))


def lines(rng):
    return 5 + rng.normal(size=(40, 2)), rng.normal(size=40)


def directions(rng):
    return stats.vonmises_fisher([0.6, 0.8, 0], 5).rvs(40, random_state=rng)


ONES, LINE = np.ones(3), {"intercept": 0.0, "coefficients": [0.0, 0.0], "scale": 1.0}
FIRST, SECOND = [0.4, NAN, NAN], [NAN, 7.0, NAN]
NORMAL = priors.NormalInverseGamma(0.5, 2.0, 3.0, 1.5)

# A family, its data, a start and the number of free parameters.
CONSTRAINED = [
    (
        jaxem.Poisson(prior=priors.Gamma(3, 2), fixed={"rate": FIRST}),
        lambda r: r.poisson(3, (40, 3)),
        {"rate": ONES},
        2,
    ),
    (jaxem.Exponential(prior=priors.Gamma(3, 2)), positive, {"rate": ONES}, 3),
    (jaxem.Bernoulli(prior=priors.Beta(2, 3)), lambda r: r.random((40, 3)) < [0, 0.5, 1], {"probs": ONES / 2}, 3),
    (
        jaxem.Gamma(prior=priors.Gamma(30, 2), fixed={"shape": FIRST, "rate": SECOND}),
        positive,
        {"shape": ONES, "rate": ONES},
        4,
    ),
    (
        jaxem.Beta(fixed={"alpha": FIRST, "beta": SECOND}),
        lambda r: r.beta(2, 9, (40, 3)),
        {"alpha": ONES, "beta": ONES},
        4,
    ),
    (jaxem.LogNormal(prior=NORMAL, fixed={"mu": FIRST, "sigma": SECOND}), positive, {"mu": ONES, "sigma": ONES}, 4),
    (
        jaxem.Categorical(3, prior=priors.Dirichlet(2), fixed={"probs": FIRST}),
        lambda r: r.integers(3, size=40),
        {"probs": [ONES / 3]},
        1,
    ),
    (
        jaxem.VonMisesFisher(fixed={"direction": FIRST}),
        directions,
        {"direction": [0.0, 0.0, 1.0], "concentration": 1.0},
        2,
    ),
    (jaxem.LinearRegression(prior=NORMAL, fixed={"coefficients": FIRST[:2]}), lines, LINE, 3),
    (jaxem.LinearRegression(fixed={"intercept": 2.0}), lines, LINE, 3),
]


@pytest.mark.parametrize(
    ("family", "draw", "start", "free"), CONSTRAINED, ids=[type(c[0]).__name__ for c in CONSTRAINED]
)
def test_the_m_step_is_stationary_under_priors_and_fixed_values(family, draw, start, free, rng, x64):
    x = draw(rng)
    model, params, q = estimate(family, x, **start)
    assert_stationary(model, params, x, q)
    assert jaxem.num_params(model, params) == free
    for name, held in (family.fixed or {}).items():
        value = np.asarray(getattr(params.components, name))
        assert_allclose(value, np.where(np.isnan(held), value, held), rtol=1e-6)


def test_priors_are_scipys_densities(x64):
    logs = np.log([0.3, 0.7])
    assert_allclose(priors.Beta(2, 3).log_prob(*logs), stats.beta.logpdf(0.3, 2, 3))
    assert_allclose(priors.Gamma(2, 3).log_prob(logs[0]), stats.gamma.logpdf(0.3, 2, scale=1 / 3))
    assert_allclose(priors.Dirichlet([2, 3]).log_prob(logs), stats.beta.logpdf(0.3, 2, 3))
    prior = jax.tree.map(np.float64, NORMAL)
    normal = prior.variance_log_prob(logs[0]) + prior.location_log_prob(0.1, logs[0])
    assert_allclose(normal, stats.invgamma.logpdf(0.09, 3, scale=1.5) + stats.norm.logpdf(0.1, 0.5, 0.3 / 2**0.5), 1e-6)


def test_the_prior_for_singular_data_is_diagonal(rng):
    u = rng.normal(size=50)
    for last, variance in [(3 * u, 9 * u.var(ddof=1)), (np.full(50, 0.1), 0.01)]:
        prior = priors.NormalInverseWishart.for_data(np.column_stack([u, last]), 1)
        assert_allclose(prior.scale, np.diag([u.var(ddof=1), variance]), rtol=1e-5)


def test_many_categories_with_missing_cells(rng):
    x = np.where(rng.random(500) < 0.2, NAN, rng.integers(100, size=500))
    model, params, _ = estimate(jaxem.Categorical(100, missing=True), x, probs=[np.full(100, 0.01)])
    codes = x[~np.isnan(x)].astype(int)
    shares = np.bincount(codes, minlength=100) / len(codes)
    assert_allclose(params.components.probs[0, 0], shares, atol=1e-6)
    assert_allclose(jaxem.log_prob(model, params, x).sum(), np.log(shares[codes]).sum(), rtol=1e-5)


def test_marginals_conditionals_and_imputation_of_mixed_columns():
    family = jaxem.Product({"visits": jaxem.Poisson(), "kind": jaxem.Categorical((2, 3))}, missing=True)
    model = jaxem.Mixture(family, 2)
    rates, probs = (
        np.array([[1.0, 2.0], [5.0, 9.0]]),
        [[[0.9, 0.1, 0], [0.2, 0.7, 0.1]], [[0.2, 0.8, 0], [0.1, 0.2, 0.7]]],
    )
    params = model.params(weights=[0.5, 0.5], components={"visits": {"rate": rates}, "kind": {"probs": probs}})
    joint = 0.5 * stats.poisson.pmf(7, rates[:, 1]) * [0.1, 0.8]
    x = {"visits": np.array([[NAN, 7]]), "kind": np.array([[1, NAN]])}
    filled = jaxem.impute(model, params, x)
    assert_allclose(filled["visits"], [[joint @ rates[:, 0] / joint.sum(), 7]], rtol=1e-5)
    assert_allclose(filled["kind"], [[1, 2]])
    columns = (("visits", 1), ("kind", 0))
    part = jaxem.marginal(model, params, columns)
    assert_allclose(jaxem.log_prob(*part, {"visits": [7], "kind": [1]}), np.log(joint.sum()), rtol=1e-5)
    rest = jaxem.condition(model, params, {"visits": np.array([7.0]), "kind": np.array([1.0])}, columns)[1]
    assert_allclose(rest.weights, joint / joint.sum(), rtol=1e-4)
    assert_allclose(rest.components["visits"].rate, rates[:, :1], rtol=1e-6)


def test_a_uniform_member_is_flat_and_has_nothing_to_fit(key):
    model = jaxem.Mixture(jaxem.Uniform(0, [2, 5]), 1)
    params = model.params(weights=[1.0], components={})
    x = jaxem.sample(model, params, 500, key=key)[0]
    assert_allclose(jaxem.log_prob(model, params, x), -np.log(10), rtol=1e-6)
    assert_allclose(x.max(0), [2, 5], rtol=0.02)
    assert jaxem.num_params(model, params) == 0


@pytest.mark.parametrize(
    ("family", "x"),
    [
        (jaxem.Poisson(), [1, 1.5]),
        (jaxem.Bernoulli(), [1, 2]),
        (jaxem.Categorical((2, 3)), [[1, 2], [2, 1]]),
        (jaxem.Gamma(), [1, 0]),
        (jaxem.Beta(), [0.5, 1]),
        (jaxem.Binomial(), ([1, 3], [2, 2])),
        (jaxem.VonMisesFisher(), [[0, 1], [1, 1]]),
        (jaxem.LinearRegression(missing=True), ([1, NAN], [NAN, 1])),
        (jaxem.Product({"wait": jaxem.Exponential()}), {"wait": [0, -1]}),
    ],
)
def test_a_row_outside_the_support_is_named(family, x):
    with pytest.raises(ValueError, match="Row 1 "):
        jaxem.prepare(jaxem.Mixture(family, 1), x)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: jaxem.Poisson(fixed={"mean": 1}), "takes the values"),
        (lambda: jaxem.Poisson(prior=priors.Beta(1, 1)), "priors.Gamma"),
        (lambda: jaxem.Beta(prior=priors.Beta(1, 1)), "no conjugate prior"),
        (lambda: jaxem.Bernoulli(fixed={"probs": 2}), "from 0 to 1"),
        (lambda: jaxem.Categorical(0), "at least 1"),
        (lambda: jaxem.Uniform(1, 0), "low < high"),
        (lambda: jaxem.Product({"a": jaxem.Poisson()}, fixed={"b": {"rate": 1}}), "takes the values"),
        (lambda: priors.Gamma(-1, 1), "positive"),
        (lambda: one(jaxem.Multinomial(), probs=[0.5, 0.2]), "sum to 1"),
        (lambda: one(jaxem.Poisson(fixed={"rate": [1, 2, 3]}), rate=[1.0, 2.0]), "must have shape"),
    ],
)
def test_a_senseless_option_says_why(build, words):
    with pytest.raises(ValueError, match=words):
        build()


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (jaxem.Poisson, {"prior": priors.Gamma([2.0, 3.0], 1.0)}),
        (jaxem.Bernoulli, {"prior": priors.Beta([2.0, 3.0], 2.0)}),
        (jaxem.Categorical, {"num_categories": [2, 3], "prior": priors.Dirichlet(2.0)}),
        *((family, {}) for family in (jaxem.Binomial, jaxem.Multinomial, jaxem.Beta, jaxem.NegativeBinomial)),
    ],
)
def test_a_step_needs_no_implicit_promotion(family, options, missing, key):
    family = family(**options, missing=missing)

    def step(x):
        x = family.observe((x, x) if isinstance(family, jaxem.Binomial) else x, np.float32)
        params = family.loosen(family.blank(x, jax.numpy.ones(2000), 3, key))
        kernel = family.kernel(params)
        view = kernel.view(jax.tree.map(jax.numpy.transpose, x))
        new = family.maximize(params, kernel.statistics(kernel.sums(view, kernel.log_prob(view)))).params
        return family.faults(x), family.points(x), family.log_prior(new), family.num_params(new)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(step, np.ones((2000, 2), np.float32))
