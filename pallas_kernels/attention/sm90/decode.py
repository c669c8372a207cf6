"""Attention for few queries a sequence: decode, and short suffixes.

A thread block takes one sequence, one KV head and one split of its keys. Warpgroup 0 computes,
and warpgroup 1 loads keys and values into the ring.

Both matmuls are transposed (K Q^T, then V^T P), so that keys and channels fill wgmma's 64 rows,
and the few (token, query head) pairs are its columns, of which 8 are enough. The queries and the
accumulator then stay small at any head size, and shared memory goes to the ring.

Each split writes its own softmax-weighted mean and the log of its weight.
A second kernel merges them, and counts the sink. Unsplit decode does without it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from kv_layout.batch import locate
from pallas_kernels.attention.mosaic.merge import merge
from pallas_kernels.attention.mosaic.softmax import MASKED
from pallas_kernels.attention.sm90.merge import as_matmul
from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Pieces
from pallas_kernels.attention.sm90.tuning import DecodePlan, finishes, query_rows
from pallas_kernels.attention.spans import Spans, oldest_key, sink_weight
from pallas_kernels.mosaic import common, copies, hopper, internals
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, SWIZZLED, Ref, div, down, iota, rem

_HALF_THE_REGISTERS = 128  # of an SM, for each lane of two warpgroups


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
    max_query_len: int,
    plan: DecodePlan,
) -> Float[Array, "tokens heads dim"]:
    tokens, heads, _ = q.shape
    group = heads // pool.group.kv_heads
    pairs = -(-max_query_len * group // SWIZZLE_ROWS) * SWIZZLE_ROWS
    if finishes(plan.splits, max_query_len, pairs):
        if sinks is not None:
            sinks = jnp.pad(sinks.reshape(-1, group), ((0, 0), (0, pairs - group)))
        out, _ = _attend(q, pool, layer, spans.by_token(tokens), pairs, plan, True, sinks)
        return out.reshape(q.shape)
    sequence, offset, real = locate(spans.starts, tokens)
    columns = jnp.where(real, offset, 0)[:, None] * group + jnp.arange(heads) % group
    splits = _attend(q, pool, layer, spans, pairs, plan)
    return merge(*splits, jnp.where(real, sequence, -1), columns, sinks, as_matmul)


def _attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    pairs: int,
    plan: DecodePlan,
    finish: bool = False,
    sinks: Float[Array, "kv_heads pairs"] | None = None,
) -> tuple[
    Float[Array, "seqs kv_heads splits _pairs dim"], Float[Array, "seqs kv_heads splits pairs"]
]:
    """Each split's means and log-weights or, to `finish`, only the KV head's own results."""
    seqs, kv_heads, (_, heads, dim) = len(spans.ends), pool.group.kv_heads, q.shape
    window, shape, group = pool.group.window, (BLOCK, pairs), heads // kv_heads

    def decode_attention(
        q_ref: Ref,
        pieces: Pieces,
        layer_ref: Ref,
        spans: Spans,
        sinks_ref: Ref,
        means_ref: Ref,
        log_weights_ref: Ref,
        *,
        q_buffer: Ref,
        weights_smem: Ref,
        heads_smem: Ref,
        ring: Any,
    ) -> None:
        if plan.shares_sm:
            hopper.cap_registers(_HALF_THE_REGISTERS)
        wg, i, head, split = map(lax.axis_index, ("wg", "sequence", "head", "split"))
        start, end = spans.starts[i], spans.ends[i]
        past = end - (spans.starts[i + 1] - start)
        first = oldest_key(past, window)
        keys = Keys(pool, pieces, spans.table.at[i], layer_ref[0], head, first, end, past)
        blocks = jnp.where(past < end, div(end + BLOCK - 1, BLOCK) - div(first, BLOCK), 0)
        before = div(blocks * split, plan.splits)
        steps = div(blocks * (split + 1), plan.splits) - before
        first_block = div(first, BLOCK) + before

        def block_at(step: Array) -> Array:
            """Visits the last block first, so that its scrubbing overlaps the other loads."""
            return first_block + jnp.where(step == 0, steps, step) - 1

        def query_row(pair: Array) -> tuple[Array, Array]:
            token, own = div(pair, group), rem(pair, group)
            return (start + token) * heads + head * group + own, token < end - past

        @pl.when(wg == 1)
        def _load() -> None:
            pl.loop(0, steps)(lambda step: ring.load(step, keys, block_at(step)))
            ring.drain(steps)

        @pl.when(wg == 0)
        def _compute() -> None:
            scale = spans.scales[i] * math.log2(math.e)

            def load_queries() -> None:
                internals.await_inputs()
                copies.start_rows(q_ref, query_row, q_buffer.at[0])
                copies.commit()
                copies.wait(pending=0)
                plgpu.commit_smem()

            def add_block(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
                out, old_max, row_sums = state
                # Here, so that what the compiler moves ahead of the loop is done before the wait.
                pl.when(step == 0)(load_queries)
                q_smem = q_buffer.at[hopper.unhoisted(0, step), pl.ds(0, pairs)]
                block, scores = block_at(step), ring.scores(step, q_smem) * scale
                # Pair p is token p // group. Comparing in units of pairs needs no division.
                age = iota(shape, 1) - (block * BLOCK - past + iota(shape, 0)) * group
                visible = age >= 0 if window is None else (age >= 0) & (age < window * group)
                scores = jnp.where(visible, scores, -jnp.inf)
                row_max = jnp.maximum(old_max, scores.max(axis=0))
                decay = jnp.exp2(old_max - row_max)
                weights = jnp.exp2(scores - down(row_max, BLOCK))
                # A sum over keys crosses warps, so it is left for the end.
                row_sums = row_sums * down(decay, BLOCK) + weights
                out *= down(decay, dim)
                out = ring.add_values(step, keys, block, weights, weights_smem, out)
                return out, row_max, row_sums

            layout = plgpu.Layout.WGMMA
            empty = (
                plgpu.layout_cast(jnp.zeros((dim, pairs), jnp.float32), layout),
                plgpu.layout_cast(jnp.full(pairs, MASKED, jnp.float32), layout.reduce(0)),
                plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout),
            )
            if sinks_ref is not None:
                sinks = plgpu.load(sinks_ref.at[head], layout=layout.reduce(0), optimized=False)
            out, row_max, row_sums = lax.fori_loop(0, steps, add_block, empty)
            internals.await_inputs()  # for a split with no keys

            row_sum = row_sums.sum(axis=0)
            if sinks_ref is not None:
                row_sum += sink_weight(sinks, row_max)
            # A split with no keys gets a weight of 0 from `row_max` alone.
            row_sum = jnp.where(row_sum == 0, 1.0, row_sum)
            out *= down(1 / row_sum, dim)
            means = means_ref.at[i, head, split]
            if finish:  # only some of its pairs are wanted
                out = plgpu.layout_cast(out.astype(q.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                common.store_small(heads_smem.transpose((1, 0)), out)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(heads_smem.at[pl.ds(0, group)], means)
            else:
                hopper.store_transposed(staged := q_buffer.at[0, pl.ds(0, pairs)], out)
                plgpu.copy_smem_to_gmem(staged, means)
                common.store_small(log_weights_ref.at[i, head, split], row_max + jnp.log2(row_sum))
            plgpu.wait_smem_to_gmem(0)

    grid = (seqs, kv_heads, plan.splits)
    return common.kernel(
        decode_attention,
        grid=dict(zip(("sequence", "head", "split"), grid, strict=True)),
        out_type=(
            jax.ShapeDtypeStruct((*grid, group if finish else pairs, dim), q.dtype),
            None if finish else jax.ShapeDtypeStruct((*grid, pairs), jnp.float32),
        ),
        scratch_types={
            "q_buffer": plgpu.SMEM((1, query_rows(pairs), dim), q.dtype, transforms=SWIZZLED),
            "weights_smem": plgpu.SMEM((pairs, BLOCK), q.dtype, transforms=SWIZZLED),
            "heads_smem": plgpu.SMEM((pairs, dim), q.dtype) if finish else None,
            "ring": plan.buffers.ring(pool, readers=1),
        },
        num_threads=2,
        thread_name="wg",
    )(q.reshape(-1, dim), Pieces.of(pool), layer[None], spans, sinks)
