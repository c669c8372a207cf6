"""A host tier for evicted pages, and the transfers that the device must make for it.

Small copies to the host are a hundred times slower than large ones. So pages leave in blocks,
gathered on the device, and a block is filled up with the pages that are next in line for eviction.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import batched, islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from kv_layout.batch import NO_PAGE
from kv_layout.cache import Cache
from kv_layout.geometry import Geometry
from kv_layout.page_pool import Key
from kv_layout.pages import gather_pages, move_pages, scatter_pages

BLOCK_BYTES = 64 * 2**20
_LEAST_BLOCKS = 16  # a small tier gets small blocks, since it evicts a whole one at a time
_BLOCKS_IN_FLIGHT = 4  # each takes device memory until its copy is done


@dataclass(eq=False)
class Block:
    group: str
    keys: tuple[Key, ...]
    pages: Any = None  # in pinned memory, once its `Offload` has been made


class Offload(NamedTuple):
    block: Block
    sources: Int[np.ndarray, " block"]


class Restore(NamedTuple):
    block: Block
    targets: Int[np.ndarray, " block"]  # NO_PAGE for the block's pages that are not wanted


class Move(NamedTuple):
    group: str
    source: int
    target: int


type Transfer = Offload | Restore | Move


class HostTier:
    """An index of the pages in host memory. Above `capacity` bytes, it evicts blocks by LRU."""

    def __init__(self, geometry: Geometry, pages: Mapping[str, int], capacity: int) -> None:
        most = min(BLOCK_BYTES, capacity // _LEAST_BLOCKS)
        sizes = {group.name: geometry.page_bytes(group) for group in geometry.groups}
        self.block_pages = {name: min(max(most // sizes[name], 1), pages[name]) for name in sizes}
        self._block_bytes = {name: self.block_pages[name] * sizes[name] for name in sizes}
        self._capacity, self.nbytes = capacity, 0
        self._blocks: OrderedDict[Block, None] = OrderedDict()
        self._places: dict[tuple[str, Key], tuple[Block, int]] = {}

    def has(self, group: str, key: Key) -> bool:
        return (group, key) in self._places

    def use(self, group: str, key: Key) -> tuple[Block, int]:
        """A page's block and its place there. The block stays valid even if it is evicted."""
        block, place = self._places[group, key]
        self._blocks.move_to_end(block)
        return block, place

    def save(self, group: str, idle: Iterator[tuple[int, Key]], count: int) -> list[Offload]:
        """Plans the offload of the first `count` idle pages, except those on the host already."""
        size = self.block_pages[group]
        new = [(page, key) for page, key in islice(idle, count) if not self.has(group, key)]
        new += islice((each for each in idle if not self.has(group, each[1])), -len(new) % size)
        offloads = []
        for some in batched(new, size):
            pages, keys = zip(*some, strict=True)
            offloads.append(Offload(self._add(Block(group, keys)), padded_ids(pages, size)))
        return offloads

    def restores(self, places: Iterable[tuple[Block, int]], targets: list[int]) -> list[Restore]:
        restores: dict[Block, Restore] = {}
        for (block, place), target in zip(places, targets, strict=True):
            if block not in restores:
                restores[block] = Restore(block, padded_ids((), self.block_pages[block.group]))
            restores[block].targets[place] = target
        return list(restores.values())

    def _add(self, block: Block) -> Block:
        self._blocks[block] = None
        self._places |= {(block.group, key): (block, i) for i, key in enumerate(block.keys)}
        self.nbytes += self._block_bytes[block.group]
        while self.nbytes > self._capacity:
            oldest, _ = self._blocks.popitem(last=False)
            self.nbytes -= self._block_bytes[oldest.group]
            for key in oldest.keys:
                del self._places[oldest.group, key]
        return block


gather = jax.jit(gather_pages)
scatter = jax.jit(scatter_pages, donate_argnames="pool")
_move = jax.jit(move_pages, donate_argnames="pool")


def make_transfers(cache: Cache, transfers: Iterable[Transfer]) -> Cache:
    """Starts the transfers in order, and donates `cache`. They overlap the next computation."""
    in_flight: deque[Any] = deque()
    for transfer in transfers:
        if len(in_flight) == _BLOCKS_IN_FLIGHT:
            jax.block_until_ready(in_flight.popleft())
        match transfer:
            case Offload(block, sources):
                block.pages = _put(gather(cache[block.group], sources), "pinned_host")
                in_flight.append(block.pages)
            case Restore(block, targets):
                in_flight.append(pages := _put(block.pages, "device"))
                cache = cache.with_pool(scatter(cache[block.group], targets, pages))
            case Move(group, source, target):
                sources, targets = np.array([[source], [target]], np.int32)
                cache = cache.with_pool(_move(cache[group], sources, targets))
    return cache


def padded_ids(pages: Any, size: int) -> Int[np.ndarray, " size"]:
    return np.array([*pages, *[NO_PAGE] * (size - len(pages))], np.int32)


def _put(pages: Any, memory: str) -> Any:
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(memory)), pages)
