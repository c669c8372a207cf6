"""The programs that the engine's steps are made of.

Each running sequence has a slot of the `TokenState` on the device, and padding has the last one. A
step's tokens go from there into the next step, so the host need not see them first.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gemma4_yoco.engine.page_tables import PageTables
from gemma4_yoco.engine.programs import Values, program
from gemma4_yoco.models import forward
from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.towers.tower import Tower, TowerBatch
from gemma4_yoco.runtime.packed_inputs import PackedInputs
from gemma4_yoco.sampling.logits_processors import LogitsProcessors, apply_bitmask, process_logits
from gemma4_yoco.sampling.params import MAX_LOGPROBS
from gemma4_yoco.sampling.sampler import Sampling, greedy, sample, top_k
from gemma4_yoco.speculative.verify import TokenState, at_accepted, draft, num_accepted, verify
from kv_layout import Batch, Cache, Rows
from pallas_kernels import Backend

type Logits = Float[Array, "rows vocab"]
type Ints = Int[Array, " rows"]
type Masks = Int[Array, " _size"]  # which bitmask each row has, or -1, and then the bitmasks
type Tables = tuple[Ints, Int[Array, "entries 3"]]  # a step's `TableInputs`
type DecodeInputs = PackedInputs[tuple[Batch, Tables, Ints, RowSettings, Int[Array, ""]]]


class Sampled(NamedTuple):
    """Decode adds a first axis of steps. With drafts, a row has k + 1 of all but `accepted`."""

    tokens: Ints
    logprobs: Float[Array, " rows"]
    top: forward.Top | None = None
    accepted: Ints | None = None


class RowSettings(NamedTuple):
    """How each row's token is chosen. The flags are integers, as packed inputs must be."""

    sampling: Sampling
    has_processors: Ints
    has_grammar: Ints
    wants_top: Ints


class LastRows(NamedTuple):
    """Each output's last row after the self-decoder, padded to the most that any step can have."""

    hidden: Hidden
    batch: Batch
    slots: Ints


# Prompts


@program(donates=("token_state", "processors"))
def fill_slot(
    token_state: TokenState,
    processors: LogitsProcessors,
    slot_inputs: PackedInputs[tuple[Int[Array, ""], Int[Array, " width"], LogitsProcessors]],
) -> Values:
    """Stores a sequence's tokens and settings, for its logits processors and for n-gram drafts."""
    slot, tokens, own = slot_inputs.unpack()
    return {
        "token_state": token_state._replace(tokens=token_state.tokens.at[slot].set(tokens)),
        "processors": jax.tree.map(lambda rows, row: rows.at[slot].set(row), processors, own),
    }


@program(donates=("soft_tokens",))
def encode(
    tower: Tower,
    soft_tokens: Hidden,
    items: TowerBatch,
    sources: Int[Array, " tokens"],
    *,
    backend: Backend,
) -> Values:
    """Runs a tower. Each row of `soft_tokens` takes the output that `sources` names, unless -1."""
    outputs = lax.collapse(tower(items, backend=backend), 0, 2)
    return {"soft_tokens": jnp.where(sources[:, None] >= 0, outputs[sources], soft_tokens)}


@program(donates=("page_tables",))
def set_pages(page_tables: PageTables, new_pages: Int[Array, "entries 3"]) -> Values:
    return {"page_tables": page_tables.updated(new_pages)}


@program(donates=("cache", "page_tables"), chained=True)
def self_decoder(
    model: Model,
    cache: Cache,
    page_tables: PageTables,
    token_state: TokenState,
    step_inputs: PackedInputs[tuple[Batch, Tables, Ints, Rows, Ints]],
    soft_tokens: Hidden | None,
    *,
    pad_id: int,
    backend: Backend,
    capture: tuple[int, ...],
) -> Values:
    """The inputs are the batch and its decoding slots, then the outputs' last rows and slots."""
    batch, tables, decoding, rows, slots = step_inputs.unpack()
    batch, page_tables = _with_tables(batch, page_tables, *tables)
    batch = _with_newest_tokens(batch, token_state, decoding)
    if soft_tokens is not None:
        batch = forward.with_soft_tokens(model, batch, soft_tokens, pad_id)
    states, cache = forward.self_decoder(model, cache, batch, backend=backend, capture=capture)
    gathered, last_batch = forward.gather(states, batch, rows)
    # Only text's rows go this way, so that what follows is the same program with media or without.
    last_rows = LastRows(forward.last(gathered), replace(last_batch, embeddings=None), slots)
    results = {"states": states, "batch": batch, "last_rows": last_rows}
    return results | {"cache": cache, "page_tables": page_tables}


