"""What each sequence of a batch reads from a pool. Every layer of a group shares this work."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from kv_layout.batch import locate, starts_of
from pallas_kernels.quantized import E4M3, FP8, dequantize


def oldest_key(position: Int[Array, "*shape"], window: int | None) -> Int[Array, "*shape"]:
    """The first position that a query at `position` sees."""
    return position * 0 if window is None else jnp.maximum(position - (window - 1), 0)


def looks_ahead(batch: Batch, pool: Pool) -> bool:
    """Whether a query may see keys after its own."""
    return batch.horizons is not None and pool.group.window is not None and batch.max_query_len > 1


def sink_weight(sink: Array, row_max: Array) -> Array:
    """A sink's share of `row_sum`, where `row_max` is in units of log 2."""
    return jnp.exp2(sink * math.log2(math.e) - row_max)


def read_kv(
    pool: Pool, slabs: Int[Array, " keys"], offsets: Int[Array, " keys"], dtype: DTypeLike
) -> list[Float[Array, "kv_heads keys dim"]]:
    """Keys and values, gathered in the order that a matmul reads, so that none is transposed."""
    heads = pool.group.kv_heads

    def read(kind: int) -> Array:
        rows = ((slabs * 2 + kind) * heads + jnp.arange(heads)[:, None]) * pool.page_size + offsets
        own = pool.data.reshape(-1, pool.group.head_dim)[rows]
        if pool.scales is not None:
            own = dequantize(FP8(own.view(E4M3), pool.scales.reshape(-1)[rows]), dtype)
        return own.astype(dtype)

    return [read(0), read(1)]


class Spans(NamedTuple):
    starts: Int[Array, " seqs+1"]  # of the queries, among the packed tokens
    ends: Int[Array, " seqs"]  # context lengths
    table: Int[Array, "seqs width"]  # every entry is inside the pool
    scales: Float[Array, " seqs"]  # of the scores; NaN if a needed page is outside the pool
    lookahead: Int[Array, " tokens"] | None  # how many keys after its own each query sees

    @classmethod
    def of(cls, batch: Batch, pool: Pool, scale: float) -> Self:
        table = batch.page_tables[pool.group.name]
        width = table.shape[1]
        first = oldest_key(batch.past_lens, pool.group.window) // pool.page_size
        count = -(-batch.context_lens // pool.page_size) - first
        needed = (jnp.arange(width) - first[:, None]) % width < count[:, None]
        inside = (table >= 0) & (table < pool.num_pages)
        sound = jnp.all(inside | ~needed, axis=1) & (count <= width)
        lookahead = None
        if looks_ahead(batch, pool):
            assert batch.horizons is not None
            _, position, real = batch.places()
            lookahead = jnp.where(real, batch.horizons - position, 0)
        return cls(
            batch.query_starts,
            batch.context_lens,
            jnp.where(inside, table, 0),
            jnp.where(sound, jnp.float32(scale), jnp.nan),
            lookahead,
        )

    def most_keys(self, pool: Pool, max_query_len: int) -> int:
        """The most that one sequence can read, by the shapes alone."""
        capacity, window = self.table.shape[1] * pool.page_size, pool.group.window
        return capacity if window is None else min(capacity, window + max_query_len - 1)

    def by_token(self, tokens: int) -> "Spans":
        """A decode step's spans with one sequence for each token. Padding gets empty ones."""
        sequence, _, real = locate(self.starts, tokens)
        own = (x[sequence] for x in (self.ends, self.table, self.scales))
        return Spans(starts_of(real), *own, None)  # type: ignore[call-arg]
