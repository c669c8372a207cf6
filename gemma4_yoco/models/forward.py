"""The pure functions that one step of a model is made of. Everything else jits and calls these."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gemma4_yoco.models.decoder import Hidden
from gemma4_yoco.models.layers.lora import for_batch
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from gemma4_yoco.models.model import Model
from kv_layout import Batch, Cache, Rows
from kv_layout.batch import locate, starts_of
from pallas_kernels import Backend

# Outputs by layer. The last is the input of what runs next; the others were asked to be captured.
type States = dict[int, Hidden]
type Top = tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]  # log-probabilities, and ids

SOFT = -1  # in place of a token's id, where a tower gives its embedding

_LOGIT_ROWS = 256  # at a time: 256 MiB of float32 with Gemma's vocabulary


def packed(
    tokens: Int[Array, "seqs n"],
    counts: Int[Array, " seqs"],
    context_lens: Int[Array, " seqs"],
    tables: dict[str, Int[Array, "seqs _width"]],
    lora_ids: Int[Array, " seqs"] | None = None,
) -> Batch:
    """A ragged batch of each row's first `counts` tokens."""
    starts = starts_of(counts)
    sequence, offset, real = locate(starts, tokens.size)
    own = jnp.where(real, tokens[sequence, offset], 0)
    return Batch(own, starts, context_lens, tables, tokens.shape[1], lora_ids=lora_ids)


def with_soft_tokens(model: Model, batch: Batch, soft_tokens: Hidden, pad_id: int) -> Batch:
    """Takes each `SOFT` token's embedding from its row. Its per-layer input is the pad id's."""
    is_soft = batch.tokens == SOFT
    tokens = jnp.where(is_soft, pad_id, batch.tokens)
    hard = model.decoder.vocabulary.embed(tokens)
    embeddings = jnp.where(is_soft[:, None], soft_tokens[: len(tokens)], hard)
    return replace(batch, tokens=tokens, embeddings=embeddings)


def self_decoder(
    model: Model, cache: Cache, batch: Batch, *, backend: Backend, capture: tuple[int, ...] = ()
) -> tuple[States, Cache]:
    """Runs every token through the self-decoder, and writes all keys and values."""
    outputs, cache = for_batch(model.decoder, batch).self_decoder(cache, batch, backend)
    return _keep(dict(enumerate(outputs, start=-1)), capture), cache


def gather(states: States, batch: Batch, rows: Rows) -> tuple[States, Batch]:
    index, batch = batch.gather(rows)
    return {layer: hidden[index] for layer, hidden in states.items()}, batch


def cross_decoder(
    model: Model,
    states: States,
    cache: Cache,
    batch: Batch,
    *,
    backend: Backend,
    capture: tuple[int, ...] = (),
) -> States:
    """Runs the rest of the layers on whichever tokens are left in the batch."""
    outputs = for_batch(model.decoder, batch).cross_decoder(last(states), cache, batch, backend)
    return _keep(states | dict(zip(model.config.cross_layers, outputs, strict=True)), capture)


def last(states: States) -> Hidden:
    return states[max(states)]


def logprobs_of(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def score(
    vocabulary: Vocabulary, hidden: Hidden, targets: Int[Array, " rows"]
) -> Float[Array, " rows"]:
    """Each row's log-probability of its target, without holding all rows' logits at once."""
    return by_slices(lambda rows, ids: logprobs_of(vocabulary.logits(rows), ids), hidden, targets)


def predict(
    vocabulary: Vocabulary, hidden: Hidden, candidates: Int[Array, " candidates"] | None
) -> Float[Array, "rows candidates"]:
    """Each row's log-probabilities of the candidates, or of every token."""

    def of(rows: Hidden) -> Array:
        logprobs = jax.nn.log_softmax(vocabulary.logits(rows))
        return logprobs if candidates is None else logprobs[:, candidates]

    return by_slices(of, hidden)


def by_slices(function: Callable[..., Any], *arrays: Array, size: int = _LOGIT_ROWS) -> Any:
    rows = len(arrays[0])
    size = min(rows, size)
    slices = [jnp.resize(x, (-(-rows // size), size, *x.shape[1:])) for x in arrays]
    results = lax.map(lambda own: function(*own), slices)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:rows], results)


def _keep(states: States, capture: tuple[int, ...]) -> States:
    return {layer: states[layer] for layer in states if layer in capture or layer == max(states)}
