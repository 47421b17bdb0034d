"""Variance floors: the data's own resolution, `min_variance`, and wide data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import jaxem
from jaxem import Data, Flaw, Gaussian, Mixture
from jaxem.fitting.survey import survey

pytestmark = pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
FLOOR = 1 / (2 * np.pi)


def clipped(x, least):
    """The likeliest covariance that is at least diag(least)."""
    root = np.sqrt(np.broadcast_to(least, x.shape[1]))
    values, axes = np.linalg.eigh(np.cov((x / root).T, bias=True))
    return (axes * np.maximum(values, 1)) @ axes.T * np.outer(root, root)


@pytest.mark.parametrize("seed", range(5))
def test_the_step_of_each_column_is_found(seed):
    rng = np.random.default_rng(seed)
    whole, rare = rng.integers(0, 17, 3000), rng.choice([0, 3, 8], 3000, p=[0.996, 0.002, 0.002])
    coded = np.where(rng.random(3000) < 0.1, -999, rng.normal(5, 1, 3000).round(1))
    columns = {1: whole, 1 / 255: whole / 255, 0.01: rng.normal(3, 1, 3000).round(2), 0.1: coded, 2e6: 2e6 * rare}
    columns |= {0.5: np.where(whole == 3, np.nan, whole / 2 + 0.2), 0: rng.normal(size=3000)}
    rows = jaxem.prepare(Mixture(Gaussian(missing=True), 1), np.column_stack(list(columns.values())))
    assert_allclose(np.sqrt(rows.floor / FLOOR), list(columns), rtol=5e-3)


def test_continuous_columns_get_no_floor_however_few_their_rows(rng):
    x = np.linspace(0, 1, 12)[None, :, None] * 50 + rng.normal(size=(300, 12, 1))
    floors = jax.vmap(lambda x: jaxem.prepare(Mixture(Gaussian(), 1), x).floor)(x)
    assert np.max(floors) < 1e-5


@pytest.mark.parametrize("least", [None, 1e-3, 0.5])
def test_the_floor_is_the_exact_constrained_maximum(least, rng, key):
    whole = rng.integers(0, 9, (300, 2))
    x = np.c_[whole, whole.sum(1), np.zeros((300, 2)), rng.random(300) < 0.02] * [1, 1, 1, 1, 1, 10]
    model = Mixture(Gaussian(min_variance=least), 1)
    right = clipped(x, least or FLOOR * np.array([1, 1, 1, 1, 1, 100]))
    fitted = jaxem.fit(model, x, key=key).params
    stepped = jaxem.m_step(model, fitted, x, np.ones((300, 1)))
    summed = jaxem.maximize(model, fitted, jaxem.statistics(model, fitted, x))
    for params in fitted, stepped, summed:
        assert_allclose(params.components.covariance[0], right, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("code", ["EVV", "VEE", "EEV", "VVE", "VEI", "VII"])
def test_min_variance_holds_with_two_constant_columns(code, blobs, key):
    model = Mixture(Gaussian(code, min_variance=0.01), 3)
    result = jaxem.fit(model, np.c_[blobs, np.zeros((600, 2))], key=key, restarts=1)
    assert result.converged and np.linalg.eigvalsh(np.float64(result.params.components.covariance)).min() > 0.0099


def test_a_floor_has_the_right_derivative(rng, x64):
    x = np.c_[rng.normal(size=(50, 2)), np.zeros((50, 2))] @ rng.normal(size=(4, 4))
    model = Mixture(Gaussian(min_variance=0.1), 1)
    start = model.params(weights=[1.0], components={"mean": np.zeros((1, 4)), "covariance": np.eye(4)})
    way = rng.normal(size=x.shape)
    slope = jax.grad(lambda x: jaxem.m_step(model, start, x, np.ones((50, 1))).components.covariance.sum())(x)
    difference = (clipped(x + 1e-6 * way, 0.1) - clipped(x - 1e-6 * way, 0.1)).sum() / 2e-6
    assert np.vdot(slope, way) == pytest.approx(difference, rel=1e-5)


@pytest.mark.filterwarnings("error::jaxem.FitWarning")
def test_a_floor_that_was_asked_for_is_monotone_and_quiet(rng, key):
    x = rng.normal(size=(900, 6)) * np.repeat([1e-4, 0.02, 1], 300)[:, None]
    model, options = Mixture(Gaussian(min_variance=1e-6), 3), {"tol": 0, "max_steps": 30, "history": 30}
    result = jaxem.fit(model, x - x.mean(1, keepdims=True), key=key, restarts=1, algorithm=jaxem.EM(), **options)
    assert result.collapsed.all() and np.diff(result.history).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "law"),
    [
        (jaxem.LogNormal(), lambda p: stats.lognorm(p.sigma, scale=np.exp(p.mu))),
        (jaxem.Gamma(), lambda p: stats.gamma(p.shape, scale=1 / p.rate)),
        (jaxem.Beta(), lambda p: stats.beta(p.alpha, p.beta)),
        (jaxem.Exponential(), lambda p: stats.expon(scale=1 / p.rate)),
    ],
    ids=["LogNormal", "Gamma", "Beta", "Exponential"],
)
def test_positive_families_are_no_narrower_than_the_step(family, law, key):
    x, model = np.repeat([0.5, 0.51], [999, 1]) - 0.5 * isinstance(family, jaxem.Exponential), Mixture(family, 1)
    fitted = law(jax.tree.map(np.float64, jaxem.init(model, x, key=key).components))
    assert fitted.std().item() == pytest.approx(0.01 * FLOOR**0.5, rel=0.01)


def test_regressions_and_chains_have_the_floor_too(rng, key):
    u = rng.integers(9, size=200)
    line = jaxem.init(Mixture(jaxem.LinearRegression(), 1), (u, 3 * u + 1), key=key)
    assert line.components.scale[0] == pytest.approx(3 * FLOOR**0.5, rel=1e-3)
    chain = jaxem.fit(jaxem.HMM(Gaussian(), 2), np.arange(200) // 25 % 2 * 0.2, key=key).params
    assert_allclose(chain.components.variance, 0.04 * FLOOR, rtol=1e-3)


@pytest.mark.parametrize("redundant", [lambda x: 0 * x, lambda x: 0 * x + 2024, lambda x: x], ids=["0", "2024", "copy"])
@pytest.mark.parametrize("change", [1e-3, 1.0, 1e4])
def test_a_redundant_column_leaves_later_predictions_alone(redundant, change, blobs, key):
    model, column = Mixture(Gaussian(), 3), redundant(blobs[:, 0])
    params = jaxem.fit(model, np.c_[blobs, column], key=key).params
    later = np.c_[blobs, column + change]
    assert_array_equal(jaxem.predict(model, params, later), jaxem.predict(model, params, np.c_[blobs, column]))
    assert np.isfinite(jaxem.log_prob(model, params, later)).all()


def test_raw_digits_score_as_well_as_with_a_tuned_ridge(rng, key):
    x, y = load_digits(return_X_y=True)
    train, test = np.split(rng.permutation(x), [1400])
    test = test + rng.uniform(-0.5, 0.5, test.shape)
    model = Mixture(Gaussian("diag"), 10)
    params = jaxem.fit(model, train, key=key).params
    peer = GaussianMixture(10, covariance_type="diag", reg_covar=1 / 6, random_state=0).fit(train)
    assert jaxem.log_prob(model, params, test).mean() > peer.score(test) - 2
    assert adjusted_rand_score(y, jaxem.predict(model, params, x)) > 0.45


def test_fewer_rows_than_columns_give_the_clusters_and_a_usable_density(rng, key):
    z = rng.integers(3, size=160)
    x = rng.normal(size=(3, 90))[z] + rng.normal(size=(160, 90))
    model = Mixture(Gaussian(), 3)
    params = jaxem.fit(model, x[:60], key=key).params
    assert adjusted_rand_score(z, jaxem.predict(model, params, x)) > 0.95
    assert jaxem.log_prob(model, params, x[60:]).mean() > -4 * 90  # the true model has −1.4 a column


# Soundness.


def test_a_histogram_is_its_rows(key):
    centres = np.arange(100) + 0.5
    counts = np.round(3500 * stats.norm.pdf(centres, 50, 12) + 1500 * stats.norm.pdf(centres, 54, 1))

    def loss(p):
        parts = stats.norm.pdf(centres[:, None], p[1:3], p[3:])
        return -counts @ np.log(parts @ [p[0], 1 - p[0]])

    right = -optimize.minimize(loss, [0.7, 50, 54, 12, 1], method="Nelder-Mead").fun
    result = jaxem.fit(Mixture(Gaussian(), 2), Data(centres, weights=counts), key=key)
    assert result.flaw == Flaw.SOUND and result.log_likelihood == pytest.approx(right, abs=0.05)


def test_components_that_each_sit_on_one_answer_are_spikes(rng, key):
    x = rng.choice([1.0, 2.0, 3.0], 300)
    result = jaxem.fit(Mixture(Gaussian(), 3), x, key=key, restarts=1, init="kmeans++")
    assert result.collapsed.all() and result.flaw == Flaw.SPIKE == result.runs.flaw[0] == 2


def test_normal_samples_get_no_narrow_component(rng, key):
    for x in rng.normal(size=(40, 120)):
        result = jaxem.fit(Mixture(Gaussian(), 2), x, key=key)
        assert result.flaw != Flaw.SOUND or result.params.components.variance.min() > 1e-4


# Float32, judged against the fit.


def timestamps(rng):
    start = 1.7e9 + rng.random(1000) * 86400
    return np.c_[start, start + rng.choice([600, 3000], 1000) * (1 + 0.2 * rng.normal(size=1000))]


def test_rounding_that_hides_in_a_difference_of_columns(rng, key):
    x, model = timestamps(rng), Mixture(Gaussian(), 2)
    with pytest.raises(ValueError, match="float32 is too coarse"):
        jaxem.fit(model, x, key=key)
    assert jax.jit(lambda x: jaxem.fit(model, x, key=key).flaw)(jnp.asarray(x)) == Flaw.ROUNDED
    assert jaxem.fit(model, x - 1.7e9, key=key).flaw == Flaw.SOUND


def test_harmless_rounding_is_not_refused(rng, key):
    model, saturated = Mixture(Gaussian(), 1), 1 / (1 + np.exp(-8 * rng.normal(size=1000) - 10))
    assert_allclose(jaxem.fit(model, saturated, key=key).params.components.variance, saturated.var(), rtol=1e-4)
    times = np.sort(1.7e9 + 1e5 * rng.normal(size=4000))
    streamed = jaxem.fit_stream(model, np.split(times, 200), key=key)
    assert_allclose(streamed.params.components.variance, times.var(), rtol=1e-3)


def test_a_stream_that_rounding_ruins_is_refused(rng, key):
    with pytest.raises(ValueError, match="float32 is too coarse"):
        jaxem.fit_stream(Mixture(Gaussian(), 2), np.split(timestamps(rng), 4), key=key)


@pytest.mark.parametrize(("code", "supported"), [("VVV", 1), ("VVI", 1), ("EVI", 0), ("VII", 0)])
def test_a_shared_floor_excuses_no_spike_on_a_coarser_column(code, supported, faithful):
    model = Mixture(Gaussian(code), 2)
    assert survey(model, jaxem.prepare(model, faithful), None)[1].supported == supported


@pytest.mark.parametrize("code", ["VVV", "VVI"])
def test_the_resolution_of_one_column_excuses_no_spike_in_another(code, faithful, key):
    """The waiting times are whole minutes, and eight eruptions last exactly 4.5."""
    result = jaxem.fit(Mixture(Gaussian(code), 6), faithful, key=key)
    assert result.flaw == Flaw.SOUND and result.params.components.variance[:, 0].min() > 1e-6
