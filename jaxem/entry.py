"""The way from a user's arguments into compiled code, and from bad values to an error."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import Data, by_name, num_rows, refuse_destroyed
from jaxem.data.names import Names, names_in, with_names
from jaxem.data.padding import Slack, Widened
from jaxem.data.shards import Layout, join, layout_of, on_shards, part
from jaxem.data.tiling import Use, padded_tile
from jaxem.numerics.control import compiled, fetch, is_concrete, on_device, runs_now
from jaxem.numerics.pytree import Params, Tree, cast, float_type
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import spreads
from jaxem.protocols.model import Model

T = TypeVar("T")


def require_model(model: Any, user: str) -> Model:
    """The model, if it is one."""
    if isinstance(model, Model):
        return model
    raise ValueError(
        f"The first argument must be a model: {user} needs a model with components, such as "
        f"jaxem.Mixture(jaxem.Gaussian(), 3), or one of your own, not a {type(model).__name__}."
    )


def read(model: Model, data: Any, names: Names | None = None) -> Data:
    """A user's data as arrays. The columns of frames are put in the order of `names`, and new ones are added to it."""
    require_model(model, "this function")
    return model.read(matched(model, data, {} if names is None else names))


def absorb(model: Any, data: Any) -> tuple[Any, Any]:
    """`Model.absorb`. What is no model passes, for `read` to refuse."""
    return model.absorb(data) if isinstance(model, Model) else (model, data)


def matched(model: Model, data: Any, names: Names) -> Any:
    """The data still as the user gave them, but with the columns of frames in the order of `names`."""
    return by_name(data, names, just_gate=isinstance(model, ComponentModel) and model.family.reads_names)


def enter(
    model: Model, params: Tree, data: Data, axis_name: Any = None, use: Use = Use.MANY, filled: Any = None
) -> tuple[Tree, Any]:
    """`(params, rows)` in one float type, checked against each other, with fixed values written in.

    `filled` is the number of rows before `Padded` added its own.
    """
    dtype, most = float_type(params, data.x), None
    data = jax.tree.map(jnp.asarray, data)  # with `jit` switched off, nothing else has converted them
    if data.weights is not None and jnp.issubdtype(data.weights.dtype, jnp.floating):
        # A row of weight 0 is overwritten by a copy of a real row, so the gradient for its weight would be wrong. This
        # makes it 0.
        data = data.replace(weights=jnp.where(data.weights == 0, 0, data.weights))
    if filled is not None and use is Use.MANY:
        most = padded_tile(num_rows(data), model.width(model.observe(data, dtype)))
    rows = model.prepare(data, dtype, axis_name, most, use)
    rows = rows if filled is None else rows.replace(filled=filled)
    rows = rows if use is Use.EACH else model.with_floor(rows)
    if params is None:
        return None, rows
    model.check(params := model.completed(params, rows), rows)
    return model.constrain(cast(params, dtype)), rows


def over_rows(function: Callable[..., T], layout: Layout | None, model: Model, data: Data, *args: Any) -> T:
    """`function(model, data, *args, axis_name)` on each device's own rows, if the model's statistics add over them.

    The first of the `args` holds parameters. Arrays among the others that have an entry for each row are split too.
    """
    if layout is None:
        return function(model, data, *args, None)
    first = jax.tree.leaves(data.x)[0].shape[:1]
    # A model may read the first axis as something else, such as the time steps of one sequence.
    if not model.has_rows or first != (num_rows(jax.eval_shape(lambda: _observe(model, data))),):
        layout = layout._replace(axes=())
    leaves, structure = jax.tree.flatten(args[1:], is_leaf=lambda node: isinstance(node, Params))
    by_row, common = part(leaves, lambda leaf: not isinstance(leaf, Params) and leaf.shape[:1] == first)

    def local(split: Tree, shared: Tree, axis_name: Any) -> T:
        others = jax.tree.unflatten(structure, join(split[1], shared[1]))
        return function(shared[0], split[0], *shared[2], *others, axis_name)

    return on_shards(local, layout, (data, by_row), (model, common, args[:1]))


def _observe(model: Model, data: Data) -> Data:
    return model.observe(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), data), float_type(data.x))


