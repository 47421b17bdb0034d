"""Sparse EM (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.blocks import require_statistics
from jaxem.algorithms.exploring import require_rowwise
from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile, tile_size
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import across, compiled, when
from jaxem.numerics.pytree import Node, Tree, epsilon, static, subtract, tree_where, zeros_like
from jaxem.numerics.simplex import arg_max, softmax
from jaxem.protocols.algorithm import Algorithm, State, after_em_steps
from jaxem.protocols.family import Kernel
from jaxem.protocols.model import Statistics, Update

GROUPS = 8  # in a tile, each with its own list. A tile's size is always a multiple of 8.
_AT_ONCE = 8  # tiles in a sparse pass: enough work to share among cores

_MOST_PASSES = 32  # sparse ones for each full one
_SHRINKAGE = 64  # they also end once their gain has shrunk by this factor


class Shortlists(Node):
    """What a full pass leaves to the sparse ones.

    Attributes:
        index: (tiles, groups, m) each group's components.
        mass: (tiles, groups, rows) the weight that each row gives to them together.
        frozen: The statistics of the rest of q, with the log-likelihood of the full pass.
        best: (tiles, t) each row's most probable component; k for a row of weight 0.
    """

    index: Array
    mass: Array
    frozen: Statistics
    best: Array


def full_pass(model: Any, params: Tree, rows: Rows, m: int) -> Shortlists:
    """The E-step over all components, which gives each group the m that hold most of its weight."""

    def fold(kernels: list[Kernel], fast: bool) -> Shortlists:
        kernel, joint = kernels[0], model.joint(params, kernels[0])

        def visit(tile: Tile) -> tuple[Tree, Tree]:
            view = kernel.view(tile.x)
            logits = joint(tile, view)
            q, log_prob = softmax(logits, tile.weights)
            q = q.reshape(len(q), GROUPS, -1)
            held = lax.stop_gradient(q[: model.k].sum(-1).T)
            index = lax.top_k(held, m)[1] if m < model.k else jnp.tile(jnp.arange(m), (GROUPS, 1))
            listed = jnp.zeros((len(q), GROUPS, 1), bool).at[index, jnp.arange(GROUPS)[:, None]].set(True)
            rest, mass = jnp.where(listed, 0, q).reshape(len(q), -1), q[index, jnp.arange(GROUPS)[:, None]].sum(1)
            best = jnp.where(tile.weights > 0, arg_max(logits), len(q))
            sums = model.mixing_sums(params, tile, rest), kernel.sums(view, rest[: model.k])
            return sums, (index, mass, best, jnp.sum(tile.weights * log_prob))

        def add(total: Tree, tile: Tile) -> tuple[Tree, Tree]:
            sums, own = visit(tile)
            return jax.tree.map(jnp.add, total, sums), own

        zeros = zeros_like(jax.eval_shape(visit, rows.first)[0])
        zeros = zeros if rows.axis_name is None else lax.pcast(zeros, rows.axis_name, to="varying")
        sums, (index, mass, best, log_likelihoods) = lax.scan(add, zeros, rows.tiles)
        (mixing, sums), log_likelihood = across(lax.psum, (sums, log_likelihoods.sum()), rows.axis_name)
        noise = rows.total * jnp.sum(jnp.exp(model.log_shares(params)) * kernel.rounding_error())
        noise += epsilon(rows.dtype) * (jnp.abs(log_likelihood) + rows.total)
        frozen = Statistics(rows.total, log_likelihood + fast * rows.base, noise, mixing, kernel.statistics(sums))
        return Shortlists(index, mass, frozen, best)

    return model.with_kernels([params], rows, fold)


def sparse_pass(model: Any, params: Tree, rows: Rows, about: Tree, lists: Shortlists) -> Statistics:
    """The statistics of the q that shares each row's `mass` anew within its list, and is frozen elsewhere.

    `about` are the parameters of the full pass.
    """

    def fold(kernels: list[Kernel], fast: bool) -> Statistics:
        short = jax.eval_shape(lambda index: _kernel_for(model, params, index, fast), lists.index[0, 0])
        log_mixing = model.joint(params, _Flat(model.k))

        def visit(tile: Tile, index: Array, mass: Array) -> tuple[Tree, Tree]:
            kernel, anchor = (jax.tree.map(lambda a, b: _take(a, b, index), whole, short) for whole in kernels)
            mixing = log_mixing(tile, tile.weights)
            logits = kernel.log_prob(kernel.view(tile.x)) + mixing[index]
            q = softmax(jnp.maximum(logits, jnp.finfo(logits.dtype).min), mass)[0]  # a label may rule out the list
            spread_out = jnp.zeros_like(mixing).at[index].set(q)
            return model.mixing_sums(about, tile, spread_out), anchor.sums(anchor.view(tile.x), q)

        def visit_groups(turn: tuple[Tile, Array, Array]) -> tuple[Tree, Tree]:
            tile, index, mass = turn
            groups = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-1], GROUPS, -1), tile.replace(index=None))
            return jax.vmap(visit, (-2, 0, 0))(groups, index, mass)

        found = lax.map(visit_groups, (rows.tiles, lists.index, lists.mass), batch_size=_AT_ONCE)
        (mixing, parts), index = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), (found, lists.index))
        anchor, k = kernels[1], model.k
        whole = jax.eval_shape(lambda t: anchor.sums(anchor.view(t.x), jnp.tile(t.weights, (k, 1))), rows.first)
        sums = jax.tree.map(lambda a, b: _gather_up(a, b, index), parts, whole)
        mixing, sums = across(lax.psum, (jax.tree.map(lambda leaf: leaf.sum(0), mixing), sums), rows.axis_name)
        frozen = lists.frozen
        mixing, stats = jax.tree.map(jnp.add, (frozen.mixing, frozen.components), (mixing, anchor.statistics(sums)))
        return frozen.replace(mixing=mixing, components=stats)

    return model.with_kernels([params, about], rows, fold)


class _Flat(Kernel):
    """Log densities of 0, which leave just log p(z) of a model's log p(x, z)."""

    k: int = static()

    def log_prob(self, x: Array) -> Array:
        return jnp.zeros((self.k, len(x)), x.dtype)

    def sums(self, x: Array, q: Array) -> None:
        return None


