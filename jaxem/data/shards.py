"""Arrays whose first axis is split among devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxem.numerics.control import in_own_settings, is_mapped, varying_axes
from jaxem.numerics.pytree import Tree

T = TypeVar("T")


class Layout(NamedTuple):
    """A mesh, and those of its axes over which the first axis of some arrays is split."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)


def layout_of(tree: Tree) -> Layout | None:
    """How the leaves are split along their first axis. None if none of them is split in any way.

    Under `jit` the type of an array on an automatic mesh names the mesh but not the split, so all of its axes
    are taken. That is right for any array, and moves nothing if it was split that way or replicated.
    """
    found = None
    for leaf in jax.tree.leaves(tree):
        traced = isinstance(leaf, jax.core.Tracer)
        sharding = jax.typeof(leaf).sharding if traced else getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty or leaf.ndim == 0:
            continue
        mesh, (first, *others) = sharding.mesh.abstract_mesh, (*sharding.spec, None)
        if first is not None:
            return Layout(mesh, first if isinstance(first, tuple) else (first,))
        guess = Layout(mesh, mesh.auto_axes)
        # Under `vmap` it is more likely the mapped axis that is split.
        if traced and guess.size > 1 and len(leaf) % guess.size == 0 and not is_mapped(leaf):
            return guess
        if any(others):
            found = Layout(mesh, ())
    return found


def on_shards(function: Callable[..., T], layout: Layout | None, split: Tree, shared: Tree, check: bool = True) -> T:
    """`function(split, shared, axis_name)` on each device, for its own part of the first axis of `split`.

    Results that differ between the devices are joined along their first axis. Without `check` JAX does not track
    which do, and all are joined. If the layout has no axes, the function sees whole arrays and the compiler
    divides the work.
    """
    if layout is None or not (layout.axes or layout.mesh.explicit_axes):
        return function(split, shared, None)
    structures = []

    def local(split: Tree, shared: Tree) -> tuple[list[Any], list[Any]]:
        leaves, structure = jax.tree.flatten(function(split, shared, layout.axes))
        structures.append(structure)
        return part(leaves, lambda leaf: not check or bool(varying_axes(leaf)))

    with jax.sharding.use_abstract_mesh(layout.mesh):
        if not layout.axes:
            return jax.sharding.auto_axes(lambda *args: function(*args, None), out_sharding=P())(split, shared)
        if layout.mesh.explicit_axes:
            explicit = tuple(axis for axis in layout.axes if axis in layout.mesh.explicit_axes)
            split, shared = jax.sharding.reshard(split, P(explicit or None)), jax.sharding.reshard(shared, P())
        specs = (P(layout.axes), P())
        results = jax.shard_map(local, in_specs=specs, out_specs=specs, check_vma=check)(split, shared)
    return jax.tree.unflatten(structures[0], join(*results))


def lanes_apart(
    function: Callable[..., T], run: Callable[[Callable[[Any], Any], int], T] | None = None
) -> Callable[..., T]:
    """`function(model, rows, ...)`, such that under `vmap` each device runs its own lanes and waits for no other.

    `run(lane, count)` does a device's work, where `lane(index)` gives one lane's arguments. By default all go at once.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @in_own_settings  # the rule is traced later, outside the caller's context
    def rule(count: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        leaves, structure = jax.tree.flatten(args)
        mapped = [leaf if flag else None for leaf, flag in zip(leaves, jax.tree.leaves(batched), strict=True)]
        shared = [None if flag else leaf for leaf, flag in zip(leaves, jax.tree.leaves(batched), strict=True)]

        def local(mapped: list[Any], shared: list[Any], _: Any) -> T:
            def whole(own: list[Any]) -> Any:
                return jax.tree.unflatten(structure, join(own, shared))

            if run is None:
                return jax.vmap(lambda own: function(*whole(own)))(mapped)
            return run(
                lambda index: whole(jax.tree.map(lambda leaf: leaf[index], mapped)), len(jax.tree.leaves(mapped)[0])
            )

        layout, unsplit = layout_of(mapped), getattr(args[1], "axis_name", None) is None
        if layout is not None and layout.mesh.explicit_axes and not unsplit:
            raise ValueError(
                "Both the mapped axis and the rows are sharded on an explicit mesh. Use automatic axes, or call "
                "vmap inside a shard_map with check_vma=False and give fit the rows' axis_name."
            )
        results = on_shards(local, layout if unsplit else None, mapped, shared, check=False)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def gathered(tree: T, layout: Layout | None) -> T:
    """The arrays whole on every device of an explicit mesh, where a split axis cannot be indexed."""
    return tree if layout is None else _gathered(tree, layout._replace(axes=()))


@functools.partial(jax.jit, static_argnames="layout")
def _gathered(tree: T, layout: Layout) -> T:
    return on_shards(lambda tree, *_: tree, layout, tree, None)


def part(leaves: list[Any], test: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """The leaves that pass the test, and the others, each with None in the gaps."""
    return [leaf if test(leaf) else None for leaf in leaves], [None if test(leaf) else leaf for leaf in leaves]


def join(some: list[Any], others: list[Any]) -> list[Any]:
    """The inverse of `part`."""
    return [other if one is None else one for one, other in zip(some, others, strict=True)]
