"""Whole pages: gathered, scattered, moved and laid out anew, bit for bit.

Outside a pool, pages are always page-major, so they can go back into a pool of either layout.
Under jit, donate the pool to write in place. Page ids are checked unless they are traced; a
traced id outside the pool reads NaN and writes nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from kv_layout.cache import Cache, Pool
from kv_layout.geometry import Layout, LayoutError

type PageIds = Int[Array, " pages"] | Int[np.ndarray, " pages"] | Sequence[int]
# From a quantised pool, the pair of its values and their scales.
type Pages = Shaped[Array, "pages layers *slab"] | tuple[Array, Array]


def gather_pages(pool: Pool, ids: PageIds) -> Pages:
    index = _slabs_of(pool, ids)
    # Raw words and bytes are filled with ones, which are NaN in every float dtype.
    return jax.tree.map(lambda slabs: slabs.at[index].get(mode="fill"), _contents(pool))


def scatter_pages(pool: Pool, ids: PageIds, pages: Pages) -> Pool:
    index = _slabs_of(pool, ids, distinct=True)
    contents, given = jax.tree.leaves(_contents(pool)), jax.tree.leaves(pages)
    takes = " with ".join(f"{x.dtype} of {(*index.shape, *x.shape[1:])}" for x in contents)
    if (got := " with ".join(f"{x.dtype} of {x.shape}" for x in given)) != takes:
        raise LayoutError(f"the pool takes pages in {takes}, not {got}")
    return pool.with_data(
        *(slabs.at[index].set(new, mode="drop") for slabs, new in zip(contents, given, strict=True))
    )


def move_pages(pool: Pool, sources: PageIds, targets: PageIds) -> Pool:
    """Copies pages within a pool. All are read before any is written, so the lists may overlap."""
    # On a GPU, XLA would fuse the two, and then copy the whole pool to read from.
    return scatter_pages(pool, targets, jax.lax.optimization_barrier(gather_pages(pool, sources)))


def convert_layout(cache: Cache, layout: Layout | str) -> Cache:
    """The same pages under the same ids. A pool whose layout changes is copied."""
    layout = Layout.parse(layout)

    def convert(pool: Pool) -> Pool:
        if pool.layout is layout:
            return pool
        return replace(jax.tree.map(lambda array: array.swapaxes(0, 1), pool), layout=layout)

    return Cache({name: convert(pool) for name, pool in cache.pools.items()})


def _contents(pool: Pool) -> Array | tuple[Array, Array]:
    if pool.scales is None:
        return pool.slabs
    return pool.slabs, pool.scales.reshape(pool.slabs.shape[:-1])


def _slabs_of(pool: Pool, ids: PageIds, distinct: bool = False) -> Int[Array, "pages layers"]:
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids)):
        _check(np.asarray(ids), pool.num_pages, distinct)
    pages = jnp.asarray(ids, jnp.int32)[:, None]
    index = pool.slab_index(pages, jnp.arange(pool.group.layers))
    inside = (pages >= 0) & (pages < pool.num_pages)
    return jnp.where(inside, index, pool.num_pages * pool.group.layers)


def _check(ids: np.ndarray, pages: int, distinct: bool) -> None:
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise LayoutError("page ids must be a list of integers")
    if (outside := ids[(ids < 0) | (ids >= pages)]).size:
        raise LayoutError(f"page {outside[0]} is outside the pool's 0 to {pages - 1}")
    if distinct and len(np.unique(ids)) < len(ids):
        raise LayoutError("the same page would be written twice")
