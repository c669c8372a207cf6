"""Attention for many queries a sequence, in the tiles that `mosaic/tiles.py` describes.

Warpgroup 2 loads keys and values into the ring, and warpgroups 0 and 1 compute. At head size 512
they have the same queries, so the first alone weighs the keys, and relays that to the second.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kv_layout import Pool
from pallas_kernels.attention.mosaic.softmax import Softmax, scale_rows
from pallas_kernels.attention.mosaic.tiles import ROWS, Queries, Tiling
from pallas_kernels.attention.sm90.ring import BLOCK, Keys, Pieces, Ring
from pallas_kernels.attention.sm90.tuning import Buffers
from pallas_kernels.attention.spans import Spans
from pallas_kernels.mosaic import common, hopper
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, SWIZZLED, WGMMA, Ref, div, rem

type State = tuple[Float[Array, "rows width"], Softmax]
type Weighed = tuple[Softmax, Ref, Float[Array, " rows"]]  # as `Softmax.add` gives

_SCORES = (ROWS, BLOCK)


class Relay(NamedTuple):
    """Takes a block's weights, and its rows' decay, from warpgroup 0 to warpgroup 1.

    Steps use two buffers in turn. The first never waits for one: its keys are loaded only after
    the second has released the values of two steps before.
    """

    weights: Ref
    columns: Ref
    sent: Ref

    @classmethod
    def scratch(cls, dtype: DTypeLike) -> Self:
        weights = plgpu.SMEM((2, *_SCORES), dtype, transforms=SWIZZLED)
        return cls(weights, plgpu.SMEM((2, ROWS), jnp.float32), plgpu.Barrier(num_barriers=2))

    def send(self, step: Array, weights: Array | None, column: Float[Array, " rows"]) -> None:
        if weights is not None:
            self.weights[rem(step, 2)] = weights
        common.store_small(self.columns.at[rem(step, 2)], column)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.sent.at[rem(step, 2)])

    def receive(self, step: Array) -> tuple[Ref, Float[Array, " rows"]]:
        weights, column, sent = (ref.at[rem(step, 2)] for ref in self)
        plgpu.barrier_wait(sent)
        return weights, plgpu.load(column, layout=WGMMA.reduce(1), optimized=False)


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    spans: Spans,
    sinks: Float[Array, " heads"] | None,
    buffers: Buffers,
) -> Float[Array, "tokens heads dim"]:
    tiling = Tiling(*q.shape)
    (tokens, heads, dim), by_channel, width = tiling, tiling.by_channel, tiling.width
    relays = buffers.parts == 2  # FP8's stages leave no room for it, so there both weigh
    assert not relays or buffers.slots == 4, "each slot must have one reader"

    def unhoisted(index: Array | int, step: Array) -> Array | int:
        return hopper.unhoisted(index, step) if by_channel else index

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
        relay: Any,
        meeting: Ref,
    ) -> None:
        wg = lax.axis_index("wg")
        tile, head = tiling.locate(lax.axis_index("block"))
        kv_head = div(head, heads // pool.group.kv_heads)
        top, left = tiling.corner(tile, wg)

        def for_each_block[T](visit: Callable[..., T], initial: T) -> tuple[Array, T]:
            """Folds `visit` over the key blocks that the tile sees, and counts them."""

            def sequence(i: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
                queries = Queries.of(spans, i, pool.group.window)
                keys = Keys(pool, pieces, spans.table.at[i], layer_ref[0], kv_head, *queries.keys)
                return lax.fori_loop(
                    *queries.blocks_seen(tile * tiling.size, tiling.size, BLOCK),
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

        def meet() -> None:
            plgpu.barrier_arrive(meeting)
            plgpu.barrier_wait(meeting)

        def weigh(step: Array, queries: Queries, key: Array, softmax: Softmax) -> Weighed:
            def accumulate(acc: Ref) -> Array:
                for part in range(ring.parts):
                    k = ring.acquire(ring.item(step, 0, unhoisted(part, step)))
                    for channel in range(0, k.shape[1], width):
                        half = part + channel // width if by_channel else wg
                        own = q_smem.at[unhoisted(half, step)]
                        plgpu.wgmma(acc, own, k.at[:, pl.ds(channel, width)].transpose((1, 0)))
                for part in range(ring.parts):
                    plgpu.wgmma_wait(ring.parts - 1 - part)
                    ring.release(ring.item(step, 0, part))
                return acc[...]

            scores = pl.run_scoped(accumulate, plgpu.ACC(_SCORES, jnp.float32))
            softmax, weights, decay = softmax.add(queries.mask(scores * queries.scale, top, key))
            return softmax, weights.astype(q.dtype), decay

        def lead(step: Array, *rest: Any) -> Weighed:
            softmax, weights, decay = weigh(step, *rest)
            relay.send(step, weights, decay)
            return softmax, weights, decay

        def follow(step: Array, _: Queries, __: Array, softmax: Softmax) -> Weighed:
            weights, decay = relay.receive(step)
            return softmax, weights, decay

        def add_values(step: Array, keys: Keys, block: Array, weights: Ref, out: Array) -> Array:
            v = ring.acquire(item := ring.item(step, 1, unhoisted(wg if relays else 0, step)))

            @pl.when(keys.overhangs(block))
            def _() -> None:
                pl.when(relays or wg == 0)(lambda: keys.scrub(v, block))
                pl.when(not relays)(meet)

            out = hopper.matmul(weights, v if relays else v.at[:, pl.ds(left, width)], plus=out)
            ring.release(item)
            return out

        def compute(role: Callable[..., Weighed]) -> None:
            plgpu.set_max_registers(224, action="increase")
            place = (pl.ds(top, ROWS), pl.ds(head * dim + left, width))

            def add_block(
                step: Array, queries: Queries, keys: Keys, block: Array, state: State
            ) -> State:
                softmax, weights, decay = role(step, queries, block * BLOCK, state[1])
                return add_values(step, keys, block, weights, scale_rows(state[0], decay)), softmax

            plgpu.copy_gmem_to_smem(q_ref.at[place], q_smem.at[wg], q_landed)
            plgpu.barrier_wait(q_landed)
            zeros = plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), WGMMA)
            steps, (out, softmax) = for_each_block(add_block, (zeros, Softmax.empty(ROWS)))
            divisor = softmax.divisor(None if sinks is None else sinks[head])

            if by_channel:
                meet()  # the other may still be reading the relay, or this half of the queries
            if role is lead:
                relay.send(steps, None, divisor)
            if role is follow:
                _, divisor = relay.receive(steps)
            q_smem[wg] = scale_rows(out, 1 / divisor).astype(q.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(q_smem.at[wg], out_ref.at[place])
            plgpu.wait_smem_to_gmem(0)

        if relays:
            pl.when(wg == 0)(partial(compute, lead))
            pl.when(wg == 1)(partial(compute, follow))
        else:
            pl.when(wg < 2)(partial(compute, weigh))

    # Beyond the last token, TMA reads zeros and writes nothing. So a model's queries need no copy.
    padding = max(ROWS - tokens, -tokens % SWIZZLE_ROWS)
    flat = jnp.pad(q.reshape(tokens, -1), ((0, padding), (0, 0)))
    out = common.kernel(
        prefill_attention,
        grid={"block": tiling.tiles * heads},
        out_type=jax.ShapeDtypeStruct(flat.shape, q.dtype),
        scratch_types={
            "q_smem": plgpu.SMEM((2, ROWS, width), q.dtype, transforms=SWIZZLED),
            "q_landed": plgpu.Barrier(num_arrivals=2),
            "ring": buffers.ring(pool, readers=1 if relays else 2),
            "relay": Relay.scratch(q.dtype) if relays else None,
            "meeting": plgpu.Barrier(num_arrivals=2),
        },
        num_threads=3,
        thread_name="wg",
    )(flat, Pieces.of(pool), layer[None], tiling.padded(spans), tiling.members(spans), sinks)
    return out[:tokens].reshape(q.shape)
