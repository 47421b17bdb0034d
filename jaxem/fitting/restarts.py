"""A given number of starts, each run to its end."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.latent import ComponentModel
from jaxem.core.model import Model
from jaxem.core.pytree import select, zeros_like
from jaxem.fitting.driver import Plan, conclude, drive, finish
from jaxem.fitting.lanes import for_many, split_lanes
from jaxem.fitting.result import Result, Runs
from jaxem.fitting.soundness import flaws
from jaxem.fitting.starts import first_sample, make_start, sample_size


def restart(model: Model, rows: Any, key: Array, plan: Plan, method: int | None, count: int) -> Result:
    """The best of `count` runs. They go in batches under `vmap`, so memory does not grow with their number."""
    batches, lanes = split_lanes(model, rows, count)
    rows = for_many(rows) if count > 16 else rows
    sample = first_sample(model, rows, key) if isinstance(model, ComponentModel) else rows

    def run_one(index: Array) -> tuple[Result, Array]:
        own = jax.random.fold_in(key, index)
        run = drive(model, rows, make_start(model, sample, own, method, index), own, plan)
        result, energy = finish(model, rows, conclude(model, rows, run))
        if isinstance(model, ComponentModel):
            size = sample_size(model, rows)
            seen = rows if size is None else model.subsample(result.params, rows, size, own)
            flaw = flaws(model, model.units(seen), model.unit_logits(result.params, seen), run.state.floored)
            result = result.replace(flaw=jnp.maximum(result.flaw, flaw.max()))
        return result, jnp.where(index < count, jnp.nan_to_num(energy, nan=jnp.inf), jnp.inf)

    @jax.jit
    def run_batch(first: Array) -> tuple[tuple[Result, Array], Runs]:
        if lanes == 1:
            results, energies = jax.tree.map(lambda leaf: leaf[None], run_one(first))
        else:
            results, energies = jax.vmap(run_one)(first + jnp.arange(lanes, dtype=jnp.int32))
        flaw = jnp.where(first + jnp.arange(lanes) < count, results.flaw, 4)
        winner = jnp.argmin(jnp.where(flaw == flaw.min(), jnp.minimum(energies, 1e30), jnp.inf))
        return jax.tree.map(lambda leaf: leaf[winner], (results, energies)), Runs(
            results.log_likelihood, results.status
        )

    def keep_best(best: tuple[Result, Array], first: Array) -> tuple[tuple[Result, Array], Runs]:
        new, runs = run_batch(first)
        wins = (first == 0) | (new[0].flaw < best[0].flaw) | ((new[0].flaw == best[0].flaw) & (new[1] < best[1]))
        return select(wins, new, best), runs

    firsts = lanes * jnp.arange(batches, dtype=jnp.int32)
    (result, _), runs = lax.scan(keep_best, zeros_like(jax.eval_shape(run_batch, firsts[0])[0]), firsts)
    return result.replace(runs=jax.tree.map(lambda leaf: leaf.reshape(-1)[:count], runs))
