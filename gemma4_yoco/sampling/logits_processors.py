"""What a sequence's own past does to its next logits: penalties, and a grammar's mask."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, UInt32


class LogitsProcessors(NamedTuple):
    """A row for each sequence."""

    presence: Float32[Array, " seqs"]  # subtracted from each token generated so far
    frequency: Float32[Array, " seqs"]  # the same, for each time that it was
    repetition: Float32[Array, " seqs"]  # scales down each token seen, in the prompt too
    prompt_len: Int32[Array, " seqs"]
    allowed: UInt32[Array, "seqs words"]  # a bit for each token, the lowest first


def process_logits(
    logits: Float32[Array, "seqs vocab"],
    processors: LogitsProcessors,
    tokens: Int32[Array, "seqs width"],
    lengths: Int32[Array, " seqs"],
) -> Float32[Array, "seqs vocab"]:
    return jax.vmap(_process_row)(logits, processors, tokens, lengths)


def _process_row(
    logits: Float32[Array, " vocab"],
    row: LogitsProcessors,
    tokens: Int32[Array, " width"],
    length: Int32[Array, ""],
) -> Float32[Array, " vocab"]:
    vocab, place = len(logits), jnp.arange(len(tokens))
    own = (place >= row.prompt_len).astype(jnp.int32)
    ids = jnp.where(place < length, tokens, vocab)
    prompted, generated = jnp.zeros((2, vocab), jnp.float32).at[own, ids].add(1, mode="drop")
    damped = jnp.where(logits > 0, logits / row.repetition, logits * row.repetition)
    logits = jnp.where(prompted + generated > 0, damped, logits)
    logits -= row.frequency * generated + row.presence * (generated > 0)
    bits = row.allowed[:, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(-1)[:vocab], logits, -jnp.inf)
