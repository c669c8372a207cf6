"""FP8 weights against one row, on the FP8 tensor cores, with neither side rounded.

wgmma has eight columns for the one row. A bfloat16 has 8 significant bits and an E5M2 has 3, so
three columns hold the row exactly. Small and large values each get three, which covers magnitudes
from 2**-30 to 2**30. Those cores keep fewer bits of a sum than float32 has, so each stage starts
its own.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.matmul.sm90.weights import TILE, Weights, repeated
from pallas_kernels.mosaic import common, hopper
from pallas_kernels.mosaic.common import Ref

_BITS = 3  # significant ones, in a column
_EXPONENTS = (16, -14)  # that bring values below 1, and the others, into E5M2's range


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FP8Row(Weights):
    converts, by_column = False, True  # type: ignore[assignment]

    def buffers(self, stages: int, block: int) -> Any:
        shape, dtype = (stages, self.matrices, TILE, block), self.values.dtype
        return plgpu.SMEM(shape, dtype, transforms=_swizzled(block))

    def x_buffers(self, stages: int, rows: int, block: int) -> Any:
        return plgpu.SMEM((stages, rows, block), jnp.float8_e5m2, transforms=_swizzled(block))

    def spread(self, row: Ref, first: Array, stage: Ref) -> None:
        """Columns 0 to 2 take the small values' bits, and 4 to 6 the large ones'."""
        x = repeated(row, first, stage).astype(jnp.float32)
        column = common.iota(x.shape, 1)
        taken, bits = (column & 3) * _BITS, lax.bitcast_convert_type(x, jnp.int32)

        def leading(count: Array) -> Array:
            kept = jnp.where(count > 0, bits & -1 << 24 - count, 0)
            return lax.bitcast_convert_type(kept, jnp.float32)

        own = (jnp.abs(x) < 1) == (column < 4)
        part = jnp.where(own, leading(taken + _BITS) - leading(taken), 0)
        part *= _power_of_two(_exponents(column))
        hopper.store_transposed(stage, part.astype(jnp.bfloat16))

    def sums_by_column(
        self, block: Array, stage: Ref, exponents: None, matrix: int, x: Ref
    ) -> Float[Array, "tile 8"]:
        sums = hopper.matmul(stage.at[matrix], x.transpose((1, 0)))
        return sums * _power_of_two(-_exponents(common.iota(sums.shape, 1)))


def _swizzled(block: int) -> Any:
    return common.swizzled(jnp.float8_e5m2, 64 if block % 128 else 128)


def _exponents(column: Array) -> Array:
    return jnp.where(column < 4, *_EXPONENTS) + (column & 3) * _BITS


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type(exponent + 127 << 23, jnp.float32)
