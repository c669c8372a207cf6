"""Pages in the form in which they travel: blocks of a few fixed sizes, each with checksums.

A block is page-major and has every head once, whatever the layout and the mesh of the pool that it
comes from. So two workers need only agree on what a page holds.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int32, UInt32

from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.programs import Pipeline, Values, program
from gemma4_yoco.runtime import sharding
from kv_layout import AnyGroup, Geometry, Layout, Pool, gather_pages, scatter_pages
from kv_layout.geometry import SCALE
from kv_layout.offload import padded_ids
from kv_layout.page_pool import Key
from kv_layout.pages import Pages

_LARGE_BYTES = 32 * 2**20  # each block costs both hosts a launch
_LARGE_PAGES = 128
_SMALL_PER_LARGE = 8  # under half a block goes in small ones, so that little padding is sent


class Block(NamedTuple):
    """Some pages of one group, by their prefix keys."""

    group: str
    keys: tuple[Key, ...]


class Payload(NamedTuple):
    pages: Pages
    checksums: UInt32[Array, " pages"]


class Blocks:
    """Takes blocks out of one runner's pools, and puts them in."""

    def __init__(self, runner: ModelRunner, geometry: Geometry) -> None:
        self._runner, model = runner, runner.model
        self._groups = {group.name: group for group in model.config.cache_groups}
        self._whole = replace(geometry, groups=model.config.cache_groups, layout=Layout.PAGE_MAJOR)
        self._sizes = {}
        for name, group in self._groups.items():
            large = min(max(_LARGE_BYTES // self._whole.page_bytes(group), 1), _LARGE_PAGES)
            self._sizes[name] = max(large // _SMALL_PER_LARGE, 1), large
        self._place = model.weights[0].addressable_data(0).sharding  # of what is sent or received
        [self.device] = self._place.device_set

    def split(self, keys: Mapping[str, Iterable[Key]]) -> Iterator[Block]:
        for name, (small, large) in self._sizes.items():
            left = tuple(keys[name])
            while left:
                size = large if 2 * len(left) > large else small
                yield Block(name, left[:size])
                left = left[size:]

    def is_valid(self, block: Block) -> bool:
        return block.group in self._sizes and 0 < len(block.keys) <= self._sizes[block.group][-1]

    def nbytes(self, block: Block) -> int:
        return self._size(block) * self._whole.page_bytes(self._groups[block.group])

    def shapes(self, block: Block) -> Payload:
        """What `read` gives for this block, on any worker."""
        group, size, geometry = self._groups[block.group], self._size(block), self._whole

        def of(shape: tuple[int, ...], dtype: Any) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._place)

        pages = of(geometry.pool_shape(group, size), geometry.pool_dtype(group))
        if geometry.is_scaled(group):
            pages = pages, of(pages.shape[:-1], SCALE)
        return Payload(pages, of((size,), jnp.uint32))

    def read(self, block: Block, pages: Mapping[Key, int]) -> Payload:
        """`pages` has each key's page in the block's pool."""
        payload = self._runner.executables.run(read_block, self._inputs(block, pages))["payload"]
        return jax.tree.map(lambda x: x.addressable_data(0), payload)

    def write(self, block: Block, pages: Mapping[Key, int], payload: Payload) -> Bool[Array, ""]:
        """Says whether the payload was intact. It is written either way, so that nothing waits."""
        runner = self._runner
        if mesh := runner.model.mesh:
            payload = jax.device_put(payload, NamedSharding(mesh, PartitionSpec()))
        inputs = self._inputs(block, pages) | {"payload": payload}
        results = runner.executables.run(write_block, inputs)
        runner.cache = runner.cache.with_pool(results["pool"])
        return results["intact"]

    def precompile(self, *, writes: bool) -> None:
        sizes = ((name, size) for name, own in self._sizes.items() for size in own)
        blanks = (Block(name, (bytes(4),) * size) for name, size in sizes)
        self._runner.executables.precompile(
            Pipeline(
                [write_block if writes else read_block],
                self._inputs(block, {block.keys[0]: 0}) | {"payload": self.shapes(block)},
            )
            for block in blanks
        )

    def _size(self, block: Block) -> int:
        return next(size for size in self._sizes[block.group] if size >= len(block.keys))

    def _inputs(self, block: Block, pages: Mapping[Key, int]) -> Values:
        ids = [pages[key] for key in block.keys]
        seeds = np.frombuffer(b"".join(key[:4] for key in block.keys), "<i4")
        places = np.stack([padded_ids(row, self._size(block)) for row in (ids, seeds)])
        pool = self._runner.cache[block.group]
        return {"pool": pool, "places": places, "whole": self._groups[block.group]}


@program()
def read_block(pool: Pool, places: Int32[Array, "2 pages"], *, whole: AnyGroup) -> Values:
    """`places` has each page's id, and the start of its key. `whole` is the group on one device."""
    ids, seeds = places
    pages = lax.optimization_barrier(sharding.all_heads(gather_pages(pool, ids), whole))
    return {"payload": Payload(pages, _checksums(pages, seeds))}


@program(donates=("pool",))
def write_block(pool: Pool, places: Int32[Array, "2 pages"], payload: Payload) -> Values:
    ids, seeds = places
    intact = (_checksums(payload.pages, seeds) == payload.checksums) | (ids < 0)
    pool = scatter_pages(pool, ids, sharding.own_heads(payload.pages, pool))
    return {"pool": pool, "intact": intact.all()}


def _checksums(pages: Pages, seeds: Int32[Array, " pages"]) -> UInt32[Array, " pages"]:
    """A hash of each page's key and bits. A change to any one element changes it."""
    total = seeds.astype(jnp.uint32)
    for array in jax.tree.leaves(pages):
        bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
        words = bits.reshape(len(array), -1).astype(jnp.uint32)
        words += jnp.arange(words.shape[1], dtype=jnp.uint32) * np.uint32(0x9E3779B9)
        words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
        total += (words ^ (words >> 13)).sum(axis=1, dtype=jnp.uint32)
    return total
