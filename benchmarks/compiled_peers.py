"""mlpack (C++) and R's mclust (Fortran), where they are installed. Both compute in float64, whatever they are given.

They get one thread each, since their many small calls to BLAS are slower with more.
Set RSCRIPT to the path of `Rscript` if it is not on the PATH.
"""

import functools
import os
import pickle
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

try:
    import mlpack
except ImportError:
    mlpack = None

# R times itself, so that its start and the transfer of the data are left out.
_PRELUDE = """
suppressMessages(library(mclust))
read <- function(name, ...) array(readBin(name, "double", prod(...)), c(...))
clock <- function() as.numeric(Sys.time())
"""
_ITERATIONS = """
variance <- list(modelName = code, d = d, G = k, sigmasq = rep(1, k), scale = rep(1, k), shape = matrix(1, d, k))
variance$sigma <- variance$cholsigma <- array(diag(d), c(d, d, k))
z <- estep(x, code, list(pro = c(weights), mean = t(means), variance = variance))$z
z <- 0.02 * z + 0.98 / k  # blurred, since `me` stops at a fixed point whatever the tolerance
run <- function(count) {
    start <- clock()
    fit <- me(x, code, z, control = emControl(tol = 0, itmax = count), warn = FALSE)
    c(clock() - start, abs(attr(fit, "info")[[1]]))
}
short <- run(1)
if (short[1] < 0.1) short <- pmin(short, run(1))
long <- run(min(max(ceiling(0.1 / short[1]), 4), 200))
if (long[2] > short[2] && long[1] > short[1]) cat((long[1] - short[1]) / (long[2] - short[2]))
"""
_SELECT = """
start <- clock()
scores <- mclustBIC(x, G = 1:most, modelNames = strsplit(codes, " ")[[1]], verbose = FALSE)
best <- which(scores == max(scores, na.rm = TRUE), arr.ind = TRUE)[1, ]
cat(clock() - start, best[[1]], best[[2]], format(-max(scores, na.rm = TRUE), digits = 12))
"""


@functools.cache
def _rscript():
    """The path of an `Rscript` that has mclust, or None."""
    path = shutil.which(os.environ.get("RSCRIPT", "Rscript"))
    has_mclust = path and subprocess.run([path, "-e", "library(mclust)"], capture_output=True).returncode == 0
    return path if has_mclust else None


def _in_r(script, **variables):
    """The numbers that the script prints."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [_PRELUDE]
        for name, value in variables.items():
            if isinstance(value, np.ndarray):
                value.T.astype(float).tofile(Path(folder, name))
                lines.append(f"{name} <- read({name!r}, {', '.join(map(str, value.shape))})")
            else:
                lines.append(f"{name} <- {value!r}")
        Path(folder, "run.R").write_text("\n".join([*lines, "set.seed(0)", script]))
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output([_rscript(), "run.R"], cwd=folder, env=environment, text=True)
    return [float(word) for word in printed.split()]


def mclust_iteration(x, start):
    """Seconds per iteration of `me`, from unit covariances; or None if it is absent or ends at once."""
    if _rscript() is None:
        return None
    (k, d), code = start.means.shape, "VVV" if start.structure == "full" else "VVI"
    found = _in_r(_ITERATIONS, x=x, weights=start.weights, means=start.means, k=k, d=d, code=code if d > 1 else "V")
    return found[0] if found else None


def mclust_select(x, codes, most):
    """`(seconds, k, code, BIC)` of `mclustBIC` with its defaults, or Nones without mclust."""
    if _rscript() is None:
        return None, None, None, None
    seconds, k, column, bic = _in_r(_SELECT, x=x, codes=" ".join(codes), most=most)
    return seconds, int(k), codes[int(column) - 1], bic


@threadpool_limits.wrap(limits=1)
def mlpack_iteration(x, start):
    """Seconds per iteration, or None if it is absent or ends at once. Its binding always starts from k-means."""
    if mlpack is None:
        return None
    x, k = x.astype(float), len(start.weights)
    options = {
        "diagonal_covariance": start.structure == "diag",
        "tolerance": 0.0,
        "kmeans_max_iterations": 1,
        "seed": 1,
    }

    def run(iterations):
        """The processor's seconds, and the model."""
        began = time.process_time()
        model = mlpack.gmm_train(input_=x.copy(), gaussians=k, max_iterations=iterations, **options)["output_model"]
        return time.process_time() - began, pickle.dumps(model)

    short = run(2)[0]
    short = min(short, run(2)[0]) if short < 0.1 else short
    count = int(np.clip(0.1 / short, 5, 24))
    while True:
        (long, model), (_, next_model) = run(count), run(count + 1)
        if model != next_model or count == 3:  # else it stopped at a fixed point, whatever the tolerance
            return (long - short) / (count - 2) if long > 1.1 * short else None
        count = max(count // 2, 3)


@threadpool_limits.wrap(limits=1)
def mlpack_select(x, most):
    """`(seconds, k, BIC)` of a loop over full covariances, with scikit-learn's tolerance; or Nones without mlpack."""
    if mlpack is None:
        return None, None, None
    x, (n, d), scores, began = x.astype(float), x.shape, [], time.perf_counter()
    for k in range(1, most + 1):
        model = mlpack.gmm_train(input_=x.copy(), gaussians=k, tolerance=1e-3 * n, seed=1)["output_model"]
        density = mlpack.gmm_probability(input_=x.copy(), input_model=model)["output"]
        scores.append((k * (d + 1) * (d + 2) // 2 - 1) * np.log(n) - 2 * np.log(density).sum())
    return time.perf_counter() - began, int(np.argmin(scores)) + 1, min(scores)


ITERATIONS = {"mlpack": mlpack_iteration, "mclust": mclust_iteration}
