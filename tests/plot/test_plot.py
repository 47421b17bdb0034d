import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.patches import Ellipse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxem
from jaxem import plot
from jaxem.models.distributions import Normal
from jaxem.plot.search import _labels

matplotlib.use("agg")

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)
MEAN = np.array([[0.0, 0.0, 5.0], [8.0, 100.0, -5.0]])
COVARIANCE = np.array([[[1, 8, 0], [8, 100, 3], [0, 3, 2]], np.diag([2, 50, 1])], float)
BROKEN_MATH = r"cost $\nosuch{$"  # drawing it as mathtext would raise


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def drawn():
    params = MODEL.params(weights=[0.4, 0.6], components={"mean": MEAN, "covariance": COVARIANCE})
    return params, *map(np.asarray, jaxem.sample(MODEL, params, 4000, key=jax.random.key(0)))


def share_inside(ellipse, points):
    return np.mean(np.sum(ellipse.get_patch_transform().inverted().transform(points) ** 2, 1) < 1)


def test_importing_jaxem_imports_no_extra():
    script = "import sys, jaxem; print(sorted({'matplotlib', 'pandas', 'polars', 'sklearn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_each_ellipse_holds_its_share_of_its_component(drawn):
    params, x, z = drawn
    _, given = plt.subplots()
    assert plot.ellipses(MODEL, params, x, ax=given, columns=[1, 0], mass=0.8) is given
    for component, ellipse in enumerate(given.patches):
        assert_allclose(ellipse.center, MEAN[component, [1, 0]])
        assert_allclose(share_inside(ellipse, x[z == component][:, [1, 0]]), 0.8, atol=0.03)
    dots = given.collections[0]
    first = dots.get_offsets()[:, 0] < 50
    assert_allclose(dots.get_facecolors()[first, :3] - given.patches[0].get_edgecolor()[:3], 0)


@pytest.mark.parametrize("columns", [[0, 1], [1, 0]])
def test_ellipses_do_not_mind_the_units(columns, drawn):
    scale, x = np.array([1e9, 1e-10, 1]), drawn[1]
    components = {"mean": MEAN * scale, "covariance": COVARIANCE * np.outer(scale, scale)}
    ax = plot.ellipses(MODEL, MODEL.params(weights=[0.4, 0.6], components=components), x * scale, columns=columns)
    assert_allclose(share_inside(ax.patches[0], (x * scale)[drawn[2] == 0][:, columns]), 0.95, atol=0.02)


def test_ellipses_of_heavy_tails_hold_their_share_too(key):
    model = jaxem.Mixture(jaxem.StudentT(), 1)
    params = model.params(weights=[1.0], components={"mean": MEAN[:1], "scale": COVARIANCE[:1], "df": [3.0]})
    x = stats.multivariate_t(MEAN[0], COVARIANCE[0], df=3, seed=0).rvs(4000)
    assert_allclose(share_inside(plot.ellipses(model, params, x).patches[0], x[:, :2]), 0.95, atol=0.015)


def test_pairs_puts_each_column_on_its_row_and_column_and_keeps_names_as_text(drawn):
    params, x, _ = drawn
    axes = plot.pairs(MODEL, params, pd.DataFrame(x, columns=["a", BROKEN_MATH, "c"]))
    assert [ax.get_xlabel() for ax in axes[-1]] == [ax.get_ylabel() for ax in axes[:, 0]] == ["a", BROKEN_MATH, "c"]
    assert_allclose([p.center for p in axes[2, 1].patches if isinstance(p, Ellipse)], MEAN[:, [1, 2]])
    axes[0, 0].figure.canvas.draw()


def test_the_density_is_the_marginal_and_the_histogram_is_weighted(drawn):
    params, x, z = drawn
    weights = 1.0 * (z == 0)
    ax = plot.density(MODEL, params, jaxem.Data(np.where(weights[:, None], x, np.nan), weights), column=1)
    grid, total = ax.lines[0].get_data()
    expected = np.array([0.4, 0.6]) * stats.norm.pdf(grid[:, None], MEAN[:, 1], COVARIANCE[:, 1, 1] ** 0.5)
    assert_allclose(total, expected.sum(1), rtol=1e-4)
    assert_allclose(ax.lines[1].get_ydata(), expected[:, 0], rtol=1e-4)
    assert max(bar.get_x() for bar in ax.patches) < 50


