"""The ring over an FP8 pool. Its readers still see bfloat16: the loading warpgroups convert.

Pages and their scales land in a second ring of stages, each a block of keys by at most 256
channels. A loader starts one stage's copies and then converts its oldest stage, so all the others
are in flight meanwhile. Converting is slower than memory, so decode has one loader for the keys and
one for the values, each with its own stages.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kv_layout import Pool
from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Ring
from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import STRIP, SWIZZLED, Ref, div, rem
from pallas_kernels.mosaic.hopper import MAX_COPY_WIDTH
from pallas_kernels.quantized import E4M3

_COPY_ALIGNMENT = 32  # float32 scales: a copy moves, and lands on, a multiple of 128 bytes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConvertingRing(Ring):
    stages: Ref  # [loaders * depth, BLOCK, width] bytes
    scales: Ref  # [loaders * depth, pieces * pitch]
    landed: Ref
    loaders: int = field(metadata={"static": True})

    @classmethod
    def with_stages(cls, pool: Pool, slots: int, stages: int, readers: int, loaders: int) -> Self:
        dim, rows = pool.group.head_dim, min(pool.page_size, BLOCK)
        width, pieces = min(dim, MAX_COPY_WIDTH), BLOCK // rows
        transforms = common.swizzled(pool.data.dtype, STRIP)
        return cls(
            plgpu.SMEM((slots, BLOCK, dim), jnp.bfloat16, transforms=SWIZZLED),
            plgpu.Barrier(num_barriers=slots),
            plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
            plgpu.SMEM((stages, BLOCK, width), pool.data.dtype, transforms=transforms),
            plgpu.SMEM((stages, pieces * max(rows, _COPY_ALIGNMENT)), jnp.float32),
            plgpu.Barrier(num_arrivals=2 * pieces, num_barriers=stages),
            loaders,
        )

    @property
    def _depth(self) -> int:
        return self.stages.shape[0] // self.loaders

    @property
    def _parts(self) -> int:
        """How many stages make up one item of the ring."""
        return self.buffers.shape[2] // self.stages.shape[2]

    def _place(self, stage: Array) -> tuple[Array, Array, Array]:
        """The buffer of this loader's nth stage, its item, and its part of that item."""
        loader = rem(lax.axis_index("wg"), self.loaders)
        item = div(stage, self._parts) * self.loaders + loader
        return loader * self._depth + rem(stage, self._depth), item, rem(stage, self._parts)

    def load(self, step: Array, keys: Keys, block: Array) -> None:
        """Starts items `2 * step` and `2 * step + 1`. Later calls, or `drain`, complete them."""
        (values, scales), width = keys.pieces, self.stages.shape[2]
        rows = values.shape[1]
        pieces = [keys.piece(block * BLOCK + start) for start in range(0, BLOCK, rows)]
        pitch = self.scales.shape[1] // len(pieces)
        keys.await_written(block)
        count = 2 * self._parts // self.loaders

        @pl.loop(0, count)
        def _(index: Array) -> None:
            slot, item, part = self._place(stage := count * step + index)
            channels = pl.ds(part * width, width)
            landed = self.landed.at[slot]
            for i, piece in enumerate(pieces):
                piece += rem(item, 2) * keys.value_offset
                target = self.stages.at[slot, pl.ds(i * rows, rows)]
                internals.tma_load(values.at[piece, :, channels], target, landed, once=keys.once)
                target = self.scales.at[slot, pl.ds(i * pitch, pitch)]
                plgpu.copy_gmem_to_smem(scales.at[pl.ds(piece * rows, pitch)], target, landed)
            oldest = stage - (self._depth - 1)
            pl.when(oldest >= 0)(partial(self._convert, oldest))

    def drain(self, steps: Array) -> None:
        items = steps * (2 // self.loaders)  # of this loader
        stop = items * self._parts
        pl.loop(jnp.maximum(stop - (self._depth - 1), 0), stop)(self._convert)

        @pl.loop(jnp.maximum(items - self.slots // self.loaders, 0), items)
        def _(own: Array) -> None:
            self.await_free(self._place(own * self._parts)[1] + self.slots)

    def _convert(self, stage: Array) -> None:
        (source, item, part), width = self._place(stage), self.stages.shape[2]
        slot = rem(item, self.slots)
        pl.when(part == 0)(partial(self.await_free, item))
        plgpu.barrier_wait(self.landed.at[source])
        scales = lax.broadcast_in_dim(self._row_scales(source), (BLOCK, STRIP), [0])

        def read(column: int) -> Array:
            strip = self.stages.at[source, :, pl.ds(column, STRIP)]
            return lax.bitcast_convert_type(plgpu.load(strip, layout=plgpu.Layout.WGMMA), E4M3)

        # No load can move past a store. Decode's loaders have the registers to read two first.
        for columns in batched(range(0, width, STRIP), self.loaders):
            for column, values in [(column, read(column)) for column in columns]:
                values = (values.astype(jnp.float32) * scales).astype(self.buffers.dtype)
                self.buffers[slot, :, pl.ds(part * width + column, STRIP)] = values
        plgpu.commit_smem()
        pl.when(part == self._parts - 1)(partial(plgpu.barrier_arrive, self.filled.at[slot]))

    def _row_scales(self, source: Array) -> Float[Array, " keys"]:
        """A small page's scales land with others after them, and are read shifted into place."""
        pieces = self.scales.shape[1] // _COPY_ALIGNMENT
        rows = BLOCK // pieces

        def shifted(piece: int) -> Array:
            own = self.scales.at[source, pl.ds(piece * (_COPY_ALIGNMENT - rows), BLOCK)]
            return plgpu.load(own, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

        scales = shifted(0)
        if rows < _COPY_ALIGNMENT:
            key = plgpu.broadcasted_iota(
                jnp.int32, (BLOCK,), 0, layout=plgpu.Layout.WGMMA.reduce(1)
            )
            for piece in range(1, pieces):
                scales = jnp.where(key >= piece * rows, shifted(piece), scales)
        return scales
