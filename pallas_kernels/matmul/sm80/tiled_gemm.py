"""The matmul of tiles of rows with streamed weights. Each tile may have its own expert.

The weights are `mma`'s left operand and the rows its columns, so rows are padded only to 8. A
thread block is one warpgroup, and takes 64 outputs over one split of the inputs. Its stages, each
64 or 128 inputs of the weights and of the rows, pass through a ring with one barrier for each.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.mosaic import ampere, common
from pallas_kernels.mosaic.ampere import BY_ROWS as MMA
from pallas_kernels.mosaic.common import STRIP, SWIZZLED, Ref, div, rem

TILE = 64  # outputs
ROWS = 8  # of one `mma`
FEW_ROWS = 32  # beyond this, each block's reading of `x` rivals its reading of the weights
_COPY_ROWS = 16  # that a warpgroup's lanes copy at once
_MAX_SPLITS = 6  # the next kernel reads every partial sum


def suits(outputs: int, inputs: int) -> bool:
    return not (outputs % TILE or inputs % STRIP)


def matmul(
    x: Float[Array, "tiles rows inputs"],
    weights: Float[Array, "experts matrices*outputs inputs"],
    combine: Callable[[Array, Array], Array] | None = None,
    experts: Int[Array, " tiles"] | None = None,
) -> Float[Array, "splits tiles*rows outputs"]:
    """Multiplies by one matrix, or by a gate and an up whose results go through `combine`.

    A tile whose expert is negative is neither read nor written. A plain matmul without experts is
    split along K to fill the SMs, and returns float32 partial sums. Any other has one split.
    """
    row_tiles, rows, inputs = x.shape
    matrices, split_k = 2 if combine else 1, combine is None and experts is None
    outputs, columns = weights.shape[1] // matrices, max(rows, ROWS)
    size = 2 * STRIP if matrices == 1 and rows <= FEW_ROWS and inputs % (2 * STRIP) == 0 else STRIP
    blocks, staged_rows = inputs // size, rows + -rows % _COPY_ROWS
    splits = _splits(outputs // TILE, min(blocks, _MAX_SPLITS)) if split_k else 1
    stages = ampere.SMEM_BYTES // ((matrices * TILE + staged_rows) * size * 2)
    stages = min(stages, -(-blocks // splits) + 1)
    dtype: DTypeLike = jnp.float32 if split_k else x.dtype

    def tiled_gemm(
        x_ref: Ref, weights_ref: Ref, experts: Ref, out_ref: Ref, x_smem: Ref, weights_smem: Ref
    ) -> None:
        row_tile, tile, split = map(lax.axis_index, ("rows", "tile", "split"))
        expert = 0 if experts is None else experts[row_tile]
        first, stop = (div(blocks * (split + n), splits) for n in (0, 1))

        def load(block: Array) -> None:
            stage, column = rem(block, stages), block * size

            @pl.when(block < stop)
            def _() -> None:
                for matrix in range(matrices):
                    top = (expert * matrices + matrix) * outputs + tile * TILE
                    ampere.copy_rows(
                        weights_ref,
                        lambda row, top=top: (top + row, True),  # type: ignore[misc]
                        weights_smem.at[stage, matrix],
                        column=column,
                        once=rows <= FEW_ROWS,  # or other tiles of rows are likely to want them
                    )
                ampere.copy_rows(
                    x_ref,
                    lambda row: (row_tile * rows + jnp.minimum(row, rows - 1), row < rows),
                    x_smem.at[stage],
                    column=column,
                )

            ampere.commit_copies()

        def add_block(block: Array, sums: list[Array]) -> list[Array]:
            ampere.wait_for_copies(pending=stages - 2)
            ampere.synchronize()
            load(block + stages - 1)
            stage = rem(block, stages)
            for strip in (pl.ds(column, STRIP) for column in range(0, size, STRIP)):
                own = x_smem.at[stage, pl.ds(0, columns), strip].transpose((1, 0))
                for matrix in range(matrices):
                    values = plgpu.load(weights_smem.at[stage, matrix, :, strip], layout=MMA.lhs)
                    sums[matrix] = MMA.add(sums[matrix], values, own)
            return sums

        @pl.when(expert >= 0)
        def _() -> None:
            pl.loop(0, stages - 1)(lambda n: load(first + n))
            sums = lax.fori_loop(first, stop, add_block, [MMA.zeros(TILE, columns)] * matrices)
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
            plgpu.SMEM((stages, staged_rows, size), x.dtype, transforms=SWIZZLED),
            plgpu.SMEM((stages, matrices, TILE, size), x.dtype, transforms=SWIZZLED),
        ],
    )(x.reshape(-1, inputs), weights.reshape(-1, inputs), experts)


def _splits(tiles: int, most: int) -> int:
    """The count that fills the card best, with every block resident at once."""
    return max(min(ampere.resident_blocks() // tiles, most), 1)
