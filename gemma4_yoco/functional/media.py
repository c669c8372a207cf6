"""A prompt with images or audio as embeddings, for the functional `generate`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from gemma4_yoco.checkpoint.loader import checkpoint_of
from gemma4_yoco.checkpoint.towers import open_towers
from gemma4_yoco.errors import PromptError
from gemma4_yoco.functional.static_cache import Embedded, per_device
from gemma4_yoco.media import parts
from gemma4_yoco.media.processor import MediaProcessor
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.towers.tower import Tower, TowerBatch
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.compilation import jit
from gemma4_yoco.sampling.validation import is_traced, token_ids
from gemma4_yoco.text import load_tokenizer
from pallas_kernels import Backend, choose_backend


class EmbeddedPrompt(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    embeddings: Float[Array, "tokens hidden"]


def embed(
    model: Model,
    tokens: Sequence[int],
    multi_modal_data: Mapping[str, Any] | None = None,
    *,
    mm_processor_kwargs: Mapping[str, int] | None = None,
) -> EmbeddedPrompt:
    """A prompt's ids with each placeholder expanded, and their embeddings, for `generate`.

    It runs on the host, and reads the towers that it needs from the checkpoint on each call.
    """
    checkpoint = checkpoint_of(model)
    towers, unread = open_towers(checkpoint), parts.from_data(multi_modal_data, "the prompt")
    has_timestamps = any(given.modality == "video" for given in unread)
    tokenizer = load_tokenizer(checkpoint.folder, None) if has_timestamps else None
    given = token_ids(tokens, model.config.vocab_size, "the prompt").tolist()
    processor = MediaProcessor(towers.config, towers.why_not, tokenizer)
    expanded, spans = processor.expand(given, unread, mm_processor_kwargs)

    ids = np.array(expanded, np.int32)
    backend = choose_backend("auto", model.config.cache_groups, model.dtype)
    embeddings = _embed(model, ids)
    loaded = {c: towers.load(c, model.dtype, model.mesh) for c in {s.item.tower for s in spans}}
    for span in spans:
        soft = _encode(loaded[span.item.tower], TowerBatch.of([span.item]), model.mesh, backend)
        embeddings = embeddings.at[span.start : span.stop].set(soft[0, : len(span.item)])
    return EmbeddedPrompt(ids, embeddings)


def embedded(
    model: Model, tokens: Int[Array, "seqs width"], lengths: Int[Array, " seqs"], embeddings: Any
) -> Embedded:
    """`generate`'s input. As in transformers, the ids say which embeddings are soft tokens."""
    (seqs, width), hidden = tokens.shape, model.config.hidden_size
    rows = list(embeddings) if np.iterable(embeddings) else []
    if len(rows) != seqs or any(np.shape(row)[1:] != (hidden,) for row in rows):
        raise PromptError(f"embeddings must be an array [tokens, {hidden}] for each prompt")
    if not is_traced(lengths) and (np.array([len(row) for row in rows]) < lengths).any():
        raise PromptError("embeddings must have a row for each of a prompt's tokens")
    fitted = (jnp.pad(row[:width], ((0, max(width - len(row), 0)), (0, 0))) for row in rows)
    values = jnp.stack(list(fitted)).astype(model.dtype)
    if (media := open_towers(checkpoint_of(model)).config) is None:
        return Embedded(values, tokens, None)

    def is_soft(*modalities: str) -> Bool[Array, "seqs width"]:
        ids = [markers.soft for name, markers in media.markers.items() if name in modalities]
        return jnp.isin(tokens, jnp.array(ids, jnp.int32))

    horizons = None
    if media.two_way:
        sees = is_soft("image", "video") & (jnp.arange(width) < lengths[:, None])
        goes_on = sees & jnp.pad(sees[:, 1:], ((0, 0), (0, 1)))
        horizons = jax.lax.cummin(jnp.where(goes_on, width, jnp.arange(width)), 1, reverse=True)
    return Embedded(values, jnp.where(is_soft(*media.markers), media.pad_id, tokens), horizons)


@jit
@per_device
def _embed(model: Model, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    return model.decoder.vocabulary.embed(tokens)


@partial(jit, static_argnames=("mesh", "backend"))
def _encode(
    tower: Tower, batch: TowerBatch, mesh: Mesh | None, backend: Backend
) -> Float[Array, "1 tokens hidden"]:
    return sharding.per_device(mesh, Tower.__call__)(tower, batch, backend=backend)
