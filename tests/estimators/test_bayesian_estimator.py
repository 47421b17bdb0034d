import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.utils.estimator_checks import check_estimator

import jaxem
from jaxem.sklearn import BayesianGaussianMixture


@pytest.mark.filterwarnings("ignore::jaxem.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks_of_the_interface():
    """The other checks compile for many shapes, and cover the code that `GaussianMixture` shares."""
    checks = check_estimator(BayesianGaussianMixture(n_init=1), legacy=False)
    assert {check["status"] for check in checks} <= {"passed", "skipped"}
    assert BayesianGaussianMixture().get_params().keys() == mixture.BayesianGaussianMixture().get_params().keys()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("structure", "weights"),
    [("full", "process"), ("tied", "distribution"), ("diag", "distribution"), ("spherical", "process")],
)
def test_plain_steps_from_one_start_follow_scikit_learns(structure, weights, overlapping):
    options = {"covariance_type": structure, "weight_concentration_prior_type": f"dirichlet_{weights}"}
    options |= {"n_components": 3, "tol": 0, "reg_covar": 0, "warm_start": True, "mean_precision_prior": 0.3}
    theirs = mixture.BayesianGaussianMixture(max_iter=1, random_state=0, **options).fit(overlapping)
    ours = BayesianGaussianMixture(max_iter=5, **options)
    fitted = [name for name in vars(theirs) if name.endswith("_")]
    vars(ours).update(copy.deepcopy({name: getattr(theirs, name) for name in fitted}))
    for estimator in (ours, theirs.set_params(max_iter=5)):
        estimator.fit(overlapping)
    for name in set(fitted) - {"lower_bound_", "lower_bounds_"}:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-8, strict=True, err_msg=name)
    for name in ("score_samples", "predict_proba", "predict", "score"):
        assert_allclose(getattr(ours, name)(overlapping), getattr(theirs, name)(overlapping), rtol=1e-7, strict=True)
    # scikit-learn takes the bound after each M-step, and jaxem after each E-step.
    in_turn = np.append(np.stack([ours.lower_bounds_, np.ravel(theirs.lower_bounds_)], 1), ours.lower_bound_)
    assert np.all(np.diff(in_turn) > 0)


def test_the_defaults_prune_and_beat_scikit_learns_bound(blobs):
    ours = BayesianGaussianMixture(n_components=8, random_state=0).fit(blobs)
    theirs = mixture.BayesianGaussianMixture(n_components=8, random_state=0, max_iter=1000).fit(blobs)
    assert ours.converged_ and len(set(ours.predict(blobs))) == 3 and ours.lower_bound_ > theirs.lower_bound_ - 0.01
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict_proba(blobs), ours.predict_proba(blobs))
    assert_allclose(jaxem.values(*ours.to_jaxem())["weights"], ours.weights_, rtol=1e-4)


@pytest.mark.parametrize(
    "bad",
    [
        {"weight_concentration_prior_type": "uniform"},
        {"weight_concentration_prior": 0},
        {"mean_precision_prior": -1.0},
        {"mean_prior": [0.0]},
        {"degrees_of_freedom_prior": 1},
        {"covariance_prior": [[1.0, 2.0], [2.0, 1.0]]},
        {"covariance_prior": [1.0, 1.0], "covariance_type": "spherical"},
    ],
)
def test_a_bad_prior_is_named(bad, blobs):
    with pytest.raises(ValueError, match=next(iter(bad))):
        BayesianGaussianMixture(**bad).fit(blobs)
