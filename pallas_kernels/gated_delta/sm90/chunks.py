"""A ragged batch in chunks of 64 tokens. Zeros pad each sequence to whole chunks."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kv_layout import Batch
from kv_layout.batch import locate, starts_of
from pallas_kernels.gated_delta.xla import most_chunks

CHUNK = 64  # the rows of one wgmma


class Chunks(NamedTuple):
    """Each sequence's chunks in turn, then empty ones up to the most that the batch could have.

    The kernels skip an empty chunk, so its part of their results may hold anything.
    """

    firsts: Int[Array, " seqs+1"]  # sequence `i` has the chunks `firsts[i]:firsts[i + 1]`
    owners: Int[Array, " chunks"]
    starts: Int[Array, " chunks"]  # on the packed token axis
    sizes: Int[Array, " chunks"]

    @classmethod
    def of(cls, batch: Batch) -> Self:
        lens, most = batch.query_lens, most_chunks(batch, CHUNK)
        firsts = starts_of(-(-lens // CHUNK))
        owners, index, _ = locate(firsts, most)
        sizes = jnp.clip(lens[owners] - index * CHUNK, 0, CHUNK)
        return cls(firsts, owners, batch.query_starts[owners] + index * CHUNK, sizes)

    def split(self, x: Float[Array, "tokens heads"]) -> Float[Array, "chunks heads size"]:
        row = jnp.arange(CHUNK)
        real = row < self.sizes[:, None]
        return jnp.where(real[..., None], x[self.starts[:, None] + row], 0).mT

    def join(
        self, x: Float[Array, "chunks size width"], batch: Batch
    ) -> Float[Array, "tokens width"]:
        """Returns the chunks' rows to the packed token axis, with zeros for padding."""
        sequence, offset, real = locate(batch.query_starts, batch.num_tokens)
        rows = lax.collapse(x, 0, 2)[self.firsts[sequence] * CHUNK + offset]
        return jnp.where(real[:, None], rows, 0)
