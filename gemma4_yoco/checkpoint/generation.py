"""The special ids and sampling settings that a checkpoint's authors chose."""

import json
import math
import re
from pathlib import Path

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.sampling.params import GenerationDefaults

_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')


def parse_generation(generation: Fields, tokenizer: Fields, *configs: Fields) -> GenerationDefaults:
    def setting(key: str, most: float) -> float | None:
        return generation.number(key, zero=True, most=most) if generation.has(key) else None

    files = (generation, *configs)
    bos_ids = (file.integer("bos_token_id", least=0) for file in files if file.has("bos_token_id"))
    greedy = generation.has("do_sample") and not generation.flag("do_sample")
    # No one file is complete: Gemma 4's config.json lacks one of its three stop ids, and Qwen's
    # the one that ends a turn.
    stops = {stop for file in files for stop in _eos_ids(file)} | _tokenizer_eos(tokenizer)
    return GenerationDefaults(
        bos_id=next(bos_ids, None),
        stop_ids=tuple(sorted(stops)),
        temperature=0.0 if greedy else setting("temperature", math.inf),
        top_k=generation.integer("top_k", least=0) if generation.has("top_k") else None,
        top_p=setting("top_p", 1),
        min_p=setting("min_p", 1),
    )


def _tokenizer_eos(tokenizer: Fields) -> set[int]:
    """The id of tokenizer_config.json's `eos_token`, which that file or tokenizer.json lists."""
    eos, added = tokenizer.get("eos_token"), tokenizer.section("added_tokens_decoder")
    eos = eos.get("content") if isinstance(eos, dict) else eos
    if not eos:
        return set()
    ids = filter(str.isdecimal, added.values)
    listed = {int(token) for token in ids if added.section(token).get("content") == eos}
    return listed or _added_ids(Path(tokenizer.file).with_name("tokenizer.json"), eos)


def _added_ids(file: Path, content: str) -> set[int]:
    """Parses that list alone: the vocabulary after it would take a second."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        start = _ADDED_TOKENS.search(text)
        tokens = json.JSONDecoder().raw_decode(text, start.end())[0] if start else []
        return {int(token["id"]) for token in tokens if token["content"] == content}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set()  # the file is optional, and the tokenizer's loader refuses a damaged one


def _eos_ids(file: Fields) -> list[int]:
    value = file.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int or token < 0 for token in ids):
        file.refuse("eos_token_id", "must be a token id or a list of them")
    return ids
