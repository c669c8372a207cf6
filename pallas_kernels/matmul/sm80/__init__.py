"""Dense matmuls of few rows, on `mma` and `cp.async`. More rows go to XLA."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.grouped import Grouped
from pallas_kernels.matmul import epilogues as epilogues
from pallas_kernels.matmul.gated import glu
from pallas_kernels.matmul.sm80 import tiled_gemm
from pallas_kernels.matmul.sm80.tiled_gemm import FEW_ROWS, ROWS
from pallas_kernels.matmul.sm80.weights import streamed
from pallas_kernels.matmul.types import Activation, Weight
from pallas_kernels.quantized import FP8, Quantized

_QUANTIZED_ROWS = 160  # up to a decode step's, since XLA would convert the whole weight first


def padded_rows(rows: int) -> int:
    return rows + -rows % ROWS if rows > 1 else rows


def suits(rows: int, weight: Weight, *, gated: bool) -> bool:
    if isinstance(weight, FP8 | Grouped):
        few = rows <= _QUANTIZED_ROWS
    else:
        few = rows <= FEW_ROWS and rows == padded_rows(rows) and not isinstance(weight, Quantized)
    return few and tiled_gemm.suits(weight.shape[0] // (1 + gated), weight.shape[1])


def fuses(x: object, weight: Weight, *, gated: bool) -> bool:
    return False


def defers_gate(rows: int, weight: Weight) -> bool:
    return False


@jax.jit(static_argnames="activation")
def matmul(
    x: Float[Array, "rows inputs"], weight: Weight, activation: Activation | None
) -> Float[Array, "splits rows outputs"]:
    """With an activation, `weight` is a gate on top of an up, and the result has one split."""
    rows = min(padded_rows(len(x)), FEW_ROWS)
    tiles = jnp.pad(x, ((0, -len(x) % rows), (0, 0))).reshape(-1, rows, x.shape[1])
    combine = activation and partial(glu, activation)
    return tiled_gemm.matmul(tiles, streamed(weight), combine)[:, : len(x)]  # type: ignore[arg-type]
