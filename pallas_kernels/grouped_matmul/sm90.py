"""The experts on Hopper: two launches of the tiled GEMM, over the tiles of rows in use.

The first has the biases and the GLU fused in. XLA sorts the pairs before, and weights them after.
A lone token needs neither, and has kernels of its own.
"""

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped import Grouped
from pallas_kernels.grouped_matmul import gemv
from pallas_kernels.grouped_matmul.reference import Experts
from pallas_kernels.grouped_matmul.tiles import Tiles
from pallas_kernels.matmul.sm90 import tiled_gemm
from pallas_kernels.matmul.sm90.stream import streamed


def suits(experts: Experts) -> bool:
    grouped = isinstance(experts.gate_up, Grouped) or isinstance(experts.down, Grouped)
    biased = experts.gate_up_bias is not None or experts.down_bias is not None
    if grouped and (biased or experts.interleaved):
        return False
    return tiled_gemm.suits(*experts.down.shape[1:])


@jax.jit
def mix(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
) -> Float[Array, "*choices tokens hidden"]:
    if len(x) == 1:
        return gemv.mix(x, chosen, weights, experts)
    gate_up = streamed(experts.gate_up, 2, experts.gate_up_bias, experts.interleaved)
    down = streamed(experts.down, 1, experts.down_bias)
    tiles = Tiles.of(chosen, experts.count)
    shape = (*tiles.tokens.shape, -1)
    inner = tiled_gemm.matmul(x[tiles.tokens], gate_up, experts.glu, tiles.experts).reshape(shape)
    outputs = tiled_gemm.matmul(inner, down, experts=tiles.experts)
    return tiles.combine(outputs.reshape(shape), weights)
