"""The special ids and sampling settings that a checkpoint's authors chose."""

import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.sampling.params import GenerationDefaults
from gemma4_yoco.text.load import load_chat_template

logger = logging.getLogger("gemma4_yoco")

# Fields that change what transformers generates and have no effect here, with their neutral values.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')


def parse_generation(generation: Fields, tokenizer: Fields, *configs: Fields) -> GenerationDefaults:
    def setting(key: str, most: float) -> float | None:
        return generation.number(key, zero=True, most=most) if generation.has(key) else None

    files = (generation, *configs)
    bos_ids = (file.integer("bos_token_id", least=0) for file in files if file.has("bos_token_id"))
    greedy = generation.has("do_sample") and not generation.flag("do_sample")
    # No one file is complete: Gemma 4's config.json lacks one of its three stop ids, and Qwen's
    # the one that ends a turn.
    stops = {stop for file in files for stop in _token_ids(file, "eos_token_id")}
    stops |= _tokenizer_stops(tokenizer)
    return GenerationDefaults(
        bos_id=next(bos_ids, None),
        stop_ids=tuple(sorted(stops)),
        suppress_ids=tuple(_token_ids(generation, "suppress_tokens")),
        temperature=0.0 if greedy else setting("temperature", math.inf),
        top_k=generation.integer("top_k", least=0) if generation.has("top_k") else None,
        top_p=setting("top_p", 1),
        min_p=setting("min_p", 1),
    )


def warn_of_unapplied(settings: Fields) -> None:
    """Names the fields with which transformers would generate other text, once for each file."""
    if names := [k for k, off in _NOT_APPLIED.items() if settings.get(k) not in (None, off)]:
        _warn_once(f"{settings.file} sets {', '.join(names)}, which gemma4-yoco does not apply")


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _tokenizer_stops(tokenizer: Fields) -> set[int]:
    """The ids of tokenizer_config.json's `eos_token`, and of the special tokens with which the chat
    template ends the model's turn. A fine-tune's configs often lack those."""
    folder, eos = Path(tokenizer.file).parent, tokenizer.get("eos_token")
    if not tokenizer.values:
        return set()
    listed = tokenizer.section("added_tokens_decoder")
    added = _added_tokens(folder / "tokenizer.json")
    added |= {int(i): listed.section(i).values for i in filter(str.isdecimal, listed.values)}
    stops = [eos.get("content") if isinstance(eos, dict) else eos]
    with suppress(CheckpointError):  # the tokenizer's loader refuses a damaged file
        if template := load_chat_template(folder):
            special = [str(each.get("content")) for each in added.values() if each.get("special")]
            stops += template.stop_tokens(special)
    return {i for i, token in added.items() if token.get("content") in filter(None, stops)}


def _added_tokens(file: Path) -> dict[int, Mapping[str, Any]]:
    """tokenizer.json's added tokens by id. It skips the vocabulary, which takes a second."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        start = _ADDED_TOKENS.search(text)
        tokens = json.JSONDecoder().raw_decode(text, start.end())[0] if start else []
        return {int(token["id"]): token for token in tokens}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}  # the file is optional, and the tokenizer's loader refuses a damaged one


def _token_ids(file: Fields, key: str) -> list[int]:
    value = file.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int or token < 0 for token in ids):
        file.refuse(key, "must be a token id or a list of them")
    return ids
