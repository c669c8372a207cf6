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
from gemma4_yoco.runtime.packed_inputs import Parcel
from gemma4_yoco.sampling.logits_processors import Steering, steer
from gemma4_yoco.sampling.params import MAX_LOGPROBS
from gemma4_yoco.sampling.sampler import Sampling, greedy, sample, top_logprobs
from gemma4_yoco.speculative.verify import Past, speculate
from kv_layout import Batch, Cache, Rows
from pallas_kernels import Backend

type History = Past  # a row for each slot, and a last one for padding
type Logits = Float[Array, "rows vocab"]
type Ints = Int[Array, " rows"]


class Choice(NamedTuple):
    """After a step with drafts, all but `accepted` have a second axis of k + 1."""

    tokens: Ints
    logprobs: Float[Array, " rows"]
    top: forward.Top | None = None
    accepted: Ints | None = None


class Burst(NamedTuple):
    """Decode steps that follow each other on the device, with no host between them."""

    steps: Int[Array, ""]
    sampling: Sampling


class Lasts(NamedTuple):
    """Each output's last row at the cut, padded to as many outputs as any step can have."""

    hidden: Hidden
    batch: Batch
    slots: Ints


def remember(history: History, slot: Int[Array, ""], tokens: Int[Array, " width"]) -> History:
    return history._replace(tokens=history.tokens.at[slot].set(tokens))


def self_decoder(
    model: Model,
    cache: Cache,
    history: History,
    inputs: Parcel[tuple[Batch, Ints, Rows, Ints]],
    *,
    backend: Backend,
    capture: tuple[int, ...],
) -> tuple[forward.States, Batch, Lasts, Cache]:
    """From the host's batch and its decoding slots, and the outputs' last rows and slots."""
    batch, decoding, rows, slots = inputs.open()
    batch = _filled(history, batch, decoding)
    states, cache = forward.self_decoder(model, cache, batch, backend=backend, capture=capture)
    gathered, lasts = forward.gather(states, batch, rows)
    return states, batch, Lasts(forward.last(gathered), lasts, slots), cache


def finished(
    model: Model, cache: Cache, history: History, lasts: Lasts, *, rows: int, backend: Backend
) -> tuple[Hidden, Logits, Choice, History]:
    """The cross-decoder and the head, on the first so many rows."""
    batch, states = lasts.batch.first(rows), {-1: lasts.hidden[:rows]}
    hidden = forward.last(forward.cross_decoder(model, states, cache, batch, backend=backend))
    vocabulary = model.decoder.vocabulary
    return hidden, *_chosen(vocabulary, history, hidden, lasts.slots[:rows], batch.context_lens)


def likeliest(
    vocabulary: Vocabulary, history: History, hidden: Hidden, batch: Batch, lasts: Lasts
) -> tuple[Logits, Choice, History]:
    """The head alone, on the last row of each of the batch's sequences."""
    hidden, slots = hidden[batch.query_starts[1:] - 1], lasts.slots[: batch.num_seqs]
    return _chosen(vocabulary, history, hidden, slots, batch.context_lens)


def decoded(
    model: Model,
    cache: Cache,
    history: History,
    inputs: Parcel[tuple[Batch, Ints, Burst | None]],
    *,
    longest: int,
    backend: Backend,
) -> tuple[Logits, Choice, Choice | None, History, Cache]:
    """One greedy decode step, or a burst of up to `longest` steps that draw their own tokens.

    Returns the last step's logits and choice, then a burst's choices by step.
    """
    batch, slots, burst = inputs.open()

    def advance(history: History, cache: Cache) -> tuple[Logits, Choice, History, Cache]:
        own = _filled(history, batch, slots)
        states, cache = forward.self_decoder(model, cache, own, backend=backend)
        hidden = forward.last(forward.cross_decoder(model, states, cache, own, backend=backend))
        vocabulary, sampling = model.decoder.vocabulary, burst and burst.sampling
        return *_chosen(vocabulary, history, hidden, slots, own.context_lens, sampling), cache

    if burst is None:
        logits, choice, history, cache = advance(history, cache)
        return logits, choice, None, history, cache
    logits = jnp.zeros((len(slots), model.config.vocab_size), jnp.float32)
    return _repeated(advance, burst.steps, logits, _blank(longest, len(slots)), history, cache)


def steered(history: History, logits: Logits, steering: Steering, slots: Ints) -> Logits:
    return steer(logits, steering, history.tokens[slots], history.lengths[slots])


def redrawn(
    history: History, logits: Logits, steered: Logits, draws: Parcel[tuple[Sampling, Ints]]
) -> tuple[Choice, History]:
    """Takes the place of the token that has just been recorded in these slots."""
    sampling, slots = draws.open()
    positions = history.lengths[slots]
    tokens = sample(steered, sampling, positions)
    history = history._replace(tokens=history.tokens.at[slots, positions].set(tokens))
    return Choice(tokens, forward.logprobs_of(logits, tokens)), history


