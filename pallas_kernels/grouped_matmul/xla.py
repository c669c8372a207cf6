"""The portable backend: a loop over the tiles in use, each with a slice of one expert."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.reference import Experts
from pallas_kernels.grouped_matmul.tiles import Tiles


def mix(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
) -> Float[Array, "tokens hidden"]:
    tiles = Tiles.of(chosen, experts.count)
    used = tiles.experts >= 0
    order = jnp.flatnonzero(used, size=len(used))

    def write_tile(i: Array, outputs: Array) -> Array:
        own = experts.run(tiles.experts[order[i]], x[tiles.tokens[order[i]]])
        return lax.dynamic_update_index_in_dim(outputs, own.astype(x.dtype), order[i], 0)

    outputs = jnp.zeros((*tiles.tokens.shape, x.shape[1]), x.dtype)
    return tiles.combine(lax.fori_loop(0, used.sum(), write_tile, outputs), weights)
