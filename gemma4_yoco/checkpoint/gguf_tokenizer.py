"""From a GGUF header to the tokenizer's files and the chat template."""

import json
import logging
import re
from typing import Any

from gemma4_yoco.checkpoint.fields import Fields

logger = logging.getLogger("gemma4_yoco")

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # types of token
# llama.cpp calls Gemma's markers of thoughts and calls user-defined, so as to print them.
_MARKER = re.compile(r"<\|.+>|<.+\|>")
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_GEMMA = {
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    "decoder": {
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ],
    },
}
# A header only names the steps around the merges.
_STEPS: dict[str, dict[str, Any]] = {
    "gemma4": _GEMMA,
    "gpt-2": {"pre_tokenizer": _BYTES, "decoder": _BYTES},
    "smollm": {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_DIGITS, _BYTES]},
        "decoder": _BYTES,
    },
}
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def tokenizer_files(metadata: Fields) -> dict[str, str]:
    """Each file's text. Without a tokenizer that is known, the model takes token ids alone."""
    model, whole = (
        metadata.text("tokenizer.ggml.model"),
        metadata.text("tokenizer.huggingface.json"),
    )
    kind = metadata.text("tokenizer.ggml.pre") if model == "gpt2" else model
    if not (whole or model):
        return {}
    if not whole and kind not in _STEPS:
        logger.warning(
            "%s: its tokenizer (%s) is not read, only %s; the model takes token ids alone",
            *(metadata.file, kind, ", ".join(_STEPS)),
        )
        return {}
    tokens, named = _list(metadata, "tokenizer.ggml.tokens", str), {}
    for key, name in _NAMED.items():
        if metadata.has(key := f"tokenizer.ggml.{key}_token_id"):
            named[name] = tokens[metadata.integer(key, 0, len(tokens) - 1)]
    templates = {
        "chat_template.jinja": metadata.text("tokenizer.chat_template"),
        "additional_chat_templates/tool_use.jinja": metadata.text(
            "tokenizer.chat_template.tool_use"
        ),
    }
    return {
        "tokenizer.json": whole or json.dumps(_spec(metadata, kind or "", tokens, named)),
        "tokenizer_config.json": json.dumps(named),
        **{name: text for name, text in templates.items() if text},
    }


def _spec(metadata: Fields, kind: str, tokens: list[str], named: dict[str, str]) -> dict[str, Any]:
    if len(types := _list(metadata, "tokenizer.ggml.token_type", int)) != len(tokens):
        metadata.refuse("tokenizer.ggml.token_type", f"must list {len(tokens)} tokens")
    is_gemma, as_written = kind == "gemma4", ("single_word", "lstrip", "rstrip", "normalized")
    if not is_gemma:  # Gemma's BOS is added for the family, whatever its files say
        metadata.require("tokenizer.ggml.add_bos_token", False)
    added = [
        {
            "id": i,
            "content": token,
            "special": own != _USER_DEFINED or (is_gemma and bool(_MARKER.fullmatch(token))),
            **dict.fromkeys(as_written, False),
        }
        for i, (token, own) in enumerate(zip(tokens, types, strict=True))
        if own in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    model = {
        "type": "BPE",
        "unk_token": named.get("unk_token") if is_gemma else None,
        "fuse_unk": is_gemma,
        "byte_fallback": is_gemma,
        "vocab": {token: i for i, token in enumerate(tokens)},
        "merges": [pair.split(" ") for pair in _list(metadata, "tokenizer.ggml.merges", str)],
    }
    return {"version": "1.0", "added_tokens": added, **_STEPS[kind], "model": model}


def _list(metadata: Fields, key: str, kind: type) -> list[Any]:
    values = metadata.get(key) or []
    if not isinstance(values, list) or (values and type(values[0]) is not kind):
        metadata.refuse(key, f"must be a list of {kind.__name__}")
    return values
