"""Teacher-forced log-probabilities, to differentiate.

The layers are those of inference, on XLA's operations, since the Mosaic kernels have no gradients.
Keys and values are plain arrays in place of pages, and the backward pass runs each layer again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.models import forward
from gemma4_yoco.models.layers.attention import ContiguousKV
from gemma4_yoco.models.model import Model, check_loaded
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.compilation import jit
from gemma4_yoco.sampling.validation import integer, is_traced, padded_prompts
from kv_layout import Batch, Cache
from pallas_kernels import Backend

_LOGIT_ROWS = 512  # of all sequences at a time: 512 MiB of float32 with Gemma's vocabulary
_BACKEND = Backend.REFERENCE  # XLA's matmuls and norms, and the only experts that have a gradient


def logprobs(
    model: Model,
    tokens: Int[Array, "seqs width"] | Sequence[Sequence[int]],
    lengths: Int[Array, " seqs"] | None = None,
    start: int = 1,
) -> Float[Array, "seqs width-start"]:
    """`log p(tokens[:, i] | tokens[:, :i])` for each `i` from `start` on, and 0 past a length.

    `tokens` is a list of sequences, or an array padded on the right with `lengths`. The
    cross-decoder and the head run on the scored tokens alone, so `start` must not be traced. Traced
    values cannot raise, so there a sequence with a bad id or length gets NaN.
    """
    _check_differentiable(model)
    tokens, lengths = _checked(tokens, lengths, model.config.vocab_size)
    if (width := np.shape(tokens)[1]) > (positions := model.config.max_positions):
        raise PromptError(f"tokens is {width} wide, but the model has {positions} positions")
    if is_traced(start):
        raise SettingError("start sets the result's shape, so it must be static under jax.jit")
    if (start := integer("start", start)) >= width:
        raise SettingError(f"start is {start}, which leaves none of the {width} tokens to score")
    return _logprobs(model, tokens, lengths, start=start)


@partial(jit, static_argnames="start")
@sharding.data_parallel
def _logprobs(
    model: Model, tokens: Int[Array, "seqs width"], lengths: Int[Array, " seqs"], *, start: int
) -> Float[Array, "seqs width-start"]:
    real = jnp.arange(tokens.shape[1]) < lengths[:, None]
    one = partial(_of_sequence, model, start, max(_LOGIT_ROWS // len(tokens), 1))
    scores = jax.vmap(one)(jnp.where(real, tokens, 0))
    return jnp.where(real[:, start:], scores, jnp.where(lengths[:, None] > 0, 0, jnp.nan))


def _of_sequence(
    model: Model, start: int, logit_rows: int, tokens: Int[Array, " width"]
) -> Float[Array, " width-start"]:
    count, vocabulary = len(tokens) - 1, model.decoder.vocabulary

    def batch_from(first: int) -> Batch:
        return Batch(
            tokens[first:count],
            jnp.array([0, count - first]),
            jnp.array([count]),
            {},
            count - first,
        )

    groups: Any = model.config.cache_groups
    arrays: Any = {g.name: ContiguousKV.zeros(g, count, vocabulary.dtype) for g in groups}
    states, cache = forward.self_decoder(model, Cache(arrays), batch_from(0), backend=_BACKEND)
    states = {-1: forward.last(states)[start - 1 :]}
    states = forward.cross_decoder(model, states, cache, batch_from(start - 1), backend=_BACKEND)
    score = jax.checkpoint(lambda rows, ids: forward.logprobs_of(vocabulary.logits(rows), ids))
    return forward.by_slices(score, forward.last(states), tokens[start:], size=logit_rows)


def _checked(tokens: Any, lengths: Any, vocab_size: int) -> tuple[Any, Any]:
    """The tokens at the width that they were given, and where they were given, and the lengths."""
    padded, counts = padded_prompts(tokens, lengths, vocab_size)
    if is_traced(counts):
        return padded, counts
    if isinstance(tokens, jax.Array):
        return tokens, counts
    width = max(map(len, tokens))
    return np.pad(padded, ((0, 0), (0, width)))[:, :width], counts


def _check_differentiable(model: Model) -> None:
    check_loaded(model)
    config = model.config
    for what, applies in {
        "an assistant": config.assistant,
        "recurrent layers": any(layer.recurrent for layer in config.layers),
        "quantised weights": config.quantized or (config.experts and config.experts.packed),
        "tensor_parallel": model.mesh is not None,
    }.items():
        if applies:
            raise SettingError(f"logprobs does not support {what}")
