"""Attention for many queries a sequence, in the tiles that `mosaic/tiles.py` describes.

Each warp has 16 tokens, and keeps their queries and outputs in registers. That leaves all shared
memory to the ring, whose blocks of 32 or 64 keys serve both warpgroups. At head size 512 they add
their halves of the scores through shared memory, across the ring's barrier for the values.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from pallas_kernels.attention.mosaic.softmax import Softmax, scale_rows
from pallas_kernels.attention.mosaic.tiles import ROWS, Queries, Tiling
from pallas_kernels.attention.sm80.ring import Keys, Ring, Rows, buffers
from pallas_kernels.attention.spans import Spans
from pallas_kernels.mosaic import ampere, common
from pallas_kernels.mosaic.ampere import BY_ROWS as MMA
from pallas_kernels.mosaic.common import STRIP, Ref, div

type State = tuple[list[Float[Array, "rows strip"]], Softmax]


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    tiling = Tiling(*q.shape)
    tokens, heads, dim = tiling
    block = 64 if dim <= 128 else 32  # the registers that are left hold no more scores

    def prefill_attention(
        q_ref: Ref,
        rows: Rows,
        layer_ref: Ref,
        spans: Spans,
        members: Ref,
        sinks: Ref,
        out_ref: Ref,
        slots: Ref,
        halves: Ref | None,
    ) -> None:
        wg = lax.axis_index("wg")
        tile, head = tiling.locate(lax.axis_index("block"))
        top, left = tiling.corner(tile, wg)
        strips = [left + column for column in range(0, tiling.width, STRIP)]
        places = [(pl.ds(top, ROWS), pl.ds(head * dim + strip, STRIP)) for strip in strips]
        q_strips = [plgpu.load(q_ref.at[own], layout=MMA.lhs, optimized=False) for own in places]
        kv_head = div(head, heads // pool.group.kv_heads)

        def add_sequence(i: Array, state: State) -> State:
            queries = Queries.of(spans, i, pool.group.window)
            first, stop = queries.blocks_seen(tile * tiling.size, tiling.size, block)
            oldest, end = queries.keys
            end = jnp.minimum(end, stop * block)
            keys = Keys(pool, rows, spans.table.at[i], layer_ref[0], kv_head, oldest, end)
            ring = Ring(slots, keys, first * block, warpgroups=2, batch=2 if halves is None else 1)

            def add_block(step: Array, state: State) -> State:
                outs, softmax = state
                k, scores = ring.acquire(step, 0), MMA.zeros(ROWS, block)
                for q_strip, strip in zip(q_strips, strips, strict=True):
                    scores = MMA.add(
                        scores, q_strip, k.at[:, pl.ds(strip, STRIP)].transpose((1, 0))
                    )
                if halves is not None:
                    halves[wg] = scores
                v = ring.acquire(step, 1)
                if halves is not None:
                    scores += plgpu.load(halves.at[1 - wg], layout=MMA.acc)

                scores = queries.mask(scores * queries.scale, top, (first + step) * block)
                softmax, weights, decay = softmax.add(scores)
                weights = ampere.as_lhs(weights.astype(q.dtype))
                outs = [
                    MMA.add(ampere.scale_sums(out, decay), weights, v.at[:, pl.ds(strip, STRIP)])
                    for out, strip in zip(outs, strips, strict=True)
                ]
                return outs, softmax

            ring.start()
            state = lax.fori_loop(0, stop - first, add_block, state)
            ring.drain()
            return state

        empty = [MMA.zeros(ROWS, STRIP) for _ in strips], Softmax.empty(ROWS)
        outs, softmax = lax.fori_loop(members[0, tile], members[1, tile], add_sequence, empty)
        factors = 1 / softmax.divisor(None if sinks is None else sinks[head])
        for out, own in zip(outs, places, strict=True):
            common.store_small(out_ref.at[own], scale_rows(out, factors))

    flat = jnp.pad(q.reshape(tokens, -1), ((0, -tokens % tiling.size), (0, 0)))
    halves = plgpu.SMEM((2, ROWS, block), jnp.float32, transforms=common.swizzled(jnp.float32))
    room = ampere.SMEM_BYTES - tiling.by_channel * 2 * ROWS * block * 4
    out = common.kernel(
        prefill_attention,
        grid={"block": tiling.tiles * heads},
        out_type=jax.ShapeDtypeStruct(flat.shape, q.dtype),
        scratch_types=[buffers(block, dim, room), halves if tiling.by_channel else None],
        num_threads=2,
        thread_name="wg",
    )(flat, Rows.of(pool), layer[None], tiling.padded(spans), tiling.members(spans), sinks)
    return out[:tokens].reshape(q.shape)
