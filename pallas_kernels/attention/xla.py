"""Portable attention: a tile of queries against a block of keys at a time, with online softmax.

Memory is linear in the number of tokens and does not depend on the pool or the context. Where all
that a tile can see fits one block, as in a window, there is no loop over keys.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from kv_layout.batch import locate, starts_of
from pallas_kernels.attention.spans import Spans, looks_ahead, oldest_key, read_kv


class Sizes(NamedTuple):
    tile: int  # queries
    block: int  # keys
    gathered: int  # the most keys that sequences running side by side gather at a time


# A CPU wants a block's scores in its cache. An accelerator launches several kernels for each.
_CPU, _ACCELERATOR = Sizes(128, 256, 2048), Sizes(512, 2048, 16384)
_LEAST_BLOCK = 128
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
    sizes = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
    size, short = min(batch.max_query_len, sizes.tile), batch.max_query_len <= _SHORT
    spans = Spans.of(batch, pool, scale)
    most = spans.most_keys(pool, batch.max_query_len if looks_ahead(batch, pool) else size)
    most += -most % 8  # as the tensor cores want it
    block = min(max(sizes.gathered // batch.num_seqs, _LEAST_BLOCK), sizes.block)
    block = min(block if short else sizes.block, most)
    padded = jnp.pad(q, ((0, size), (0, 0), (0, 0)))
    tile = partial(_attend_tile, padded, pool, layer, spans, sinks, size, block, block == most)
    sequence, offset, real = locate(batch.query_starts, len(q))
    if short:
        out = jax.vmap(tile)(jnp.arange(batch.num_seqs), spans.starts[:-1])[sequence, offset]
    else:
        first_tiles = starts_of(-(-batch.query_lens // size))
        owner, index, _ = locate(first_tiles, len(q) // size + batch.num_seqs)

        def write_tile(i: Array, out: Array) -> Array:
            # A sequence's last tile may run into the next sequence, whose own tiles come later.
            start = spans.starts[owner[i]] + index[i] * size
            return lax.dynamic_update_slice_in_dim(out, tile(owner[i], start), start, axis=0)

        out = lax.fori_loop(0, first_tiles[-1], write_tile, jnp.zeros_like(padded))[: len(q)]
    return jnp.where(real[:, None, None], out, 0)


def _attend_tile(
    q: Float[Array, "padded heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
    size: int,
    block: int,
    one_block: bool,
    sequence: Int[Array, ""],
    start: Int[Array, ""],
) -> Float[Array, "size heads dim"]:
    """The output for `size` tokens from `start` on, taken as queries of `sequence`."""
    window, end, tokens = pool.group.window, spans.ends[sequence], start + jnp.arange(size)
    positions = horizons = end - spans.starts[sequence + 1] + tokens
    if spans.lookahead is not None:
        horizons += spans.lookahead.at[tokens].get(mode="fill", fill_value=0)
    first, stop = oldest_key(positions[0], window), jnp.minimum(horizons.max() + 1, end)
    stop = jnp.where(start < spans.starts[sequence + 1], stop, first)
    queries = lax.dynamic_slice_in_dim(q, start, size)
    queries = queries.reshape(size, pool.group.kv_heads, -1, q.shape[-1])
    einsum = partial(
        jnp.einsum,
        precision="highest" if q.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )

    def add_block(i: Array | int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, row_max, row_sum = state
        keys = first + i * block + jnp.arange(block)
        # Past the end, read the last key again: what lies there may be NaN, and 0 x NaN is NaN.
        page, token = jnp.divmod(jnp.minimum(keys, stop - 1), pool.page_size)
        slab = pool.slab_index(spans.table[sequence, page % spans.table.shape[1]], layer)
        k, v = read_kv(pool, slab, token, q.dtype)
        scores = einsum("thgd,hkd->htgk", queries, k) * spans.scales[sequence]
        visible = (keys <= horizons[:, None]) & (keys >= oldest_key(positions, window)[:, None])
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        out = out * decay + einsum("htgk,hkd->htgd", weights.astype(v.dtype), v)
        return out, new_max, row_sum * decay + weights.sum(-1, keepdims=True)

    rows = (queries.shape[1], size, queries.shape[2])
    empty = jnp.zeros((*rows, q.shape[-1])), jnp.full((*rows, 1), _MASKED), jnp.zeros((*rows, 1))
    blocks = -(-(stop - first) // block)
    out, row_max, row_sum = (
        add_block(0, empty) if one_block else lax.fori_loop(0, blocks, add_block, empty)
    )
    if sinks is not None:
        row_sum += jnp.exp(sinks.reshape(rows[0], 1, -1, 1) - row_max)
    return (out / row_sum).astype(q.dtype).swapaxes(0, 1).reshape(size, *q.shape[1:])
