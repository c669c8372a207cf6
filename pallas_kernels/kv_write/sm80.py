"""The write without TMA. A thread block moves one token's keys and values through its registers."""

import math

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import LANES, Ref


def write(
    kv: Float[Array, "tokens 2 kv_heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    pages: Int[Array, " tokens"],
    offsets: Int[Array, " tokens"],
) -> Pool:
    tokens, heads, dim = len(kv), 2 * pool.group.kv_heads, pool.group.head_dim
    layout = plgpu.Layout.WG_STRIDED((heads, dim), vec_size=math.gcd(heads * dim // LANES, 8))
    # `plgpu.kernel` cannot alias an argument, but it writes in place to a ref that it closes over.
    slabs = jax.new_ref(pool.data.reshape(-1, heads, pool.page_size, dim))

    def write_kv(kv_ref: Ref, layer_ref: Ref, pages_ref: Ref, offsets_ref: Ref) -> None:
        token = lax.axis_index("token")
        values = plgpu.load(kv_ref.at[token], layout=layout, optimized=False)
        layer, page, offset = layer_ref[0], pages_ref[token], offsets_ref[token]

        @pl.when(page >= 0)
        def _() -> None:
            slabs[pool.slab_index(page, layer), :, offset] = values

    common.kernel(write_kv, grid={"token": tokens})(
        kv.reshape(tokens, heads, dim), layer[None], pages, offsets
    )
    return pool.with_data(jax.freeze(slabs))
