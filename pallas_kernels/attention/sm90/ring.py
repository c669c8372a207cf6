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
from jaxtyping import Array, Float

from kv_layout import Pool
from pallas_kernels.mosaic import copies, hopper, internals
from pallas_kernels.mosaic.common import SWIZZLED, Ref, div, rem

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

    def pieces_of(self, block: Array) -> list[Array]:
        return [self.piece(block * BLOCK + start) for start in range(0, BLOCK, self.pieces.rows)]

    def copy(self, pieces: list[Array], part: Array | int, target: Ref, landed: Ref) -> None:
        """Starts to gather a block: the `part` of its channels that is as wide as `target`."""
        rows, width = self.pieces.rows, target.shape[1]
        for i, piece in enumerate(pieces):
            source = self.pieces.values.at[piece, :, pl.ds(part * width, width)]
            internals.tma_load(source, target.at[pl.ds(i * rows, rows)], landed, once=self.once)

    @property
    def value_offset(self) -> int:
        """The distance, in pieces, from keys to their values."""
        return self.pool.group.kv_heads * self.pool.page_size // self.pieces.rows

    def overhangs(self, block: Array) -> Array:
        return (block * BLOCK < self.first) | ((block + 1) * BLOCK > self.end)

    def scrub(self, values: Ref, block: Array) -> None:
        """Zeroes a block's values outside the keys. They may be NaN, and 0 x NaN is NaN."""
        first, end = self.first - block * BLOCK, self.end - block * BLOCK
        copies.clear_rows(values, lambda row: (row < first) | (row >= end))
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
        pieces = keys.pieces_of(block)  # before waiting for a buffer, to hide the table's latency
        keys.await_written(block)
        for kind, part in product(range(2), range(self.parts)):
            self.await_free(item := self.item(step, kind, part))
            own = [piece + kind * keys.value_offset for piece in pieces]
            self._copy(keys, own, part, rem(item, self.slots))

    def _copy(self, keys: Keys, pieces: list[Array], part: int, slot: Array) -> None:
        keys.copy(pieces, part, self.buffers.at[slot], self.filled.at[slot])

    def drain(self, steps: Array) -> None:
        """Waits for the last releases, so that no barrier is left with an arrival pending."""

        @pl.loop(jnp.maximum(self.item(steps) - self.slots, 0), self.item(steps))
        def _(item: Array) -> None:
            plgpu.barrier_wait(self.freed.at[rem(item, self.slots)])

    # Decode's two matmuls, which are transposed

    def scores(self, step: Array, q: Ref) -> Float[Array, "keys pairs"]:
        scores = hopper.matmul(self.acquire(item := self.item(step)), q.transpose((1, 0)))
        self.release(item)
        return scores

    def add_values(
        self, step: Array, keys: Keys, block: Array, weights: Array, buffer: Ref, out: Array
    ) -> Float[Array, "dim pairs"]:
        """Adds a step's weighted values to `out`. The weights pass through `buffer`."""
        hopper.store_transposed(buffer, weights)
        v = self.acquire(item := self.item(step, 1))
        pl.when(keys.overhangs(block))(lambda: keys.scrub(v, block))
        out = hopper.matmul(v.transpose((1, 0)), buffer.transpose((1, 0)), plus=out)
        self.release(item)
        return out
