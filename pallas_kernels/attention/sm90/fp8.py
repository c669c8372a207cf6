"""The rings over an FP8 pool.

In decode each key meets few queries, so converting it is most of the work. The ring holds the
bytes, and the reader converts them in registers. The scales multiply the scores and the softmax's
weights, which are far fewer than the channels.

In prefill two warpgroups read each block, so the loader converts it for them. Pages land in a
second ring, of stages. The loader starts one stage's copies and then converts its oldest stage,
while all the others are in flight.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kv_layout import Pool
from pallas_kernels.attention.sm90 import fp8_tiles
from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Ring
from pallas_kernels.mosaic import common, hopper
from pallas_kernels.mosaic.common import STRIP, SWIZZLED, WGMMA, Ref, across, div, rem
from pallas_kernels.quantized import E4M3

_COPY_ALIGNMENT = 32  # float32 scales: a copy moves, and lands on, a multiple of 128 bytes
_STAGE_WIDTH = 256  # channels at most, so that two stages fit beside the ring


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FP8Ring(Ring):
    scales: Ref  # of each slot

    @classmethod
    def scratch(cls, pool: Pool, slots: int, readers: int, parts: int) -> Self:
        assert parts == 1
        shape = slots, BLOCK, (dim := pool.group.head_dim)
        return cls(
            plgpu.SMEM(shape, pool.data.dtype, transforms=fp8_tiles.transforms(dim)),
            plgpu.Barrier(num_arrivals=2 * cls.arrivals(pool.page_size), num_barriers=slots),
            plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
            _scale_buffers(pool, slots),
        )

    def release(self, item: Array) -> None:
        plgpu.commit_smem()  # ordinary loads have read the slot, and TMA writes it next
        super().release(item)

    def _copy(self, keys: Keys, pieces: list[Array], part: int, slot: Array) -> None:
        super()._copy(keys, pieces, part, slot)
        _copy_scales(keys, pieces, self.scales.at[slot], self.filled.at[slot])

    def scores(self, step: Array, q: Ref) -> Float[Array, "keys pairs"]:
        k, scales = self._acquire_with_scales(item := self.item(step), q.shape[0])

        def multiply(acc: Ref) -> Array:
            for first in range(0, k.shape[1], STRIP):
                own = q.at[:, pl.ds(first, STRIP)].transpose((1, 0))
                plgpu.wgmma(acc, fp8_tiles.load(k, first, transposed=False), own)
                plgpu.wgmma_wait(1)  # or the strips in flight take too many registers
            return acc[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((BLOCK, q.shape[0]), jnp.float32)) * scales
        self.release(item)
        return scores

    def add_values(
        self, step: Array, keys: Keys, block: Array, weights: Array, buffer: Ref, out: Array
    ) -> Float[Array, "dim pairs"]:
        v, scales = self._acquire_with_scales(item := self.item(step, 1), weights.shape[1])
        # Outside the keys a scale may be NaN. The values are finite, whatever their bytes.
        hopper.store_transposed(buffer, jnp.where(weights == 0, 0, weights * scales))

        def multiply(acc: Ref) -> None:
            for first in range(0, v.shape[1], STRIP):
                own = fp8_tiles.load(v, first, transposed=True)
                plgpu.wgmma(acc.at[pl.ds(first, STRIP)], own, buffer.transpose((1, 0)))
                plgpu.wgmma_wait(1)

        out = pl.run_state(multiply)(plgpu.ACC.init(out))
        self.release(item)
        return out

    def _acquire_with_scales(self, item: Array, pairs: int) -> tuple[Ref, Array]:
        block = self.acquire(item)
        return block, across(_read_scales(self.scales.at[rem(item, self.slots)]), pairs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConvertingRing(Ring):
    stages: Ref  # [depth, BLOCK, width] bytes
    scales: Ref  # of each stage
    landed: Ref

    @classmethod
    def with_stages(cls, pool: Pool, slots: int, stages: int, readers: int) -> Self:
        dim, transforms = pool.group.head_dim, common.swizzled(pool.data.dtype, STRIP)
        shape = stages, BLOCK, min(dim, _STAGE_WIDTH)
        return cls(
            plgpu.SMEM((slots, BLOCK, dim), jnp.bfloat16, transforms=SWIZZLED),
            plgpu.Barrier(num_barriers=slots),
            plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
            plgpu.SMEM(shape, pool.data.dtype, transforms=transforms),
            _scale_buffers(pool, stages),
            plgpu.Barrier(num_arrivals=2 * cls.arrivals(pool.page_size), num_barriers=stages),
        )

    @property
    def _depth(self) -> int:
        return self.stages.shape[0]

    @property
    def _per_item(self) -> int:
        """How many stages make up one item of the ring."""
        return self.buffers.shape[2] // self.stages.shape[2]

    def _place(self, stage: Array) -> tuple[Array, Array, Array]:
        """The nth stage's buffer, its item, and its part of that item."""
        return rem(stage, self._depth), div(stage, self._per_item), rem(stage, self._per_item)

    def load(self, step: Array, keys: Keys, block: Array) -> None:
        """Starts this step's items. Later calls, or `drain`, convert them."""
        pieces = keys.pieces_of(block)

        @pl.loop(0, 2 * self._per_item)
        def _(index: Array) -> None:
            source, item, part = self._place(stage := self.item(step) * self._per_item + index)
            own = [piece + rem(item, 2) * keys.value_offset for piece in pieces]
            keys.copy(own, part, self.stages.at[source], self.landed.at[source])
            _copy_scales(keys, own, self.scales.at[source], self.landed.at[source])
            oldest = stage - (self._depth - 1)
            pl.when(oldest >= 0)(partial(self._convert, oldest))

    def drain(self, steps: Array) -> None:
        stop = self.item(steps) * self._per_item
        pl.loop(jnp.maximum(stop - (self._depth - 1), 0), stop)(self._convert)
        super().drain(steps)

    def _convert(self, stage: Array) -> None:
        (source, item, part), width = self._place(stage), self.stages.shape[2]
        slot = rem(item, self.slots)
        plgpu.barrier_wait(self.landed.at[source])
        scales = across(_read_scales(self.scales.at[source]), STRIP)
        pl.when(part == 0)(partial(self.await_free, item))
        for column in range(0, width, STRIP):
            codes = plgpu.load(self.stages.at[source, :, pl.ds(column, STRIP)], layout=WGMMA)
            values = lax.bitcast_convert_type(codes, E4M3).astype(jnp.float32) * scales
            place = slot, slice(None), pl.ds(part * width + column, STRIP)
            self.buffers[place] = values.astype(self.buffers.dtype)
        plgpu.commit_smem()
        pl.when(part == self._per_item - 1)(partial(plgpu.barrier_arrive, self.filled.at[slot]))


