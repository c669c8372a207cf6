"""Dense matmuls on Hopper: a GEMV for one row, a tiled GEMM for few, a gated GEMM for many."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.grouped import Grouped
from pallas_kernels.matmul.gated import glu
from pallas_kernels.matmul.sm90 import gated_gemm, gemv, tiled_gemm
from pallas_kernels.matmul.sm90.stream import streamed
from pallas_kernels.matmul.sm90.tuning import FEW_ROWS, MAX_ROWS
from pallas_kernels.matmul.types import Activation, Weight
from pallas_kernels.mosaic.common import LANES, SWIZZLE_ROWS
from pallas_kernels.quantized import FP8, W8A8, Quantized


def padded_rows(rows: int) -> int:
    return rows + -rows % SWIZZLE_ROWS if rows > 1 else rows


def suits(rows: int, weight: Weight, *, gated: bool) -> bool:
    outputs, inputs = weight.shape[0] // (1 + gated), weight.shape[1]
    few = _is_one_row(rows, weight) or (rows <= FEW_ROWS and rows % SWIZZLE_ROWS == 0)
    if few or isinstance(weight, FP8 | Grouped):
        return tiled_gemm.suits(outputs, inputs)
    return gated and gated_gemm.suits(rows, outputs, inputs, fp8=isinstance(weight, W8A8))


def fuses(rows: int, weight: Weight, *, gated: bool) -> bool:
    """Whether `row_matmul` can compute a deferred row (`Normed` or `Gated`) itself.

    The warpgroups that convert FP8 leave too few registers for a row.
    """
    plain = isinstance(weight, Grouped) or not isinstance(weight, Quantized)
    return rows == 1 and plain and weight.shape[1] >= LANES and suits(rows, weight, gated=gated)


@jax.jit(static_argnames="activation")
def matmul(
    x: Float[Array, "rows inputs"], weight: Weight, activation: Activation | None
) -> Float[Array, "splits rows outputs"]:
    """With an activation, `weight` is a gate on top of an up, and the result has one split."""
    if _is_one_row(len(x), weight):
        return row_matmul(x, weight, activation)[0]
    combine = activation and partial(glu, activation)
    if combine and len(x) > FEW_ROWS and not isinstance(weight, FP8 | Grouped):
        return gated_gemm.matmul(x, weight, combine)[None]
    weights = streamed(weight, matrices=2 if combine else 1)
    return tiled_gemm.matmul(_tiled(x), weights, combine)[:, : len(x)]


@jax.jit(static_argnames="activation")
def row_matmul(
    x: gemv.Row, weight: Weight, activation: Activation | None
) -> tuple[Float[Array, "splits 1 outputs"], tuple[Array, Array | None] | None]:
    combine = activation and partial(glu, activation)
    return gemv.matmul(x, streamed(weight, matrices=2 if combine else 1), combine)


def _is_one_row(rows: int, weight: Weight) -> bool:
    return rows == 1 and weight.shape[1] <= gemv.MAX_INPUTS


def _tiled(x: Float[Array, "rows columns"]) -> Float[Array, "tiles tile_rows columns"]:
    rows = min(-(-len(x) // SWIZZLE_ROWS) * SWIZZLE_ROWS, MAX_ROWS)
    if len(x) % rows:
        x = jnp.pad(x, ((0, -len(x) % rows), (0, 0)))
    return x.reshape(-1, rows, x.shape[1])
