"""Attention for few queries a sequence: decode, and short suffixes.

A thread block is one warpgroup. It takes one sequence, one KV head, one split of its keys, and 16
(token, query head) pairs, which are `mma`'s rows. Its four warps divide the columns: 8 of a block's
32 keys each, then a quarter of the channels. In between, the scores pass through shared memory, and
every warp takes the softmax of them all, so no reduction crosses warps.

Each split writes its own softmax-weighted mean and the log of its weight. A second kernel merges
them, and counts the sink.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from kv_layout.batch import locate
from pallas_kernels.attention.mosaic import merge
from pallas_kernels.attention.mosaic.softmax import Softmax, scale_rows
from pallas_kernels.attention.sm80.ring import Keys, Ring, Rows, buffers
from pallas_kernels.attention.spans import Spans, oldest_key
from pallas_kernels.mosaic import ampere, common, copies, internals
from pallas_kernels.mosaic.ampere import BY_COLUMNS as MMA
from pallas_kernels.mosaic.common import STRIP, Ref, div, rem

MAX_ROWS = 64  # queries x heads per KV head. Each 16 read the keys again, mostly from L2
_PAIRS = 16
_BLOCK = 32

type State = tuple[list[Float[Array, "pairs strip"]], Softmax]


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
    max_query_len: int,
) -> Float[Array, "tokens heads dim"]:
    tokens, heads, dim = q.shape
    seqs, kv_heads, window = len(spans.ends), pool.group.kv_heads, pool.group.window
    group = heads // kv_heads
    tiles = -(-max_query_len * group // _PAIRS)
    most_blocks = -(-spans.most_keys(pool, max_query_len) // _BLOCK)
    splits = merge.rounded(min(ampere.resident_blocks() // (seqs * kv_heads * tiles), most_blocks))
    strips = [pl.ds(column, STRIP) for column in range(0, dim, STRIP)]

    def decode_attention(
        q_ref: Ref,
        rows: Rows,
        layer_ref: Ref,
        spans: Spans,
        means_ref: Ref,
        log_weights_ref: Ref,
        slots: Ref,
        scores_smem: Ref,
    ) -> None:
        i, head, part = map(lax.axis_index, ("sequence", "head", "part"))
        split, first_pair = div(part, tiles), rem(part, tiles) * _PAIRS
        start, end = spans.starts[i], spans.ends[i]
        past = end - (spans.starts[i + 1] - start)

        def query_row(row: Array) -> tuple[Array, Array]:
            token, own = div(first_pair + row, group), rem(first_pair + row, group)
            return (start + token) * heads + head * group + own, token < end - past

        # The queries pass through the ring's last buffer, which it fills only at its first step.
        q_smem = slots.at[slots.shape[0] - 1, pl.ds(0, _PAIRS)]
        internals.await_inputs()
        copies.start_rows(q_ref, query_row, q_smem)
        copies.commit()

        oldest = oldest_key(past, window)
        blocks = jnp.where(past < end, div(end - oldest + _BLOCK - 1, _BLOCK), 0)
        first, stop = (oldest + div(blocks * (split + n), splits) * _BLOCK for n in (0, 1))
        keys = Keys(
            pool, rows, spans.table.at[i], layer_ref[0], head, first, jnp.minimum(stop, end)
        )
        ring = Ring(slots, keys, first, warpgroups=1)
        ring.start()
        scale = spans.scales[i] * math.log2(math.e)
        copies.wait(pending=slots.shape[0] - 1)
        ampere.synchronize()
        q_strips = [plgpu.load(q_smem.at[:, strip], layout=MMA.lhs) for strip in strips]

        def add_block(step: Array, state: State) -> State:
            outs, softmax = state
            # Two sums, since each `mma` into one would wait for the one before.
            k, sums = ring.acquire(step, 0), [MMA.zeros(_PAIRS, _BLOCK)] * 2
            for n, (q_strip, strip) in enumerate(zip(q_strips, strips, strict=True)):
                sums[n % 2] = MMA.add(sums[n % 2], q_strip, k.at[:, strip].transpose((1, 0)))
            scores_smem[...] = (sums[0] + sums[1]) * scale
            v = ring.acquire(step, 1)
            scores = plgpu.load(scores_smem, layout=MMA.lhs)

            # Pair p is token p // group. Comparing in units of pairs needs no division.
            pair, key = (
                plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=MMA.lhs)
                for axis in (0, 1)
            )
            age = first_pair + pair - (first + step * _BLOCK - past + key) * group
            visible = age >= 0 if window is None else (age >= 0) & (age < window * group)
            softmax, weights, decay = softmax.add(jnp.where(visible, scores, -jnp.inf), MMA.lhs)
            outs = [
                MMA.add(scale_rows(out, decay, MMA.acc), weights.astype(q.dtype), v.at[:, strip])
                for out, strip in zip(outs, strips, strict=True)
            ]
            return outs, softmax

        empty = [MMA.zeros(_PAIRS, STRIP) for _ in strips], Softmax.empty(_PAIRS, MMA.lhs)
        outs, softmax = lax.fori_loop(0, div(stop - first, _BLOCK), add_block, empty)
        # A split with no keys gets a weight of 0 from `row_max` alone.
        place, divisor = (i, head, split, pl.ds(first_pair, _PAIRS)), softmax.divisor()
        common.store_small(log_weights_ref.at[place], softmax.row_max + jnp.log2(divisor))
        for out, strip in zip(outs, strips, strict=True):
            common.store_small(means_ref.at[*place, strip], scale_rows(out, 1 / divisor, MMA.acc))
        ring.drain()

    shape = seqs, kv_heads, splits, tiles * _PAIRS
    means, log_weights = common.kernel(
        decode_attention,
        grid={"sequence": seqs, "head": kv_heads, "part": splits * tiles},
        out_type=(
            jax.ShapeDtypeStruct((*shape, dim), q.dtype),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        reduction_bytes=0,
        scratch_types=[
            buffers(_BLOCK, dim, ampere.SMEM_BYTES),
            plgpu.SMEM((_PAIRS, _BLOCK), jnp.float32, transforms=common.swizzled(jnp.float32, 32)),
        ],
    )(q.reshape(-1, dim), Rows.of(pool), layer[None], spans)
    sequence, offset, real = locate(spans.starts, tokens)
    columns = jnp.where(real, offset, 0)[:, None] * group + jnp.arange(heads) % group
    return merge.merge(means, log_weights, jnp.where(real, sequence, -1), columns, sinks)
