"""A cache that needs no allocator, and the programs that append to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gemma4_yoco.models import forward
from gemma4_yoco.models.assistant import LOOK_BACK
from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.models.model import Model
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.compilation import jit
from kv_layout import Batch, Cache, Geometry, ring_tables
from kv_layout.batch import locate
from pallas_kernels import Backend

type Logits = Float[Array, "seqs vocab"]


@dataclass(frozen=True)
class CacheShape:
    geometry: Geometry
    backend: Backend
    seqs: int
    max_len: int
    chunk: int  # each sequence's tokens in one step of prefill
    draft_tokens: int = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceCache:
    """A cache with fixed pages for a fixed batch of sequences, and each one's length."""

    kv: Cache
    lengths: Int[Array, " seqs"]
    shape: CacheShape = field(metadata={"static": True})


class Embedded(NamedTuple):
    """Prompts that are given as embeddings."""

    values: Float[Array, "seqs width hidden"]
    tokens: Int[Array, "seqs width"]  # with which per-layer inputs are looked up
    horizons: Int[Array, "seqs width"] | None  # as in `Batch`


def per_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traces a program for one device's arrays. Its first argument is the model."""

    @wraps(function)
    def mapped(model: Model, *args: Any, **static: Any) -> Any:
        if model.mesh is None:
            return sharding.on_callers_mesh(function)(model, *args, **static)
        return sharding.per_device(model.mesh, function)(model, *args, **static)

    return mapped


def tables(shape: CacheShape) -> dict[str, Int[Array, "seqs _width"]]:
    drafting = shape.draft_tokens and shape.draft_tokens + 1 + LOOK_BACK
    return ring_tables(shape.geometry, shape.seqs, shape.max_len, max(shape.chunk, drafting))


def empty(shape: CacheShape) -> SequenceCache:
    pages = {name: table.size for name, table in tables(shape).items()}
    lengths = jnp.zeros(shape.seqs, jnp.int32)
    return SequenceCache(Cache.zeros(shape.geometry, pages), lengths, shape)


def _logits(
    model: Model, cache: SequenceCache, hidden: Array, live: Bool[Array, " seqs"]
) -> Logits:
    """NaN for a sequence that had no token, or has outgrown the cache."""
    valid = live & (cache.lengths <= cache.shape.max_len)
    logits = model.decoder.vocabulary.logits(hidden, cache.shape.backend)
    return jnp.where(valid[:, None], logits, jnp.nan)


def _append(
    model: Model,
    cache: SequenceCache,
    tokens: Int[Array, "seqs n"],
    counts: Int[Array, " seqs"],
    embedded: Embedded | None = None,
) -> tuple[forward.States, Batch, SequenceCache]:
    """Packs the first `counts` tokens of each row, and runs the self-decoder on them."""
    lengths = cache.lengths + counts
    batch = forward.packed(tokens, counts, lengths, tables(cache.shape))
    if embedded is not None:
        sequence, offset, _ = locate(batch.query_starts, tokens.size)
        values, _, horizons = jax.tree.map(lambda x: x[sequence, offset], embedded)
        batch = replace(batch, embeddings=values, horizons=horizons)
    states, kv = forward.self_decoder(model, cache.kv, batch, backend=cache.shape.backend)
    return states, batch, replace(cache, kv=kv, lengths=lengths)


@partial(jit, static_argnames="fast", donate_argnames="cache")
@per_device
def prefill(
    model: Model,
    cache: SequenceCache,
    tokens: Int[Array, "seqs width"],
    lengths: Int[Array, " seqs"],
    embedded: Embedded | None = None,
    *,
    fast: bool,
) -> tuple[Logits, Hidden, SequenceCache]:
    shape, (seqs, width) = cache.shape, tokens.shape
    chunk = min(shape.chunk, width)
    tokens, embedded = jax.tree.map(
        lambda x: jnp.pad(x, [(0, 0), (0, -width % chunk), (0, 0)][: x.ndim]),
        (tokens if embedded is None else embedded.tokens, embedded),
    )
    cross_decoder = partial(forward.cross_decoder, model, backend=shape.backend)

    def add_chunk(i: Array, carry: tuple[Array, SequenceCache]) -> tuple[Array, SequenceCache]:
        newest, cache = carry
        counts = jnp.clip(lengths - i * chunk, 0, chunk)
        columns, own = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, i * chunk, chunk, axis=1), (tokens, embedded)
        )
        states, batch, cache = _append(model, cache, columns, counts, own)
        if not fast:
            states = cross_decoder(states, cache.kv, batch)
        hidden = forward.last(states)[batch.query_starts[1:] - 1]
        return jnp.where(counts[:, None] > 0, hidden, newest), cache

    hidden = jnp.zeros((seqs, model.config.hidden_size), model.dtype)
    hidden, cache = lax.fori_loop(0, -(-lengths.max() // chunk), add_chunk, (hidden, cache))
    if fast:
        # A prompt that ended in an earlier chunk has written nothing since, so its window is whole.
        newest = tokens[jnp.arange(seqs), lengths - 1]
        rows = Batch(newest, jnp.arange(seqs + 1), jnp.maximum(cache.lengths, 1), tables(shape), 1)
        if embedded is not None:
            rows = replace(rows, embeddings=embedded.values[jnp.arange(seqs), lengths - 1])
        hidden = forward.last(cross_decoder({-1: hidden}, cache.kv, rows))
    return _logits(model, cache, hidden, lengths > 0), hidden, cache


@partial(jit, donate_argnames="cache")
@per_device
def decode(
    model: Model, cache: SequenceCache, tokens: Int[Array, " seqs"], live: Bool[Array, " seqs"]
) -> tuple[Logits, SequenceCache]:
    states, batch, cache = _append(model, cache, tokens[:, None], live.astype(jnp.int32))
    states = forward.cross_decoder(model, states, cache.kv, batch, backend=cache.shape.backend)
    return _logits(model, cache, forward.last(states)[batch.query_starts[:-1]], live), cache
