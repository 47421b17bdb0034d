import jax
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import stats

import jaxem
from jaxem.analysis.summary import mean_posterior


def test_a_summary_holds_the_fit(faithful):
    frame = pd.DataFrame(faithful, columns=["eruptions", "waiting"])
    model, mean, variance = jaxem.Mixture(jaxem.Gaussian("diag"), 2), np.array([[2.5, 60], [4, 78]]), [0.6, 90]
    params = model.params(weights=[0.4, 0.6], components={"mean": mean, "covariance": np.diag(variance)})
    joint = np.array([[0.4], [0.6]]) * [stats.multivariate_normal(m, variance).pdf(faithful) for m in mean]
    q, summary = joint / joint.sum(0), jaxem.summary(model, params, frame, method=None)
    assert summary.fit[0]["n"] == 272 and summary.fit[0]["num_params"] == 9
    assert_allclose(summary.fit[0]["relative_entropy"], 1 - stats.entropy(q, base=2).mean(), rtol=1e-4)
    assert_allclose(summary.components.to_frame()["share"], q.mean(1), rtol=1e-5)
    assert_allclose(summary.components.to_frame()["size"], np.bincount(q.argmax(0)))
    last = {row["name"]: round(row["estimate"], 3) for row in summary.estimates if row["component"] == 1}
    assert last == {
        "weights": 0.6,
        "mean[eruptions]": 4,
        "mean[waiting]": 78,
        "covariance[eruptions, eruptions]": 0.6,
        "covariance[waiting, waiting]": 90,
    }
    assert "error" not in str(summary)


def test_names_and_levels_stay_text():
    frame = pd.DataFrame({"<b>size</b>": ["<script>", "a & b\x1b[2J\x07"] * 50, "three": ["x", "y", "z", "z"] * 25})
    model = jaxem.Mixture(jaxem.family_for(frame), 1)
    params = model.params(weights=[1.0], components={"categorical": {"probs": [[[0.5, 0.5, 0], [0.25, 0.25, 0.5]]]}})
    summary = jaxem.summary(model, params, frame)
    assert len(summary.estimates) == 6
    assert summary.estimates[1]["name"] == "categorical.probs[<b>size</b> = <script>]"
    assert_allclose(summary.estimates[1]["error"], 0.05, rtol=1e-4)
    page = summary._repr_html_()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page and "a &amp; b" in page
    assert "\x1b" not in str(summary) and r"a & b\x1b[2J\x07" in str(summary)


def test_shares_keep_their_digits_over_many_rows():
    q, weights = np.tile(np.float32([0.3, 0.7]), (2**21, 1)), np.ones(2**21, np.float32)
    assert_allclose(jax.jit(mean_posterior)(jaxem.Mixture(jaxem.Gaussian(), 2), q, weights), [0.3, 0.7], rtol=1e-5)


def test_components_that_only_pad_k_leave_the_relative_entropy_alone():
    model, x = jaxem.Mixture(jaxem.Gaussian("diag"), 3, num_active=2), np.linspace(-2, 2, 9)
    params = model.params(weights=[0.5, 0.5, 0], components={"mean": [[-1.0], [1.0], [0.0]], "covariance": [[1.0]]})
    q = stats.norm.pdf(x, [[-1], [1]])
    found = jaxem.summary(model, params, x, method=None).fit[0]["relative_entropy"]
    assert_allclose(found, 1 - stats.entropy(q, base=2).mean(), rtol=1e-4)
