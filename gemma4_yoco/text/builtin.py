"""A tokenizer of single bytes, so that models with random weights accept text."""

import json
from collections.abc import Mapping
from typing import Any

from gemma4_yoco.text.chat import ChatTemplate
from gemma4_yoco.text.tokenizer import Tokenizer

# At Gemma's ids, so that none of its stop ids is a letter.
_SPECIAL = {
    "<pad>": 0,
    "<eos>": 1,
    "<bos>": 2,
    "<|tool_response>": 50,
    "<|turn>": 105,
    "<turn|>": 106,
}
_TEMPLATE = (
    "<bos>{% for message in messages %}"
    "<|turn>{{ message.role }}\n{{ message.content }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
)


def byte_tokenizer(source: str | None, defaults: Mapping[str, Any]) -> Tokenizer:
    pieces = [chr(byte) if byte < 0x80 else f"<0x{byte:02X}>" for byte in range(256)]
    for piece, token_id in _SPECIAL.items():
        pieces.insert(token_id, piece)
    vocab = {piece: i for i, piece in enumerate(pieces)}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[piece], "content": piece, "special": True, **exact} for piece in _SPECIAL
        ],
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    template = ChatTemplate(
        source or _TEMPLATE, {"bos_token": "<bos>", "eos_token": "<eos>", **defaults}
    )
    return Tokenizer(json.dumps(spec), template, bos_id=vocab["<bos>"], needs_bos=True)