@program()
def gather(states: forward.States, batch: Batch, rows: Rows) -> Values:
    states, batch = forward.gather(states, batch, rows)
    return {"states": states, "batch": batch}


@program(chained=True)
def cross_decoder(
    model: Model,
    states: forward.States,
    cache: Cache,
    batch: Batch,
    *,
    backend: Backend,
    capture: tuple[int, ...],
) -> Values:
    run = partial(forward.cross_decoder, backend=backend, capture=capture)
    return {"states": run(model, states, cache, batch)}


@program(donates=("token_state",))
def head(
    vocabulary: Vocabulary,
    token_state: TokenState,
    states: forward.States,
    batch: Batch,
    last_rows: LastRows,
    *,
    backend: Backend,
) -> Values:
    """The likeliest token after the last row of each of the batch's sequences."""
    hidden = forward.last(states)[batch.query_starts[1:] - 1]
    return _greedy(
        vocabulary, token_state, hidden, last_rows.slots[: batch.num_seqs], batch, backend
    )


@program(donates=("token_state",), chained=True)
def cross_decoder_and_head(
    model: Model,
    cache: Cache,
    token_state: TokenState,
    last_rows: LastRows,
    *,
    num_rows: int,
    backend: Backend,
) -> Values:
    """`gather`, `cross_decoder` and `head` in one launch, where each output has one row."""
    batch, slots = last_rows.batch.first(num_rows), last_rows.slots[:num_rows]
    states = {-1: last_rows.hidden[:num_rows]}
    states = forward.cross_decoder(model, states, cache, batch, backend=backend)
    chosen = _greedy(
        model.decoder.vocabulary, token_state, forward.last(states), slots, batch, backend
    )
    return chosen | {"states": states}


@program()
def prompt_logprobs(vocabulary: Vocabulary, states: forward.States, targets: Ints) -> Values:
    """The prompts' own tokens, reported as if they had been sampled."""

    def of(rows: Hidden, tokens: Ints) -> Sampled:
        logits = vocabulary.logits(rows)
        return Sampled(tokens, forward.logprobs_of(logits, tokens), _top_logprobs(logits))

    return {"given": forward.by_slices(of, forward.last(states), targets)}


@program()
def score(vocabulary: Vocabulary, states: forward.States, targets: Ints) -> Values:
    return {"logprobs": forward.score(vocabulary, forward.last(states), targets)}


@program()
def predict(vocabulary: Vocabulary, states: forward.States, candidates: Ints | None) -> Values:
    return {"logprobs": forward.predict(vocabulary, forward.last(states), candidates)}


# Sampling, as launches of its own


@program()
def widen_masks(few_masks: Masks, *, masks_size: int) -> Values:
    """A bitmask is 32 KiB, so a few requests with grammars don't send one for every row."""
    return {"masks": jnp.pad(few_masks, (0, masks_size - len(few_masks)))}


@program(donates=("token_state",))
def sample_tokens(
    token_state: TokenState,
    processors: LogitsProcessors,
    logits: Logits,
    masks: Masks,
    sampler_inputs: PackedInputs[tuple[Ints, RowSettings]],
) -> Values:
    """Draws what the masks allow, and replaces the token that was just recorded in each slot."""
    slots, settings = sampler_inputs.unpack()
    positions, masked = token_state.lengths[slots], _masked(logits, masks)
    sampled = _sample(logits, masked, token_state, processors, slots, positions, settings)
    tokens = token_state.tokens.at[slots, positions].set(sampled.tokens)
    return {"sampled": sampled, "token_state": token_state._replace(tokens=tokens)}


