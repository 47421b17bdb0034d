"""Missing cells, Student-t, factor analysers and deconvolution."""

import functools

import jax
import jax.numpy as jnp
import laws
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxem
from jaxem.families.elliptical import student_t

MEAN = np.array([[0.0, 1.0, -1.0, 2.0], [7.0, -5.0, 4.0, 0.0]])
LOADINGS = np.array([[1.0, -0.8, 0.6, 0.9], [0.7, 1.0, -0.9, 0.5]])[..., None]
NOISE = np.array([[0.5, 0.4, 0.6, 0.3], [0.4, 0.3, 0.5, 0.6]])
COVARIANCE = LOADINGS @ LOADINGS.mT + NOISE[..., None] * np.eye(4)
TURNED = np.stack([COVARIANCE[0], 1.5 * COVARIANCE[0, ::-1, ::-1]])


def by_pattern(log_density, x):
    """`log_density(known, cells)` for the rows of each pattern of missing cells."""
    known, result = ~np.isnan(x), np.zeros(len(x))
    for pattern in np.unique(known[known.any(1)], axis=0):
        rows = (known == pattern).all(1)
        result[rows] = log_density(pattern, x[rows][:, pattern])
    return result


def normal(v, x):
    return by_pattern(lambda o, y: stats.multivariate_normal(v["mean"][o], v["covariance"][o][:, o]).logpdf(y), x)


def student(v, x):
    return by_pattern(lambda o, y: stats.multivariate_t(v["mean"][o], v["scale"][o][:, o], v["df"]).logpdf(y), x)


def factors(v, x):
    return normal(v | {"covariance": v["loadings"] @ v["loadings"].T + np.diag(v["noise"])}, x)


def noisy(v, observed):
    x, noise, projection = observed
    known = ~np.isnan(x)
    total = np.where(known[:, None] & known[..., None], projection @ v["covariance"] @ projection.mT + noise, np.eye(3))
    offsets = np.nan_to_num(x - projection @ v["mean"])[..., None]
    distance = (offsets.mT @ np.linalg.solve(total, offsets))[:, 0, 0]
    return -(known.sum(1) * np.log(2 * np.pi) + np.linalg.slogdet(total)[1] + distance) / 2


def conditions(rng, n):
    root = rng.normal(size=(n, 3, 3)) / 4
    return root @ root.mT, rng.normal(size=(n, 3, 4))


GAUSSIAN = {"mean": MEAN, "covariance": COVARIANCE}
STUDENT = {"mean": MEAN, "scale": COVARIANCE, "df": np.array([3.0, 4.0])}
FACTORS = {"mean": MEAN, "loadings": LOADINGS, "noise": NOISE}
CASES = [
    laws.Case("VEV", jaxem.Gaussian("VEV"), {"mean": MEAN, "covariance": TURNED}, normal, 8 + 2 + 3 + 12),
    laws.Case("t", jaxem.StudentT(), STUDENT, student, 30),
    laws.Case("factors", jaxem.FactorAnalyzer(1), FACTORS, factors, 24),
    laws.Case("noisy", jaxem.NoisyGaussian(), GAUSSIAN, noisy, 28, conditions),
]


# With hidden variables inside a component, one M-step only lowers F. `climb` checks where such steps end.
LAWS = [law for law in laws.LAWS if law not in (laws.the_m_step_is_stationary, laws.missing_cells_are_integrated_out)]


@pytest.mark.parametrize("law", LAWS, ids=laws.name)
@pytest.mark.parametrize("case", CASES, ids=laws.name)
def test_law(case, law, x64):
    law(case)


def covariance_of(values):
    return values.get("covariance", values.get("scale", COVARIANCE))


