"""The ring over pages that do not fill a swizzle tile, which TMA cannot place.

Each lane of the loading warpgroup looks up its own rows, and copies 16 bytes at a time with
`cp.async`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Ring
from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.common import rem


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GatheringRing(Ring):
    @staticmethod
    def arrivals(page_size: int) -> int:
        return 1

    @property
    def _lag(self) -> int:
        """How many items are left in flight."""
        return self.slots // 2

    def load(self, step: Array, keys: Keys, block: Array) -> None:
        """Starts items `2 * step` and `2 * step + 1`. Later calls, or `drain`, complete them."""
        values, rows = keys.pieces.values, keys.pieces.rows
        keys.await_written(block)

        @pl.loop(0, 2)
        def _(kind: Array) -> None:
            def source_row(row: Array) -> tuple[Array, Array]:
                piece = keys.piece(block * BLOCK + row) + kind * keys.value_offset
                return piece * rows + rem(row, rows), row >= 0

            item = 2 * step + kind
            self.await_free(item)
            copies.start_rows(values, source_row, self.buffers.at[rem(item, self.slots)])
            copies.commit()
            copies.wait(self._lag)
            pl.when(item >= self._lag)(lambda: self._publish(item - self._lag))

    def drain(self, steps: Array) -> None:
        copies.wait(0)
        pl.loop(jnp.maximum(2 * steps - self._lag, 0), 2 * steps)(self._publish)
        super().drain(steps)

    def _publish(self, item: Array) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[rem(item, self.slots)])
