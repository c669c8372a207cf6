"""The ring over pages that do not fill a swizzle tile, which TMA cannot place.

Each lane of the loading warpgroup looks up its own rows, and copies 16 bytes at a time with
`cp.async`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Ring
from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS, Ref, div, rem

_CHUNK = internals.CP_ASYNC_BYTES // 2  # bfloat16 channels in one lane's copy
_CHUNKS = STRIP // _CHUNK
_TILE = SWIZZLE_ROWS * STRIP


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GatheringRing(Ring):
    @staticmethod
    def copies(page_size: int) -> int:
        return 1

    @property
    def _lag(self) -> int:
        """How many items are left in flight."""
        return self.slots // 2

    def load(self, step: Array, keys: Keys, block: Array) -> None:
        """Starts items `2 * step` and `2 * step + 1`. Later calls, or `drain`, complete them."""
        values, rows = keys.pieces.values, keys.pieces.rows

        @pl.loop(0, 2)
        def _(kind: Array) -> None:
            def source_row(row: Array) -> Array:
                piece = keys.piece(block * BLOCK + row) + kind * keys.value_offset
                return piece * rows + rem(row, rows)

            item = 2 * step + kind
            self.await_free(item)
            gather(values, source_row, self.buffers.at[rem(item, self.slots)])
            internals.cp_async_wait(self._lag)
            pl.when(item >= self._lag)(lambda: self._publish(item - self._lag))

    def drain(self, steps: Array) -> None:
        internals.cp_async_wait(0)
        pl.loop(jnp.maximum(2 * steps - self._lag, 0), 2 * steps)(self._publish)
        super().drain(steps)

    def _publish(self, item: Array) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[rem(item, self.slots)])


def gather(source: Ref, source_row: Callable[[Array], Array], target: Ref) -> None:
    """Starts to fill each row of a swizzled buffer from a row of `source`, counted through it."""
    (rows, dim), lane = target.shape, internals.lane_index()
    chunk, strips = rem(lane, _CHUNKS), dim // STRIP
    own = [div(lane, _CHUNKS) + first for first in range(0, rows, LANES // _CHUNKS)]
    for row, origin in [(row, source_row(row)) for row in own]:
        line = rem(row, SWIZZLE_ROWS)
        place = div(row, SWIZZLE_ROWS) * strips * _TILE + line * STRIP + (chunk ^ line) * _CHUNK
        internals.cp_async_row(source, origin, chunk * _CHUNK, target, place)
    internals.cp_async_commit()
