"""The matmul of tiles of rows with streamed weights. Each tile may have its own expert.

The weights are `mma`'s left operand and the rows its columns, so rows are padded only to 8. A
thread block is one warpgroup, and takes 64 outputs over one split of the inputs. Its stages, each
64 to 256 inputs of the weights and of the rows, pass through a ring with one barrier for each.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.matmul.sm80.weights import TILE, Place, Stage, Weights, buffers
from pallas_kernels.mosaic import ampere, common, copies, internals
from pallas_kernels.mosaic.ampere import BY_ROWS as MMA
from pallas_kernels.mosaic.common import STRIP, SWIZZLED, Ref, div, rem

ROWS = 8  # of one `mma`
FEW_ROWS = 32  # beyond this, each block's reading of `x` rivals its reading of the weights
_COPY_ROWS = 16  # that a warpgroup's lanes copy at once
_MAX_SPLITS = 6  # the next kernel reads every partial sum


def suits(outputs: int, inputs: int) -> bool:
    return not (outputs % TILE or inputs % STRIP)


def matmul(
    x: Float[Array, "tiles rows inputs"],
    weights: Weights,
    combine: Callable[[Array, Array], Array] | None = None,
    experts: Int[Array, " tiles"] | None = None,
) -> Float[Array, "splits tiles*rows outputs"]:
    """Multiplies by one matrix, or by a gate on top of an up, whose results go through `combine`.

    A tile whose expert is negative is neither read nor written. A plain matmul without experts is
    split along K to fill the SMs, and returns float32 partial sums. Any other has one split.
    """
    row_tiles, rows, inputs = x.shape
    matrices, split_k = 2 if combine else 1, combine is None and experts is None
    outputs, columns = weights.values.shape[1] // matrices, max(rows, ROWS)
    size = weights.block_size(room_for_two_strips=matrices == 1 and rows <= FEW_ROWS)
    blocks, staged_rows = -(-inputs // size), rows + -rows % _COPY_ROWS
    most_splits = ampere.resident_blocks() // (row_tiles * outputs // TILE) if split_k else 1
    splits = max(min(most_splits, blocks, _MAX_SPLITS), 1)
    stage_bytes = matrices * sum(x.size * x.dtype.itemsize for x in weights.stage(size).values())
    stages = ampere.SMEM_BYTES // (stage_bytes + staged_rows * size * 2)
    stages = min(stages, -(-blocks // splits) + 1)
    dtype: DTypeLike = jnp.float32 if split_k else x.dtype

    def tiled_gemm(
        x_ref: Ref, weights: Weights, experts: Ref, out_ref: Ref, x_smem: Ref, weights_smem: Stage
    ) -> None:
        row_tile, tile, split = map(lax.axis_index, ("rows", "tile", "split"))
        if experts is not None:
            internals.await_inputs()
        expert = 0 if experts is None else experts[row_tile]
        places = [Place(expert, matrix * outputs + tile * TILE) for matrix in range(matrices)]
        first, stop = (div(blocks * (split + n), splits) for n in (0, 1))

        def staged(block: Array) -> tuple[Ref, list[Stage]]:
            slot = rem(block, stages)
            own = [{n: x.at[slot, m] for n, x in weights_smem.items()} for m in range(matrices)]
            return x_smem.at[slot], own

        def x_row(row: Array) -> tuple[Array, Array]:
            return row_tile * rows + jnp.minimum(row, rows - 1), row < rows

        def load_weights(block: Array) -> None:
            @pl.when(block < stop)
            def _() -> None:
                for place, stage in zip(places, staged(block)[1], strict=True):
                    weights.load(place, block * size, stage)

        def load_rows(block: Array) -> None:
            @pl.when(block < stop)
            def _() -> None:
                for n in range(size // STRIP):
                    strip = staged(block)[0].at[n]
                    copies.start_rows(x_ref, x_row, strip, column=block * size + n * STRIP)

            copies.commit()

        def add_block(block: Array, sums: list[Array]) -> list[Array]:
            x_strips, own = staged(block)
            copies.wait(pending=stages - 2)
            for stage in own:
                weights.landed(stage)
            ampere.synchronize()
            load_weights(block + stages - 1)
            load_rows(block + stages - 1)
            for n, strips in enumerate(zip(*map(weights.strips, own), strict=True)):
                rhs = x_strips.at[n, pl.ds(0, columns)].transpose((1, 0))
                sums = [MMA.add(acc, lhs, rhs) for acc, lhs in zip(sums, strips, strict=True)]
            return sums

        @pl.when(expert >= 0)
        def _() -> None:
            pl.loop(0, stages - 1)(lambda n: load_weights(first + n))
            internals.await_inputs()
            pl.loop(0, stages - 1)(lambda n: load_rows(first + n))
            sums = lax.fori_loop(first, stop, add_block, [MMA.zeros(TILE, columns)] * matrices)
            sums = list(map(weights.finish, places, sums))
            out = combine(*sums) if combine else sums[0]
            target = out_ref.at[split, pl.ds(row_tile * rows, rows), pl.ds(tile * TILE, TILE)]
            if rows == 1:
                row = jnp.where(common.iota(out.shape, 1) == 0, out, 0).sum(axis=1)
                common.store_small(target.at[0], row)
            else:
                out = plgpu.layout_cast(out.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                common.store_small(target.transpose((1, 0)), out)

    return common.kernel(
        tiled_gemm,
        grid={"rows": row_tiles, "tile": outputs // TILE, "split": splits},
        out_type=jax.ShapeDtypeStruct((splits, row_tiles * rows, outputs), dtype),
        scratch_types=[
            plgpu.SMEM((stages, size // STRIP, staged_rows, STRIP), x.dtype, transforms=SWIZZLED),
            buffers(weights.stage(size), stages, matrices),
        ],
    )(x.reshape(-1, inputs), weights, experts)
