"""Speculative decoding: draft k tokens, verify them as k + 1 rows, and keep those that were right.

A draw depends on its seed and position alone. So the target draws each row's token just as it would
without drafts, and a draft is right if it is that token. The output is the same with any drafter,
and a draft is accepted with the probability that the target gives it, which is the most possible.

A rejected draft's keys and values lie past the sequence's length, where the next step writes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gemma4_yoco.models import forward
from gemma4_yoco.models.model import Model
from gemma4_yoco.sampling.sampler import Sampling, sample
from gemma4_yoco.speculative.ngram import look_up
from kv_layout import Cache
from pallas_kernels import Backend


class TokenState(NamedTuple):
    """Each slot's tokens so far. A sequence's newest token, at `lengths`, has no KV yet."""

    tokens: Int[Array, "seqs width"]
    lengths: Int[Array, " seqs"]
    hidden: Float[Array, "seqs hidden"] | None  # the output that chose it, for an assistant

    @property
    def newest(self) -> Int[Array, " seqs"]:
        return jnp.take_along_axis(self.tokens, self.lengths[:, None], axis=1)[:, 0]


class Verdict(NamedTuple):
    tokens: Int[Array, "seqs k+1"]  # the first `accepted + 1` are the sequence's next
    accepted: Int[Array, " seqs"]
    logits: Float[Array, "seqs k+1 vocab"]
    hidden: Float[Array, "seqs k+1 hidden"]  # the output that chose each token


def draft(
    model: Model,
    assistant: Model | None,
    cache: Cache,
    tables: dict[str, Int[Array, "seqs _width"]],
    state: TokenState,
    room: Int[Array, " seqs"],
    *,
    k: int,
    backend: Backend,
) -> Int[Array, "seqs k"]:
    """No assistant means n-grams."""
    if assistant is None:
        return jax.vmap(look_up, (0, 0, None))(state.tokens, state.lengths, k)
    drafter: Any = assistant.decoder
    inputs = state.newest, state.hidden, state.lengths, room > 0
    return drafter(model.decoder.vocabulary, cache, tables, *inputs, k, backend)[0]


def verify(
    model: Model,
    cache: Cache,
    tables: dict[str, Int[Array, "seqs _width"]],
    state: TokenState,
    room: Int[Array, " seqs"],
    drafts: Int[Array, "seqs k"],
    sampling: Sampling,
    *,
    backend: Backend,
    process: tuple[Bool[Array, ""], Callable[[Array], Array]] | None = None,
    lora_ids: Int[Array, " seqs"] | None = None,
) -> tuple[Verdict, Cache]:
    """Computes at most `room` tokens of each sequence. `process` is as for `sample`."""
    k = drafts.shape[1]
    counts = jnp.clip(room, 0, k + 1)
    queries = jnp.concatenate([state.newest[:, None], drafts], axis=1)

    batch = forward.packed(queries, counts, state.lengths + counts, tables, lora_ids)
    states, cache = forward.self_decoder(model, cache, batch, backend=backend)
    states = forward.cross_decoder(model, states, cache, batch, backend=backend)
    hidden = forward.last(states)[batch.query_starts[:-1, None] + jnp.arange(k + 1)]
    logits = model.decoder.vocabulary.logits(hidden.reshape(queries.size, -1), backend)

    positions = state.lengths[:, None] + 1 + jnp.arange(k + 1)
    by_row = jax.tree.map(lambda x: jnp.repeat(x, k + 1, axis=0), sampling)
    tokens = sample(logits, by_row, positions.ravel(), process).reshape(queries.shape)
    logits = logits.reshape(*queries.shape, -1)
    accepted = jnp.minimum(num_accepted(drafts, tokens), jnp.maximum(counts - 1, 0))
    return Verdict(tokens, accepted, logits, hidden), cache


def at_accepted(
    hidden: Float[Array, "seqs k+1 hidden"], accepted: Int[Array, " seqs"]
) -> Float[Array, "seqs hidden"]:
    return hidden[jnp.arange(len(accepted)), accepted]


def num_accepted(
    drafts: Int[Array, "seqs k"], tokens: Int[Array, "seqs k+1"]
) -> Int[Array, " seqs"]:
    """How many drafts, from the first, the target chose too."""
    return jnp.cumprod(drafts == tokens[:, :-1], axis=1).sum(axis=1)
