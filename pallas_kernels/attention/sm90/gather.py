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
from pallas_kernels.mosaic.common import div, rem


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
        """Starts this step's items. Later calls, or `drain`, complete them."""
        values, rows = keys.pieces.values, keys.pieces.rows
        keys.await_written(block)

        @pl.loop(0, 2 * self.parts)
        def _(index: Array) -> None:
            kind, part = div(index, self.parts), rem(index, self.parts)

            def source_row(row: Array) -> tuple[Array, Array]:
                piece = keys.piece(block * BLOCK + row) + kind * keys.value_offset
                return piece * rows + rem(row, rows), row >= 0

            item = self.item(step, kind, part)
            self.await_free(item)
            target = self.buffers.at[rem(item, self.slots)]
            copies.start_rows(values, source_row, target, column=part * target.shape[1])
            copies.commit()
            copies.wait(self._lag)
            pl.when(item >= self._lag)(lambda: self._publish(item - self._lag))

    def drain(self, steps: Array) -> None:
        copies.wait(0)
        pl.loop(jnp.maximum(self.item(steps) - self._lag, 0), self.item(steps))(self._publish)
        super().drain(steps)

    def _publish(self, item: Array) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[rem(item, self.slots)])