def alternatives(logits: Float[Array, "*rows vocab"]) -> forward.Top:
    *rows, vocab = logits.shape
    logprobs = jax.nn.log_softmax(logits).reshape(-1, vocab)
    values, ids = top_logprobs(logprobs, min(MAX_LOGPROBS, vocab))
    return values.reshape(*rows, -1), ids.reshape(*rows, -1)


def described(vocabulary: Vocabulary, hidden: Hidden, targets: Ints) -> Choice:
    """Given tokens, reported as if they had been chosen."""

    def of(rows: Hidden, tokens: Ints) -> Choice:
        logits = vocabulary.logits(rows)
        return Choice(tokens, forward.logprobs_of(logits, tokens), alternatives(logits))

    return forward.by_slices(of, hidden, targets)


def speculated(
    model: Model,
    assistant: Model | None,
    cache: Cache,
    history: History,
    inputs: Parcel[tuple[Batch, Ints, Burst]],
    *,
    k: int,
    longest: int,
    backend: Backend,
) -> tuple[Float[Array, "rows k+1 vocab"], Choice, Choice, History, Cache]:
    """As `decoded`, with drafts. The batch's lengths say how far each sequence has pages."""
    batch, slots, (steps, sampling) = inputs.open()

    def advance(history: History, cache: Cache) -> tuple[Array, Choice, History, Cache]:
        past: Past = jax.tree.map(lambda rows: rows[slots], history)
        lengths = jnp.clip(batch.context_lens - 1, 0, past.lengths)
        past, room = past._replace(lengths=lengths), batch.context_lens - lengths
        (tokens, accepted, logits, hidden), cache = speculate(
            model, assistant, cache, batch.page_tables, past, room, sampling, k=k, backend=backend
        )
        choice = Choice(tokens, forward.logprobs_of(logits, tokens), None, accepted)
        return logits, choice, _record(history, slots, lengths + 1, tokens, accepted, hidden), cache

    logits = jnp.zeros((len(slots), k + 1, model.config.vocab_size), jnp.float32)
    choices = _blank(longest, len(slots), k + 1)
    choices = choices._replace(accepted=choices.tokens[..., 0])
    return _repeated(advance, steps, logits, choices, history, cache)


def _repeated(
    advance: Callable[[History, Cache], tuple[Array, Choice, History, Cache]],
    steps: Int[Array, ""],
    logits: Array,
    choices: Choice,
    history: History,
    cache: Cache,
) -> tuple[Array, Choice, Choice, History, Cache]:
    """Fills the blank `logits` with the last step's, and `choices` with each step's."""

    def add_step(i: Array, carry: tuple[Array, Choice, History, Cache]) -> Any:
        logits, choice, *state = advance(*carry[2:])
        return logits, jax.tree.map(lambda all, new: all.at[i].set(new), carry[1], choice), *state

    logits, choices, history, cache = lax.fori_loop(
        0, steps, add_step, (logits, choices, history, cache)
    )
    return logits, jax.tree.map(lambda x: x[steps - 1], choices), choices, history, cache


def _blank(*shape: int) -> Choice:
    return Choice(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))


def _filled(history: History, batch: Batch, slots: Int[Array, " decoding"]) -> Batch:
    """Fills in the decoding sequences, for whose lengths the host gives an upper bound.

    One that drafts have already taken to its end is fed its last token once more.
    """
    count = len(slots)
    lengths = jnp.minimum(history.lengths[slots] + 1, batch.context_lens[:count])
    # Decoding sequences come first and without gaps, so a sequence's index is its token's too.
    tokens = jnp.where(lengths > 0, history.tokens[slots, lengths - 1], batch.tokens[:count])
    return replace(
        batch,
        tokens=batch.tokens.at[:count].set(tokens),
        context_lens=batch.context_lens.at[:count].set(lengths),
    )


def _chosen(
    vocabulary: Vocabulary,
    history: History,
    hidden: Hidden,
    slots: Ints,
    positions: Ints,
    sampling: Sampling | None = None,
) -> tuple[Logits, Choice, History]:
    """Records each row's next token: the likeliest, without `sampling`."""
    logits = vocabulary.logits(hidden)
    tokens = greedy(logits) if sampling is None else sample(logits, sampling, positions)
    history = _record(history, slots, positions, tokens[:, None], 0, hidden)
    return logits, Choice(tokens, forward.logprobs_of(logits, tokens)), history


def _record(
    history: History,
    slots: Ints,
    positions: Ints,
    tokens: Int[Array, "rows n"],
    newest: Ints | int,
    hidden: Hidden,
) -> History:
    places = positions[:, None] + jnp.arange(tokens.shape[1])
    return Past(
        history.tokens.at[slots[:, None], places].set(tokens, mode="drop"),
        history.lengths.at[slots].set(positions + newest),
        None if history.hidden is None else history.hidden.at[slots].set(hidden),
    )
