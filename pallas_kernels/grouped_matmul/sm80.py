"""The experts on `mma`: two launches of the tiled GEMM, over the tiles of rows in use.

The first has the GLU fused in. XLA sorts the pairs before, and weights them after.
"""

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.reference import Experts
from pallas_kernels.grouped_matmul.tiles import Tiles
from pallas_kernels.matmul.sm80 import tiled_gemm
from pallas_kernels.matmul.sm80.weights import Packed, streamed
from pallas_kernels.quantized import MXFP4, weights_only


def suits(experts: Experts) -> bool:
    plain = not isinstance(experts.gate_up, MXFP4) and not experts.interleaved
    biased = experts.gate_up_bias is not None or experts.down_bias is not None
    return plain and not biased and tiled_gemm.suits(*experts.down.shape[1:])


@jax.jit
def mix(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
) -> Float[Array, "tokens hidden"]:
    gate_up, down = (streamed(weights_only(weight)) for weight in (experts.gate_up, experts.down))
    # A stage of a packed weight has many inputs, which leaves room for few rows.
    packed = isinstance(gate_up, Packed) or isinstance(down, Packed)
    tiles = Tiles.of(chosen, experts.count, tiled_gemm.FEW_ROWS if packed else None)
    shape = (*tiles.tokens.shape, -1)
    inner = tiled_gemm.matmul(x[tiles.tokens], gate_up, experts.glu, tiles.experts)
    outputs = tiled_gemm.matmul(inner.reshape(shape), down, experts=tiles.experts)
    return tiles.combine(outputs.reshape(shape), weights)