@program(donates=("token_state",))
def verify_masked(
    token_state: TokenState,
    processors: LogitsProcessors,
    logits: Logits,
    masks: Masks,
    hidden: Float[Array, "seqs k+1 hidden"],
    verify_inputs: PackedInputs[tuple[Ints, RowSettings, Ints]],
) -> Values:
    """As `sample_tokens`, after a step with drafts. The inputs end with the most to accept."""
    slots, settings, most = verify_inputs.unpack()
    positions = token_state.lengths[slots, None] + jnp.arange(hidden.shape[1])
    by_row = jax.tree.map(lambda x: jnp.repeat(x, hidden.shape[1], axis=0), (slots, settings))
    masked = _masked(logits, masks)
    flat = _sample(logits, masked, token_state, processors, by_row[0], positions.ravel(), by_row[1])
    sampled: Sampled = jax.tree.map(lambda x: x.reshape(*positions.shape, *x.shape[1:]), flat)
    drafts = token_state.tokens[slots[:, None], positions[:, :-1]]
    accepted = jnp.minimum(num_accepted(drafts, sampled.tokens), most)
    chose = at_accepted(hidden, accepted)
    state = _record(token_state, slots, positions[:, 0], sampled.tokens, accepted, chose)
    return {"sampled": sampled._replace(accepted=accepted), "token_state": state}


# Decode


@program(donates=("cache", "page_tables", "token_state"), chained=True)
def decode_step(
    model: Model,
    cache: Cache,
    page_tables: PageTables,
    token_state: TokenState,
    processors: LogitsProcessors,
    decode_inputs: DecodeInputs,
    *,
    max_steps: int,
    backend: Backend,
) -> Values:
    """Up to `max_steps` decode steps, each with its sampling, and no host between them."""
    batch, tables, slots, settings, num_steps = decode_inputs.unpack()
    batch, page_tables = _with_tables(batch, page_tables, *tables)

    def advance(state: TokenState, cache: Cache) -> tuple[Values, Sampled, TokenState, Cache]:
        own = _with_newest_tokens(batch, state, slots)
        states, cache = forward.self_decoder(model, cache, own, backend=backend)
        hidden = forward.last(forward.cross_decoder(model, states, cache, own, backend=backend))
        logits, positions = model.decoder.vocabulary.logits(hidden, backend), own.context_lens
        sampled = _sample(logits, logits, state, processors, slots, positions, settings)
        state = _record(state, slots, positions, sampled.tokens[:, None], 0, hidden)
        return {"logits": logits}, sampled, state, cache

    rows = {"logits": jnp.zeros((len(slots), model.config.vocab_size), jnp.float32)}
    by_step = _blank(model, max_steps, len(slots))
    results = _multi_step(advance, num_steps, rows, by_step, token_state, cache)
    return results | {"page_tables": page_tables}


@program(donates=("page_tables", "token_state"), chained=True)
def draft_tokens(
    model: Model,
    assistant: Model | None,
    cache: Cache,
    page_tables: PageTables,
    token_state: TokenState,
    decode_inputs: DecodeInputs,
    *,
    num_drafts: int,
    backend: Backend,
) -> Values:
    """Drafts ahead of a step, so that the host can mask their rows while it runs.

    They wait in the slots, after the newest tokens.
    """
    batch, tables, slots, _, _ = decode_inputs.unpack()
    batch, page_tables = _with_tables(batch, page_tables, *tables)
    own, room = _with_room(batch, token_state, slots)
    given = model, assistant, cache, batch.page_tables, own, room
    drafts = draft(*given, k=num_drafts, backend=backend)
    places = own.lengths[:, None] + 1 + jnp.arange(num_drafts)
    tokens = token_state.tokens.at[slots[:, None], places].set(drafts, mode="drop")
    state = token_state._replace(tokens=tokens)
    return {"drafts": drafts, "token_state": state, "page_tables": page_tables}


