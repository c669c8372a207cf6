"""The program behind `generate`: prefill, then a loop that ends when every sequence has."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gemma4_yoco.functional.static_cache import (
    CacheShape,
    Embedded,
    SequenceCache,
    decode,
    empty,
    per_device,
    prefill,
    tables,
)
from gemma4_yoco.models.forward import logprobs_of
from gemma4_yoco.models.model import Model
from gemma4_yoco.runtime.compilation import jit
from gemma4_yoco.sampling.sampler import Sampling, sample
from gemma4_yoco.speculative.verify import TokenState, at_accepted, draft, verify
from kv_layout import Cache


class Generation(NamedTuple):
    tokens: Int[Array, "seqs max_tokens"]  # zeros after each sequence's end
    lengths: Int[Array, " seqs"]  # a stop id included
    logprobs: Float[Array, "seqs max_tokens"]  # the model's own, before temperature and filters
    steps: Int[Array, " seqs"]  # that each took part in; with drafts, one can give several tokens


class Rules(NamedTuple):
    sampling: Sampling
    stops: Int[Array, "seqs ids"]
    limits: Int[Array, " seqs"]


class _Progress(NamedTuple):
    out: Generation
    live: Bool[Array, " seqs"]


@partial(jit, static_argnames=("shape", "width", "fast"))
@per_device
def generate(
    model: Model,
    assistant: Model | None,
    prompts: Int[Array, "seqs _prompt"],
    lengths: Int[Array, " seqs"],
    rules: Rules,
    embedded: Embedded | None = None,
    *,
    shape: CacheShape,
    width: int,
    fast: bool,
) -> Generation:
    rules = rules._replace(limits=jnp.minimum(rules.limits, model.config.max_positions - lengths))
    size, zeros, rows = (shape.seqs, width), jnp.zeros_like(lengths), jnp.arange(shape.seqs)

    def choose(progress: _Progress, logits: Array, cache: SequenceCache) -> _Progress:
        tokens = sample(logits, rules.sampling, cache.lengths)
        return _extend(progress, rules, tokens[:, None], logits[:, None], zeros)

    def decode_step(progress: _Progress, cache: SequenceCache) -> tuple[_Progress, SequenceCache]:
        out, live = progress
        logits, cache = decode(model, cache, out.tokens[rows, out.lengths - 1], live)
        return choose(progress, logits, cache), cache

    def draft_step(
        progress: _Progress, past: TokenState, kv: Cache
    ) -> tuple[_Progress, TokenState, Cache]:
        room = jnp.where(progress.live, rules.limits - progress.out.lengths, 0)
        given, backend = (kv, tables(shape), past, room), shape.backend
        drafts = draft(model, assistant, *given, k=shape.draft_tokens, backend=backend)
        verdict, kv = verify(model, *given, drafts, rules.sampling, backend=backend)
        tokens, accepted, logits, hidden = verdict
        progress = _extend(progress, rules, tokens, logits, accepted)
        return progress, recall(progress.out, past.tokens, at_accepted(hidden, accepted)), kv

    def recall(out: Generation, tokens: Array, hidden: Array) -> TokenState:
        places = lengths[:, None] + jnp.arange(width)
        tokens = tokens.at[rows[:, None], places].set(out.tokens)
        return TokenState(tokens, jnp.maximum(lengths + out.lengths - 1, 0), hidden)

    nothing = Generation(jnp.zeros(size, jnp.int32), zeros, jnp.zeros(size, jnp.float32), zeros)
    logits, hidden, cache = prefill(model, empty(shape), prompts, lengths, embedded, fast=fast)
    first = choose(_Progress(nothing, (rules.limits > 0) & (lengths > 0)), logits, cache)
    advance, state = decode_step, (first, cache)
    if shape.draft_tokens:
        past = recall(first.out, jnp.pad(prompts, ((0, 0), (0, width))), hidden)
        advance, state = draft_step, (first, past, cache.kv)  # type: ignore[assignment]
    return lax.while_loop(lambda state: state[0].live.any(), lambda s: advance(*s), state)[0].out


def _extend(
    progress: _Progress,
    rules: Rules,
    tokens: Int[Array, "seqs n"],
    logits: Float[Array, "seqs n vocab"],
    accepted: Int[Array, " seqs"],
) -> _Progress:
    """Appends each live sequence's first `accepted + 1` tokens, up to the first stop id.

    Logits that are not finite end a sequence, with a log-probability of NaN in place of a token.
    """
    (out, live), offsets = progress, jnp.arange(tokens.shape[1])
    logprobs = logprobs_of(logits, tokens)
    failed = ~jnp.isfinite(logprobs)
    stops = (tokens[..., None] == rules.stops[:, None]).any(axis=-1) | failed
    kept = live[:, None] & (offsets <= accepted[:, None]) & (stops.cumsum(axis=1) == stops)
    columns = jnp.where(kept, out.lengths[:, None] + offsets, out.tokens.shape[1])
    places = jnp.arange(len(tokens))[:, None], columns
    out = Generation(
        out.tokens.at[places].set(jnp.where(failed, 0, tokens), mode="drop"),
        out.lengths + (kept & ~failed).sum(axis=1, dtype=jnp.int32),
        out.logprobs.at[places].set(jnp.where(failed, jnp.nan, logprobs), mode="drop"),
        out.steps + live,
    )
    return _Progress(out, live & (out.lengths < rules.limits) & ~(stops & kept).any(axis=1))
