"""Prompts and their settings, checked for the `LLM` and the functional interface alike."""

import reprlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.runtime.buckets import MIN_TOKENS, bucket
from gemma4_yoco.sampling.params import GenerationDefaults, SamplingParams


def token_ids(prompt: Any, vocab_size: int, label: str = "the prompt") -> Int[np.ndarray, " n"]:
    try:
        ids = _as_array(prompt)
    except ValueError:  # ragged
        ids = np.asarray(None)
    if ids.ndim == 1 and not ids.size:
        raise PromptError(f"{label} is empty")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise PromptError(f"{label} must be text or a list of integer token ids")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise PromptError(
            f"{label} has token id {outside[0]}, outside the vocabulary's 0 to {vocab_size - 1}"
        )
    return ids.astype(np.int32)


def _as_array(prompt: Any) -> np.ndarray:
    """`array` reads a list of ids four times as fast as NumPy, and the first token waits for it."""
    if isinstance(prompt, list) and prompt and type(prompt[0]) is int:
        with suppress(TypeError, OverflowError):
            return np.asarray(array("I", prompt))
    return np.asarray(prompt)


def params_for(
    prompts: int,
    params: SamplingParams | Sequence[SamplingParams] | None,
    defaults: GenerationDefaults,
    vocab_size: int,
) -> list[SamplingParams]:
    """Settings for each prompt, with none left unset."""
    each = params if isinstance(params, Sequence) else [params or SamplingParams()] * prompts
    if len(each) != prompts or not all(isinstance(p, SamplingParams) for p in each):
        raise SettingError(f"give one SamplingParams, or one for each of the {prompts} prompts")
    for what, ids in (("stop id", "stop_token_ids"), ("logit_bias id", "logit_bias")):
        if (
            highest := max((i for p in each for i in getattr(p, ids) or ()), default=0)
        ) >= vocab_size:
            raise SettingError(
                f"{what} {highest} is outside the vocabulary's 0 to {vocab_size - 1}"
            )
    return [p.resolved(defaults) for p in each]


def stop_ids(params: SamplingParams, defaults: GenerationDefaults) -> tuple[int, ...]:
    return (*params.stop_token_ids, *(() if params.ignore_eos else defaults.stop_ids))


def integer(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, np.ndarray | jax.Array) and not value.ndim and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        shown = " ".join(reprlib.repr(value).split())
        raise SettingError(f"{name} must be an integer of at least {least}, not {shown}")
    return int(value)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_list(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array) and value.ndim > 0
    return is_array or isinstance(value, list | tuple | range)


def padded_prompts(tokens: Any, lengths: Any, vocab_size: int) -> tuple[Any, Any]:
    """Prompts as `[seqs, bucket]` ids and their lengths.

    Traced values cannot raise, so there a bad id or length gives its prompt the length 0.
    """
    if is_traced((tokens, lengths)):
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise PromptError(f"tokens must be [seqs, width] integers, not {jax.typeof(tokens)}")
        seqs, width = tokens.shape
        lengths = jnp.asarray(width if lengths is None else lengths)
        if lengths.shape not in ((), (seqs,)) or not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise PromptError(f"lengths must be {seqs} integers, not {jax.typeof(lengths)}")
        tokens, lengths = tokens.astype(jnp.int32), jnp.full(seqs, lengths, jnp.int32)
        known = (tokens >= 0) & (tokens < vocab_size) | (jnp.arange(width) >= lengths[:, None])
        return tokens, jnp.where(known.all(1) & (lengths > 0) & (lengths <= width), lengths, 0)

    rows = np.asarray(tokens) if isinstance(tokens, jax.Array) else tokens
    if not _is_list(rows) or not all(map(_is_list, rows)):
        raise PromptError("tokens must be a list of prompts, each a list of token ids")
    if not len(rows):
        raise PromptError("there are no prompts")
    if lengths is not None:
        counts = np.atleast_1d(lengths).tolist()
        if len(counts) != len(rows):
            raise PromptError(f"there are {len(rows)} prompts, but {len(counts)} lengths")
        for count, row in zip(counts, rows, strict=True):
            if integer("a prompt's length", count) > len(row):
                raise PromptError(f"a length is {count}, but its prompt has {len(row)} tokens")
        rows = [row[:count] for count, row in zip(counts, rows, strict=True)]
    prompts = [token_ids(row, vocab_size, f"prompt {i}") for i, row in enumerate(rows)]
    width = bucket(max(map(len, prompts)), MIN_TOKENS)
    padded = np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts])
    return padded, np.array([len(prompt) for prompt in prompts], np.int32)