@program(donates=("cache", "page_tables", "token_state"), chained=True)
def spec_decode_step(
    model: Model,
    assistant: Model | None,
    cache: Cache,
    page_tables: PageTables,
    token_state: TokenState,
    processors: LogitsProcessors,
    decode_inputs: DecodeInputs,
    *,
    num_drafts: int,
    max_steps: int,
    backend: Backend,
) -> Values:
    """As `decode_step`, with drafts. The batch's lengths say how far each sequence has pages.

    A sequence with a grammar takes those of `draft_tokens`, and leaves them for `verify_masked`.
    """
    batch, tables, slots, settings, num_steps = decode_inputs.unpack()
    batch, page_tables = _with_tables(batch, page_tables, *tables)
    seqs, width, has_grammar = len(slots), num_drafts + 1, settings.has_grammar[:, None]

    def advance(state: TokenState, cache: Cache) -> tuple[Values, Sampled, TokenState, Cache]:
        own, room = _with_room(batch, state, slots)
        places = own.lengths[:, None] + 1 + jnp.arange(width)
        waiting = state.tokens[slots[:, None], places]
        given = cache, batch.page_tables, own, room
        drafts = draft(model, assistant, *given, k=num_drafts, backend=backend)
        drafts = jnp.where(has_grammar, waiting[:, :-1], drafts)

        def process(logits: Logits) -> Logits:
            tokens = own.tokens.at[jnp.arange(seqs)[:, None], places[:, :-1]].set(drafts)
            repeat = partial(jnp.repeat, repeats=width, axis=0)
            by_row = jax.tree.map(repeat, _processors_of(processors, slots, settings))
            return process_logits(logits, by_row, repeat(tokens), places.ravel())

        (tokens, accepted, logits, hidden), cache = verify(
            *(model, *given, drafts, settings.sampling),
            backend=backend,
            process=(settings.has_processors.any(), process),
            lora_ids=batch.lora_ids,
        )
        accepted = jnp.where(settings.has_grammar, 0, accepted)
        sampled = _reported(logits, tokens, settings)._replace(accepted=accepted)
        tokens = jnp.where(has_grammar, waiting, tokens)
        state = _record(state, slots, places[:, 0], tokens, accepted, at_accepted(hidden, accepted))
        return {"logits": lax.collapse(logits, 0, 2), "hidden": hidden}, sampled, state, cache

    rows = {
        "logits": jnp.zeros((seqs * width, model.config.vocab_size), jnp.float32),
        "hidden": jnp.zeros((seqs, width, model.config.hidden_size), model.dtype),
    }
    by_step = _blank(model, max_steps, seqs, width)
    by_step = by_step._replace(accepted=by_step.tokens[..., 0])
    results = _multi_step(advance, num_steps, rows, by_step, token_state, cache)
    return results | {"page_tables": page_tables}


def _multi_step(
    advance: Callable[[TokenState, Cache], tuple[Values, Sampled, TokenState, Cache]],
    num_steps: Int[Array, ""],
    rows: Values,
    by_step: Sampled,
    token_state: TokenState,
    cache: Cache,
) -> Values:
    """Fills the blank `by_step`. The last step's `rows` come out too, for grammars to mask."""

    def add_step(i: Array, carry: tuple[Values, Sampled, TokenState, Cache]) -> Any:
        rows, sampled, *state = advance(*carry[2:])
        return rows, jax.tree.map(lambda all, new: all.at[i].set(new), carry[1], sampled), *state

    rows, *results = lax.fori_loop(0, num_steps, add_step, (rows, by_step, token_state, cache))
    return rows | dict(zip(("by_step", "token_state", "cache"), results, strict=True))


def _with_room(batch: Batch, state: TokenState, slots: Ints) -> tuple[TokenState, Ints]:
    """These slots' state, and how many more tokens their pages hold."""
    own: TokenState = jax.tree.map(lambda rows: rows[slots], state)
    lengths = jnp.clip(batch.context_lens - 1, 0, own.lengths)
    return own._replace(lengths=lengths), batch.context_lens - lengths


def _blank(model: Model, *shape: int) -> Sampled:
    top = _no_top((*shape, model.config.vocab_size))
    return Sampled(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), top)


def _with_tables(
    batch: Batch, page_tables: PageTables, slots: Ints, new_pages: Int[Array, "entries 3"]
) -> tuple[Batch, PageTables]:
    page_tables = page_tables.updated(new_pages)
    return page_tables.fill(batch, slots), page_tables


