"""Every kind of model survives a file, and the files of version 1 in datasets/version_1 still load.

Those files are never written again. For a new kind of model, add a case and save its file once.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxem
from jaxem import HMM, Gaussian, Mixture, priors
from jaxem.steps import check_params
from jaxem.storage.description import describe, registry

FILES = Path(__file__).parents[1] / "datasets" / "version_1"

WEIGHTS, THREE_WEIGHTS = np.array([0.25, 0.75]), np.array([0.25, 0.7, 0.05])
REAL, POSITIVE = np.array([[0.0, 1.0], [-2.0, 3.0]]), np.array([[0.5, 1.0], [2.0, 3.0]])
SHARES = np.array([[0.9, 0.1], [0.2, 0.8]])
MATRICES = np.array([[[4.0, 2.0], [2.0, 1.25]], [[1.0, 0.0], [0.0, 9.0]]])
NORMAL = {"mean": REAL, "covariance": MATRICES}
LINE = {"intercept": np.array([0.0, -1.0]), "coefficients": np.array([[0.0, 0.0], [2.0, 0.5]])}
FRAME = pd.DataFrame({"mass/kg": [1.5, None], "coat": ["plain", "spötted"], "wild": [True, False], "age": [2, 3]})


def laplace(theta, x):
    return -jnp.abs(x - theta["centre"]).sum()


def anywhere(key, x):
    return {"centre": x[0]}


def mixture(family, components, weights=WEIGHTS, **options):
    return Mixture(family, 2, **options), {"weights": weights, "components": components}


def gated(gate, values):
    return Mixture(jaxem.Poisson(), 2, gate=gate), {"gate": values, "components": {"rate": POSITIVE}}


CASES = {
    "gaussian": mixture(Gaussian(), NORMAL),
    "gaussian_options": mixture(
        Gaussian(
            "diag",
            min_variance=0.5,
            prior=priors.NormalInverseWishart(0.0, 0.1, 4.0, np.eye(2)),
            fixed={"mean": [np.nan, 1.0]},
            missing=True,
        ),
        {"mean": np.array([[0.0, 1.0], [-2.0, 1.0]]), "covariance": MATRICES * np.eye(2)},
        prior=priors.Dirichlet([2.0, 3.0]),
    ),
    "gaussian_vee": mixture(Gaussian("VEE"), {"mean": REAL, "covariance": np.stack([MATRICES[0], 2 * MATRICES[0]])}),
    "noisy_gaussian": mixture(jaxem.NoisyGaussian(), NORMAL),
    "student_t": mixture(jaxem.StudentT(), {"mean": REAL, "scale": MATRICES, "df": np.array([3.0, 20.0])}),
    "factor_analyzer": mixture(jaxem.FactorAnalyzer(1), {"mean": REAL, "loadings": REAL[..., None], "noise": POSITIVE}),
    "poisson": mixture(jaxem.Poisson(prior=priors.Gamma(2.0, 1.0)), {"rate": POSITIVE}),
    "exponential": mixture(jaxem.Exponential(), {"rate": POSITIVE}),
    "gamma": mixture(jaxem.Gamma(), {"shape": POSITIVE, "rate": SHARES}),
    "log_normal": mixture(jaxem.LogNormal(), {"mu": REAL, "sigma": POSITIVE}),
    "beta": mixture(jaxem.Beta(), {"alpha": POSITIVE, "beta": SHARES}),
    "negative_binomial": mixture(jaxem.NegativeBinomial(), {"mean": POSITIVE, "dispersion": SHARES}),
    "zero_inflated": mixture(
        jaxem.ZeroInflated(jaxem.Poisson(prior=priors.Gamma(2.0, 1.0))), {"inflation": SHARES, "rate": POSITIVE}
    ),
    "von_mises_fisher": mixture(jaxem.VonMisesFisher(), {"direction": SHARES**0.5, "concentration": POSITIVE[1]}),
    "bernoulli": mixture(jaxem.Bernoulli(prior=priors.Beta(2.0, 3.0)), {"probs": SHARES}),
    "binomial": mixture(jaxem.Binomial(), {"probs": SHARES}),
    "multinomial": mixture(jaxem.Multinomial(), {"probs": SHARES}),
    "categorical": mixture(jaxem.Categorical([2, 3]), {"probs": np.array([[[0.4, 0.6, 0], THREE_WEIGHTS]] * 2)}),
    "linear_regression": mixture(
        jaxem.LinearRegression(prior=priors.NormalInverseGamma(0.0, 0.1, 2.0, 1.0)), LINE | {"scale": POSITIVE[0]}
    ),
    "poisson_regression": mixture(jaxem.PoissonRegression(), LINE),
    "logistic_regression": mixture(jaxem.LogisticRegression(), LINE),
    "product": mixture(jaxem.Product({"a": Gaussian(), "b": jaxem.Poisson()}), {"a": NORMAL, "b": {"rate": POSITIVE}}),
    "frame": mixture(
        jaxem.family_for(FRAME),
        {"numeric": NORMAL, "categorical": {"probs": SHARES[:, None]}, "boolean": {"probs": SHARES[:, :1]}},
    ),
    "unlike": mixture(
        [Gaussian(), jaxem.Poisson()], [{"mean": REAL[0], "covariance": MATRICES[0]}, {"rate": POSITIVE[1]}]
    ),
    "background": mixture(Gaussian(), NORMAL, THREE_WEIGHTS, background=jaxem.Uniform(-10.0, [10.0, 20.0])),
    "fixed": mixture(Gaussian(), NORMAL, fixed={"weights": [0.25, np.nan], "components": NORMAL}),
    "linear_gate": gated(jaxem.LinearGate(), LINE),
    "group_gate": gated(jaxem.GroupGate(2), {"weights": SHARES}),
    "hmm": (
        HMM(Gaussian(), 2, prior=priors.Dirichlet(2.0), fixed={"initial": WEIGHTS}),
        {"initial": WEIGHTS, "transition": SHARES, "components": NORMAL},
    ),
    "hmm_of_mixtures": (
        HMM(Mixture(jaxem.Poisson(), 2), 2, gate=jaxem.GroupGate(2)),
        {
            "initial": WEIGHTS,
            "gate": {"weights": np.stack([SHARES, SHARES[::-1]])},
            "components": {"weights": SHARES, "components": {"rate": np.stack([POSITIVE, 2 * POSITIVE])}},
        },
    ),
    "autoregression": mixture(
        jaxem.Autoregression(1), {"intercept": REAL, "coefficients": MATRICES[:, None] / 10, "covariance": MATRICES}
    ),
    "state_space": (
        jaxem.StateSpace(2, fixed={"transition_offset": 0}, missing=True),
        {
            **{"initial_mean": REAL[0], "initial_covariance": MATRICES[0]},
            **{"transition": SHARES, "transition_offset": np.zeros(2), "transition_covariance": MATRICES[1]},
            **{"emission": POSITIVE, "emission_offset": REAL[1], "emission_covariance": MATRICES[0]},
        },
    ),
    "variational": (
        jaxem.Variational(Mixture(jaxem.Poisson(), 2, prior=priors.DirichletProcess(1.0))),
        {"weights": np.array([22, 21]) / 43, "components": {"rate": POSITIVE}},  # 20 rows each, after breaking a stick
    ),
    "custom_family": mixture(jaxem.CustomFamily(laplace, anywhere), {"centre": REAL}),
    "custom_gate": gated(jaxem.CustomGate(laplace, anywhere), {"layers": [(REAL, WEIGHTS)]}),
    "custom_model": (jaxem.CustomModel(laplace, laplace, laplace), {"counts": np.array([1, 2]), "pair": (REAL, None)}),
}


def params_of(model, values):
    return jax.tree.map(jnp.asarray, values) if isinstance(model, jaxem.CustomModel) else model.params(**values)


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_version_1_loads_and_so_does_its_copy(name, tmp_path):
    model, values = CASES[name]
    given = [model] if name.startswith("custom") else []
    old = jaxem.load(FILES / f"{name}.npz", *given)
    jaxem.save(tmp_path / "copy", *old)
    for loaded, params in (old, jaxem.load(tmp_path / "copy", *given)):
        assert_same(loaded, model)
        assert_same(params if name == "custom_model" else jaxem.values(loaded, params), values)
    if name != "custom_model":
        check_params(*old)


def test_every_class_that_a_file_can_name_has_a_case():
    text = json.dumps([describe(model, "model", {}) for model, _ in CASES.values()])
    assert set(re.findall(r'"class": "(.*?)"', text)) == set(registry())


def test_a_model_with_code_must_be_given_and_be_of_the_same_kind():
    with pytest.raises(ValueError, match=r"\['anywhere', 'laplace'\].*load\(path, model\)"):
        jaxem.load(FILES / "custom_family.npz")
    with pytest.raises(ValueError, match=r"Poisson.*Exponential"):
        jaxem.load(FILES / "poisson.npz", CASES["exponential"][0])


def test_a_given_model_must_give_the_values_their_meaning(tmp_path):
    families, rates = [jaxem.Poisson(), jaxem.Exponential()], [{"rate": [1.0]}, {"rate": [2.0]}]
    model = jaxem.Mixture(families)
    jaxem.save(tmp_path / "fit", model, model.params(weights=[0.5, 0.5], components=rates))
    with pytest.raises(ValueError, match="is made of Poisson, but the given one of Exponential"):
        jaxem.load(tmp_path / "fit", jaxem.Mixture(families[::-1]))
    model = CASES["frame"][0]
    jaxem.load(FILES / "frame.npz", model)
    columns = tuple(column._replace(levels=column.levels and column.levels[::-1]) for column in model.family.columns)
    with pytest.raises(ValueError, match="its part 'categorical' is made of"):
        jaxem.load(FILES / "frame.npz", model.replace(family=model.family.replace(columns=columns)))


def test_containers_of_the_users_own_load_with_like(tmp_path):
    class Theta(NamedTuple):
        width: jax.Array
        centre: jax.Array

    model = CASES["custom_family"][0]
    params = model.params(weights=WEIGHTS, components=Theta(WEIGHTS, REAL))
    jaxem.save(tmp_path / "fit", model, params)
    with pytest.raises(ValueError, match=r"\['Theta'\]. Pass like="):
        jaxem.load(tmp_path / "fit", model)
    assert_same(jaxem.load(tmp_path / "fit", model, like=jax.tree.map(jnp.zeros_like, params))[1], params)
