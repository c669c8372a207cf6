"""Dense matmuls of few rows, on `mma` and `cp.async`. More rows go to XLA."""

import jax
from jaxtyping import Array, Float

from pallas_kernels.matmul.sm80 import tiled_gemm
from pallas_kernels.matmul.types import Activation, Weight
from pallas_kernels.quantized import Quantized


def padded_rows(rows: int) -> int:
    return rows + -rows % tiled_gemm.ROWS if rows > 1 else rows


def suits(rows: int, weight: Weight, *, gated: bool) -> bool:
    few = rows <= tiled_gemm.FEW_ROWS and rows == padded_rows(rows)
    outputs, inputs = weight.shape[0] // (1 + gated), weight.shape[1]
    return few and not isinstance(weight, Quantized) and tiled_gemm.suits(outputs, inputs)


def fuses(rows: int, weight: Weight, *, gated: bool) -> bool:
    return False


@jax.jit(static_argnames="activation")
def matmul(
    x: Float[Array, "rows inputs"], weight: Weight, activation: Activation | None
) -> Float[Array, "splits rows outputs"]:
    """With an activation, `weight` is a gate on top of an up, and the result has one split."""
    combine = activation and (lambda gate, up: activation(gate) * up)
    return tiled_gemm.matmul(x[None], weight[None], combine)
