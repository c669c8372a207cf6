"""What the device remembers of each running sequence, and the programs that use it.

A step's tokens go from here into the next step, so the host need not see them first.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gemma4_yoco.models import forward
from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from gemma4_yoco.models.model import Model
from gemma4_yoco.runtime.packed_inputs import PackedInputs
from gemma4_yoco.sampling.logits_processors import LogitsProcessors, process_logits
from gemma4_yoco.sampling.params import MAX_LOGPROBS
from gemma4_yoco.sampling.sampler import Sampling, greedy, sample, top_logprobs
from gemma4_yoco.speculative.verify import TokenState, speculate
from kv_layout import Batch, Cache, Rows
from pallas_kernels import Backend

type Logits = Float[Array, "rows vocab"]
type Ints = Int[Array, " rows"]


class Sampled(NamedTuple):
    """After a step with drafts, all but `accepted` have a second axis of k + 1."""

    tokens: Ints
    logprobs: Float[Array, " rows"]
    top: forward.Top | None = None
    accepted: Ints | None = None


class MultiStep(NamedTuple):
    """Decode steps that follow each other on the device, with no host between them."""

    steps: Int[Array, ""]
    sampling: Sampling


class LastRows(NamedTuple):
    """Each output's last row at the cut, padded to as many outputs as any step can have."""

    hidden: Hidden
    batch: Batch
    slots: Ints


def remember(
    token_state: TokenState, slot: Int[Array, ""], tokens: Int[Array, " width"]
) -> TokenState:
    return token_state._replace(tokens=token_state.tokens.at[slot].set(tokens))


def self_decoder(
    model: Model,
    cache: Cache,
    token_state: TokenState,
    inputs: PackedInputs[tuple[Batch, Ints, Rows, Ints]],
    *,
    backend: Backend,
    capture: tuple[int, ...],
) -> tuple[forward.States, Batch, LastRows, Cache]:
    """From the host's batch and its decoding slots, and the outputs' last rows and slots."""
    batch, decoding, rows, slots = inputs.unpack()
    batch = _filled(token_state, batch, decoding)
    states, cache = forward.self_decoder(model, cache, batch, backend=backend, capture=capture)
    gathered, last_rows = forward.gather(states, batch, rows)
    return states, batch, LastRows(forward.last(gathered), last_rows, slots), cache


def finished(
    model: Model,
    cache: Cache,
    token_state: TokenState,
    last_rows: LastRows,
    *,
    rows: int,
    backend: Backend,
) -> tuple[Hidden, Logits, Sampled, TokenState]:
    """The cross-decoder and the head, on the first so many rows."""
    batch, states = last_rows.batch.first(rows), {-1: last_rows.hidden[:rows]}
    hidden = forward.last(forward.cross_decoder(model, states, cache, batch, backend=backend))
    vocabulary = model.decoder.vocabulary
    return hidden, *_chosen(
        vocabulary, token_state, hidden, last_rows.slots[:rows], batch.context_lens
    )


def likeliest(
    vocabulary: Vocabulary,
    token_state: TokenState,
    hidden: Hidden,
    batch: Batch,
    last_rows: LastRows,
) -> tuple[Logits, Sampled, TokenState]:
    """The head alone, on the last row of each of the batch's sequences."""
    hidden, slots = hidden[batch.query_starts[1:] - 1], last_rows.slots[: batch.num_seqs]
    return _chosen(vocabulary, token_state, hidden, slots, batch.context_lens)


def decode_step(
    model: Model,
    cache: Cache,
    token_state: TokenState,
    inputs: PackedInputs[tuple[Batch, Ints, MultiStep | None]],
    *,
    longest: int,
    backend: Backend,
) -> tuple[Logits, Sampled, Sampled | None, TokenState, Cache]:
    """One greedy decode step, or a burst of up to `longest` steps that draw their own tokens.

    Returns the last step's logits and choice, then a burst's choices by step.
    """
    batch, slots, multi_step = inputs.unpack()

    def advance(token_state: TokenState, cache: Cache) -> tuple[Logits, Sampled, TokenState, Cache]:
        own = _filled(token_state, batch, slots)
        states, cache = forward.self_decoder(model, cache, own, backend=backend)
        hidden = forward.last(forward.cross_decoder(model, states, cache, own, backend=backend))
        vocabulary, sampling = model.decoder.vocabulary, multi_step and multi_step.sampling
        return *_chosen(vocabulary, token_state, hidden, slots, own.context_lens, sampling), cache

    if multi_step is None:
        logits, sampled, token_state, cache = advance(token_state, cache)
        return logits, sampled, None, token_state, cache
    logits = jnp.zeros((len(slots), model.config.vocab_size), jnp.float32)
    return _repeated(
        advance, multi_step.steps, logits, _blank(longest, len(slots)), token_state, cache
    )


def steered(
    token_state: TokenState, logits: Logits, processors: LogitsProcessors, slots: Ints
) -> Logits:
    return process_logits(logits, processors, token_state.tokens[slots], token_state.lengths[slots])


def sample_tokens(
    token_state: TokenState,
    logits: Logits,
    steered: Logits,
    draws: PackedInputs[tuple[Sampling, Ints]],
) -> tuple[Sampled, TokenState]:
    """Takes the place of the token that has just been recorded in these slots."""
    sampling, slots = draws.unpack()
    positions = token_state.lengths[slots]
    tokens = sample(steered, sampling, positions)
    token_state = token_state._replace(tokens=token_state.tokens.at[slots, positions].set(tokens))
    return Sampled(tokens, forward.logprobs_of(logits, tokens)), token_state


