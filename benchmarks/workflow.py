"""Model selection and the bootstrap, beside mclust and loops over scikit-learn and mlpack."""

import warnings
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import jaxem
from benchmarks.compiled_peers import mclust_select, mlpack_select
from benchmarks.peers import problem
from benchmarks.timing import seconds, table, warm
from jaxem.families.gaussian.structures import CODES

KEY = jax.random.key(0)
FAITHFUL = Path(__file__).parents[1] / "tests" / "datasets" / "faithful.csv"


def timed_select(models, x):
    """The first call's seconds, with compilation, and its choice."""
    jax.clear_caches()
    found = []
    return seconds(lambda: found.append(jaxem.select(models, x, key=KEY))), found[0]


def structures():
    x, models = load_iris().data, [jaxem.Mixture(jaxem.Gaussian(code), k) for code in CODES for k in range(1, 10)]
    cold, chosen = timed_select(models, x)
    again = seconds(lambda: jaxem.select(models, x, key=KEY))
    bic = chosen.table[chosen.index]["bic"]
    yield "jaxem", chosen.model.family.covariance, chosen.model.k, f"{bic:.2f}", cold, again
    taken, k, code, bic = mclust_select(x, CODES, 9)
    yield "mclust", code, k, bic and f"{bic:.2f}", taken, taken


def moderate(n=5000, d=10, clusters=8, most=10):
    """Few enough rows for the compiled peers."""
    x = problem(n, d, clusters, "full")[0]
    models = [jaxem.Mixture(jaxem.Gaussian(), k) for k in range(1, most + 1)]
    cold, chosen = timed_select(models, x)
    yield (
        "jaxem",
        chosen.model.k,
        chosen.table[chosen.index]["bic"],
        cold,
        seconds(lambda: jaxem.select(models, x, key=KEY)),
    )
    taken, k, bic = mlpack_select(x, most)
    yield "mlpack", k, bic, taken, taken
    taken, k, _, bic = mclust_select(x, ["VVV"], most)
    yield "mclust", k, bic, taken, taken


def large(n=100_000, d=10, clusters=8, most=20):
    models = [jaxem.Mixture(jaxem.Gaussian(), k) for k in range(1, most + 1)]
    for name, spread in (("separated", 2.0), ("overlapping", 0.8)):
        x, scores = problem(n, d, clusters, "full", spread=spread)[0], []
        cold, chosen = timed_select(models, x)
        again = seconds(lambda: jaxem.select(models, x, key=KEY))  # noqa: B023
        loop = seconds(lambda: scores.extend(GaussianMixture(m.k, random_state=0).fit(x).bic(x) for m in models))  # noqa: B023
        lead = min(scores) - chosen.table[chosen.index]["bic"]
        yield name, int(np.argmin(scores)) + 1, loop, chosen.model.k, cold, loop / cold, again, loop / again, lead


def bootstrap(n=1000, part=200):
    x, model = np.loadtxt(FAITHFUL, delimiter=",", skiprows=1, dtype=np.float32), jaxem.Mixture(jaxem.Gaussian(), 2)
    params, rng = jaxem.fit(model, x, key=KEY).params, np.random.default_rng(0)
    weights = np.array(params.weights, float)
    start = {
        "weights_init": weights / weights.sum(),
        "means_init": np.array(params.components.mean),
        "precisions_init": np.linalg.inv(params.components.covariance),
    }

    def loop(tol):
        for _ in range(part):
            GaussianMixture(2, tol=tol, init_params="random_from_data", **start).fit(
                x[rng.integers(len(x), size=len(x))]
            )

    settings = {"EM, both": {"algorithm": jaxem.EM(), "stop": "energy", "tol": 1e-5}, "jaxem's defaults": {}}
    for name, options in settings.items():

        def ours(options=options):
            return jaxem.bootstrap(model, params, x, n, key=KEY, **options)

        theirs, cold, again = warm(lambda: loop(1e-5), 1) * n / part, seconds(ours), warm(ours, 20)
        yield name, theirs, again, theirs / again, "≥ 50", cold


def main():
    warnings.simplefilter("ignore", ConvergenceWarning)
    header = ["k", "BIC", "cold, s", "warm, s"]
    table("select: 14 structures × k = 1..9 on iris (target: 45 s, cold)", ["", "choice", *header], structures())
    table("select: k = 1..10, full, 5,000 × 10, 8 clusters", ["", *header], moderate())
    header = [
        "8 clusters",
        "scikit-learn's k",
        "its s",
        "jaxem's k",
        "cold, s",
        "ratio",
        "warm, s",
        "ratio",
        "lead in BIC",
    ]
    table("select: k = 1..20, full, 100,000 × 10 (target: 3x, cold)", header, large())
    table(
        "1,000 bootstrap refits of Old Faithful from the fit, to 1e-5 nat a row (scikit-learn scaled from 200)",
        ["steps", "scikit-learn, s", "jaxem, s", "speed-up", "target", "jaxem cold, s"],
        bootstrap(),
    )


if __name__ == "__main__":
    main()
