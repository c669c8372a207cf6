"""Dense matmuls on Hopper: a GEMV for one row, a tiled GEMM for few, a gated GEMM for many."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.card import current_card
from pallas_kernels.grouped import Grouped
from pallas_kernels.matmul import epilogues as epilogues
from pallas_kernels.matmul import xla
from pallas_kernels.matmul.gated import Gated, glu
from pallas_kernels.matmul.sm90 import activations, gated_gemm, gemv, tiled_gemm
from pallas_kernels.matmul.sm90.fp8_row import FP8Row
from pallas_kernels.matmul.sm90.stream import streamed
from pallas_kernels.matmul.sm90.tuning import FEW_ROWS, MAX_ROWS
from pallas_kernels.matmul.sm90.weights import TILE
from pallas_kernels.matmul.types import Activation, Weight
from pallas_kernels.mosaic.common import LANES, SWIZZLE_ROWS
from pallas_kernels.norm.types import Normed
from pallas_kernels.quantized import FP8, W8A8, Quantized, weights_only

_FUSED_WEIGHTS = 2**25  # of a grouped matrix. Converting more wants the registers that a row takes


def padded_rows(rows: int) -> int:
    return rows + -rows % SWIZZLE_ROWS if rows > 1 else rows


def suits(rows: int, weight: Weight, *, gated: bool) -> bool:
    outputs, inputs = weight.shape[0] // (1 + gated), weight.shape[1]
    most = FEW_ROWS if isinstance(weight, Quantized) else MAX_ROWS
    few = _is_one_row(rows, weight) or (rows <= most and rows % SWIZZLE_ROWS == 0)
    if few or isinstance(weight, FP8 | Grouped):
        return tiled_gemm.suits(outputs, inputs)
    fp8 = isinstance(weight, W8A8)
    return gated_gemm.suits(rows, outputs, inputs, fp8=fp8) if gated else fp8


def fuses(x: Normed | Gated, weight: Weight, *, gated: bool) -> bool:
    """Whether `row_matmul` can compute a deferred row itself."""
    is_large = gated or math.prod(weight.shape) > _FUSED_WEIGHTS
    if isinstance(x, Normed) and isinstance(weight, Grouped) and is_large:
        return False
    rows, inputs = x.shape
    return _is_one_row(rows, weight) and inputs >= LANES and suits(1, weight, gated=gated)


def defers_gate(rows: int, weight: Weight) -> bool:
    """Apart, a gate and an up are twice as many thread blocks, which load the SMs more evenly."""
    few = weight.shape[0] // (2 * TILE) < 2 * current_card().sms
    if isinstance(weight, Quantized):
        return few and isinstance(weight, Grouped) and rows <= FEW_ROWS
    return few and rows == 1


@jax.jit(static_argnames="activation")
def matmul(
    x: Float[Array, "rows inputs"], weight: Weight, activation: Activation | None
) -> Float[Array, "splits rows outputs"]:
    """With an activation, `weight` is a gate on top of an up, and the result has one split."""
    if _is_one_row(len(x), weight):
        return row_matmul(x, weight, activation)[0]
    combine = activation and partial(glu, activation)
    most = FEW_ROWS if isinstance(weight, W8A8) else MAX_ROWS
    if combine and len(x) > most and not isinstance(weight, FP8 | Grouped):
        return gated_gemm.matmul(x, weight, combine)[None]
    if isinstance(weight, W8A8) and len(x) > FEW_ROWS:
        return xla.rounded_matmul(activations.quantize(x), weight.weight, x.dtype, x.dtype)[None]
    weights = streamed(weight, matrices=2 if combine else 1)
    return tiled_gemm.matmul(_tiled(x), weights, combine)[:, : len(x)]


@jax.jit(static_argnames="activation")
def row_matmul(
    x: gemv.Row, weight: Weight, activation: Activation | None
) -> tuple[Float[Array, "splits 1 outputs"], tuple[Array, Array | None] | None]:
    combine = activation and partial(glu, activation)
    weight, matrices = weights_only(weight), 2 if combine else 1
    weights = FP8Row.of(weight, matrices) if isinstance(weight, FP8) else streamed(weight, matrices)
    return gemv.matmul(x, weights, combine)


def _is_one_row(rows: int, weight: Weight) -> bool:
    return rows == 1 and weight.shape[1] <= gemv.MAX_INPUTS


def _tiled(x: Float[Array, "rows columns"]) -> Float[Array, "tiles tile_rows columns"]:
    rows = min(-(-len(x) // SWIZZLE_ROWS) * SWIZZLE_ROWS, MAX_ROWS)
    if len(x) % rows:
        x = jnp.pad(x, ((0, -len(x) % rows), (0, 0)))
    return x.reshape(-1, rows, x.shape[1])
