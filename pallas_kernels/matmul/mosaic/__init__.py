"""Dense products on Hopper: for few rows, and for FP8 weights at any number of rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.hopper import SWIZZLE_ROWS
from pallas_kernels.matmul.mosaic import products
from pallas_kernels.matmul.mosaic.tuning import FEW_ROWS, MAX_ROWS
from pallas_kernels.matmul.mosaic.weights import Weights
from pallas_kernels.quantized import FP8


def suits(rows: int, weight: Float[Array, "_outputs inputs"] | FP8, matrices: int = 1) -> bool:
    few = rows <= FEW_ROWS and rows % SWIZZLE_ROWS == 0
    outputs, inputs = weight.shape
    return (few or isinstance(weight, FP8)) and products.suits(outputs // matrices, inputs)


@jax.jit
def matmul(
    x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"] | FP8
) -> Float[Array, "splits rows outputs"]:
    return products.products(_tiled(x), Weights.of(weight))[:, : len(x)]


@jax.jit(static_argnames="activation")
def gated_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "_outputs inputs"] | FP8,
    activation: Callable[[Array], Array],
) -> Float[Array, "rows outputs"]:
    weights = Weights.of(weight, matrices=2)
    out = products.products(_tiled(x), weights, lambda gate, up: activation(gate) * up)
    return out[0, : len(x)]


def _tiled(x: Float[Array, "rows columns"]) -> Float[Array, "tiles tile_rows columns"]:
    rows = min(-(-len(x) // SWIZZLE_ROWS) * SWIZZLE_ROWS, MAX_ROWS)
    if len(x) % rows:
        x = jnp.pad(x, ((0, -len(x) % rows), (0, 0)))
    return x.reshape(-1, rows, x.shape[1])
