"""One iteration with covariance structures, heavy tails, missing cells and known noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pygmmis

import jaxem
from benchmarks.peers import problem
from benchmarks.timing import per_iteration, table
from jaxem.families.gaussian.structures import CODES

CASES = {
    (200_000, 8, 8): {
        "full, 10% of cells missing": jaxem.Gaussian(missing=True),
        "Student-t": jaxem.StudentT(),
        "Student-t, diag": jaxem.StudentT("diag"),
        **{code: jaxem.Gaussian(code) for code in CODES if code not in ("VVV", "VVI")},
    },
    (200_000, 16, 16): {"Student-t": jaxem.StudentT()},
}


@jax.jit
def em(model, params, rows, steps):
    """The steps that `fit` takes, without the driver, which would double the time spent compiling."""
    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(0, steps, lambda _, params: model.update(params, rows).params, params)


def timer(family, x, start):
    """A function that times an iteration in ms, from the start's weights, means and unit covariances."""
    model, values = jaxem.Mixture(family, len(start.weights)), {"mean": start.means, "cholesky": start.covariances}
    if isinstance(family, jaxem.StudentT):
        values["df"] = 10.0
    params, rows = model.params(weights=start.weights, components=values), jaxem.prepare(model, x)
    params = jax.tree.map(lambda leaf: leaf.astype(rows.dtype), params)
    return lambda: 1e3 * per_iteration(lambda steps: em(model, params, rows, steps), 0.06, repeats=1)


def beside_the_plain_gaussian(shape, cases):
    x, start = problem(*shape, "full")
    holes = jnp.asarray(np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x))
    x = jnp.asarray(x)
    plain = functools.cache(lambda name: timer(jaxem.Gaussian(name), x, start))
    for name, family in cases.items():
        pair = timer(family, holes if family.missing else x, start), plain("full" if family.has_slopes else "diag")
        ours, base = np.median([[time() for time in pair] for _ in range(5)], 0)  # in turn, as the machine swings
        yield [name, ours, base, ours / base, "≤ 8" if family.missing else "≤ 1.5"]


def with_pygmmis(x, noise, start):
    """It works in float64, on all cores."""

    def run(iterations):
        gmm = pygmmis.GMM(*start.means.shape)
        gmm.amp[:], gmm.mean[:], gmm.covar[:] = start
        return pygmmis.fit(gmm, x, noise, init_method="none", miniter=iterations, maxiter=iterations)[0]

    return run


def deconvolution(n=50_000, d=4, k=8):
    (x, start), rng = problem(n, d, k, "full"), np.random.default_rng(1)
    root = rng.normal(size=(n, d, d)) / 4
    x, noise = x + (root @ rng.normal(size=(n, d, 1)))[..., 0], root @ root.mT
    theirs = 1e3 * per_iteration(with_pygmmis(x, noise, start), repeats=1)
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype == np.float64):
            ours = timer(jaxem.NoisyGaussian(), (jnp.asarray(x, dtype), jnp.asarray(noise, dtype)), start)()
        yield [f"{n:,} × {d}, k = {k}, jaxem in {np.dtype(dtype)}", ours, theirs, theirs / ours, "≥ 4"]


def main():
    table(
        "One iteration of extreme deconvolution, ms", ["work", "jaxem", "pyGMMis", "ratio", "target"], deconvolution()
    )
    header = ["model", "jaxem", "plain full or diag", "ratio", "target"]
    for shape, cases in CASES.items():
        table("One iteration at {:,} × {}, k = {}, ms".format(*shape), header, beside_the_plain_gaussian(shape, cases))


if __name__ == "__main__":
    main()
