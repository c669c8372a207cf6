"""Portable attention: a tile of queries against a block of keys at a time, with online softmax.

Memory is linear in the number of tokens and does not depend on the pool or the context.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from kv_layout.batch import locate, starts_of
from pallas_kernels.attention.spans import Spans, oldest_key, read_kv

_TILE = 128  # queries
_BLOCK = 128  # keys
_SHORT = 16  # sequences with no more queries than this run side by side, not one after another
_MASKED = -1e30


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: Batch,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    decodes, prompts = batch.split()
    if decodes is None or batch.max_query_len <= _SHORT:
        return _attend(q, pool, layer, batch, scale, sinks)
    first = _attend(q[: decodes.num_tokens], pool, layer, decodes, scale, sinks)
    return decodes.overlay(first, _attend(q, pool, layer, prompts, scale, sinks))


def _attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: Batch,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    size = min(batch.max_query_len, _TILE)
    spans = Spans.of(batch, pool, scale)
    padded = jnp.pad(q, ((0, size), (0, 0), (0, 0)))
    tile = partial(_attend_tile, padded, pool, layer, spans, sinks, size)
    sequence, offset, real = locate(batch.query_starts, len(q))
    if batch.max_query_len <= _SHORT:
        out = jax.vmap(tile)(jnp.arange(batch.num_seqs), spans.starts[:-1])[sequence, offset]
    else:
        first_tiles = starts_of(-(-batch.query_lens // size))
        owner, index, _ = locate(first_tiles, len(q) // size + batch.num_seqs)

        def write_tile(i: Array, out: Array) -> Array:
            # A sequence's last tile may run into the next sequence, whose own tiles come later.
            start = spans.starts[owner[i]] + index[i] * size
            return lax.dynamic_update_slice_in_dim(out, tile(owner[i], start), start, axis=0)

        out = lax.fori_loop(0, first_tiles[-1], write_tile, jnp.zeros(padded.shape))[: len(q)]
    return jnp.where(real[:, None, None], out, 0).astype(q.dtype)


def _attend_tile(
    q: Float[Array, "padded heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
    size: int,
    sequence: Int[Array, ""],
    start: Int[Array, ""],
) -> Float[Array, "size heads dim"]:
    """The output for `size` tokens from `start` on, taken as queries of `sequence`."""
    window, end = pool.group.window, spans.ends[sequence]
    positions = end - spans.starts[sequence + 1] + start + jnp.arange(size)
    first, stop = oldest_key(positions[0], window), jnp.minimum(positions[-1] + 1, end)
    stop = jnp.where(start < spans.starts[sequence + 1], stop, first)
    queries = lax.dynamic_slice_in_dim(q, start, size)
    queries = queries.reshape(size, pool.group.kv_heads, -1, q.shape[-1])
    einsum = partial(
        jnp.einsum,
        precision="highest" if q.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )

    def add_block(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, row_max, row_sum = state
        keys = first + i * _BLOCK + jnp.arange(_BLOCK)
        # Past the end, read the last key again: what lies there may be NaN, and 0 x NaN is NaN.
        page, token = jnp.divmod(jnp.minimum(keys, stop - 1), pool.page_size)
        slab = pool.slab_index(spans.table[sequence, page % spans.table.shape[1]], layer)
        k, v = read_kv(pool, slab, token, q.dtype).swapaxes(0, 1)
        scores = einsum("thgd,khd->hgtk", queries, k) * spans.scales[sequence]
        visible = (keys <= positions[:, None]) & (keys >= oldest_key(positions, window)[:, None])
        scores = jnp.where(visible, scores, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        out = out * decay + einsum("hgtk,khd->hgtd", weights.astype(v.dtype), v)
        return out, new_max, row_sum * decay + weights.sum(-1, keepdims=True)

    rows = (*queries.shape[1:3], size)
    empty = jnp.zeros((*rows, q.shape[-1])), jnp.full((*rows, 1), _MASKED), jnp.zeros((*rows, 1))
    out, row_max, row_sum = lax.fori_loop(0, -(-(stop - first) // _BLOCK), add_block, empty)
    if sinks is not None:
        row_sum += jnp.exp(sinks.reshape(*rows[:2], 1, 1) - row_max)
    return jnp.moveaxis(out / row_sum, 2, 0).reshape(size, *q.shape[1:])
