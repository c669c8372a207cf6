"""The ring of shared-memory buffers through which both kernels stream keys and values.

Some warpgroups load and the others read. Blocks of 64 keys pass through in the order K0, V0, K1,
V1, ..., and item `n` of that stream uses buffer `n % slots`. A block is gathered from the pool
with one TMA copy for each page in it, so the layout only changes two strides.

With two `parts`, each half of a block's channels is an item of its own.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kv_layout import Pool
from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import STRIP, SWIZZLED, Ref, div, iota, rem

BLOCK = 64


class Pieces(NamedTuple):
    """The pool as the runs of rows that one copy moves: a head's page, or one block of it."""

    values: Ref  # [pieces, rows, dim]
    scales: Ref  # [pieces * rows], or None

    @classmethod
    def of(cls, pool: Pool) -> Self:
        values = pool.data.reshape(-1, min(pool.page_size, BLOCK), pool.group.head_dim)
        return cls(values, None if pool.scales is None else pool.scales.reshape(-1))

    @property
    def rows(self) -> int:
        return self.values.shape[1]


class Keys(NamedTuple):
    """The keys `first:end` of one sequence and KV head, which are all that it may read."""

    pool: Pool  # for its shape alone
    pieces: Pieces
    pages: Ref  # the sequence's row of the page table
    layer: Array
    head: Array
    first: Array
    end: Array
    past: Array | None = None  # in decode, how many keys earlier steps wrote

    @property
    def once(self) -> bool:
        """Whether no other thread block reads them."""
        return self.past is not None

    def await_written(self, block: Array) -> None:
        """Only a block with new keys waits for the kernel before this one."""
        if self.past is not None:
            pl.when((block + 1) * BLOCK > self.past)(internals.await_inputs)

    def piece(self, position: Array) -> Array:
        """The piece that holds this key, or the nearest one: other pages may not exist."""
        page_size, rows = self.pool.page_size, self.pieces.rows
        position = jnp.minimum(jnp.maximum(position, self.first), self.end - 1)
        page = self.pages[rem(div(position, page_size), self.pages.shape[0])]
        head = self.pool.slab_index(page, self.layer) * (2 * self.pool.group.kv_heads) + self.head
        return head * (page_size // rows) + div(rem(position, page_size), rows)

    @property
    def value_offset(self) -> int:
        """The distance, in pieces, from keys to their values."""
        return self.pool.group.kv_heads * self.pool.page_size // self.pieces.rows

    def overhangs(self, block: Array) -> Array:
        return (block * BLOCK < self.first) | ((block + 1) * BLOCK > self.end)

    def scrub(self, values: Ref, block: Array) -> None:
        """Zeroes a block's values outside the keys. They may be NaN, and 0 x NaN is NaN."""
        position = block * BLOCK + iota((BLOCK, STRIP), 0)
        keep = (position >= self.first) & (position < self.end)

        @pl.loop(0, values.shape[1] // STRIP)
        def _(strip: Array) -> None:
            tile = values.at[:, pl.ds(strip * STRIP, STRIP)]
            tile[...] = jnp.where(keep, tile[...], 0)

        plgpu.commit_smem()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ring:
    buffers: Ref  # [slots, BLOCK, dim / parts]
    filled: Ref
    freed: Ref
    parts: int = field(default=1, kw_only=True, metadata={"static": True})

    @staticmethod
    def arrivals(page_size: int) -> int:
        """How many copies arrive on an item's barrier."""
        return -(-BLOCK // page_size)

    @classmethod
    def scratch(cls, pool: Pool, slots: int, readers: int, parts: int) -> Self:
        shape = slots, BLOCK, pool.group.head_dim // parts
        return cls(
            plgpu.SMEM(shape, pool.data.dtype, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=cls.arrivals(pool.page_size), num_barriers=slots),
            plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
            parts=parts,
        )

    @property
    def slots(self) -> int:
        return self.buffers.shape[0]

    def item(self, step: Array, kind: Array | int = 0, part: Array | int = 0) -> Array:
        """The place in the stream of a step's keys (`kind` 0) or values (1)."""
        return (2 * step + kind) * self.parts + part

    def acquire(self, item: Array) -> Ref:
        slot = rem(item, self.slots)
        plgpu.barrier_wait(self.filled.at[slot])
        return self.buffers.at[slot]

    def release(self, item: Array) -> None:
        plgpu.barrier_arrive(self.freed.at[rem(item, self.slots)])

    def await_free(self, item: Array) -> None:
        freed = self.freed.at[rem(item, self.slots)]
        pl.when(item >= self.slots)(partial(plgpu.barrier_wait, freed))

    def load(self, step: Array, keys: Keys, block: Array) -> None:
        """Loads a block's keys and values as this step's items."""
        rows, width = keys.pieces.rows, self.buffers.shape[2]
        # Read the page table before waiting for a buffer, to hide its latency.
        pieces = {start: keys.piece(block * BLOCK + start) for start in range(0, BLOCK, rows)}
        keys.await_written(block)
        for kind, part in product(range(2), range(self.parts)):
            item, channels = self.item(step, kind, part), pl.ds(part * width, width)
            slot = rem(item, self.slots)
            self.await_free(item)
            for start, piece in pieces.items():
                internals.tma_load(
                    keys.pieces.values.at[piece + kind * keys.value_offset, :, channels],
                    self.buffers.at[slot, pl.ds(start, rows)],
                    self.filled.at[slot],
                    once=keys.once,
                )

    def drain(self, steps: Array) -> None:
        """Waits for the last releases, so that no barrier is left with an arrival pending."""

        @pl.loop(jnp.maximum(self.item(steps) - self.slots, 0), self.item(steps))
        def _(item: Array) -> None:
            plgpu.barrier_wait(self.freed.at[rem(item, self.slots)])
