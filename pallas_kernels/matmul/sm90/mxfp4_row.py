"""MXFP4 weights against one row. As in `grouped.py`, each block of 32 has a column of its own."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.matmul.sm90 import grouped, mxfp4
from pallas_kernels.matmul.sm90.weights import TILE, Weights
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import STRIP, SWIZZLE_ROWS, WGMMA, Ref
from pallas_kernels.quantized import MXFP4_BLOCK


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MXFP4Row(Weights):
    by_column = True

    def spread(self, row: Ref, first: Array, stage: Ref) -> None:
        grouped.write_diagonal(row, first, MXFP4_BLOCK, stage)
        plgpu.commit_smem()

    def sums_by_column(
        self, block: Array, stage: Ref, exponents: Ref, matrix: int, x: Ref
    ) -> Float[Array, "tile 8"]:
        """Each block's scaled sum.

        A column with no block reads an exponent too, perhaps past the table's end, and drops it.
        """
        count, width = x.shape[1] // MXFP4_BLOCK, self._width(STRIP)
        columns = pl.ds(block * count, SWIZZLE_ROWS)
        own = common.load_columns(exponents.at[matrix], TILE, columns, WGMMA)
        bits = jnp.where(common.iota(own.shape, 1) < count, own.astype(jnp.int32) << 23, 0)
        strips = (
            (pl.ds(n * STRIP, STRIP), mxfp4.unscaled(stage.at[matrix, :, pl.ds(n * width, width)]))
            for n in range(x.shape[1] // STRIP)
        )
        return grouped.multiply_diagonal(strips, x) * lax.bitcast_convert_type(bits, jnp.float32)
