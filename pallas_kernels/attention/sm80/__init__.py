"""Attention on `mma` and `cp.async`: one kernel for many queries a sequence, and one for few."""

import jax
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from pallas_kernels.attention.mosaic.route import route
from pallas_kernels.attention.sm80 import decode, prefill
from pallas_kernels.attention.spans import Spans


@jax.jit
def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: Batch,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    def few(q: Array, batch: Batch) -> Array:
        spans = Spans.of(batch, pool, scale)
        return decode.attend(q, pool, layer, spans, sinks, batch.max_query_len)

    def many(q: Array, batch: Batch) -> Array:
        return prefill.attend(q, pool, layer, Spans.of(batch, pool, scale), sinks)

    return route(q, pool, batch, few, many, decode.MAX_ROWS)
