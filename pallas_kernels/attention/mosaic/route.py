"""Sends each sequence of a batch to the kernel for few queries, or to the one for many."""

from collections.abc import Callable

from jaxtyping import Array, Float

from kv_layout import Batch, Pool
from pallas_kernels.attention.spans import looks_ahead

type Heads = Float[Array, "tokens heads dim"]
type Kernel = Callable[[Heads, Batch], Heads]


def route(q: Heads, pool: Pool, batch: Batch, few: Kernel, many: Kernel, max_rows: int) -> Heads:
    """`few` is causal, and takes up to `max_rows` (token, query head) pairs for each KV head."""
    group = q.shape[1] // pool.group.kv_heads
    if batch.max_query_len * group <= max_rows and not looks_ahead(batch, pool):
        return few(q, batch)
    decodes, prompts = batch.split() if group <= max_rows else (None, batch)
    out = many(q, prompts)
    return out if decodes is None else decodes.overlay(few(q[: decodes.num_tokens], decodes), out)
