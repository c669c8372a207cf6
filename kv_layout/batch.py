"""A ragged batch, and the rows of it whose outputs are wanted."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

NO_PAGE = -1


def starts_of(counts: Int[Array, " seqs"]) -> Int[Array, " seqs+1"]:
    """Where each run starts when runs of these lengths are packed end to end, then their end."""
    return jnp.cumulative_sum(counts, include_initial=True, dtype=jnp.int32)


def locate(starts: Int[Array, " seqs+1"], size: int) -> tuple[Array, Array, Array]:
    """For each of `size` packed places: its run, its offset there, and whether it is in any."""
    place = jnp.arange(size, dtype=jnp.int32)
    run = jnp.sum(place[:, None] >= starts[None, 1:-1], axis=1, dtype=jnp.int32)
    return run, place - starts[run], place < starts[-1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """The last `counts[i]` tokens of sequence `sequences[i]`, padded to `size` rows."""

    sequences: Int[Array, " wanted"]
    counts: Int[Array, " wanted"]
    size: int = field(metadata={"static": True})
    max_count: int = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, packed end to end. Prefill and decode are both this.

    Sequence `i` owns `tokens[query_starts[i]:query_starts[i + 1]]`, the last of its
    `context_lens[i]` tokens. It may own none. Tokens from `query_starts[-1]` on are padding: they
    write nothing and attend to nothing.

    A sequence's page `j` is in column `j % width` of its row of a page table. So a sliding group's
    table is a ring, only as wide as a window and a chunk. Columns that no query reads may hold
    anything.

    `max_query_len` is a promise that no sequence owns more tokens. It selects the kernel.
    `decoding` is a promise that the first `decoding` sequences own one token at most. They go
    to the decode kernels, while the prompts beside them go to the prefill kernels.

    `lora_ids` holds each sequence's adapter, or -1, if the model has any. Kernels don't read it.

    `horizons` holds the last position of its sequence that each token may see: its own for text,
    and its image's last within an image. It never decreases within a sequence, and is below the
    context length. It applies only to pools with a window, which still counts back from the
    token's own position. None means causal.

    `embeddings` is the decoder's input, if it is not simply that of the tokens' ids. Kernels don't
    read it either.
    """

    tokens: Int[Array, " tokens"]
    query_starts: Int[Array, " seqs+1"]
    context_lens: Int[Array, " seqs"]
    page_tables: dict[str, Int[Array, "seqs _width"]]
    max_query_len: int = field(metadata={"static": True})
    decoding: int = field(default=0, metadata={"static": True})
    lora_ids: Int[Array, " seqs"] | None = None
    horizons: Int[Array, " tokens"] | None = None
    embeddings: Float[Array, "tokens hidden"] | None = None

    @property
    def num_tokens(self) -> int:
        return self.tokens.shape[0]

    @property
    def num_seqs(self) -> int:
        return self.context_lens.shape[0]

    @property
    def query_lens(self) -> Int[Array, " seqs"]:
        return self.query_starts[1:] - self.query_starts[:-1]

    @property
    def past_lens(self) -> Int[Array, " seqs"]:
        """How many tokens each sequence had before this batch."""
        return self.context_lens - self.query_lens

    def places(self) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"], Bool[Array, " tokens"]]:
        """Each token's sequence and position in it, and whether it is real (not padding)."""
        sequence, offset, real = locate(self.query_starts, self.num_tokens)
        return sequence, jnp.where(real, self.past_lens[sequence] + offset, 0), real

    def split(self) -> tuple["Batch | None", "Batch"]:
        """The sequences that are decoding, if any, and the others, of which there is one at least.

        Every token keeps its index. So the first batch is only as long as it has sequences, and the
        second one's `query_starts` may not begin at 0.
        """
        if not (count := min(self.decoding, self.num_seqs - 1)):
            return None, self

        prompts = self._part(self.tokens, count, self.num_seqs, self.max_query_len)
        return self.first(count), replace(
            prompts, horizons=self.horizons, embeddings=self.embeddings
        )

    def first(self, count: int) -> "Batch":
        """The batch of the first `count` sequences. Each must own one token at most."""
        embeddings = None if self.embeddings is None else self.embeddings[:count]
        return replace(self._part(self.tokens[:count], 0, count, 1), embeddings=embeddings)

    def _part(self, tokens: Array, first: int, stop: int, max_query_len: int) -> "Batch":
        tables = {name: table[first:stop] for name, table in self.page_tables.items()}
        starts, lens = self.query_starts[first : stop + 1], self.context_lens[first:stop]
        lora_ids = None if self.lora_ids is None else self.lora_ids[first:stop]
        return Batch(tokens, starts, lens, tables, max_query_len, lora_ids=lora_ids)

    def overlay(self, ours: Array, others: Array) -> Array:
        """Undoes `split`: puts this first batch's results over the second one's."""
        rows = jnp.arange(len(ours))
        rows += jnp.where(rows < self.query_starts[-1], 0, len(others))
        return others.at[rows].set(ours, mode="drop", unique_indices=True)

    def gather(self, rows: Rows) -> tuple[Int[Array, " rows"], Self]:
        """The rows' indices among the tokens, and the batch that has those rows as its queries."""
        starts = starts_of(rows.counts)
        run, offset, real = locate(starts, rows.size)
        first = self.query_starts[rows.sequences + 1] - rows.counts
        index = jnp.where(real, first[run] + offset, 0)
        return index, type(self)(
            tokens=self.tokens[index],
            query_starts=starts,
            context_lens=self.context_lens[rows.sequences],
            page_tables={name: table[rows.sequences] for name, table in self.page_tables.items()},
            max_query_len=rows.max_count,
            lora_ids=None if self.lora_ids is None else self.lora_ids[rows.sequences],
            horizons=None if self.horizons is None or rows.max_count == 1 else self.horizons[index],
            embeddings=None if self.embeddings is None else self.embeddings[index],
        )
