import jax
import numpy as np
import pytest
from hmmlearn.vhmm import VariationalGaussianHMM
from numpy.testing import assert_allclose
from scipy import stats

import jaxem
from jaxem import HMM, Data, Gaussian, Mixture, Variational, priors

MODEL = Variational(Mixture(Gaussian(), 8, prior=priors.DirichletProcess(1.0)))


@pytest.fixture
def fitted(blobs, key):
    return jaxem.fit(MODEL, blobs, key=key)


def test_it_prunes_in_any_units_and_weight_3_is_the_row_three_times(blobs, key, fitted):
    assert fitted.converged and fitted.flaw == 0 and not fitted.collapsed.any()
    assert_allclose(fitted.params.weights, [1 / 3] * 3 + [0] * 5, atol=0.005)
    scaled = jaxem.fit(MODEL, blobs * [1e4, 1e-4], key=key)
    assert_allclose(scaled.log_likelihood, fitted.log_likelihood, atol=0.05)
    weighted, repeated = (
        jaxem.fit(MODEL, data, key=key) for data in (Data(blobs[::2], np.full(300, 3.0)), blobs[::2].repeat(3, 0))
    )
    assert_allclose(weighted.log_likelihood, repeated.log_likelihood, atol=0.05)


def test_merges_unite_the_parts_of_a_large_cluster(rng, key):
    result = jaxem.fit(MODEL, rng.normal(size=(1000, 2)) + 9 * (np.arange(1000) < 40)[:, None], key=key)
    assert_allclose(result.params.weights[:3], [0.96, 0.04, 0], atol=0.003)


@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
def test_a_copied_column_does_not_favour_merging(rng, key):
    x = rng.normal(np.arange(600) % 3 * 5.0)
    assert_allclose(jaxem.fit(MODEL, np.c_[x, 2 * x], key=key).params.weights[:3], 1 / 3, atol=0.02)


def test_select_ranks_by_the_bound(blobs, key):
    models = [Variational(Mixture(Gaussian(), k, prior=priors.DirichletProcess(1.0))) for k in (1, 2, 3)]
    selection = jaxem.select(models, blobs, key=key, criterion="bic")
    assert selection.model.k == 3 and "evidence bound" in repr(selection)
    assert_allclose([row["bic"] for row in selection.table], [-2 * r.log_likelihood for r in selection.results])


def test_the_parameters_keep_their_prior_for_later_calls_and_files(blobs, fitted, tmp_path):
    jaxem.save(tmp_path / "fit.npz", MODEL, fitted.params)
    model, params = jaxem.load(tmp_path / "fit.npz")
    assert_allclose(params.components.prior.mean[0], blobs.mean(0), rtol=1e-5)
    assert_allclose(jaxem.bic(model, params, blobs), -2 * fitted.log_likelihood, rtol=1e-6)


def test_summary_and_the_predictive(blobs, fitted):
    summary, q = jaxem.summary(MODEL, fitted.params, blobs), jax.device_get(fitted.params.components)
    assert summary.fit[0]["used"] == len(summary.components) == 3
    assert_allclose(summary.fit[0]["bound"], fitted.log_likelihood, rtol=1e-6)
    row = next(row for row in summary.estimates if row["name"] == "mean[0]")
    df, scales = np.float64(q.df - 1), q.covariance * (q.df / (q.df - 1) / q.strength)[:, None, None]
    assert_allclose(
        [row["lower"], row["upper"]], stats.t(df[0], q.mean[0, 0], scales[0, 0, 0] ** 0.5).interval(0.95), 1e-5
    )
    parts = [
        stats.multivariate_t(*part) for part in zip(q.mean, scales * (1 + q.strength)[:, None, None], df, strict=True)
    ]
    law, x = jaxem.distribution(MODEL, fitted.params), 2 * blobs[::60]
    assert_allclose(law.log_prob(x), np.log(fitted.params.weights @ np.array([part.pdf(x) for part in parts])), 1e-4)
    assert_allclose(law.mean, blobs.mean(0), atol=0.05)


def test_stochastic_variational_inference_on_a_stream(blobs, rng, key, fitted):
    batches = np.split(rng.permutation(blobs), 6)
    result = jaxem.fit_stream(MODEL, batches, key=key, algorithm=jaxem.Online(100))
    assert_allclose(result.log_likelihood, fitted.log_likelihood, atol=0.05)


