"""The matmul of tiles of rows with streamed weights. Each tile may have its own expert."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.matmul.sm90 import tuning
from pallas_kernels.matmul.sm90.stream import Buffers, Combine, Stream
from pallas_kernels.matmul.sm90.weights import TILE
from pallas_kernels.mosaic import common, hopper, internals
from pallas_kernels.mosaic.common import STRIP, Ref


def suits(outputs: int, inputs: int) -> bool:
    return not (outputs % TILE or inputs % STRIP)


def matmul(
    x: Float[Array, "tiles rows inputs"],
    weights: tuning.Streamed,
    combine: Combine | None = None,
    experts: Int[Array, " tiles"] | None = None,
) -> Float[Array, "splits tiles*rows outputs"]:
    """Multiplies by one matrix, or by a gate and an up whose results go through `combine`.

    A tile whose expert is negative is neither read nor written. A plain matmul of few rows is
    split along K to fill the SMs, and returns float32 partial sums. Any other has one split.
    """
    row_tiles, rows, inputs = x.shape
    split_k = combine is None and experts is None and rows <= tuning.split_rows(weights)
    dtype: DTypeLike = jnp.float32 if split_k else x.dtype
    plan = tuning.plan(rows, weights, split_k=split_k, row_tiles=row_tiles)

    def tiled_gemm(
        x_ref: Ref, weights: Ref, experts: Ref, out_ref: Ref, buffers: Buffers, out_smem: Ref
    ) -> None:
        if weights.scales_sums(rows):  # ptxas would hold every group's sums at once
            hopper.cap_registers(tuning.REGISTERS)
        tile, split = map(lax.axis_index, ("tile", "split"))
        row_tile = lax.axis_index("rows") if row_tiles > 1 else 0
        own_rows = pl.ds(row_tile * rows, rows)
        if experts is not None:
            internals.await_inputs()
        expert = 0 if experts is None else experts[row_tile]

        def store(out: Float[Array, "tile rows"]) -> None:
            hopper.store_transposed(out_smem, out)
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[split, own_rows, pl.ds(tile * TILE, TILE)])
            plgpu.wait_smem_to_gmem(0)

        @pl.when(expert >= 0)
        def _() -> None:
            once = row_tiles == 1 or rows < tuning.MAX_ROWS
            stream = Stream(plan, buffers, weights, (expert, tile), x_ref.at[own_rows], once=once)
            stream.start()
            stream.finish(combine, store)

    grid = {"tile": weights.outputs // TILE, "split": plan.splits}
    return common.kernel(
        tiled_gemm,
        grid={"rows": row_tiles, **grid} if row_tiles > 1 else grid,
        out_type=jax.ShapeDtypeStruct((plan.splits, row_tiles * rows, weights.outputs), dtype),
        scratch_types=[
            Buffers.of(plan, rows, weights, copies_x=True),
            plgpu.SMEM((rows, TILE), dtype, transforms=common.swizzled(dtype)),
        ],
        num_threads=plan.warpgroups,
        thread_name="wg",
    )(weights.arrange(x.reshape(-1, inputs)), weights, experts)
