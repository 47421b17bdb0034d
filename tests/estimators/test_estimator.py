import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxem
from jaxem.sklearn import GaussianMixture

ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "lower_bounds_")
PRECISIONS = {
    "full": [[[1.0, 0.3], [0.3, 2.0]], np.eye(2)],
    "tied": [[1.0, 0.3], [0.3, 2.0]],
    "diag": [[1.0, 2.0], [0.5, 1.0]],
    "spherical": [1.0, 0.5],
}


@pytest.mark.filterwarnings("ignore::jaxem.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks():
    assert {check["status"] for check in check_estimator(GaussianMixture())} <= {"passed", "skipped"}


def test_it_takes_every_argument_of_scikit_learns():
    assert GaussianMixture().get_params().keys() == mixture.GaussianMixture().get_params().keys()


@pytest.mark.parametrize("structure", PRECISIONS)
def test_plain_steps_give_scikit_learns_attributes_and_methods(structure, overlapping):
    start = {"weights_init": [0.4, 0.6], "means_init": [[1, 1], [3, 5]], "precisions_init": PRECISIONS[structure]}
    options = {"covariance_type": structure, "tol": 0, "max_iter": 5, "reg_covar": 0, "random_state": 0}
    with pytest.warns(ConvergenceWarning):
        ours = GaussianMixture(2, **start, **options).fit(overlapping)
    with pytest.warns(ConvergenceWarning):
        theirs = mixture.GaussianMixture(2, **start, **options).fit(overlapping)
    for name in ATTRIBUTES:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9, strict=True)
    for name in ("score_samples", "predict_proba", "predict", "score", "aic", "bic"):
        assert_allclose(getattr(ours, name)(overlapping), getattr(theirs, name)(overlapping), rtol=1e-8, strict=True)
    assert (ours.n_iter_, ours.converged_) == (5, False)
    x, z = ours.sample(20_000)
    assert_allclose(x[z == 0].mean(0), theirs.means_[0], atol=0.05)
    assert_allclose(np.cov(x.T), np.cov(theirs.sample(20_000)[0].T), atol=0.15)


def test_the_defaults_reach_the_maximum_and_keep_float64(overlapping):
    x = overlapping + 1e9
    ours = GaussianMixture(2, random_state=0).fit(x)
    best = mixture.GaussianMixture(2, tol=1e-10, max_iter=10_000, random_state=0).fit(overlapping)
    assert ours.converged_ and ours.means_.dtype == np.float64 and not jax.config.jax_enable_x64
    assert_allclose(ours.bic(x), best.bic(overlapping), atol=0.05)
    assert_allclose(ours.lower_bound_, ours.score(x))
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict_proba(x), ours.predict_proba(x))


def test_float32_stays_float32_under_x64(overlapping, x64):
    x = overlapping.astype(np.float32)
    ours = GaussianMixture(2, means_init=[[0, 0], [2, 2]]).fit(x)
    assert {ours.means_.dtype, ours.precisions_.dtype, ours.score_samples(x).dtype} == {np.dtype(np.float32)}


def test_reg_covar_is_a_floor_and_without_it_a_collapse_warns(overlapping):
    x = overlapping * [1, 0]
    with pytest.warns(jaxem.FitWarning, match="reg_covar"):
        GaussianMixture(random_state=0).fit(x)
    floored = GaussianMixture(reg_covar=0.01, means_init=[[0, 0]]).fit(x)
    assert_allclose(floored.covariances_[0], np.diag([x[:, 0].var(), 0.01]), rtol=1e-6, atol=1e-12)


def test_sample_weight_is_repetition(overlapping, rng):
    counts = rng.integers(0, 3, len(overlapping))
    rows = np.repeat(overlapping, counts, axis=0)
    weighted = GaussianMixture(2, random_state=0).fit(overlapping, sample_weight=counts)
    assert_allclose(
        weighted.bic(overlapping, counts), GaussianMixture(2, random_state=0).fit(rows).bic(rows), atol=0.05
    )


