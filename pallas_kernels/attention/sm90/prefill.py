"""Attention for many queries a sequence.

A thread block takes one query head and one tile of the packed token axis. Tiles ignore where
sequences start: the block visits each sequence that has tokens in its tile and masks the others'
rows, so queries and outputs always move as whole, aligned tiles.

Warpgroup 2 loads keys and values into the ring. Warpgroups 0 and 1 compute:

- Up to head size 256, each has 64 of the tile's 128 tokens.
- At head size 512 an accumulator would not fit in one warpgroup's registers. The tile is 64
  tokens, and each takes 256 channels of Q, K, V and the output. They add their halves of the
  scores through shared memory, so no matmul is computed twice.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from pallas_kernels.attention.sm90.ring import BLOCK, MASKED, Keys, Pieces, Ring
from pallas_kernels.attention.sm90.tuning import Buffers
from pallas_kernels.attention.spans import Spans, oldest_key, sink_weight
from pallas_kernels.mosaic import common, hopper
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, SWIZZLED, Ref, div, iota, rem

_ROWS = 64  # of one wgmma
_SCORES = (_ROWS, BLOCK)


class _Softmax(NamedTuple):
    out: Float[Array, "rows width"]
    row_max: Float[Array, " rows"]  # the largest score so far, in units of log 2
    row_sum: Float[Array, " rows"]


class _Queries(NamedTuple):
    """One sequence's tokens `start:stop` of the packed axis."""

    start: Array
    stop: Array
    shift: Array  # from a token's index to its position
    scale: Array


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
    buffers: Buffers,
) -> Float[Array, "tokens heads dim"]:
    tokens, heads, dim = q.shape
    window = pool.group.window
    by_channel = dim > 256
    width, tile_size = (dim // 2, _ROWS) if by_channel else (dim, 2 * _ROWS)
    # FP8 needs that shared memory for its stages, so there each computes whole scores.
    exchanges = by_channel and pool.scales is None
    tiles = -(-tokens // tile_size)

    def prefill_attention(
        q_ref: Ref,
        pieces: Pieces,
        layer_ref: Ref,
        spans: Spans,
        members: Ref,
        sinks: Ref,
        out_ref: Ref,
        *,
        q_smem: Ref,
        q_landed: Ref,
        ring: Ring,
        halves: Ref | None,
        meeting: Ref,
    ) -> None:
        wg, index = lax.axis_index("wg"), lax.axis_index("block")
        # Later tiles see more keys, so they start first.
        tile, head = tiles - 1 - div(index, heads), rem(index, heads)
        kv_head = div(head, heads // pool.group.kv_heads)

        def for_each_block[T](visit: Callable[..., T], initial: T) -> tuple[Array, T]:
            """Folds `visit` over the key blocks that the tile sees, and counts them."""

            def sequence(i: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
                start, stop, end = spans.starts[i], spans.starts[i + 1], spans.ends[i]
                queries = _Queries(start, stop, end - stop, spans.scales[i] * math.log2(math.e))
                first = oldest_key(start + queries.shift, window)
                keys = Keys(pool, pieces, spans.table.at[i], layer_ref[0], kv_head, first, end)
                low = jnp.maximum(start, tile * tile_size) + queries.shift
                high = jnp.minimum(stop, (tile + 1) * tile_size) + queries.shift
                return lax.fori_loop(
                    div(oldest_key(low, window), BLOCK),
                    jnp.where(low < high, div(high + BLOCK - 1, BLOCK), 0),
                    lambda block, c: (c[0] + 1, visit(c[0], queries, keys, block, c[1])),
                    carry,
                )

            carry = (jnp.int32(0), initial)
            return lax.fori_loop(members[0, tile], members[1, tile], sequence, carry)

        @pl.when(wg == 2)
        def _load() -> None:
            plgpu.set_max_registers(56, action="decrease")
            steps, _ = for_each_block(
                lambda step, _, keys, block, __: ring.load(step, keys, block), None
            )
            ring.drain(steps)

        @pl.when(wg < 2)
        def _compute() -> None:
            plgpu.set_max_registers(224, action="increase")
            top = tile * tile_size + (0 if by_channel else wg * _ROWS)
            left = wg * width if by_channel else 0
            place = (pl.ds(top, _ROWS), pl.ds(head * dim + left, width))

            def meet() -> None:
                plgpu.barrier_arrive(meeting)
                plgpu.barrier_wait(meeting)

            def score(step: Array) -> Float[Array, "rows keys"]:
                k = ring.acquire(2 * step)
                whole = by_channel and not exchanges
                parts = ((0, 0), (1, width)) if whole else ((wg, left),)

                def accumulate(acc: Ref) -> Array:
                    for part, channel in parts:
                        channels = k.at[:, pl.ds(channel, width)]
                        plgpu.wgmma(acc, q_smem.at[part], channels.transpose((1, 0)))
                    return acc[...]

                scores = pl.run_scoped(accumulate, plgpu.ACC(_SCORES, jnp.float32))
                ring.release(2 * step)
                if halves is not None:
                    # Each writes the buffer that it read last, so one barrier is enough.
                    ours = rem(step + wg, 2)
                    halves[ours] = scores
                    meet()
                    scores += plgpu.load(halves.at[1 - ours], layout=plgpu.Layout.WGMMA)
                return scores

            def add_block(
                step: Array, queries: _Queries, keys: Keys, block: Array, state: _Softmax
            ) -> _Softmax:
                scores = _mask(score(step) * queries.scale, top, block * BLOCK, queries, window)
                row_max = jnp.maximum(state.row_max, scores.max(axis=1))
                decay = jnp.exp2(state.row_max - row_max)
                weights = jnp.exp2(scores - lax.broadcast_in_dim(row_max, _SCORES, [0]))
                row_sum = state.row_sum * decay + weights.sum(axis=1)
                out = state.out * lax.broadcast_in_dim(decay, state.out.shape, [0])
                weights = weights.astype(q.dtype)

                v = ring.acquire(2 * step + 1)

                @pl.when(keys.overhangs(block))
                def _() -> None:
                    pl.when(wg == 0)(lambda: keys.scrub(v, block))
                    meet()

                out = hopper.matmul(weights, v.at[:, pl.ds(left, width)], plus=out)
                ring.release(2 * step + 1)
                return _Softmax(out, row_max, row_sum)

            plgpu.copy_gmem_to_smem(q_ref.at[place], q_smem.at[wg], q_landed)
            plgpu.barrier_wait(q_landed)
            per_row = plgpu.Layout.WGMMA.reduce(1)
            empty = _Softmax(
                plgpu.layout_cast(jnp.zeros((_ROWS, width), jnp.float32), plgpu.Layout.WGMMA),
                plgpu.layout_cast(jnp.full(_ROWS, MASKED, jnp.float32), per_row),
                plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), per_row),
            )
            _, (out, row_max, row_sum) = for_each_block(add_block, empty)
            if sinks is not None:
                row_sum += sink_weight(sinks[head], row_max)

            if by_channel and not exchanges:
                meet()  # the other may still be reading this half of the queries
            out *= lax.broadcast_in_dim(1 / jnp.where(row_sum == 0, 1.0, row_sum), out.shape, [0])
            q_smem[wg] = out.astype(q.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(q_smem.at[wg], out_ref.at[place])
            plgpu.wait_smem_to_gmem(0)

    # Beyond the last token, TMA reads zeros and writes nothing. So a model's queries need no copy.
    padding = max(_ROWS - tokens, -tokens % SWIZZLE_ROWS)
    flat = jnp.pad(q.reshape(tokens, -1), ((0, padding), (0, 0)))
    edges = jnp.arange(tiles + 1)[:, None] * tile_size
    members = jnp.stack(  # each tile's range of sequences
        [jnp.sum(spans.starts[1:] <= edges[:-1], 1), jnp.sum(spans.starts[:-1] < edges[1:], 1)]
    )
    halves = plgpu.SMEM((2, *_SCORES), jnp.float32, transforms=common.swizzled(jnp.float32))
    out = common.kernel(
        prefill_attention,
        grid={"block": tiles * heads},
        out_type=jax.ShapeDtypeStruct(flat.shape, q.dtype),
        scratch_types={
            "q_smem": plgpu.SMEM((2, _ROWS, width), q.dtype, transforms=SWIZZLED),
            "q_landed": plgpu.Barrier(num_arrivals=2),
            "ring": buffers.ring(pool, readers=2),
            "halves": halves if exchanges else None,
            "meeting": plgpu.Barrier(num_arrivals=2),
        },
        num_threads=3,
        thread_name="wg",
    )(flat, Pieces.of(pool), layer[None], spans, members, sinks)
    return out[:tokens].reshape(q.shape)


def _mask(
    scores: Float[Array, "rows keys"], top: Array, key: Array, queries: _Queries, window: int | None
) -> Float[Array, "rows keys"]:
    """Masks the scores of the tokens from `top` on against the keys from `key` on."""
    lead = top + queries.shift - key  # of the first query over the first key
    interior = (top >= queries.start) & (top + _ROWS <= queries.stop) & (lead >= BLOCK - 1)
    if window is not None:
        interior &= lead + _ROWS <= window

    def masked() -> Array:
        row = iota(_SCORES, 0)
        age = row - iota(_SCORES, 1) + lead
        visible = (row >= queries.start - top) & (row < queries.stop - top) & (age >= 0)
        if window is not None:
            visible &= age < window
        return jnp.where(visible, scores, -jnp.inf)

    return lax.cond(interior, lambda: scores, masked)
