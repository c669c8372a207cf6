"""Tensor parallelism: one model on several devices, which may be in several processes.

Each device has some of the heads with their pools, a slice of every MLP, some of the experts and a
run of the vocabulary. Where KV heads are fewer than devices, each is on several. All else is
replicated. A program runs whole under `shard_map`, so layers and kernels see one device's arrays,
and devices communicate only through this file's collectives, which do nothing on one device.

A cache's geometry describes one device's pools. Its arrays are all of those, side by side.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from gemma4_yoco.compat import as_invariant
from gemma4_yoco.errors import SettingError
from kv_layout import AnyGroup, Group, Pool, offload
from kv_layout.pages import PageIds, Pages

AXIS = "tensor_parallel"


# Sizes


def size_of(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def least_of_all(mesh: Mesh, value: int) -> int:
    """The minimum of `value` over the mesh's processes, which must size their arrays alike."""
    if not mesh.is_multi_process:
        return value
    words = multihost_utils.process_allgather(np.array([value], np.int64).view(np.int32))
    return int(np.array(words).view(np.int64).min())


# Placing arrays


def along(axis: int) -> P:
    return P(*[None] * axis, AXIS)


def _head_axis(group: AnyGroup) -> int:
    return 3 if isinstance(group, Group) else 2


def _specs(tree: Any) -> Any:
    """Pools are split by head, and weights by `partition_specs`. All else is replicated."""

    def of(node: Any) -> Any:
        if isinstance(node, Pool):
            return jax.tree.map(lambda _: along(_head_axis(node.group)), node)
        return node.partition_specs() if hasattr(node, "partition_specs") else P()

    return jax.tree.map(
        of, tree, is_leaf=lambda node: isinstance(node, Pool) or hasattr(node, "partition_specs")
    )


def abstract(place: Mesh | Sharding, tree: Any) -> Any:
    """The shapes and shardings to compile for, of arguments on a mesh or on one device."""
    if not isinstance(place, Mesh):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), tree)

    def of(x: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(place, spec))

    return jax.tree.map(of, tree, _specs(tree))


# Pages outside a pool


def read_pages(pool: Pool, ids: PageIds, whole: AnyGroup) -> Pages:
    """Copies pages to the host, unsharded. `whole` is their group on a single device."""

    def read(x: Array) -> np.ndarray:
        host = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
        copies = x.shape[3] // whole.kv_heads if isinstance(whole, Group) else 1
        return np.asarray(host)[:, :, :, ::copies]

    return jax.tree.map(read, offload.gather(pool, np.asarray(ids)))