def _kernel_for(model: Any, params: Tree, index: Array, fast: bool) -> Kernel:
    """The kernel of just these components. Building one for each tile would be slow, so only its shapes are used."""
    family = model.family
    components = params.components if len(index) == model.k else family.take(params.components, index)
    if fast:
        return family.fast_kernel(components, model.log_shares(params)[index], False)[0]
    return family.kernel(components)


def _component_axis(whole: tuple[int, ...], part: tuple[int, ...]) -> int | None:
    """The axis that is shorter in a leaf for fewer components; None if they share the leaf."""
    return next((axis for axis, (many, few) in enumerate(zip(whole, part, strict=True)) if many != few), None)


def _take(whole: Array, part: Any, index: Array) -> Array:
    axis = _component_axis(jnp.shape(whole), part.shape)
    if axis is None:
        return whole
    if part.shape[axis] != len(index):
        raise ValueError("Sparse needs a family whose kernel keeps its components on an axis of their own.")
    return jnp.take(whole, index, axis, mode="clip")


def _gather_up(parts: Array, whole: Any, index: Array) -> Array:
    """The sum over the groups of their `parts`, each in the places of its own components."""
    axis = _component_axis(whole.shape, parts.shape[1:])
    if axis is None:
        return parts.sum(0)
    total = jnp.moveaxis(jnp.zeros(whole.shape, whole.dtype), axis, 0)
    return jnp.moveaxis(total.at[index].add(jnp.moveaxis(parts, axis + 1, 1)), 0, axis)


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        order: (n,) the rows, sorted by their most probable component.
        plain: Where one plain step from the last full pass would have led.
    """

    order: Array
    plain: Tree


class _Refinement(Node):
    """The sparse passes so far.

    Attributes:
        point: Where the next E-step is made: beyond `update`, since the frozen part of q holds each step back.
        plain: The outcome of the first pass, which is that of plain EM.
        early: The squared length of the second step.
    """

    update: Update
    point: Tree
    plain: Tree
    count: Array
    early: Array
    goes_on: Array


class Sparse(Algorithm):
    """Update q for the plausible components only. A step is one full pass, then up to 32 sparse ones.

    The rows are sorted by their most probable component, so a group of neighbours finds the same few plausible, and
    a sparse pass multiplies by just those. The rest of q stays as the full pass left it, so the maxima are those of
    plain EM. In `passes`, a sparse pass counts as the share of the components that it visits.

    Attributes:
        top: How many components are plausible for a row. A group takes twice as many, as its rows differ.
    """

    top: int = static()

    streams = False

    def __post_init__(self) -> None:
        self._set(top=positive_integer(self.top, "top"))

    @compiled()
    def init(self, model: Any, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        require_rowwise(self, model)
        require_statistics(self, model)
        state = State.before(model, params, rows)
        order = jnp.argsort(model.predict(state.params, rows)).astype(jnp.int32)
        return state.replace(passes=state.passes + 1, memory=_Memory(order, state.params))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        start, order, m = state.params, state.memory.order, min(2 * self.top, model.k)
        data = jax.tree.map(lambda leaf: leaf[order], rows.data())
        most = min(GROUPS * max(rows.size // (2 * model.k), 32), tile_size(model.width(data)))
        tiled = model.prepare(data, rows.dtype, rows.axis_name, most).part_of(rows)
        lists = full_pass(model, start, tiled, m)

        def refine(run: _Refinement) -> _Refinement:
            update = model.maximize(start, sparse_pass(model, run.point, tiled, start, lists))
            length = model.squared_length(start, subtract(update.params, run.update.params), update.shares)
            momentum = jnp.maximum(run.count - 1, 0) / (run.count + 2)  # Nesterov's (1983)
            point = jax.tree.map(lambda old, new: new + momentum * (new - old), run.update.params, update.params)
            plain, early = (
                tree_where(run.count == 0, update.params, run.plain),
                jnp.where(run.count <= 1, length, run.early),
            )
            return _Refinement(
                update, point, plain, run.count + 1, early, (length * _SHRINKAGE > early) & ~update.rough
            )

        zero = jnp.zeros((), rows.dtype)
        blank = zeros_like(jax.eval_shape(model.maximize, start, lists.frozen)).replace(params=start)
        run = _Refinement(blank, start, start, zero, zero, jnp.array(True))
        most = min(4 * model.k // m, _MOST_PASSES)
        run = lax.fori_loop(0, most, lambda _, run: when(run.goes_on, refine, run), run)
        update, count = run.update, run.count

        order = lax.sort_key_val(lists.best.reshape(-1)[: rows.size], order)[1]
        new = after_em_steps(model, state, update, rows, count, passes=1 + count * m / model.k)
        # Momentum can overshoot, and a family's own hidden variables lag. If F rose, the plain step takes over.
        undone = state.replace(params=state.memory.plain, passes=new.passes)
        rose = (update.energy > state.energy + state.noise + update.rounding_error) & ~jnp.any(state.floored > 0)
        return tree_where(rose, undone, new.replace(memory=_Memory(order, run.plain)))
