"""Attention as the textbook has it, in float32: each token against all its sequence's keys."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from pallas_kernels.attention.spans import read_kv


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: Batch,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    table = batch.page_tables[pool.group.name]
    capacity = table.shape[1] * pool.page_size  # how many of a sequence's last tokens it holds
    window = pool.group.window or capacity
    sequence, position, real = batch.places()
    horizon = position if batch.horizons is None or not pool.group.window else batch.horizons
    grouped = q.astype(jnp.float32).reshape(len(q), pool.group.kv_heads, -1, q.shape[-1])
    sink = -jnp.inf if sinks is None else sinks.reshape(*grouped.shape[1:3], 1)
    sink = jnp.broadcast_to(sink, (*grouped.shape[:3], 1))

    def one_sequence(i: Array, out: Array) -> Array:
        keys = batch.context_lens[i] - capacity + jnp.arange(capacity)
        pages = table[i, keys // pool.page_size % table.shape[1]]
        ours = real & (sequence == i)
        age = position[:, None] - keys
        visible = ours[:, None] & (keys >= 0) & (keys <= horizon[:, None]) & (age < window)
        slabs = pool.slab_index(pages, layer)
        kv = jnp.stack(read_kv(pool, slabs, keys % pool.page_size, jnp.float32))
        kv = jnp.where(((pages >= 0) & (pages < pool.num_pages))[:, None], kv, jnp.nan)
        k, v = jnp.where(visible.any(0)[:, None], kv, 0)
        scores = scale * jnp.einsum("thgd,hkd->thgk", grouped, k, precision="highest")
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        weights = jax.nn.softmax(jnp.concatenate([scores, sink], axis=-1))[..., :-1]
        values = jnp.einsum("thgk,hkd->thgd", weights, v, precision="highest")
        return jnp.where(ours[:, None, None, None], values, out)

    out = jax.lax.fori_loop(0, batch.num_seqs, one_sequence, jnp.zeros_like(grouped))
    return out.reshape(q.shape).astype(q.dtype)