def test_a_grid_search_over_a_pipeline_finds_two_clusters(overlapping):
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    overlapping[400:] += 3
    folds = KFold(7, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 2]}, cv=folds).fit(overlapping)
    assert search.best_params_ == {"gaussianmixture__n_components": 2}


def test_partial_and_warm_starts(overlapping, capsys):
    ours = GaussianMixture(2, means_init=[[2, 2], [0, 0]], warm_start=True, verbose=2, verbose_interval=1)
    steps, score = ours.fit(overlapping).n_iter_, ours.lower_bound_
    assert ours.means_[0, 0] > ours.means_[1, 0]
    assert capsys.readouterr().out.count("Iteration") == steps
    assert_allclose(ours.fit(overlapping).lower_bounds_[0], score)
    from_weights = GaussianMixture(2, weights_init=[0.5, 0.5], n_init=2, random_state=0).fit(overlapping)
    assert_allclose(from_weights.lower_bound_, score, atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_warm_starts_of_one_step_converge_at_the_maximum(overlapping):
    ours = GaussianMixture(2, means_init=[[2, 2], [0, 0]], warm_start=True, max_iter=1)
    assert not ours.fit(overlapping).converged_
    assert any(ours.fit(overlapping).converged_ for _ in range(50))
    best = mixture.GaussianMixture(2, tol=1e-10, max_iter=10_000, random_state=0).fit(overlapping)
    assert_allclose(ours.bic(overlapping), best.bic(overlapping), atol=0.05)


def test_threads_leave_no_filter_on_our_warnings(overlapping):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: GaussianMixture(2, means_init=[[2, 2], [0, 0]]).fit(overlapping), range(16)))
    assert not [entry for entry in warnings.filters if entry[0] == "ignore" and entry[2] is jaxem.FitWarning]


def test_diagonal_covariances_are_never_made_into_matrices(rng):
    ours, theirs = (
        cls(2, covariance_type="diag", random_state=0) for cls in (GaussianMixture, mixture.GaussianMixture)
    )
    means, variances = rng.normal(size=(2, 100_000)), 1 + rng.random((2, 100_000))
    for estimator in (ours, theirs):
        estimator.weights_, estimator.means_ = np.array([0.3, 0.7]), means
        estimator.covariances_, estimator.precisions_cholesky_ = variances, variances**-0.5
    assert_allclose(ours.to_jaxem()[1].components.variance, variances, rtol=1e-5)
    assert_allclose(ours.sample(5)[0], theirs.sample(5)[0])


def test_attributes_set_by_hand_are_used(overlapping):
    ours, theirs = GaussianMixture(2), mixture.GaussianMixture(2)
    for estimator in (ours, theirs):
        estimator.weights_, estimator.means_ = np.array([0.3, 0.7]), np.array([[0.0, 0.0], [2.0, 1.0]])
        estimator.precisions_cholesky_ = np.linalg.cholesky(PRECISIONS["full"])
    assert_allclose(ours.score_samples(overlapping), theirs.score_samples(overlapping))
    assert_allclose(jaxem.log_prob(*ours.to_jaxem(), overlapping), theirs.score_samples(overlapping), rtol=1e-5)


@pytest.mark.parametrize(
    "bad",
    [
        {"n_components": 0},
        {"n_components": 601},
        {"covariance_type": "VVV"},
        {"tol": -1},
        {"reg_covar": np.nan},
        {"max_iter": 1.5},
        {"n_init": 0},
        {"init_params": "best"},
        {"weights_init": [0.5]},
        {"means_init": [0.0, 0.0]},
        {"precisions_init": [[[1.0, 2.0], [2.0, 1.0]]]},
        {"precisions_init": [[1.0, 0.0]], "covariance_type": "diag"},
        {"precisions_init": [[[1.0, 0.5], [0.0, 1.0]]]},
    ],
)
def test_a_bad_argument_is_named(bad, overlapping):
    with pytest.raises(ValueError, match=next(iter(bad))):
        GaussianMixture(**bad).fit(overlapping)