def _with_newest_tokens(batch: Batch, state: TokenState, slots: Int[Array, " decoding"]) -> Batch:
    """Fills in the decoding sequences' tokens and lengths, of which the host knows only a bound.

    One that drafts have already taken to its end is given its last token once more.
    """
    count = len(slots)
    lengths = jnp.minimum(state.lengths[slots] + 1, batch.context_lens[:count])
    # Decoding sequences come first and without gaps, so a sequence's index is its token's too.
    tokens = jnp.where(lengths > 0, state.tokens[slots, lengths - 1], batch.tokens[:count])
    if (horizons := batch.horizons) is not None:
        own = jnp.where(lengths > 0, lengths - 1, horizons[:count])
        batch = replace(batch, horizons=horizons.at[:count].set(own))
    return replace(
        batch,
        tokens=batch.tokens.at[:count].set(tokens),
        context_lens=batch.context_lens.at[:count].set(lengths),
    )


def _greedy(
    vocabulary: Vocabulary,
    state: TokenState,
    hidden: Hidden,
    slots: Ints,
    batch: Batch,
    backend: Backend,
) -> Values:
    logits = vocabulary.logits(hidden, backend)
    tokens = greedy(logits)
    return {
        "logits": logits,
        "sampled": Sampled(tokens, forward.logprobs_of(logits, tokens)),
        "token_state": _record(state, slots, batch.context_lens, tokens[:, None], 0, hidden),
    }


def _masked(logits: Logits, masks: Masks) -> Logits:
    index, allowed = jnp.split(masks, [len(logits)])
    allowed = allowed.view(jnp.uint32).reshape(len(logits), -1)[index]
    return jnp.where(index[:, None] < 0, logits, apply_bitmask(logits, allowed))


def _sample(
    logits: Logits,
    masked: Logits,
    state: TokenState,
    processors: LogitsProcessors,
    slots: Ints,
    positions: Ints,
    settings: RowSettings,
) -> Sampled:
    def process(logits: Logits) -> Logits:
        own = _processors_of(processors, slots, settings)
        return process_logits(logits, own, state.tokens[slots], positions)

    tokens = sample(masked, settings.sampling, positions, (settings.has_processors.any(), process))
    return _reported(logits, tokens, settings)


def _processors_of(
    processors: LogitsProcessors, slots: Ints, settings: RowSettings
) -> LogitsProcessors:
    """A sequence with none gets the padding slot's, which are neutral. Its own may be stale."""
    return jax.tree.map(
        lambda rows: rows[jnp.where(settings.has_processors, slots, -1)], processors
    )


def _reported(logits: Float[Array, "*rows vocab"], tokens: Array, settings: RowSettings) -> Sampled:
    top = lax.cond(settings.wants_top.any(), _top_logprobs, lambda x: _no_top(x.shape), logits)
    return Sampled(tokens, forward.logprobs_of(logits, tokens), top)


def _top_logprobs(logits: Float[Array, "*rows vocab"]) -> forward.Top:
    *rows, vocab = logits.shape
    values, ids = (x.reshape(*rows, -1) for x in top_k(logits.reshape(-1, vocab), MAX_LOGPROBS))
    return values - jax.nn.logsumexp(logits, axis=-1, keepdims=True), ids


def _no_top(logits_shape: tuple[int, ...]) -> forward.Top:
    shape = *logits_shape[:-1], min(MAX_LOGPROBS, logits_shape[-1])
    return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)


def _record(
    state: TokenState,
    slots: Ints,
    positions: Ints,
    tokens: Int[Array, "rows n"],
    newest: Ints | int,
    hidden: Hidden,
) -> TokenState:
    """Writes tokens from `positions` on, of which those up to index `newest` count."""
    places = positions[:, None] + jnp.arange(tokens.shape[1])
    return TokenState(
        state.tokens.at[slots[:, None], places].set(tokens, mode="drop"),
        state.lengths.at[slots].set(positions + newest),
        None if state.hidden is None else state.hidden.at[slots].set(hidden),
    )
