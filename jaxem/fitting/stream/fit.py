"""`fit_stream`: the driver's loop, run from Python so that a pass can wait for a disk."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.default import default_algorithm
from jaxem.data.arrays import Data
from jaxem.data.names import with_names
from jaxem.entry import refuse_too_few
from jaxem.fitting import precision
from jaxem.fitting.driver import RUNNING, Plan, Run, advance, begin, conclude, finish
from jaxem.fitting.fit import fit_sample, make_plan, read_start
from jaxem.fitting.progress import show_end
from jaxem.fitting.result import Result, Runs, Status, warn_of_trouble
from jaxem.fitting.stopping import Rule
from jaxem.fitting.stream.blocks import ExhaustedError, Stream
from jaxem.fitting.stream.checkpoint import Checkpoint
from jaxem.fitting.stream.passes import Streamed, StreamedOnline
from jaxem.fitting.stream.sample import Reservoir, evenly_spaced
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import compiled, is_concrete
from jaxem.numerics.pytree import Tree, cast, zeros_like
from jaxem.protocols.algorithm import Algorithm
from jaxem.protocols.model import Model
from jaxem.steps import require_rows

_Found = tuple[Runs, Array] | None  # the runs of the search on the sample, and the flaw of the best


def fit_stream(
    model: Model,
    batches: Any,
    *,
    key: Array | None = None,
    init: Any = None,
    restarts: int | None = None,
    algorithm: Algorithm | None = None,
    tol: Any = None,
    max_steps: Any = None,
    stop: Rule = "gain",
    history: int = 0,
    record: Callable[[Tree], Tree] | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    block_size: int | None = None,
) -> Result:
    """`fit` for data that do not fit in memory. Each pass adds up the statistics of all batches, so it is exact.

    The options that are not listed here are those of `fit`. The search and the restarts run on a sample of the whole
    stream, and the best of them goes on over all of it.

    Args:
        batches: A function that returns a fresh iterator of batches, each of any size and of any kind that `fit`
            takes. Or a list of batches; or an array, frame, dict or `Data` to read in slices, such as a memory map.
        algorithm: Any whose `streams` is true. `Online` with `max_steps=1` starts from the first block and fits in a
            single pass. It also takes an iterator that can be read only once; the log-likelihood, which needs
            another pass, is then NaN.
        checkpoint: A file to rewrite after each step. If it exists, the fit goes on from it.
        block_size: The number of rows to compute on at a time. The default takes a few megabytes on a CPU.

    Raises:
        ValueError: For a stream that is empty, can be read only once or changes, naming the batch that is at fault.
    """
    algorithm = default_algorithm(require_rows(model, "fit_stream")) if algorithm is None else algorithm
    plan = make_plan(algorithm, tol, max_steps, stop, history, record, progress)
    minibatch = algorithm.minibatch
    if isinstance(batches, Iterator) and minibatch and max_steps is None:
        plan = plan.replace(max_steps=1)
    start, key, method, restarts = read_start(init, key, restarts, plan)
    once = _check(model, batches, plan, (start, key), checkpoint)
    block_size = None if block_size is None else positive_integer(block_size, "block_size")
    store = None
    if checkpoint is not None:
        seed = None if key is None else jax.random.key_data(key)
        settings = (model, start, seed, method, restarts, plan.replace(tol=None, max_steps=None, progress=False))
        store = Checkpoint(checkpoint, settings)

    stream = Stream(model, batches, start, block_size, minibatch or 1)
    if minibatch:
        plan = plan.replace(algorithm=StreamedOnline(algorithm))
    resumes = store is not None and store.saved is not None
    reservoir = Reservoir(model, stream.first, key) if start is None and not resumes else None
    _survey(stream, reservoir, store, once)
    found: _Found = None
    # Without components only restarts could improve a start, and each might cost more than a few epochs do.
    searches = model.num_components or restarts or not minibatch
    if reservoir is not None and not searches:
        start = _start(model, reservoir.data(), key, stream.dtype)
    elif reservoir is not None:
        best = _search(model, reservoir.data(), key, method, restarts, plan.progress)
        start, found = best.params, (best.runs, best.flaw)
    elif start is None:
        start = zeros_like(jax.eval_shape(model.start, stream.first, key))
        found = (Runs(0, 0, 0), 0) if searches else None  # type: ignore
    else:
        model.check(start := model.completed(start, stream.first), stream.first)
        start = cast(start, stream.dtype)

    result = _drive(Streamed(model), stream, start, key, found, plan, store, once)
    if isinstance(batches, Iterator) or model.sequential:
        result = precision.marked(model, result)
    elif precision.is_suspect(model, result, np.asarray(model.active)):
        reread = functools.partial(evenly_spaced, model, batches, stream.reader.names)
        precision.refuse_blurred(model, result.params, reread(), reread)
    warn_of_trouble(model, result, fixed_length=once or plan.tol == 0)
    return with_names(result, stream.reader.names)


def _check(model: Any, batches: Any, plan: Plan, arguments: Tree, checkpoint: Any) -> bool:
    """Refuse what cannot be streamed, and say whether the fit makes a single pass."""
    if not require_rows(model, "fit_stream").exact:
        raise ValueError(
            "fit_stream needs a model whose M-step takes only summed statistics. An iterative or custom "
            "M-step rereads the data: fit it in memory, on a sample or on sharded rows."
        )
    if not plan.algorithm.streams:
        raise ValueError(
            "fit_stream runs algorithms that only make passes, such as Squarem, QuasiNewton, EM and Online, "
            f"not {type(plan.algorithm).__name__}, which needs the rows in memory."
        )
    if not is_concrete((model, plan, arguments, jnp.zeros(()))):
        raise ValueError("fit_stream reads its batches in Python, so it cannot run under jit, vmap or grad.")
    once = plan.algorithm.minibatch is not None and plan.max_steps == 1
    if isinstance(batches, Iterator) and not once:
        raise ValueError(
            "batches is a one-shot iterator, but each pass needs a fresh one. Pass a function that makes one, or "
            "use algorithm=Online(...) with max_steps=1."
        )
    if once and checkpoint is not None:
        raise ValueError("A checkpoint is written between steps, so it cannot serve a single pass of Online.")
    return once


def _survey(stream: Stream, reservoir: Reservoir | None, store: Checkpoint | None, once: bool) -> None:
    """The first pass, which counts, checks and samples the rows. A single pass makes do with the first block."""
    if once and reservoir is not None:
        reservoir.add(stream.first)
    for block, rows in [] if once else stream.read():
        if reservoir is not None:
            reservoir.add(rows)
        if store is not None:
            store.add(block.data)
    present = int(stream.first.count) if once else stream.count
    if reservoir is not None and present < stream.model.active.sum():
        refuse_too_few(stream.model, present)


@compiled("dtype")
def _start(model: Model, sample: Data, key: Array, dtype: Any) -> Tree:
    return model.start(model.prepare(sample, dtype), key)


def _search(model: Model, sample: Data, key: Array, method: str | None, restarts: int | None, progress: bool) -> Result:
    tol = 0.003 / max(int(np.count_nonzero(sample.weights)), 1)
    plan = make_plan(default_algorithm(model), tol, None, "gain", 0, None, progress)
    return fit_sample(model, sample, key, plan, method, restarts)


@jax.disable_jit()
def _drive(
    model: Streamed,
    stream: Stream,
    start: Tree,
    key: Array | None,
    found: _Found,
    plan: Plan,
    store: Checkpoint | None,
    once: bool,
) -> Result:
    run = begin(model, stream, model.constrain(start), key if plan.algorithm.draws else None, plan)
    if store is not None and store.saved is not None:
        run, found, tol = store.restore((run, found, plan.tol))
        run = _reopened(run, plan, same_tol=bool(tol == plan.tol))
    while True:
        if store is not None:
            store.save((run, found, plan.tol))
        if run.status != RUNNING:
            break
        run = advance(model, stream, run, plan)

    outcome = conclude(model, stream, run).replace(energy=run.state.energy)
    try:
        outcome = finish(model, stream, outcome)
    except ExhaustedError:
        if not once:
            raise
    result = jax.device_put(outcome.result)
    if plan.progress:
        show_end(outcome.energy, stream)
    if found is None:
        return result.replace(runs=Runs.of_one(result))
    return result.replace(runs=found[0], flaw=jnp.maximum(result.flaw, found[1]))


def _reopened(run: Run, plan: Plan, same_tol: bool) -> Run:
    """A saved run, under the limit and the tolerance that hold now."""
    if not same_tol and run.status == Status.CONVERGED:
        run = run.replace(status=jnp.int32(RUNNING))
    if int(run.status) not in (RUNNING, Status.MAX_STEPS):
        return run
    return run.replace(status=jnp.int32(RUNNING if run.steps < plan.max_steps else Status.MAX_STEPS))
