"""Generation as pure functions, with no host in the loop. All can run inside a caller's own jit.

There, traced values cannot raise. A sequence with a bad id or length, or one that has outgrown its
cache, gets NaN logits from `prefill` and `decode`, and no tokens from `generate`. One whose logits
are not finite ends there, with a log-probability of NaN just past its length.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gemma4_yoco.errors import CacheTooSmallError, NonFiniteError, PromptError, SettingError
from gemma4_yoco.functional import loop, media, static_cache
from gemma4_yoco.functional.loop import Generation, Rules
from gemma4_yoco.functional.static_cache import CacheShape, Logits, SequenceCache
from gemma4_yoco.models.kv_cache import backend_for, geometry_for
from gemma4_yoco.models.model import Model, check_loaded
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.buckets import MIN_TOKENS, bucket
from gemma4_yoco.runtime.device import default_chunk
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.sampling.sampler import Sampling
from gemma4_yoco.sampling.validation import integer, is_traced, padded_prompts, params_for, stop_ids
from gemma4_yoco.speculative.drafter import check_draft


def init_cache(
    model: Model,
    batch_size: int,
    max_len: int,
    *,
    kv_layout: str = "page-major",
    page_size: int = 16,
    attention: str = "auto",
    max_batch_tokens: int | None = None,
    kv_dtype: str | None = None,
) -> SequenceCache:
    """An empty cache. A sliding group takes a window and a chunk, whatever `max_len` is."""
    _check_model(model)
    if (max_len := integer("max_len", max_len)) > (positions := model.config.max_positions):
        raise SettingError(f"max_len is {max_len}, but the model has {positions} positions")
    seqs = integer("batch_size", batch_size)
    settings = (kv_layout, page_size, attention, max_batch_tokens, kv_dtype)
    shape = _shape(model, seqs, max_len, *settings)
    return sharding.create(model.mesh, lambda: static_cache.empty(shape))


def prefill(
    model: Model,
    cache: SequenceCache,
    tokens: Int[Array, "seqs width"] | Sequence[Sequence[int]],
    lengths: Int[Array, " seqs"] | None = None,
    *,
    fast_prefill: bool = True,
) -> tuple[Logits, SequenceCache]:
    """Appends each sequence's tokens and gives its next token's logits. `cache` is donated."""
    _check_model(model)
    padded, counts = padded_prompts(tokens, lengths, model.config.vocab_size)
    _check_room(cache, counts)
    logits, _, cache = static_cache.prefill(model, cache, padded, counts, fast=fast_prefill)
    return logits, cache


def decode(
    model: Model, cache: SequenceCache, tokens: Int[Array, " seqs"]
) -> tuple[Logits, SequenceCache]:
    """Appends one token to each sequence and gives the next one's logits. `cache` is donated."""
    _check_model(model)
    column = (jnp.asarray(tokens) if is_traced(tokens) else np.asarray(tokens)).reshape(-1, 1)
    padded, counts = padded_prompts(column, None, model.config.vocab_size)
    _check_room(cache, counts)
    return static_cache.decode(model, cache, padded[:, 0], counts > 0)


