"""The default call on real data, beside scikit-learn at its best: held-out likelihood and time."""

import sys
import warnings

import jax
import numpy as np
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.mixture import GaussianMixture
from statsmodels import datasets as more

import jaxem
from benchmarks.timing import seconds, table

RIDGES = [1e-6, 1e-4, 1e-2, 1 / 6, 1.0]


def problems(rng):
    """`(name, rows, k, structure, step)`. Held-out rows are spread over a rounding cell of `step`."""
    for name, k, step in ("iris", 3, 0.1), ("wine", 3, 0), ("breast_cancer", 2, 0), ("diabetes", 3, 0):
        yield name, getattr(datasets, f"load_{name}")().data, k, "full", step
    yield "linnerud", np.hstack(datasets.load_linnerud(return_X_y=True)), 2, "diag", 1
    for structure in "full", "diag":
        yield "digits", datasets.load_digits().data, 10, structure, 1
    for name, k in ("anes96", 4), ("fair", 4), ("star98", 3):
        frame = getattr(more, name).load_pandas().data
        whole = (frame == frame.round()).all().to_numpy()
        yield name, frame.to_numpy(float), k, "full", whole * 1.0
    photo = datasets.load_sample_image("china.jpg")
    yield "pixels", rng.permutation(photo.reshape(-1, 3))[:80_000].astype(float), 16, "full", 1
    patches = extract_patches_2d(photo.mean(2) / 255, (8, 8), max_patches=16_000, random_state=0).reshape(-1, 64)
    yield "patches", patches - patches.mean(1, keepdims=True), 10, "full", 0


def compare(rng, name, x, k, structure, step):
    train, test = np.split(rng.permutation(x), [len(x) * 3 // 4])
    test = test + step * rng.uniform(-0.5, 0.5, test.shape)
    model, fits = jaxem.Mixture(jaxem.Gaussian(structure), k), []
    first, again = (seconds(lambda: fits.append(jaxem.fit(model, train, key=jax.random.key(0)))) for _ in range(2))
    ours = float(jaxem.log_prob(model, fits[0].params, test).mean())
    # The ridge is chosen on the held-out rows themselves, which flatters scikit-learn.
    ridges = RIDGES if x.size < 2e5 else [1e-6, 1 / 6][: 1 + bool(step)]
    peers = [GaussianMixture(k, covariance_type=structure, reg_covar=ridge, random_state=0) for ridge in ridges]
    times = [seconds(lambda: peer.fit(train)) for peer in peers]  # noqa: B023
    scores = [peer.score(test) for peer in peers]
    label = f"{name}, {len(x):,} × {x.shape[1]}, k = {k}, {structure}"
    return [label, *(f"{score:,.2f}" for score in (ours, max(scores), scores[0])), first, again, times[0]]


def main():
    warnings.simplefilter("ignore")
    chosen = [
        problem for problem in problems(np.random.default_rng(0)) if problem[0] in sys.argv[1:] or not sys.argv[1:]
    ]
    header = ["data", "jaxem", "scikit-learn, best ridge", "default ridge", "first call, s", "warm", "scikit-learn"]
    table("Mean held-out log-likelihood", header, (compare(np.random.default_rng(0), *problem) for problem in chosen))


if __name__ == "__main__":
    main()