@pytest.mark.parametrize(
    ("family", "values", "log_density"),
    [
        (jaxem.Gaussian(missing=True), GAUSSIAN, normal),
        (jaxem.Gaussian("diag", missing=True), {"mean": MEAN, "covariance": COVARIANCE * np.eye(4)}, normal),
        (jaxem.StudentT(missing=True), STUDENT, student),
        (jaxem.FactorAnalyzer(1, missing=True), FACTORS, factors),
    ],
    ids=["full", "diag", "t", "factors"],
)
def test_marginals_conditionals_and_imputation(family, values, log_density, x64, rng):
    params, x = family.params(values, 2), rng.normal(size=(6, 4))
    x[:, [3, 0]] = x[0, [3, 0]]
    holes, q = np.where([True, False, False, True], x, np.nan), rng.dirichlet([1, 1], 6)

    def log_prob(family, params, x):
        return (kernel := family.kernel(params)).log_prob(kernel.view(x.T))

    @jax.jit
    def run(x, holes):
        marginal = log_prob(*family.marginal(params, (3, 0)), x[:, [3, 0]])
        conditional = log_prob(*family.condition(params, x[0, [3, 0]], (3, 0)), x[:, 1:3])
        return marginal, conditional, log_prob(family, params, holes), family.impute(params, holes, q)

    marginal, conditional, integrated, filled = run(x, holes)
    joint, part = ([log_density({n: v[j] for n, v in values.items()}, y) for j in range(2)] for y in (x, holes))
    assert_allclose([marginal, integrated, marginal + conditional], [part, part, joint])
    columns = covariance_of(values)[:, :, [3, 0]]
    means = MEAN + (columns @ np.linalg.solve(columns[:, [3, 0]], (x[0] - MEAN)[:, [3, 0], None]))[..., 0]
    assert_allclose(filled, q @ means)


def test_many_rows_are_imputed_in_float32_however_alike_the_columns(rng):
    family, x = jaxem.Gaussian(missing=True), rng.normal(size=(30_001, 3))
    x[:, 1] = np.nan
    impute = jax.jit(family.impute)
    for correlation in (0.5, 0.9999):
        covariance = correlation + (1 - correlation) * np.eye(3)
        params = family.params({"mean": np.zeros((1, 3)), "cholesky": np.linalg.cholesky(covariance)}, 1)
        x[:, 2] = x[:, 0] + np.sqrt(1 - correlation) * rng.normal(size=len(x))
        expected = np.nansum(x, 1) * correlation / (1 + correlation)
        assert_allclose(impute(params, x, np.ones((len(x), 1)))[:, 1], expected, atol=1e-5)


@functools.partial(jax.jit, static_argnames="steps")
def climb(family, x, params=None, steps=60):
    """EM for one component: the last parameters, and the mean log density before each step."""
    x = family.observe(x, jax.tree.leaves(x)[0].dtype)
    tile, ones = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), x), jnp.ones_like(jax.tree.leaves(x)[0][:, 0])

    def step(params, _):
        offer = family.fast_kernel(params, jnp.zeros(1, ones.dtype), False) if family.missing else None
        view = (kernel := family.kernel(params) if offer is None else offer[0]).view(tile)
        stats = kernel.statistics(kernel.sums(view, ones[None]))
        return family.maximize(params, stats).params, kernel.log_prob(view).mean()

    params = family.blank(x, ones, 1, jax.random.key(0)) if params is None else params
    return jax.lax.scan(step, family.constrain(params, 1), length=steps)