def _scale_buffers(pool: Pool, count: int) -> Any:
    width = max(BLOCK, Ring.arrivals(pool.page_size) * _COPY_ALIGNMENT)
    return plgpu.SMEM((count, width), jnp.float32)


def _copy_scales(keys: Keys, pieces: list[Array], target: Ref, landed: Ref) -> None:
    pitch = target.shape[0] // len(pieces)
    for i, piece in enumerate(pieces):
        source = keys.pieces.scales.at[pl.ds(piece * keys.pieces.rows, pitch)]
        plgpu.copy_gmem_to_smem(source, target.at[pl.ds(i * pitch, pitch)], landed)


def _read_scales(buffer: Ref) -> Float[Array, " keys"]:
    """A small page's scales land with others after them, and are read shifted into place."""
    pieces, layout = buffer.shape[0] // _COPY_ALIGNMENT, WGMMA.reduce(1)
    rows = BLOCK // pieces

    def shifted(piece: int) -> Array:
        own = buffer.at[pl.ds(piece * (_COPY_ALIGNMENT - rows), BLOCK)]
        return plgpu.load(own, layout=layout, optimized=False)

    scales = shifted(0)
    if rows < _COPY_ALIGNMENT:
        key = plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=layout)
        for piece in range(1, pieces):
            scales = jnp.where(key >= piece * rows, shifted(piece), scales)
    return scales
