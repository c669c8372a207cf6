"""The write as one scatter."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Pool


def write(
    kv: Float[Array, "tokens 2 kv_heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    pages: Int[Array, " tokens"],
    offsets: Int[Array, " tokens"],
) -> Pool:
    # Scatters whole rows of a matrix. For any other scatter, XLA transposes the pool and back.
    rows, index = pool.data.reshape(-1, kv.shape[-1]), _rows(pool, layer, pages, offsets)
    return pool.with_data(rows.at[index].set(kv.reshape(len(index), -1), mode="drop"))


def write_scales(
    scales: Float[Array, "tokens 2 kv_heads"],
    pool: Pool,
    layer: Int[Array, ""],
    pages: Int[Array, " tokens"],
    offsets: Int[Array, " tokens"],
) -> Pool:
    assert pool.scales is not None
    places = pool.scales.reshape(-1).at[_rows(pool, layer, pages, offsets)]
    return pool.with_data(pool.data, places.set(scales.reshape(-1), mode="drop"))


def _rows(pool: Pool, layer: Array, pages: Array, offsets: Array) -> Int[Array, " rows"]:
    heads, outside = 2 * pool.group.kv_heads, pool.data.size // pool.group.head_dim
    head = pool.slab_index(pages, layer)[:, None] * heads + jnp.arange(heads)
    return jnp.where(pages[:, None] >= 0, head * pool.page_size + offsets[:, None], outside).ravel()