@pytest.mark.parametrize(
    ("family", "log_density"),
    [
        (jaxem.Gaussian("full", missing=True), normal),
        (jaxem.Gaussian("diag", missing=True), normal),
        (jaxem.StudentT(missing=True), student),
        (jaxem.FactorAnalyzer(1, missing=True), factors),
        (jaxem.NoisyGaussian(missing=True), noisy),
    ],
    ids=["full", "diag", "t", "factors", "noisy"],
)
def test_em_with_missing_cells_ends_at_a_maximum(family, log_density, x64, rng):
    x = stats.multivariate_t(MEAN[0], COVARIANCE[0], 5).rvs(150, random_state=rng)
    if log_density is noisy:
        noise, projection = conditions(rng, 150)
        x = laws.hide_cells((projection @ x[..., None])[..., 0] + rng.normal(size=(150, 3)) / 2), noise, projection
    else:
        x = laws.hide_cells(x)
    (cells := jax.tree.leaves(x)[0])[0] = np.nan

    def total(params, x):
        tile = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), x)
        return (kernel := family.kernel(params)).log_prob(kernel.view(tile)).mean()

    params, history = climb(family, x, steps=150)
    by_params, by_x = jax.jit(jax.grad(total, (0, 1)))(params, x)
    values = {name: np.asarray(value)[0] for name, value in jax.jit(family.values)(params).items()}
    assert_allclose(history[-1], log_density(values, x).mean())
    assert np.diff(history).min() > -1e-12
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(by_params)) < 1e-6
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(by_x))
    assert np.all(np.asarray(jax.tree.leaves(by_x)[0])[np.isnan(cells)] == 0)


def test_the_t_step_climbs_from_anywhere(x64, rng):
    family = jaxem.StudentT("diag")
    like = climb(family, rng.normal(size=(60, 1)))[0]
    for _ in range(300):
        x = rng.standard_t(10 ** rng.uniform(-0.3, 2), (60, 1))
        normal = like.normal.replace(mean=rng.normal(size=(1, 1)) ** 3, log_scale=rng.normal(size=(1, 1)) ** 3 / 2)
        history = climb(family, x, like.replace(normal=normal, log_df=rng.uniform(-2, 7, 1)))[1]
        assert np.diff(history).min() > -1e-10


@pytest.mark.parametrize("df", [0.7, 30, 1e9])
def test_df_is_found_in_few_float32_steps(df, rng):
    x = rng.standard_t(df, (5000, 1)).astype(np.float32)

    def loss(theta):
        return -stats.t(1 / theta[0], theta[1], np.exp(theta[2])).logpdf(x.astype(float)).sum()

    best = optimize.minimize(loss, [0.2, 0, 0], bounds=[(1e-6, 5), (-1, 1), (-1, 1)], method="Nelder-Mead").fun
    params = climb(jaxem.StudentT(), x)[0]
    assert loss(np.array([1 / params.df[0], params.mean[0, 0], params.normal.log_scale[0, 0]], float)) < best + 0.01


def test_a_gross_outlier_takes_no_component_of_a_t_mixture(rng, key):
    bulk = np.r_[rng.standard_t(3, 300), 6 + rng.standard_t(3, 200)]
    for outlier in (-9999, 1e9):
        params = jaxem.fit(jaxem.Mixture(jaxem.StudentT("diag"), 2), np.r_[bulk, outlier], key=key).params
        assert_allclose(np.sort(params.components.mean[:, 0]), [0, 6], atol=0.2)


def test_the_t_constant_is_accurate_in_float32():
    df, d = np.logspace(-1, 7, 30), 5
    expected = [stats.multivariate_t(np.zeros(d), df=each).logpdf(np.zeros(d)) for each in df]
    found = jax.jit(student_t.log_constant)(1 / df, float(d))
    assert_allclose(found - d / 2 * np.log(2 * np.pi), expected, atol=3e-6)


@pytest.mark.parametrize("noise", [1.0, 1e-2])
def test_spherical_noise_gives_the_principal_components(noise, rng):
    x = 100 + rng.normal(size=(300, 2)) @ rng.normal(size=(2, 12)) + noise * rng.normal(size=(300, 12))
    params, history = climb(jaxem.FactorAnalyzer(2, "spherical"), x)
    eigenvalues = np.linalg.eigvalsh(np.cov(x.T, bias=True))
    assert_allclose(params.noise, eigenvalues[:-2].mean(), rtol=1e-3)
    assert_allclose(np.linalg.eigvalsh(params.covariance[0])[-2:], eigenvalues[-2:], rtol=1e-3)
    assert np.diff(history).min() > -1e-3


