import contextlib
import gc
import importlib.metadata
import os
from pathlib import Path

# The tests spend their time compiling, so they ask XLA for quick code generation.
# With XLA_FLAGS set, even to nothing, they run on the code that users get.
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
QUICK += " --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

DATA = Path(__file__).parent / "datasets"

# Many tests compile the same pieces, and the workers of one run share them on disk.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".pytest_cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
# Tracing makes many small objects and records where each operation came from, which costs a tenth of the time.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Users may make promotion strict, and the library must work there too.
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    """Thousands of live executables would exhaust a process's memory maps. Until then, modules share them."""
    yield
    maps = Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="run on this machine with the settings for a GPU")


@pytest.fixture(scope="module")
def accelerator():
    """For the rest of the module, jaxem takes the default device for a GPU. The work still runs where it did."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def chosen_settings(request):
    if request.config.getoption("--accelerator"):
        request.getfixturevalue("accelerator")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def faithful():
    """(272, 2) eruption and waiting times."""
    return np.loadtxt(DATA / "faithful.csv", delimiter=",", skiprows=1)


@pytest.fixture
def blobs(rng):
    """(600, 2): three separated, correlated clusters of 200 rows, in order."""
    centres = np.array([[-6.0, 1.0], [5.0, 2.0], [0.0, 12.0]])
    return np.repeat(centres, 200, axis=0) + rng.normal(size=(600, 2)) @ [[1.2, -0.5], [0.0, 0.7]]


@pytest.fixture
def overlapping(rng):
    """(600, 2): two clusters so close that plain EM is slow."""
    return np.vstack([rng.normal([0, 0], [1.0, 1.5], (400, 2)), rng.normal([2, 2], [1.3, 0.9], (200, 2))])


@contextlib.contextmanager
def _compilations():
    """The names of the programs that are lowered meanwhile, whether or not a cache on disk then has them."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compilations():
    return _compilations
