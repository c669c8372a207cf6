"""The write without TMA. A thread block moves a head's key and value through its registers."""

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
    layout = plgpu.Layout.WG_STRIDED((2, kv.shape[3]), vec_size=2 * kv.shape[3] // LANES)
    # `plgpu.kernel` cannot alias an argument, but it writes in place to a ref that it closes over.
    slabs = jax.new_ref(pool.slabs)

    def write_kv(kv_ref: Ref, layer_ref: Ref, pages_ref: Ref, offsets_ref: Ref) -> None:
        token, head = map(lax.axis_index, ("token", "head"))
        values = plgpu.load(kv_ref.at[token, :, head], layout=layout, optimized=False)
        layer, page, offset = layer_ref[0], pages_ref[token], offsets_ref[token]

        @pl.when(page >= 0)
        def _() -> None:
            slabs[pool.slab_index(page, layer), :, head, offset] = values

    grid = {"token": len(kv), "head": pool.group.kv_heads}
    common.kernel(write_kv, grid=grid)(kv, layer[None], pages, offsets)
    return pool.with_data(jax.freeze(slabs))