def write_pages(pool: Pool, ids: PageIds, pages: Pages) -> Pool:
    """Puts what `read_pages` gave in a pool on any number of devices, which it donates."""
    axis = _head_axis(pool.group)

    def repeated(x: Array) -> np.ndarray:
        return np.repeat(x, pool.data.shape[axis] // x.shape[axis], axis)

    return offload.scatter(pool, np.asarray(ids), jax.tree.map(repeated, pages))


# Running programs


def per_device[F: Callable[..., Any]](mesh: Mesh | None, function: F) -> F:
    """`function` on each device's shards. Keyword arguments are static."""
    if mesh is None:
        return function

    @wraps(function)
    def mapped(*args: Any, **static: Any) -> Any:
        if _inside():
            return function(*args, **static)
        args = _moved_to(mesh, args)
        body = jax.jit(partial(function, **static))  # so that it is traced once, not twice

        def run(out_specs: Any) -> Any:
            specs = {"in_specs": _specs(args), "out_specs": out_specs}
            return jax.shard_map(body, mesh=mesh, check_vma=False, **specs)

        return run(_specs(jax.eval_shape(run(P()), *args)))(*args)

    return mapped  # type: ignore[return-value]


def _moved_to(mesh: Mesh, args: Any) -> Any:
    """Arguments that a caller sharded over another mesh of the same devices, replicated."""
    if others := set(jax.sharding.get_abstract_mesh().axis_names) - {AXIS}:
        raise SettingError(
            f"a model with tensor_parallel has its own mesh, and cannot run on one with the axis "
            f"{min(others)!r}; call it outside jax.shard_map and jax.set_mesh"
        )

    def moved(x: Array) -> Array:
        if not (theirs := jax.typeof(x).sharding.mesh).explicit_axes:
            return x
        return jax.device_put(jax.reshard(x, NamedSharding(theirs, P())), NamedSharding(mesh, P()))

    return jax.tree.map(moved, args)


def on_callers_mesh[F: Callable[..., Any]](function: F) -> F:
    """`function` on arguments whose types may name a caller's mesh. Keyword arguments are static.

    Layers and kernels are written for one device's arrays, and are traced without such types. Over
    explicit axes, which `jax.make_mesh` gives, every device gets the whole arguments. Inside the
    caller's own `shard_map`, every device keeps its shard.
    """

    @wraps(function)
    def mapped(*args: Any, **static: Any) -> Any:
        body, types = partial(function, **static), list(map(jax.typeof, jax.tree.leaves(args)))
        meshes = (t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes)
        if mesh := next(meshes, None):
            args = jax.reshard(args, NamedSharding(mesh, P()))
            axes = set(mesh.axis_names) - set(mesh.manual_axes)
            body = jax.shard_map(
                body, mesh=mesh, axis_names=axes, in_specs=P(), out_specs=P(), check_vma=False
            )
        varying = {axis for t in types for axis in t.manual_axis_type.varying}
        if not varying:
            return body(*args)
        out = body(*jax.tree.map(as_invariant, args))
        return lax.pcast(out, tuple(sorted(varying)), to="varying")

    return mapped  # type: ignore[return-value]


def data_parallel[F: Callable[..., Any]](function: F) -> F:
    """`function(model, *rows)` on each device's own rows, if they are split over explicit axes.

    Every device gets the whole model, and its gradient is summed over them. Over automatic axes,
    XLA does the same. Keyword arguments are static.
    """

    @wraps(function)
    def mapped(model: Any, *rows: Array, **static: Any) -> Any:
        body, types = partial(function, **static), map(jax.typeof, jax.tree.leaves((rows, model)))
        mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
        if mesh is None:
            return body(model, *rows)
        split = P(*jax.typeof(rows[0]).sharding.spec[:1])
        model = jax.reshard(model, NamedSharding(mesh, P()))
        rows = jax.reshard(rows, NamedSharding(mesh, split))
        axes, specs = set(mesh.explicit_axes), (P(), *[split] * len(rows))
        return jax.shard_map(
            body, mesh=mesh, axis_names=axes, in_specs=specs, out_specs=split, check_vma=False
        )(model, *rows)

    return mapped  # type: ignore[return-value]


def create[T](mesh: Mesh | None, make: Callable[[], T]) -> T:
    """Runs `make`, which builds one device's arrays, on every device of the mesh."""
    return make() if mesh is None else jax.jit(per_device(mesh, make))()


# Inside a program


def _inside() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def all_reduce(
    partials: Float[Array, "partials rows width"],
) -> Float[Array, "_partials rows width"]:
    """Adds up the devices' partial sums of a matmul whose inputs are split among them."""
    return lax.psum(partials.sum(0, keepdims=True), AXIS) if _inside() else partials


def all_gather(columns: Float[Array, "rows share"]) -> Float[Array, "rows width"]:
    return lax.all_gather(columns, AXIS, axis=1, tiled=True) if _inside() else columns


def all_heads(pages: Pages, whole: AnyGroup) -> Pages:
    """Each device's part of some pages, joined as one device alone would hold them."""
    if not _inside():
        return pages
    axis, heads = _head_axis(whole), whole.kv_heads if isinstance(whole, Group) else whole.key_heads

    def joined(x: Array) -> Array:
        x = lax.all_gather(x, AXIS, axis=axis, tiled=True)
        return lax.slice_in_dim(x, 0, None, x.shape[axis] // heads, axis)

    return jax.tree.map(joined, pages)


def own_heads(pages: Pages, pool: Pool) -> Pages:
    """This device's part of what `all_heads` gave."""
    if not _inside():
        return pages
    axis = _head_axis(pool.group)

    def own(x: Array) -> Array:
        first = lax.axis_index(AXIS) * x.shape[axis] // lax.axis_size(AXIS)
        return lax.dynamic_slice_in_dim(x, first, pool.data.shape[axis], axis)

    return jax.tree.map(own, pages)


def broadcast(x: Array) -> Array:
    """The first device's `x` on every device, for values such as seeds that may differ."""
    return lax.all_gather(x, AXIS)[0] if _inside() else x


def own_ids(ids: Int[Array, "*shape"], share: int) -> Int[Array, "*shape"]:
    """Global ids as indices into this device's shard, where each shard has `share` rows."""
    return ids - lax.axis_index(AXIS) * share if _inside() else ids


def lookup(
    table: Float[Array, "share width"], ids: Int[Array, "*ids"]
) -> Float[Array, "*ids width"]:
    """Rows of a table that is split by row."""
    if not _inside():
        return table[ids]
    own = own_ids(ids, len(table))
    rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.psum(rows, AXIS)
