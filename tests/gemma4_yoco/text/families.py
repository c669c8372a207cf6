"""The byte tokenizer with each family's marker tokens, and a small template in its manner."""

import json
from functools import cache

from gemma4_yoco.text import Tokenizer, load_tokenizer
from gemma4_yoco.text.chat import ChatTemplate

GEMMA_MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
QWEN_MARKERS = ["<|im_start|>", "<|im_end|>"]
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # not special, as published
HARMONY_MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
HARMONY_MARKERS += ["<|call|>", "<|return|>"]

# The published templates, by their files' names. The first is E2B's own.
GEMMA_TEMPLATES = ["chat_template", "gemma-4-E2B-2026-07", "gemma-4-31B-2026-07"]
QWEN_TEMPLATES = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_5_think_training"]
TEMPLATES = [*GEMMA_TEMPLATES, *QWEN_TEMPLATES, "gptoss"]


def with_markers(template, special, plain=()):
    spec = json.loads(load_tokenizer(None, None).spec)
    vocab, added = spec["model"]["vocab"], spec["added_tokens"]
    for piece in (*special, *plain):
        vocab[piece] = len(vocab)
        added.append(added[0] | {"id": vocab[piece], "content": piece, "special": piece in special})
    template = ChatTemplate(template, {"bos_token": "<bos>"})
    return Tokenizer(json.dumps(spec), template, bos_id=2, needs_bos=True)


def template_file(shared_data, name):
    folder = "checkpoints/gemma-4-E2B-it" if name == "chat_template" else "templates"
    return shared_data / folder / f"{name}.jinja"


@cache
def published(shared_data, name):
    """The byte tokenizer with a published template and its family's markers."""
    source = template_file(shared_data, name).read_text(encoding="utf-8")
    if name in GEMMA_TEMPLATES:
        return with_markers(source, [*GEMMA_MARKERS, "<tool_response|>"])
    if name in QWEN_TEMPLATES:
        return with_markers(source, QWEN_MARKERS, QWEN_TAGS)
    return with_markers(source, HARMONY_MARKERS)


GEMMA = with_markers(
    "{{ 'think' if enable_thinking }}{{ tools | tojson if tools }}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<turn|>{% endfor %}<|turn>model\n",
    GEMMA_MARKERS,
)
QWEN = with_markers(
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>{% endfor %}"
    "{% endfor %}<|im_start|>"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
    QWEN_MARKERS,
    QWEN_TAGS,
)
GPT_OSS = with_markers(
    "Reasoning: {{ reasoning_effort }}{{ tools | tojson if tools }}"
    "{% for m in messages %}<|start|>user<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant",
    HARMONY_MARKERS,
)
