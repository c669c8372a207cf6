"""The ring over pages that do not fill a swizzle tile, which TMA cannot place.

Each lane of the loading warpgroup looks up its own rows, and copies 16 bytes at a time with
`cp.async`. Pallas offers that instruction only before Hopper, so it is written out here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm, nvvm
from jaxtyping import Array

from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Ring
from pallas_kernels.hopper import LANES, STRIP, SWIZZLE_ROWS, SWIZZLED, Ref, div, rem

_CHUNK = 8  # channels in one lane's copy
_CHUNKS = STRIP // _CHUNK
_TILE = SWIZZLE_ROWS * STRIP
_SCALAR = plgpu.Layout.WG_SPLAT(())
_READ_ONLY: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
_SOURCE = plgpu.RefType(**_READ_ONLY)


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
            await_gathers(self._lag)
            pl.when(item >= self._lag)(lambda: self._publish(item - self._lag))

    def drain(self, steps: Array) -> None:
        await_gathers(0)
        pl.loop(jnp.maximum(2 * steps - self._lag, 0), 2 * steps)(self._publish)
        super().drain(steps)

    def _publish(self, item: Array) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[rem(item, self.slots)])


def gather(source: Ref, source_row: Callable[[Array], Array], target: Ref) -> None:
    """Starts to fill each row of a swizzled buffer from a row of `source`, counted through it."""
    (rows, dim), lane = target.shape, _lane()
    chunk, strips = rem(lane, _CHUNKS), dim // STRIP
    own = [div(lane, _CHUNKS) + first for first in range(0, rows, LANES // _CHUNKS)]
    for row, origin in [(row, source_row(row)) for row in own]:
        line = rem(row, SWIZZLE_ROWS)
        place = div(row, SWIZZLE_ROWS) * strips * _TILE + line * STRIP + (chunk ^ line) * _CHUNK
        _copy_chunks(source, origin, chunk * _CHUNK, target, place)
    _commit()


def await_gathers(pending: int) -> None:
    """Waits for this lane's part of all but the newest gathers."""

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        nvvm.cp_async_wait_group(pending)

    wait()


@plgpu.inline_mgpu()
def _commit(_: Any) -> None:
    nvvm.cp_async_commit_group()


@plgpu.inline_mgpu(arg_types=(_SOURCE, _SCALAR, _SCALAR, plgpu.RefType(SWIZZLED), _SCALAR))
def _copy_chunks(_: Any, source: Any, row: Any, channel: Any, target: Any, place: Any) -> None:
    """One chunk of each strip of a row, from `channel` in the first to `place` in its tile."""
    element, dim = source.type.element_type, source.type.shape[-1]

    def advanced(pointer: Any, offset: Any, unit: int = 1) -> Any:
        offset = offset if isinstance(offset, int) else offset.registers.item()
        return utils.getelementptr(pointer, [offset], ir.VectorType.get((unit,), element))

    origin = advanced(advanced(utils.memref_ptr(source), row, dim), channel)
    origin = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), origin)
    home = advanced(utils.memref_ptr(target), place)
    for strip in range(dim // STRIP):
        ends = advanced(home, strip * _TILE), advanced(origin, strip * STRIP)
        nvvm.cp_async_shared_global(*ends, 2 * _CHUNK, nvvm.LoadCacheModifierKind.CG)


@plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), _SCALAR))
def _lane(_: Any) -> Any:
    """A scalar that differs among the lanes. It must not decide a branch."""
    thread = utils.thread_idx()
    lane = arith.remui(thread, mgpu.c(LANES, thread.type))
    return mgpu.FragmentedArray.splat(lane, (), is_signed=True)