def alternatives(logits: Float[Array, "*rows vocab"]) -> forward.Top:
    *rows, vocab = logits.shape
    logprobs = jax.nn.log_softmax(logits).reshape(-1, vocab)
    values, ids = top_logprobs(logprobs, min(MAX_LOGPROBS, vocab))
    return values.reshape(*rows, -1), ids.reshape(*rows, -1)


def prompt_logprobs(vocabulary: Vocabulary, hidden: Hidden, targets: Ints) -> Sampled:
    """Given tokens, reported as if they had been chosen."""

    def of(rows: Hidden, tokens: Ints) -> Sampled:
        logits = vocabulary.logits(rows)
        return Sampled(tokens, forward.logprobs_of(logits, tokens), alternatives(logits))

    return forward.by_slices(of, hidden, targets)


def spec_decode_step(
    model: Model,
    assistant: Model | None,
    cache: Cache,
    token_state: TokenState,
    inputs: PackedInputs[tuple[Batch, Ints, MultiStep]],
    *,
    k: int,
    longest: int,
    backend: Backend,
) -> tuple[Float[Array, "rows k+1 vocab"], Sampled, Sampled, TokenState, Cache]:
    """As `decode_step`, with drafts. The batch's lengths say how far each sequence has pages."""
    batch, slots, (steps, sampling) = inputs.unpack()

    def advance(token_state: TokenState, cache: Cache) -> tuple[Array, Sampled, TokenState, Cache]:
        state: TokenState = jax.tree.map(lambda rows: rows[slots], token_state)
        lengths = jnp.clip(batch.context_lens - 1, 0, state.lengths)
        state, room = state._replace(lengths=lengths), batch.context_lens - lengths
        (tokens, accepted, logits, hidden), cache = speculate(
            model, assistant, cache, batch.page_tables, state, room, sampling, k=k, backend=backend
        )
        sampled = Sampled(tokens, forward.logprobs_of(logits, tokens), None, accepted)
        return (
            logits,
            sampled,
            _record(token_state, slots, lengths + 1, tokens, accepted, hidden),
            cache,
        )

    logits = jnp.zeros((len(slots), k + 1, model.config.vocab_size), jnp.float32)
    by_step = _blank(longest, len(slots), k + 1)
    by_step = by_step._replace(accepted=by_step.tokens[..., 0])
    return _repeated(advance, steps, logits, by_step, token_state, cache)


def _repeated(
    advance: Callable[[TokenState, Cache], tuple[Array, Sampled, TokenState, Cache]],
    steps: Int[Array, ""],
    logits: Array,
    by_step: Sampled,
    token_state: TokenState,
    cache: Cache,
) -> tuple[Array, Sampled, Sampled, TokenState, Cache]:
    """Fills the blank `logits` with the last step's, and `by_step` with each step's."""

    def add_step(i: Array, carry: tuple[Array, Sampled, TokenState, Cache]) -> Any:
        logits, sampled, *state = advance(*carry[2:])
        return logits, jax.tree.map(lambda all, new: all.at[i].set(new), carry[1], sampled), *state

    logits, by_step, token_state, cache = lax.fori_loop(
        0, steps, add_step, (logits, by_step, token_state, cache)
    )
    return logits, jax.tree.map(lambda x: x[steps - 1], by_step), by_step, token_state, cache


def _blank(*shape: int) -> Sampled:
    return Sampled(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))


def _filled(token_state: TokenState, batch: Batch, slots: Int[Array, " decoding"]) -> Batch:
    """Fills in the decoding sequences, for whose lengths the host gives an upper bound.

    One that drafts have already taken to its end is fed its last token once more.
    """
    count = len(slots)
    lengths = jnp.minimum(token_state.lengths[slots] + 1, batch.context_lens[:count])
    # Decoding sequences come first and without gaps, so a sequence's index is its token's too.
    tokens = jnp.where(lengths > 0, token_state.tokens[slots, lengths - 1], batch.tokens[:count])
    return replace(
        batch,
        tokens=batch.tokens.at[:count].set(tokens),
        context_lens=batch.context_lens.at[:count].set(lengths),
    )


def _chosen(
    vocabulary: Vocabulary,
    token_state: TokenState,
    hidden: Hidden,
    slots: Ints,
    positions: Ints,
    sampling: Sampling | None = None,
) -> tuple[Logits, Sampled, TokenState]:
    """Records each row's next token: the likeliest, without `sampling`."""
    logits = vocabulary.logits(hidden)
    tokens = greedy(logits) if sampling is None else sample(logits, sampling, positions)
    token_state = _record(token_state, slots, positions, tokens[:, None], 0, hidden)
    return logits, Sampled(tokens, forward.logprobs_of(logits, tokens)), token_state


def _record(
    token_state: TokenState,
    slots: Ints,
    positions: Ints,
    tokens: Int[Array, "rows n"],
    newest: Ints | int,
    hidden: Hidden,
) -> TokenState:
    places = positions[:, None] + jnp.arange(tokens.shape[1])
    return TokenState(
        token_state.tokens.at[slots[:, None], places].set(tokens, mode="drop"),
        token_state.lengths.at[slots].set(positions + newest),
        None if token_state.hidden is None else token_state.hidden.at[slots].set(hidden),
    )
