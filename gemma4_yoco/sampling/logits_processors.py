"""Changes to a sequence's logits before its token is drawn: penalties, biases and grammar masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

from gemma4_yoco.sampling.params import MAX_LOGIT_BIASES, SamplingParams

_BIASES = 2 * MAX_LOGIT_BIASES  # room for as many stop ids
_FOREVER = 2**31 - 1
_BANNED = -1e30  # finite, so that a grammar which allows only a stop id can still end


class LogitsProcessors(NamedTuple):
    """One sequence's settings or, with a first axis of sequences, a batch's."""

    presence: Float32[Array, "*seqs"]  # subtracted from each token generated so far
    frequency: Float32[Array, "*seqs"]  # the same, for each time that it was
    repetition: Float32[Array, "*seqs"]  # scales down each token seen, in the prompt too
    prompt_len: Int32[Array, "*seqs"]
    bias_ids: Int32[Array, "*seqs biases"]
    biases: Float32[Array, "*seqs biases"]
    biased_until: Int32[Array, "*seqs biases"]  # the length from which a bias no longer applies

    @classmethod
    def of(cls, params: SamplingParams, prompt_len: int, stop_ids: Sequence[int]) -> Self:
        """Host arrays for one sequence. `min_tokens` is a bias against its stop ids, for a time."""
        entries = [(token, bias, _FOREVER) for token, bias in (params.logit_bias or {}).items()]
        if params.min_tokens:
            until = min(prompt_len + params.min_tokens, _FOREVER)
            entries += [(token, _BANNED, until) for token in set(stop_ids)]
        ids, biases, ends = np.pad(
            np.reshape(entries, (-1, 3)), ((0, _BIASES - len(entries)), (0, 0))
        ).T
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        arrays: Any = (*map(np.float32, penalties), np.int32(prompt_len))
        return cls._make((*arrays, np.int32(ids), np.float32(biases), np.int32(ends)))


@jax.vmap
def process_logits(
    logits: Float32[Array, " vocab"],
    row: LogitsProcessors,
    tokens: Int32[Array, " width"],
    length: Int32[Array, ""],
) -> Float32[Array, " vocab"]:
    """Applies the biases and then the penalties, given the sequence's first `length` tokens."""
    biases = jnp.where(length < row.biased_until, row.biases, 0)
    logits = logits.at[row.bias_ids].add(biases, mode="drop")

    vocab, place = len(logits), jnp.arange(len(tokens))
    is_generated = (place >= row.prompt_len).astype(jnp.int32)
    ids = jnp.where(place < length, tokens, vocab)
    counts = jnp.zeros((2, vocab), jnp.float32).at[is_generated, ids].add(1, mode="drop")
    prompted, generated = counts
    damped = jnp.where(logits > 0, logits / row.repetition, logits * row.repetition)
    logits = jnp.where(prompted + generated > 0, damped, logits)
    return logits - row.frequency * generated - row.presence * (generated > 0)


def apply_bitmask(
    logits: Float32[Array, "seqs vocab"], allowed: UInt32[Array, "seqs words"]
) -> Float32[Array, "seqs vocab"]:
    """`allowed` has a bit for each token, the lowest first."""
    bits = allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)