def test_fixed_loadings_and_a_least_noise_hold(x64, rng):
    x = rng.multivariate_normal(MEAN[0], COVARIANCE[0], 500)
    fixed = {"loadings": [[1.5], [np.nan], [np.nan], [np.nan]], "mean": [np.nan, 1.2, np.nan, np.nan]}
    params, history = climb(jaxem.FactorAnalyzer(1, fixed=fixed, min_variance=0.45), x, steps=400)

    def loss(t):
        values = {"mean": np.insert(t[:3], 1, 1.2), "loadings": np.r_[1.5, t[3:6]][:, None], "noise": t[6:]}
        return -factors(values, x).mean()

    best = optimize.minimize(loss, np.r_[0, -1, 2, -1, 1, 1, np.ones(4)], bounds=[(-9, 9)] * 6 + [(0.45, 9)] * 4)
    assert np.diff(history).min() > -1e-12
    assert_allclose(-history[-1], best.fun, atol=1e-6)
    assert params.loadings[0, 0, 0] == 1.5 and params.noise.min() == pytest.approx(0.45)


def test_a_factor_analyser_holds_no_square_matrix():
    x = jax.ShapeDtypeStruct((100, 5003), "float32")
    assert "5003,5003" not in str(jax.make_jaxpr(climb)(jaxem.FactorAnalyzer(2), x))


@pytest.mark.parametrize("d", [2, 5])
def test_equal_noise_is_subtracted_from_the_covariance(d, rng):
    x = rng.normal(size=(400, d)) @ (np.eye(d) + 0.3) * 2
    params = climb(jaxem.NoisyGaussian(), (x, np.full(x.shape, 0.5)))[0]
    assert_allclose(params.covariance[0], np.cov(x.T, bias=True) - 0.5 * np.eye(d), atol=1e-3)


def test_a_noisy_cell_is_imputed_by_its_conditional_mean(x64):
    family, x = jaxem.NoisyGaussian(missing=True), np.array([[1.0, 2.0, 0.0, np.nan]])
    filled = jax.jit(family.impute)(family.params(GAUSSIAN, 2), (x, 0 * x + 0.5), np.array([[1.0, 0.0]]))[0]
    slopes = np.linalg.solve(COVARIANCE[0, :3, :3] + 0.5 * np.eye(3), COVARIANCE[0, :3, 3])
    assert_allclose(filled[0], [1, 2, 0, MEAN[0, 3] + slopes @ (x[0] - MEAN[0])[:3]])


@pytest.mark.parametrize("bad", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[-1, 0], [0, 1]], [[np.nan, 0], [0, 1]]])
def test_noise_that_is_no_covariance_is_a_fault(bad):
    noise = np.array([np.ones((2, 2)), np.zeros((2, 2)), bad])
    faults = jax.jit(jaxem.NoisyGaussian().faults)((np.zeros((3, 2)), noise))
    assert np.any(list(faults.values()), 0).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jaxem.StudentT(fixed={"df": 0}), "df must be positive"),
        (lambda: jaxem.StudentT(fixed={"covariance": np.eye(2)}), "scale"),
        (lambda: jaxem.FactorAnalyzer(0), "rank"),
        (lambda: jaxem.FactorAnalyzer(1, "full"), "noise"),
        (lambda: jaxem.FactorAnalyzer(1, prior=jaxem.priors.NormalInverseWishart(0, 1, 4, 1)), "no conjugate"),
        (lambda: jaxem.FactorAnalyzer(1, "spherical").params(FACTORS, 2), "same in every column"),
        (lambda: climb(jaxem.FactorAnalyzer(2), np.eye(2)), "less than the 2 columns"),
        (lambda: climb(jaxem.NoisyGaussian(), np.eye(2)), "tuple"),
        (lambda: climb(jaxem.NoisyGaussian(), (np.eye(2), np.ones((2, 3)))), "noise must have shape"),
    ],
)
def test_bad_options_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
