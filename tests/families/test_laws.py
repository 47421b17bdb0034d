"""Every family without a covariance matrix, against the table of laws."""

import numpy as np
import pytest
from laws import LAWS, Case, hide_cells, name
from scipy import stats
from scipy.special import gammaln, xlogy

import jaxem


def by_cell(log_density):
    """A row's log density from that of its cells, with NaN cells left out."""
    return lambda values, x: np.where(np.isnan(x), 0, log_density(values, x)).sum(1)


poisson = by_cell(lambda v, x: stats.poisson.logpmf(x, v["rate"]))
bernoulli = by_cell(lambda v, x: stats.bernoulli.logpmf(x, v["probs"]))
categorical = by_cell(lambda v, x: np.log(v["probs"][np.arange(x.shape[1]), np.nan_to_num(x).astype(int)]))


exponential = by_cell(lambda v, x: stats.expon.logpdf(x, scale=1 / v["rate"]))
gamma = by_cell(lambda v, x: stats.gamma.logpdf(x, v["shape"], scale=1 / v["rate"]))
beta = by_cell(lambda v, x: stats.beta.logpdf(x, v["alpha"], v["beta"]))
log_normal = by_cell(lambda v, x: stats.lognorm.logpdf(x, v["sigma"], scale=np.exp(v["mu"])))
negative_binomial = by_cell(
    lambda v, x: stats.nbinom.logpmf(x, 1 / v["dispersion"], 1 / (1 + v["dispersion"] * v["mean"]))
)


def binomial(values, x):
    return np.nansum(stats.binom.logpmf(*x, values["probs"]), 1)


def multinomial(values, x):
    """Of the cells that were seen, given their sum."""
    probs, counts = values["probs"] * ~np.isnan(x), np.nan_to_num(x)
    shares = probs / np.maximum(probs.sum(1, keepdims=True), 1e-300)
    return gammaln(counts.sum(1) + 1) + np.sum(xlogy(counts, shares) - gammaln(counts + 1), 1)


def von_mises_fisher(values, x):
    seen = ~np.isnan(x[:, 0])
    result = np.zeros(len(x))
    result[seen] = stats.vonmises_fisher(values["direction"], values["concentration"]).logpdf(x[seen])
    return result


def regression(values, x):
    mean = values["intercept"] + x[0] @ values["coefficients"]
    return np.nan_to_num(stats.norm.logpdf(x[1], mean, values["scale"]))


def hide_rows(x):
    return x + hide_cells(np.zeros((len(x), 1)))


def mixed(values, x):
    size = stats.norm.logpdf(x["size"][:, 0], values["size"]["mean"][0], values["size"]["covariance"][0, 0] ** 0.5)
    return size + poisson(values["visits"], x["visits"])


RATES = {"rate": [[0.5, 30.0], [6.0, 12.0]]}
ANSWERS = [
    [[0.8, 0.2, 0.0], [0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.9, 0.1, 0.0]],
    [[0.1, 0.9, 0.0], [0.1, 0.3, 0.6], [0.6, 0.3, 0.1], [0.2, 0.8, 0.0]],
]
SIZES = {"mean": [[0.0], [3.0]], "covariance": [[[1.0]], [[0.5]]]}

SHAPES = {"shape": [[0.7, 20.0], [9.0, 3.0]], "rate": [[2.0, 4.0], [3.0, 5.0]]}
LINES = {"intercept": [1.0, -2.0], "coefficients": [[2.0, 0.5], [-1.0, 1.0]], "scale": [0.5, 1.0]}

CASES = [
    Case("exponential", jaxem.Exponential(), {"rate": [[0.2, 5.0], [4.0, 0.5]]}, exponential, 4, hide=hide_cells),
    Case("gamma", jaxem.Gamma(), SHAPES, gamma, 8, hide=hide_cells),
    Case(
        "beta",
        jaxem.Beta(),
        {"alpha": [[0.5, 30.0], [8.0, 2.0]], "beta": [[3.0, 10.0], [2.0, 6.0]]},
        beta,
        8,
        hide=hide_cells,
    ),
    Case(
        "log_normal",
        jaxem.LogNormal(),
        {"mu": [[0.0, 3.0], [3.0, 1.0]], "sigma": [[1.0, 0.3], [0.5, 0.8]]},
        log_normal,
        8,
        hide=hide_cells,
    ),
    Case(
        "negative_binomial",
        jaxem.NegativeBinomial(),
        {"mean": [[2.0, 60.0], [25.0, 5.0]], "dispersion": [[1.0, 0.05], [0.2, 0.5]]},
        negative_binomial,
        8,
        m_steps=3,
        hide=hide_cells,
    ),
    Case(
        "binomial",
        jaxem.Binomial(),
        {"probs": [[0.2, 0.6], [0.7, 0.3]]},
        binomial,
        4,
        given=lambda rng, n: rng.integers(0, 20, (n, 2)),
        tolerance=0.02,
        hide=lambda x: (hide_cells(x[0]), x[1]),
    ),
    Case(
        "multinomial",
        jaxem.Multinomial(),
        {"probs": [[0.6, 0.3, 0.1], [0.1, 0.4, 0.5]]},
        multinomial,
        4,
        given=lambda rng, n: rng.integers(0, 20, n),
        tolerance=0.02,
        hide=hide_cells,
    ),
    Case(
        "von_mises_fisher",
        jaxem.VonMisesFisher(),
        {"direction": [[0.6, 0.8, 0.0], [0.0, -0.6, 0.8]], "concentration": [4.0, 50.0]},
        von_mises_fisher,
        6,
        tolerance=0.08,
        hide=hide_rows,
    ),
    Case(
        "regression",
        jaxem.LinearRegression(),
        LINES,
        regression,
        8,
        given=lambda rng, n: rng.normal(1, 2, (n, 2)),
        tolerance=0.08,
        hide=lambda x: (x[0], hide_cells(x[1])),
    ),
    Case("poisson", jaxem.Poisson(), RATES, poisson, 4, hide=hide_cells),
    Case(
        "bernoulli",
        jaxem.Bernoulli(),
        {"probs": [[0.9, 0.8, 0.1, 0.2], [0.1, 0.3, 0.8, 0.9]]},
        bernoulli,
        8,
        tolerance=0.05,
        hide=hide_cells,
    ),
    Case(
        "categorical",
        jaxem.Categorical((2, 3, 3, 2)),
        {"probs": ANSWERS},
        categorical,
        12,
        tolerance=0.05,
        hide=hide_cells,
    ),
    Case(
        "product",
        jaxem.Product({"size": jaxem.Gaussian(), "visits": jaxem.Poisson()}),
        {"size": SIZES, "visits": RATES},
        mixed,
        8,
    ),
]


@pytest.mark.parametrize("law", LAWS, ids=name)
@pytest.mark.parametrize("case", CASES, ids=name)
def test_law(case, law, x64):
    law(case)
