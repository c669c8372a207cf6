"""Record what transformers makes of sample conversations under each published chat template.

    python scripts/tools/make_chat_goldens.py TEMPLATE.jinja... > tests/goldens/chat.json

Needs transformers, and not this project. A prompt is kept as a hash, with today's date left out.
"""

import hashlib
import json
import sys
from datetime import date
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

TEXT = {"type": "string"}
PLACE = {
    "type": "object",
    "properties": {
        "city": TEXT | {"description": "Its name"},
        "unit": TEXT | {"enum": ["C", "F"], "default": "C"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "near": {"type": "object", "properties": {"river": TEXT}, "required": ["river"]},
        "note": {"type": ["string", "null"]},
    },
    "required": ["city"],
}
WEATHER = {"name": "weather", "description": "Looks it up", "parameters": PLACE}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "Köln", "days": [1, 2], "near": {"river": "R"}}}

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}
ANSWER = {"role": "assistant", "content": "I would say "}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "Dry"}
THOUGHT = dict.fromkeys(("reasoning_content", "thinking"), "Look first.")
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

CASES: dict[str, dict[str, Any]] = {
    "turns": {"messages": [SYSTEM, USER, ANSWER, USER]},
    "thinking": {"messages": [USER], "enable_thinking": True, "reasoning_effort": "high"},
    "not thinking": {"messages": [USER], "enable_thinking": False},
    "finished": {"messages": [USER, ANSWER], "add_generation_prompt": False},
    "continued": {"messages": [USER, ANSWER], **CONTINUE},
    "continued from nothing": {"messages": [USER, ANSWER | {"content": ""}], **CONTINUE},
    "tools": {"messages": [SYSTEM, USER], "tools": TOOLS},
    "result": {"messages": [USER, CALLING | THOUGHT, RESULT], "tools": TOOLS},
    "two rounds": {"messages": [USER, *[CALLING, RESULT] * 2], "enable_thinking": True},
    "after tools": {"messages": [USER, CALLING, RESULT, ANSWER, USER], "tools": TOOLS},
}


def digest(template: Path, messages: list[Any], **options: Any) -> str:
    backend = Tokenizer(models.BPE())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>")
    options = {"add_generation_prompt": True, "chat_template": template.read_text(), **options}
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return hashlib.sha256(text.replace(str(date.today()), "").encode()).hexdigest()[:16]


if __name__ == "__main__":
    templates = [Path(name) for name in sys.argv[1:]]
    goldens = {
        name: {"input": case, "digests": {file.stem: digest(file, **case) for file in templates}}
        for name, case in CASES.items()
    }
    print(json.dumps(goldens, ensure_ascii=False))