def generate(
    model: Model,
    tokens: Int[Array, "seqs width"] | Sequence[Sequence[int]],
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    lengths: Int[Array, " seqs"] | None = None,
    key: Array | None = None,
    fast_prefill: bool = True,
    kv_layout: str = "page-major",
    page_size: int = 16,
    attention: str = "auto",
    max_batch_tokens: int | None = None,
    kv_dtype: str | None = None,
    draft: Model | Literal["ngram"] | None = None,
    num_draft_tokens: int = 4,
    embeddings: Float[Array, "seqs width hidden"] | Sequence[Array] | None = None,
) -> Generation:
    """One jitted program: prefill, then decode and sample until every sequence has stopped.

    `tokens` is a list of prompts, or an array padded on the right with `lengths`. A `key` takes the
    place of the settings' seeds, which a caller's jit would fix when it traces. `draft` is "ngram",
    or what `load_draft` gave. `embeddings` replace the tokens' own, as `embed` gives them.
    """
    _check_model(model)
    config, defaults = model.config, model.generation
    padded, counts = padded_prompts(tokens, lengths, config.vocab_size)
    seqs, width = padded.shape
    params = params_for(seqs, sampling_params, defaults, config.vocab_size)
    if any(
        p.stop or p.logprobs or p.has_processors or p.n > 1 or p.prompt_logprobs is not None
        for p in params
    ):
        raise SettingError(
            "stop strings, penalties, logit_bias, min_tokens, n and the log-probabilities of "
            "alternatives or of the prompt need the LLM class"
        )
    if not is_traced(counts) and (longest := counts.max()) >= config.max_positions:
        raise PromptError(
            f"a prompt is too long: it has {longest} tokens, and the model allows "
            f"{config.max_positions - 1}"
        )

    sampling = Sampling.of(params, seqs, defaults.suppress_ids)
    if key is not None:
        if not isinstance(key, jax.Array):
            raise SettingError(f"key must come from jax.random.key, not be {type(key).__name__}")
        sampling = replace(sampling, seed=jax.random.bits(key, (seqs, 2), jnp.uint32))
    stops = [stop_ids(p, defaults) for p in params]
    stop_table = np.full((seqs, bucket(max(map(len, stops)), 8)), -1, np.int32)
    for row, ids in zip(stop_table, stops, strict=True):
        row[: len(ids)] = ids
    limits = np.minimum([p.max_tokens for p in params], config.max_positions).astype(np.int32)

    steps = bucket(int(limits.max()), MIN_TOKENS)
    max_len = min(width + steps, config.max_positions)
    settings = (kv_layout, page_size, attention, max_batch_tokens, kv_dtype)
    shape = _shape(model, seqs, max_len, *settings)
    assistant = draft if isinstance(draft, Model) else None
    if draft is not None:
        if assistant is None and draft != "ngram":
            raise SettingError('draft must be "ngram", or an assistant from load_draft')
        k = check_draft(config, assistant.config if assistant else None, num_draft_tokens)
        shape = replace(shape, draft_tokens=k)

    embedded = None if embeddings is None else media.embedded(model, padded, counts, embeddings)
    if embedded and embedded.horizons is not None:  # no chunk may end within an image
        shape = replace(shape, chunk=width)

    inputs = padded, counts, Rules._make((sampling, stop_table, limits)), embedded
    out = loop.generate(model, assistant, *inputs, shape=shape, width=steps, fast=fast_prefill)
    _check_finite(out, counts)
    most = limits.max()
    return out._replace(tokens=out.tokens[:, :most], logprobs=out.logprobs[:, :most])


def _check_finite(out: Generation, prompt_lens: Any) -> None:
    # One small copy, which waits for the result. Another process's rows are for it to check.
    if is_traced(out) or not (
        out.logprobs.is_fully_addressable or out.logprobs.is_fully_replicated
    ):
        return
    for row, step in np.argwhere(np.isnan(np.asarray(out.logprobs))):
        raise NonFiniteError.at(int(prompt_lens[row] + step) - 1, f"prompt {row}")


def _check_model(model: Any) -> None:
    check_loaded(model)
    if model.config.assistant:
        raise SettingError("an assistant drafts tokens for another model and cannot run alone")


def _shape(
    model: Model,
    seqs: int,
    max_len: int,
    kv_layout: str,
    page_size: int,
    attention: str,
    max_batch_tokens: int | None,
    kv_dtype: str | None,
) -> CacheShape:
    devices = sharding.size_of(model.mesh)
    geometry = geometry_for(model.config, model.dtype, devices, kv_layout, page_size, kv_dtype)
    backend = backend_for(attention, geometry)
    tokens = default_chunk() if max_batch_tokens is None else max_batch_tokens
    chunk = max(integer("max_batch_tokens", tokens) // seqs, 1)
    return CacheShape(geometry, backend, seqs, max_len, min(chunk, max_len))


def _check_room(cache: SequenceCache, counts: Any) -> None:
    shape = cache.shape
    if len(counts) != shape.seqs:
        raise PromptError(f"the cache is for {shape.seqs} sequences, not {len(counts)}")
    if is_traced((cache.lengths, counts)):
        return
    if (longest := (np.asarray(cache.lengths) + counts).max()) > shape.max_len:
        raise CacheTooSmallError(
            f"the KV cache is too small: it is for {shape.max_len} tokens, not {longest}"
        )
