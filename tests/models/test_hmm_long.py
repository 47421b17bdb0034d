"""Long sequences in float32, against hmmlearn in float64."""

import jax
import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem.data.padding import Slack
from jaxem.models.hmm import passes, recursions

MODEL = jaxem.HMM(jaxem.Gaussian("diag"), 3)
STICKY = 0.94 * np.eye(3) + 0.02
ONE_WAY = np.array([[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]])
LENGTH = 6001


def both(initial, transition, mean):
    """The same parameters for jaxem and for hmmlearn."""
    mean = np.array(mean, float)[:, None]
    peer = GaussianHMM(3, "diag", n_iter=1, init_params="", covars_prior=0, covars_weight=1)
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = np.array(initial), transition, mean, np.ones((3, 1))
    components = {"mean": mean, "covariance": np.ones((3, 1, 1))}
    return MODEL.params(initial=initial, transition=transition, components=components), peer


def stretches(rng, levels, length=LENGTH):
    x = np.asarray(levels, float)[np.arange(length) * len(levels) // length] + rng.normal(size=length)
    return x.astype(np.float32)[:, None]


def case(name, rng):
    even, x = [0.3, 0.3, 0.4], stretches(rng, rng.choice([0, 2, 5], 200))
    match name:
        case "sticky":
            return even, STICKY, [0, 2, 5], x
        case "outliers":
            x[[0, 100, 101, 3000, -1], 0] = [300, -1000, 1000, 50, -70]
            return even, STICKY, [0, 2, 5], x
        case "unvisited state":
            return even, STICKY, [0, 4, 1000], x
        case "long memory":
            return even, 0.9997 * np.eye(3) + 1e-4, [0, 0.03, 0.06], stretches(rng, [0, 0.06])
        case "cycle":
            return [0.9, 0.05, 0.05], np.roll(np.eye(3), 1, 1), [0, 0.02, 0.04], stretches(rng, [0.02])
        case "left to right":
            return [1.0, 0, 0], ONE_WAY, [0, 2, 5], stretches(rng, [0, 2, 5])
        case "outlier in a forbidden state":
            x = stretches(rng, [0, 2, 5])
            x[1] = 1000
            return [1.0, 0, 0], ONE_WAY, [0, 2, 5], x
        case "revived path":  # the best state falls hundreds of nats behind, seen from either end
            return even, np.eye(3), [0, 1, 9], stretches(rng, [0, 1, 1, 1, 0])


QUICK = ["sticky", "outliers", "unvisited state", "long memory", "cycle", "left to right"]


@pytest.mark.parametrize("name", [*QUICK, "outlier in a forbidden state", "revived path"])
def test_a_long_sequence_agrees_with_hmmlearn(name, rng):
    *values, x = case(name, rng)
    params, peer = both(*values)
    log_prob, marginals = peer.score_samples(x.astype(float))
    q = jaxem.e_step(MODEL, params, x)
    assert_allclose(jaxem.log_prob(MODEL, params, x), log_prob, rtol=1e-6)
    assert_allclose(q.marginals[0], marginals, atol=2e-4)
    assert_allclose(q.pairs[0].sum(2), marginals[:-1], atol=2e-4)
    if name != "long memory":  # there, paths tie to within rounding
        assert np.mean(jaxem.predict(MODEL, params, x)[0] != peer.predict(x.astype(float))) == 0

    stepped, visited = jaxem.maximize(MODEL, params, jaxem.statistics(MODEL, params, x)), marginals.sum(0) > 1
    with np.errstate(invalid="ignore"):
        peer.fit(x.astype(float))
    assert_allclose(stepped.initial, peer.startprob_, atol=2e-4)
    assert_allclose(stepped.transition[visited], peer.transmat_[visited], atol=1e-5)
    assert_allclose(stepped.components.mean[visited], peer.means_[visited], atol=1e-3)
    assert_allclose(stepped.components.covariance[visited], peer.covars_[visited], rtol=1e-3)
    assert_allclose(stepped.transition[~visited], params.transition[~visited])
    assert_allclose(stepped.components.mean[~visited], params.components.mean[~visited])
    assert not np.any(stepped.transition[params.transition == 0])


def test_the_scaled_recursion_serves_unless_it_underflows(rng):
    @jax.jit
    def is_accurate(params, rows):
        work = passes.Pass(MODEL, rows, rows.first)
        return recursions.smooth_scaled(work.trellis(params)[0], work.layout)[1]

    for name in [*QUICK, "revived path"]:
        *values, x = case(name, rng)
        assert is_accurate(both(*values)[0], jaxem.prepare(MODEL, x)) == (name in QUICK), name


def test_a_million_steps_with_outliers(rng):
    x = stretches(rng, rng.choice([0, 2, 5], 30_000), 1_000_000)
    x[rng.integers(len(x), size=20)] = 60
    params, peer = both([0.3, 0.3, 0.4], STICKY, [0, 2, 5])
    stats = jaxem.statistics(MODEL, params, x)
    stepped = jaxem.maximize(MODEL, params, stats)
    peer.fit(x.astype(float))
    assert abs(stats.log_likelihood - peer.monitor_.history[0]) < stats.rounding_error < 2
    assert_allclose(stepped.transition, peer.transmat_, rtol=1e-5)
    assert_allclose(stepped.components.mean, peer.means_, atol=1e-5)
    assert_allclose(stepped.components.covariance, peer.covars_, rtol=1e-4)


@pytest.mark.parametrize("name", ["sticky", "left to right", "revived path"])
def test_the_filter_is_the_last_marginal_of_each_beginning(name, rng):
    *values, x = case(name, rng)
    params, peer = both(*values)
    filtered = np.asarray(jaxem.filtered(MODEL, params, x))[0]
    for t in 1, 64, 2001, 2450, 4010, LENGTH:
        assert_allclose(filtered[t - 1], peer.predict_proba(x[:t].astype(float))[-1], atol=2e-4)


def test_a_nearby_length_compiles_nothing_to_filter_or_forecast(rng, compilations):
    *values, x = case("sticky", rng)
    params = both(*values)[0]
    for length in LENGTH, 5000:
        with compilations() as names:
            jax.block_until_ready(
                (jaxem.filtered(MODEL, params, x[:length]), jaxem.forecast(MODEL, params, x[:length], 2))
            )
    assert names == []


def test_derivatives_in_chunks_are_those_of_differences(rng):
    """The chain's memory is longer than a chunk."""
    x = stretches(rng, [0, 0.2], 700)

    def score(shift):
        return both([0.3, 0.3, 0.4], 0.997 * np.eye(3) + 1e-3, [shift, 0.1, 0.2])[1].score(x.astype(float))

    def log_prob(shift):
        components = params.components.replace(mean=params.components.mean.at[0].add(shift))
        return jaxem.log_prob(MODEL, params.replace(components=components), x)[0]

    params = both([0.3, 0.3, 0.4], 0.997 * np.eye(3) + 1e-3, [0, 0.1, 0.2])[0]
    slope, bend = jax.jit(lambda shift: jax.jvp(jax.grad(log_prob), (shift,), (1.0,)))(0.0)
    assert_allclose(slope, (score(1e-4) - score(-1e-4)) / 2e-4, rtol=1e-3)
    assert_allclose(bend, (score(1e-3) - 2 * score(0) + score(-1e-3)) / 1e-6, rtol=2e-3)


def test_very_unequal_sequences_are_packed_and_agree_with_hmmlearn(rng):
    lengths = np.r_[rng.integers(1, 9, 40), 3000, rng.integers(1, 9, 40)]
    weights, x = rng.integers(1, 4, len(lengths)), stretches(rng, rng.choice([0, 2, 5], 200), lengths.sum())
    (params, peer), real = both([0.1, 0.3, 0.6], STICKY, [0, 2, 5]), np.arange(3000) < lengths[:, None]
    sequences = np.split(x.astype(float), np.cumsum(lengths)[:-1])
    data = MODEL.read(sequences).replace(weights=weights)
    assert MODEL.padded(data, Slack.TIGHT).data.x.size < 2 * len(x)

    q, path = jax.device_get((jaxem.e_step(MODEL, params, data), jaxem.predict(MODEL, params, data)))
    marginals = peer.predict_proba(np.concatenate(sequences), lengths)
    assert_allclose(jaxem.log_prob(MODEL, params, data), list(map(peer.score, sequences)), rtol=1e-5)
    assert_allclose(jaxem.aic(MODEL, params, sequences), 28 - 2 * peer.score(x.astype(float), lengths), rtol=1e-5)
    assert_allclose(q.marginals[real], marginals, atol=1e-4)
    assert_array_equal(path[real], peer.predict(np.concatenate(sequences), lengths))
    assert np.all(path[~real] == -1) and not q.pairs[~real[:, 1:]].any()
    coming = marginals[np.cumsum(lengths) - 1] @ STICKY @ peer.means_
    assert_allclose(jaxem.forecast(MODEL, params, data, 1).mean[:, 0], coming, atol=1e-4)

    stepped = jaxem.fit(MODEL, data, init=params, algorithm=jaxem.EM(), tol=0, max_steps=1).params
    copies = [sequence for sequence, weight in zip(sequences, weights, strict=True) for _ in range(weight)]
    peer.fit(np.concatenate(copies), list(map(len, copies)))
    assert_allclose(stepped.initial, peer.startprob_, atol=1e-5)
    assert_allclose(stepped.transition, peer.transmat_, atol=1e-5)
    assert_allclose(stepped.components.mean, peer.means_, atol=1e-4)

    data.x[50, 0] = np.nan
    with pytest.raises(ValueError, match=r"Row 50 .* step 0, holds NaN"):
        jaxem.log_prob(MODEL, params, data)
