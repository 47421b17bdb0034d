"""Time jaxem beside its peers and print Markdown tables. Run nothing else meanwhile."""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys

SUITES = [
    "first",
    "gaussian",
    "structures",
    "families",
    "custom",
    "topics",
    "search",
    "real",
    "algorithms",
    "workflow",
    "derivatives",
    "distributions",
    "scale",
    "hmm",
    "state_space",
    "variational",
    "autoregression",
    "sweep",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}; all by default")
suites = parser.parse_args().suites
if unknown := set(suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
print(
    f"Python {platform.python_version()}, JAX {importlib.metadata.version('jax')}, {os.cpu_count()} cores",
    flush=True,
)
for suite in suites:  # a process each, so that one suite's threads and caches cannot touch the next
    subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
