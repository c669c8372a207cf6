"""A gated matmul of many rows, whose gate and up never reach global memory.

There is a thread block for each SM, and it takes tiles of 128 rows by 128 outputs in turn.
Warpgroup 2 loads stages of 64 inputs into a ring, and runs ahead into the next tile. Warpgroups 0
and 1 each multiply 64 rows by the gate and the up at once.

With a `W8A8` weight, both operands are FP8, a stage has 128 inputs, and the sums are scaled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.card import current_card
from pallas_kernels.matmul.sm90.activations import quantize
from pallas_kernels.matmul.sm90.stream import Combine
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, SWIZZLED, WGMMA, Ref, div, rem
from pallas_kernels.quantized import W8A8

MIN_ROWS = 512  # with fewer, too many SMs idle in the last wave of tiles
_TILE = 128
_ROWS = 64  # of one wgmma
_STAGE_BYTES = 128  # of each row
_SLOTS = 4
_BAND = 16  # tiles of rows that pass over the weights together, and stay in L2 meanwhile


def suits(rows: int, outputs: int, inputs: int, *, fp8: bool = False) -> bool:
    stage = _STAGE_BYTES // (1 if fp8 else 2)
    return rows >= MIN_ROWS and not (rows % SWIZZLE_ROWS or outputs % _TILE or inputs % stage)


def matmul(
    x: Float[Array, "rows inputs"], weight: Any, combine: Combine
) -> Float[Array, "rows outputs"]:
    (rows, inputs), outputs, dtype, scales = x.shape, weight.shape[0] // 2, x.dtype, None
    if isinstance(weight, W8A8):
        (x, of_rows), (weight, of_outputs) = quantize(x), weight.weight
        scales = jnp.pad(of_rows, (0, -rows % _TILE)), of_outputs
    size, transforms = _STAGE_BYTES // x.dtype.itemsize, common.swizzled(x.dtype)
    down, across, steps = -(-rows // _TILE), outputs // _TILE, inputs // size
    band = max(n for n in range(1, _BAND + 1) if down % n == 0)
    blocks = min(current_card().sms, down * across)

    def gated_gemm(
        x_ref: Ref,
        w_ref: Ref,
        scale_refs: tuple[Ref, Ref] | None,
        out_ref: Ref,
        *,
        x_smem: Ref,
        w_smem: Ref,
        filled: Ref,
        freed: Ref,
        out_smem: Ref,
    ) -> None:
        wg, block = map(lax.axis_index, ("wg", "block"))
        waves = div(down * across - block + blocks - 1, blocks)

        def for_each_tile(visit: Callable[[Array, Array, Array], None]) -> None:
            """Calls `visit` with each tile's first row, first output and count of past stages."""

            @pl.loop(0, waves)
            def _(wave: Array) -> None:
                tile = wave * blocks + block
                row = div(tile, band * across) * band + rem(tile, band)
                visit(row * _TILE, rem(div(tile, band), across) * _TILE, wave * steps)

        def load(row: Array, output: Array, before: Array) -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                slot, own = rem(before + step, _SLOTS), pl.ds(step * size, size)
                pl.when(before + step >= _SLOTS)(partial(plgpu.barrier_wait, freed.at[slot]))
                copy = partial(plgpu.copy_gmem_to_smem, barrier=filled.at[slot])
                copy(x_ref.at[pl.ds(row, _TILE), own], x_smem.at[slot])
                for matrix in range(2):
                    source = w_ref.at[pl.ds(matrix * outputs + output, _TILE), own]
                    copy(source, w_smem.at[slot, pl.ds(matrix * _TILE, _TILE)])

        def multiply(row: Array, output: Array, before: Array) -> None:
            def release(step: Array | int) -> None:
                plgpu.barrier_arrive(freed.at[rem(before + step, _SLOTS)])

            def accumulate(acc: Ref) -> Array:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    slot = rem(before + step, _SLOTS)
                    plgpu.barrier_wait(filled.at[slot])
                    own = x_smem.at[slot, pl.ds(wg * _ROWS, _ROWS)]
                    plgpu.wgmma(acc, own, w_smem.at[slot].transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: release(step - 1))

                return acc[...]

            both = pl.run_scoped(accumulate, plgpu.ACC((_ROWS, 2 * _TILE), jnp.float32))
            release(steps - 1)
            halves = [both[:, :_TILE], both[:, _TILE:]]
            if scale_refs is not None:
                own = scale_refs[0].at[pl.ds(row + wg * _ROWS, _ROWS)]
                columns = (scale_refs[1].at[pl.ds(m * outputs + output, _TILE)] for m in range(2))
                halves = list(map(partial(_scaled, own), columns, halves))
            out = combine(*halves).astype(dtype)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            out_smem[wg] = out
            plgpu.commit_smem()
            place = pl.ds(row + wg * _ROWS, _ROWS), pl.ds(output, _TILE)
            plgpu.copy_smem_to_gmem(out_smem.at[wg], out_ref.at[place])

        @pl.when(wg == 2)
        def _load() -> None:
            plgpu.set_max_registers(40, action="decrease")
            for_each_tile(load)

            @pl.loop(jnp.maximum(waves * steps - _SLOTS, 0), waves * steps)
            def _(stage: Array) -> None:  # so that no barrier is left with an arrival pending
                plgpu.barrier_wait(freed.at[rem(stage, _SLOTS)])

        @pl.when(wg < 2)
        def _compute() -> None:
            plgpu.set_max_registers(232, action="increase")
            for_each_tile(multiply)
            plgpu.wait_smem_to_gmem(0)

    return common.kernel(
        gated_gemm,
        grid={"block": blocks},
        out_type=jax.ShapeDtypeStruct((rows, outputs), dtype),
        scratch_types={
            "x_smem": plgpu.SMEM((_SLOTS, _TILE, size), x.dtype, transforms=transforms),
            "w_smem": plgpu.SMEM((_SLOTS, 2 * _TILE, size), x.dtype, transforms=transforms),
            "filled": plgpu.Barrier(num_arrivals=3, num_barriers=_SLOTS),
            "freed": plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
            "out_smem": plgpu.SMEM((2, _ROWS, _TILE), dtype, transforms=SWIZZLED),
        },
        num_threads=3,
        thread_name="wg",
    )(x, weight, scales)


def _scaled(of_rows: Ref, of_columns: Ref, sums: Array) -> Array:
    column = plgpu.load(of_rows, layout=WGMMA.reduce(1), optimized=False)
    row = plgpu.load(of_columns, layout=WGMMA.reduce(0), optimized=False)
    return sums * common.across(column, sums.shape[1]) * common.down(row, len(sums))
