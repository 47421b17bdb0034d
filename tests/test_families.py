"""Every family without a covariance matrix, against the table of laws."""

import numpy as np
import pytest
from laws import LAWS, Case, hide_cells, name
from scipy import stats

import jaxem


def by_cell(log_density):
    """A row's log density from that of its cells, with NaN cells left out."""
    return lambda values, x: np.where(np.isnan(x), 0, log_density(values, x)).sum(1)


poisson = by_cell(lambda v, x: stats.poisson.logpmf(x, v["rate"]))
bernoulli = by_cell(lambda v, x: stats.bernoulli.logpmf(x, v["probs"]))
categorical = by_cell(lambda v, x: np.log(v["probs"][np.arange(x.shape[1]), np.nan_to_num(x).astype(int)]))


def mixed(values, x):
    size = stats.norm.logpdf(x["size"][:, 0], values["size"]["mean"][0], values["size"]["covariance"][0, 0] ** 0.5)
    return size + poisson(values["visits"], x["visits"])


RATES = {"rate": [[0.5, 30.0], [6.0, 12.0]]}
ANSWERS = [
    [[0.8, 0.2, 0.0], [0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.9, 0.1, 0.0]],
    [[0.1, 0.9, 0.0], [0.1, 0.3, 0.6], [0.6, 0.3, 0.1], [0.2, 0.8, 0.0]],
]
SIZES = {"mean": [[0.0], [3.0]], "covariance": [[[1.0]], [[0.5]]]}

CASES = [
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