def call(
    function: Callable[..., T],
    model: Model,
    params: Tree,
    data: Any,
    *args: Any,
    local: bool = False,
    use: Use = Use.ONCE,
    pads: bool = False,
    slack: Slack = Slack.DOUBLE,
    widens: bool = True,
) -> T:
    """`function(model, params, rows, *args)`, compiled. Concrete data that are bad raise `ValueError`.

    A `local` function sees sharded rows a shard at a time. Each of its results has a row for each of them, or is
    summed by `Rows.sum`. If it `pads`, a plain call adds idle rows, and idle components if it also `widens`; `args`
    then have a row for each row, and so have the results for `Use.EACH`.
    """
    if getattr(model, "has_values", False) and (params is not None or local) and not isinstance(params, Params):
        raise ValueError(
            f"The order is (model, params, data), but the second is a {type(params).__name__}. "
            "Parameters are result.params, or what jaxem.init or model.params(**values) returns."
        )
    model, data = absorb(model, data) if local else (model, data)
    reread = functools.partial(read, model, data, names := names_in(params))
    data = reread()
    layout = layout_of(data)
    if layout is not None and not local:
        layout = layout._replace(axes=())
    attempt = None
    if pads and layout is None and runs_now((model, params, data, args)):
        attempt = _call_padded(function, use, slack, widens, model, params, data, *args)
    result, valid = attempt or _call(function, layout, use, None, model, params, data, *args)
    if is_false(valid):
        explain(model, data)
    try:
        refuse_destroyed(data, reread, model)
    except ValueError:  # harmless for components that are far wider than the rounding
        if params is None or (is_concrete(params) and any(s.is_coarse.any() for s in fetch(spreads(model, params)))):
            raise
    return with_names(result, names)


def _call_padded(
    function: Callable[..., T], use: Use, slack: Slack, widens: bool, model: Any, params: Tree, data: Data, *args: Any
) -> Any:
    """As `_call`; or None if the arguments are wrong, since the error should speak of the user's own shapes."""
    try:
        padded = model.padded(data, slack)
        widened = padded.widened(model) if widens and has_k(model, params) else Widened(model)
        arguments = widened.model, widened.widen(params), padded.data, *padded.per_row(args, widened.idle, 1)
        result, valid = _call(function, None, use, padded.filled, *arguments)
    except ValueError:
        return None
    return on_device(padded.per_row(result, widened.idle, -1)) if use is Use.EACH else widened.narrow(result), valid


def has_k(model: Model, params: Tree) -> bool:
    """Whether the parameters hold the model's own number of components, and more than one, so they can be copied."""
    if (k := model.num_components) < 2:
        return False
    mixing, components = (jax.tree.leaves(getattr(params, name, None)) for name in ("mixing", "components"))
    sizes = {np.shape(leaf)[:1] for leaf in components} | {np.shape(leaf)[-1:] for leaf in mixing}
    return bool(mixing) and sizes <= {(1,), (k,)} and np.shape(mixing[0])[-1:] == (k,)


def is_false(flag: Array) -> bool:
    """Whether the flag is known to be false, which it never is inside a transformation."""
    return not isinstance(flag, jax.core.Tracer) and not np.asarray(flag)


@compiled("function", "layout", "use")
def _call(
    function: Callable[..., T],
    layout: Layout | None,
    use: Use,
    filled: Any,
    model: Model,
    params: Tree,
    data: Data,
    *args: Any,
) -> tuple[T, Array]:
    def run(model: Model, data: Data, params: Tree, args: tuple[Any, ...], axis_name: Any) -> tuple[T, Array]:
        params, rows = enter(model, params, data, axis_name, use, filled)
        return function(model, params, rows, *args), rows.valid

    return over_rows(run, layout, model, data, params, args)


def first_fault(model: Model, data: Data) -> tuple[int, str, str] | None:
    """The first bad row of concrete data, what is wrong with it, and how many of the rows are like it."""
    data, layout = jax.tree.map(jnp.asarray, jax.lax.stop_gradient(data)), layout_of(data)
    faults = _locate(model, data) if layout is None else _locate_sharded(model, data, layout._replace(axes=()))
    found = [(int(row), cause, f"{count} of {n}") for cause, (row, count, n) in faults.items() if count]
    return min(found, key=lambda fault: fault[0], default=None)


def _locate(model: Model, data: Data, axis_name: None = None) -> Any:
    faults = model.faults(data, float_type(data.x))
    return OrderedDict((cause, (mask.argmax(), mask.sum(), len(mask))) for cause, mask in faults.items())


@compiled("layout")
def _locate_sharded(model: Model, data: Data, layout: Layout) -> Any:
    return over_rows(_locate, layout, model, data)


def explain(model: Model, data: Data) -> NoReturn:
    """Raise a `ValueError` that names the first bad row of invalid data."""
    if fault := first_fault(model, data):
        raise ValueError("Row {} {}. Rows like it: {}.".format(*fault))
    refuse_too_few(model, len(jax.tree.leaves(data.x)[0]) if data.weights is None else int(jnp.sum(data.weights > 0)))


def refuse_too_few(model: Model, present: int) -> NoReturn:
    if present == 0:
        raise ValueError("Every weight is 0, so the data have no rows.")
    raise ValueError(f"Only {present} rows have a positive weight: too few for {int(model.active.sum())} components.")


def as_key(key: Any, purpose: str) -> Array:
    """A typed key, also from an old-style one."""
    if key is None:
        raise ValueError(f"{purpose} draws random numbers: pass key=jax.random.key(0), or another seed.")
    if isinstance(key, Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ()):
        raise ValueError(f"key must be one key, such as jax.random.key(0), not {key!r}. For many, use jax.vmap.")
    return key