def test_counts_and_levels_get_a_bar_each():
    frame = pd.DataFrame({"visits": [0, 1, 1, 4], "coat": [BROKEN_MATH, "plain", "plain", "plain"]})
    model = jaxem.Mixture(jaxem.family_for(frame, {"visits": jaxem.Poisson()}), 2)
    parts = {"visits": {"rate": [[1.0], [3.0]]}, "categorical": {"probs": [[[0.2, 0.8]], [[0.6, 0.4]]]}}
    params = model.params(weights=[0.5, 0.5], components=parts)
    ax = plot.density(model, params, frame)
    assert_allclose([bar.get_height() for bar in ax.patches], [0.25, 0.5, 0, 0, 0.25])
    assert_allclose(ax.lines[0].get_ydata(), stats.poisson.pmf(np.arange(5)[:, None], [1, 3]).mean(1), rtol=1e-5)
    ax = plot.density(model, params, frame, column="coat")
    assert [text.get_text() for text in ax.get_xticklabels()] == [BROKEN_MATH, "plain"]
    assert_allclose(ax.lines[0].get_ydata(), [0.4, 0.6], rtol=1e-5)
    ax.figure.canvas.draw()
    with pytest.raises(ValueError, match="Ellipses need two columns"):
        plot.ellipses(model, params, frame)


def test_states_cover_the_runs_of_one_ragged_sequence():
    model = jaxem.HMM(jaxem.Gaussian(), 2)
    components = {"mean": [[0.0], [10.0]], "covariance": [[1.0]]}
    params = model.params(initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]], components=components)
    data = [[0.0] * 7, [10.0, 10.0, 0.0, 0.0, 10.0]]
    ax = plot.states(model, params, data, sequence=1)
    spans = [[tuple(path.get_extents().intervalx) for path in band.get_paths()] for band in ax.collections]
    assert spans == [[(1.5, 3.5)], [(-0.5, 1.5), (3.5, 4.5)]]
    assert_array_equal(ax.lines[0].get_ydata(), data[1])
    grid, total = plot.density(model, params, data).lines[0].get_data()
    assert_allclose(total, stats.norm.pdf(grid[:, None], [0, 10]) @ [0.75, 0.25], rtol=1e-4)
    with pytest.raises(ValueError, match="no sequence 2"):
        plot.states(model, params, data, sequence=2)


def test_the_criterion_the_history_and_the_restarts(faithful, key):
    models = [jaxem.Mixture(jaxem.Gaussian(), k) for k in (2, 1)] + [jaxem.Mixture(jaxem.Poisson(), 1)]
    selection = jaxem.select(models, faithful, key=key, restarts=3, history=20)
    ax, result = plot.criterion(selection), selection.result
    assert_allclose(ax.lines[0].get_xydata(), [[1, 2607.62], [2, 2322.19]], atol=0.02)
    assert_allclose(ax.lines[-1].get_xydata(), [[2, 2322.19]], atol=0.02)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["Gaussian", "Poisson"]
    ax = plot.history(result, ax=plot.history(result), label=BROKEN_MATH)
    assert_array_equal(ax.lines[0].get_ydata(), result.history)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [BROKEN_MATH]
    ax.figure.canvas.draw()
    assert_array_equal(plot.restarts(result).lines[0].get_ydata(), result.runs.log_likelihood)
    with pytest.raises(ValueError, match="no history"):
        plot.history(result.replace(history=np.zeros(0)))


def test_a_fan_follows_its_series():
    frame = pd.DataFrame({"other": np.zeros(5), "level": np.arange(5.0)})
    mean, variance = np.float32([[[0, 5], [0, 6]]]), np.float32([1, 4])[None, :, None, None]
    future = Normal(jnp.asarray(mean), jnp.asarray(variance * np.eye(2)))
    ax = plot.forecast(frame, future, column="level", masses=[0.95], last=3)
    assert_allclose(ax.lines[0].get_xydata(), [[2, 2], [3, 3], [4, 4]])
    assert_allclose(ax.lines[1].get_xydata()[-2:], [[5, 5], [6, 6]])
    assert_allclose(ax.collections[0].get_paths()[0].get_extents().intervaly, 6 + 1.96 * np.array([-2, 2]), 1e-4)
    assert ax.get_ylabel() == "level"
    with pytest.raises(ValueError, match="no sequence 1"):
        plot.forecast(frame, future, sequence=1)


def test_the_legend_names_only_what_differs_between_products():
    frame = pd.DataFrame({"mass": [1.5, 2.5], "coat": ["plain", "spotted"]})
    families = [jaxem.family_for(frame, numeric=jaxem.Gaussian(name)) for name in ("diag", "full")]
    assert _labels([jaxem.Mixture(family, 2) for family in families]) == ["diag", "full"]


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (plot.ellipses, {"columns": [0, "mass"]}, "no column 'mass'"),
        (plot.ellipses, {"columns": [0, 1, 2]}, "takes two columns"),
        (plot.ellipses, {"mass": 95}, "between 0 and 1"),
        (plot.pairs, {"axes": [1, 2]}, "must have shape"),
        (plot.density, {"column": 3}, "no column 3"),
        (plot.states, {}, "draws an HMM"),
    ],
)
def test_a_bad_option_is_named(draw, options, message, drawn):
    with pytest.raises(ValueError, match=message):
        draw(MODEL, *drawn[:2], **options)
