"""The write on Hopper.

A thread block loads a few tokens into shared memory, then stores each with one TMA copy, whose box
is that token's row in the keys and values of every head.
"""

import math
from functools import partial

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import Ref
from pallas_kernels.mosaic.hopper import MAX_COPY_WIDTH

_TOKENS = 8  # of one thread block


def write(
    kv: Float[Array, "tokens 2 kv_heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    pages: Int[Array, " tokens"],
    offsets: Int[Array, " tokens"],
) -> Pool:
    tokens, heads, dim = len(kv), 2 * pool.group.kv_heads, pool.group.head_dim
    row = (-(-dim // MAX_COPY_WIDTH), min(dim, MAX_COPY_WIDTH))
    count = math.gcd(tokens, _TOKENS)
    # `plgpu.kernel` cannot alias an argument, but it writes in place to a ref that it closes over.
    slabs = jax.new_ref(pool.data.reshape(-1, heads, pool.page_size, *row))

    def write_kv(
        kv_ref: Ref, layer_ref: Ref, pages_ref: Ref, offsets_ref: Ref, stage: Ref, landed: Ref
    ) -> None:
        first = lax.axis_index("block") * count
        plgpu.copy_gmem_to_smem(kv_ref.at[pl.ds(first, count)], stage, landed)
        layer = layer_ref[0]
        places = [(pages_ref[first + t], offsets_ref[first + t]) for t in range(count)]
        plgpu.barrier_wait(landed)
        for t, (page, offset) in enumerate(places):
            target = slabs.at[pool.slab_index(page, layer), :, offset]
            pl.when(page >= 0)(partial(plgpu.copy_smem_to_gmem, stage.at[t], target))
        plgpu.wait_smem_to_gmem(0)

    common.kernel(
        write_kv,
        scratch_types=[plgpu.SMEM((count, heads, *row), kv.dtype), plgpu.Barrier()],
        grid={"block": tokens // count},
    )(kv.reshape(tokens, heads, *row), layer[None], pages, offsets)
    return pool.with_data(jax.freeze(slabs))
