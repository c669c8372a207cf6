import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Batch, LayoutError, Pool
from pallas_kernels.backend import Backend, implementation, resolve
from pallas_kernels.checks import check_operand
from pallas_kernels.kv_write import xla
from pallas_kernels.quantized import quantize


def write_kv(
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    pool: Pool,
    layer: int | Int[Array, ""],
    batch: Batch,
    *,
    backend: Backend | str = "auto",
) -> Pool:
    """Stores a batch's keys and values in one layer of a pool, in place if the pool is donated.

    Padding tokens, and tokens whose page is outside the pool, write nothing. A quantised pool gets
    a scale for each token and head, which XLA computes and stores on every backend.
    """
    for name, x in (("k", k), ("v", v)):
        check_operand(name, x, pool, layer, batch)
        if x.shape[1] != pool.group.kv_heads:
            raise LayoutError(f"{name} has {x.shape[1]} heads, but the pool {pool.group.kv_heads}")
    write = implementation("kv_write", resolve(backend, pool.group, k.dtype)).write
    kv = jnp.stack([k, v], axis=1)
    places = jnp.asarray(layer, jnp.int32), *places_of(batch, pool)
    if pool.scales is None:
        return write(kv, pool, *places)
    values, scales = quantize(kv)
    return write(values.view(pool.data.dtype), xla.write_scales(scales, pool, *places), *places)


def places_of(batch: Batch, pool: Pool) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's page, or -1 if it is to write nothing, and its offset in that page."""
    table = batch.page_tables[pool.group.name]
    sequence, position, real = batch.places()
    page = table[sequence, position // pool.page_size % table.shape[1]]
    written = real & (page >= 0) & (page < pool.num_pages)
    return jnp.where(written, page, -1), position % pool.page_size
