"""Attention on Hopper: one kernel for many queries a sequence, and one for few."""

import jax
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from pallas_kernels.attention.mosaic.route import route
from pallas_kernels.attention.sm90 import decode, prefill, tuning
from pallas_kernels.attention.spans import Spans
from pallas_kernels.backend import BackendError, fp8_obstacle


@jax.jit
def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: Batch,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    if pool.scales is not None and (obstacle := fp8_obstacle(pool.page_size)):
        raise BackendError(obstacle)
    group = q.shape[1] // pool.group.kv_heads

    def few(q: Array, batch: Batch) -> Array:
        spans, longest = Spans.of(batch, pool, scale), batch.max_query_len
        plan = tuning.for_decode(pool, spans, longest, longest * group)
        return decode.attend(q, pool, layer, spans, sinks, longest, plan)

    def many(q: Array, batch: Batch) -> Array:
        spans = Spans.of(batch, pool, scale)
        return prefill.attend(q, pool, layer, spans, sinks, tuning.for_prefill(pool))

    return route(q, pool, batch, few, many, tuning.MAX_DECODE_ROWS)
