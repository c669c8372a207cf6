"""A message, and the events that stream it."""

import json
import uuid
from collections.abc import Iterator

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.job import Json, Served
from gemma4_yoco.server.messages.request import MessagesRequest, signature_of
from gemma4_yoco.server.translation import Block, Events, Translation, chat_job

_DELTAS = {  # a delta's type, and the key of its text
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesExchange(Translation):
    def __init__(self, served: Served, fields: Json) -> None:
        request = MessagesRequest.parse(fields)
        job = chat_job(served, request.as_chat() | {"stream": True}, request.params)
        super().__init__(job, request.stream, request.max_tokens)
        self._max_tokens = request.max_tokens
        self._hides_thoughts = bool(request.thinking and request.thinking.display == "omitted")
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head = head | {"model": job.model_name}

    def _result(self) -> Json:
        content = [block for block in map(self._content, self.blocks) if block]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def _on_start(self) -> Events:
        ending = {"stop_reason": None, "stop_sequence": None}
        message: Json = self._head | {"content": [], **ending, "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def _on_block_start(self, block: Block) -> Events:
        empty = {
            "thought": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": _tool_use(block, {}),
        }[block.kind]
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def _on_delta(self, block: Block, delta: str, logprobs: list[Json]) -> Events:
        if block.kind == "thought" and self._hides_thoughts:
            return []
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: delta})]

    def _on_block_end(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, {"type": "signature_delta", "signature": self._signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def _on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _on_error(self, error: ApiError) -> Events:
        return [error.anthropic_body]

    def _content(self, block: Block) -> Json | None:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "thought":
            shown = "" if self._hides_thoughts else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        if block.cut_short:
            return None
        try:  # no mask keeps a model from a number that is too large for a float
            return _tool_use(block, json.loads(block.text, parse_float=_finite_or_text))
        except (ValueError, RecursionError):  # Python reads no integer or nesting that large
            return None

    def _signature(self, block: Block) -> str:
        """Clients send a thought back only if it has one."""
        return signature_of(block.text) if self._hides_thoughts else block.id

    def _ending(self) -> Json:
        if self.finish_reason == "length":
            has_room = self.choice.generated == self._max_tokens
            reason = "max_tokens" if has_room else "model_context_window_exceeded"
        elif self.finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leaves out those that the cache had."""
        choice = self.choice
        return {
            "input_tokens": len(choice.prompt) - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.generated,
        }


def _tool_use(block: Block, arguments: Json) -> Json:
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _finite_or_text(text: str) -> float | str:
    return number if abs(number := float(text)) < float("inf") else text