def test_an_hmm_follows_hmmlearn_step_by_step(rng, x64):
    lengths, k = [40, 7, 25], 3
    x = rng.normal(3.0 * (np.arange(72) // 9 % 2)[:, None], size=(72, 2))
    peer = VariationalGaussianHMM(k, n_iter=1, random_state=0).fit(x, lengths)

    def values(suffix):
        start, moves, mean, strength, df, scale = (
            getattr(peer, f"{name}_{suffix}_") for name in ("startprob", "transmat", "means", "beta", "dof", "scale")
        )
        return np.vstack([start, moves]), (mean, strength, df, scale)

    chain, normal = values("prior")
    prior = {"initial": priors.Dirichlet(chain[0]), "transition": priors.Dirichlet(chain[1:])}
    model = Variational(HMM(Gaussian(prior=priors.NormalInverseWishart(*normal)), k, prior=prior))
    chain, (mean, strength, df, scale) = values("posterior")
    components = {"mean": mean, "covariance": scale / df[:, None, None], "sizes": {"df": df, "strength": strength}}
    start, sequences = model.params(concentration=chain, components=components), np.split(x, [40, 47])
    result = jaxem.fit(model, sequences, init=start, algorithm=jaxem.EM(), tol=0, max_steps=4, history=4)

    peer.set_params(init_params="")
    bounds = [peer.fit(x, lengths).monitor_.history[-1] for _ in range(4)]
    chain, (mean, _, df, scale) = values("posterior")
    assert_allclose(np.exp(result.params.mixing.logits), chain, rtol=1e-7)
    assert_allclose(result.params.components.mean, mean, rtol=1e-7)
    assert_allclose(result.params.components.covariance, scale / df[:, None, None], rtol=1e-7)
    assert_allclose(-3 * result.history + x.size * np.log(2 * np.pi) / 2, bounds, rtol=1e-7)  # hmmlearn leaves out 2π


def test_an_hmm_of_counts_keeps_the_states_that_it_needs(rng, key):
    model = Variational(HMM(jaxem.Poisson(), 4))
    result = jaxem.fit(model, rng.poisson(np.array([2, 9])[np.arange(500) // 25 % 2]), key=key)
    assert result.converged and not result.collapsed.any()
    assert_allclose(np.sort(result.params.components.rate[model.used(result.params), 0]), [2, 9], rtol=0.1)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Gaussian(), "Mixture or a jaxem.HMM"),
        (MODEL, "Mixture or a jaxem.HMM"),
        (Mixture(jaxem.StudentT(), 2), "conjugate prior"),
        (Mixture(jaxem.Product({"a": Gaussian(), "b": jaxem.Gamma()}), 2), "Gamma"),
        (Mixture([Gaussian(), jaxem.Exponential()]), "conjugate prior"),
        (HMM(Mixture(Gaussian(), 2), 2), "conjugate prior"),
        (Mixture(Gaussian("VEV"), 2), "VEV"),
        (Mixture(jaxem.Poisson(fixed={"rate": 1.0}), 2), "fixed"),
        (Mixture(jaxem.Multinomial(missing=True), 2), "missing"),
        (Mixture(Gaussian(), 2, gate=jaxem.LinearGate()), "gate"),
        (Mixture(Gaussian(), 2, background=jaxem.Uniform(0, 1)), "background"),
    ],
)
def test_what_is_not_conjugate_is_refused(model, cause):
    with pytest.raises(ValueError, match=cause):
        Variational(model)


def test_other_misuse_is_named(blobs, key):
    with pytest.raises(ValueError, match="proper"):
        jaxem.fit(Variational(Mixture(Gaussian(prior=priors.NormalInverseWishart(0, 1, 1, 1)), 2)), blobs, key=key)
    with pytest.raises(ValueError, match="no AIC"):
        jaxem.select([MODEL], blobs, key=key, criterion="aic")
    with pytest.raises(ValueError, match="Variational"):
        plain = MODEL.model.replace(k=1)
        jaxem.fit(plain, blobs, init=plain.params(weights=[1], components={"mean": [[0, 0]], "covariance": np.eye(2)}))
