"""The ring of shared-memory buffers through which both kernels stream keys and values.

Blocks pass through in the order K0, V0, K1, V1, ..., and item `n` of that stream uses buffer
`n % slots`. Every lane both copies and computes. It looks up its own rows in the page table, so
neither the layout nor the page size matters, and rows outside the sequence arrive as zeros.

One barrier tells the lanes that an item has landed and that the one before it is no longer read.
The freed buffer is then refilled, so all the others are in flight while one is used.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kv_layout import Pool
from pallas_kernels.mosaic import ampere, copies
from pallas_kernels.mosaic.common import SWIZZLED, Ref, div, rem

_MAX_SLOTS = 6


class Rows(NamedTuple):
    """The pool as a matrix, with a row for each key and each value of each head."""

    values: Ref  # [rows, dim]
    scales: Ref  # [rows], or None

    @classmethod
    def of(cls, pool: Pool) -> Self:
        scales = None if pool.scales is None else pool.scales.reshape(-1)
        return cls(pool.data.reshape(-1, pool.group.head_dim), scales)


class Keys(NamedTuple):
    """The keys `first:end` of one sequence and KV head, which are all that a block reads."""

    pool: Pool  # for its shape alone
    rows: Rows
    pages: Ref  # the sequence's row of the page table
    layer: Array
    head: Array
    first: Array
    end: Array

    def row(self, position: Array, kind: int) -> tuple[Array, Array]:
        """The row of a key (kind 0) or a value (1), and whether it is to be read."""
        page_size, kv_heads = self.pool.page_size, self.pool.group.kv_heads
        page = self.pages[rem(div(position, page_size), self.pages.shape[0])]
        head = (self.pool.slab_index(page, self.layer) * 2 + kind) * kv_heads + self.head
        wanted = (position >= self.first) & (position < self.end)
        return head * page_size + rem(position, page_size), wanted


def buffers(block: int, dim: int, room: int) -> Any:
    """As many slots as fit in `room` bytes."""
    slots = min(room // (2 * block * dim), _MAX_SLOTS)
    return plgpu.SMEM((slots, block, dim), jnp.bfloat16, transforms=SWIZZLED)


class Ring(NamedTuple):
    """One pass over keys, from the position `origin` on."""

    buffers: Ref  # [slots, block, dim]
    keys: Keys
    origin: Array
    warpgroups: int
    batch: int = 1  # items for each barrier: 2 lets the warps drift apart over a whole block

    def start(self) -> None:
        for item in range(0, self.buffers.shape[0] - self.batch, self.batch):
            self._load(jnp.int32(0), item)

    def acquire(self, step: Array, kind: int) -> Ref:
        """A block's keys (kind 0) or values (1). Every lane must ask for each item in turn."""
        slots = self.buffers.shape[0]
        if kind % self.batch == 0:
            copies.wait(pending=slots // self.batch - 2)
            if self.keys.rows.scales is not None:
                for item in range(kind, kind + self.batch):
                    copies.widen_fp8(self._buffer(step, item), self.warpgroups)
            ampere.synchronize()
            self._load(step, kind + slots - self.batch)
        return self._buffer(step, kind)

    def drain(self) -> None:
        """Frees every buffer. The copies past the last block read nothing, but do write zeros."""
        copies.wait(pending=0)
        ampere.synchronize()

    def _buffer(self, step: Array, item: int) -> Ref:
        """`item` counts from this step's keys."""
        return self.buffers.at[rem(2 * step + item, self.buffers.shape[0])]

    def _load(self, step: Array, first: int) -> None:
        keys, block = self.keys, self.buffers.shape[1]
        for item in range(first, first + self.batch):
            start = self.origin + (step + item // 2) * block
            copies.start_rows(
                keys.rows.values,
                lambda row, start=start, kind=item % 2: keys.row(start + row, kind),  # type: ignore[misc]
                self._buffer(step, item),
                scales=keys.rows.scales,
                warpgroups=self.warpgroups,
            )
        copies.commit()
