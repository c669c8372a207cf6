"""A response, and the events that stream it."""

import itertools
import time
import uuid
from collections.abc import Iterator

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.exchange import event
from gemma4_yoco.server.job import Json, Served
from gemma4_yoco.server.responses.request import ResponsesRequest
from gemma4_yoco.server.translation import Block, Events, Translation, chat_job

_ITEM_PREFIX = {"thought": "rs", "text": "msg", "call": "fc"}
_ECHOED = {
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("reasoning", "top_logprobs", "metadata", "temperature", "top_p"),
}


class ResponsesExchange(Translation):
    def __init__(self, served: Served, fields: Json) -> None:
        request = ResponsesRequest.parse(fields)
        job = chat_job(served, request.as_chat() | {"stream": True}, request.params)
        super().__init__(job, request.stream, request.max_output_tokens)
        # A client that asks for a summary looks nowhere else, so the whole thought goes there.
        self._as_summary = bool(request.reasoning.summary or request.reasoning.generate_summary)
        self._sequence_numbers = itertools.count()
        self._empty = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model_name,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
        }

    def _result(self) -> Json:
        prompt, generated = len(self.choice.prompt), self.choice.generated
        cached = {"cached_tokens": self.choice.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": cached,
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": prompt + generated,
        }
        response = self._empty | {"output": list(map(self._item, self.blocks)), "usage": usage}
        if self.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return response | {"status": "incomplete", "incomplete_details": details}
        return response | {"status": "completed"}

    def _on_start(self) -> Events:
        return [_event(name, response=self._empty) for name in ("created", "in_progress")]

    def _on_block_start(self, block: Block) -> Iterator[Json]:
        item = self._item(block, begun_only=True)
        yield _event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part, _, place = self._names(block)
            yield _event(f"{part}.added", **place, part=self._part(block))

    def _on_delta(self, block: Block, delta: str, logprobs: list[Json]) -> Events:
        _, text, place = self._names(block)
        scores = {"logprobs": logprobs} if block.kind == "text" else {}
        return [_event(f"{text}.delta", **place, delta=delta, **scores)]

    def _on_block_end(self, block: Block) -> Iterator[Json]:
        part, text, place = self._names(block)
        if block.kind == "call":
            yield _event(f"{text}.done", **place, name=block.name, arguments=block.text)
        else:
            scores = {"logprobs": block.logprobs} if block.kind == "text" else {}
            yield _event(f"{text}.done", **place, text=block.text, **scores)
            yield _event(f"{part}.done", **place, part=self._part(block))
        yield _event("output_item.done", output_index=block.index, item=self._item(block))

    def _on_end(self) -> Events:
        response = self._result()
        return [_event(response["status"], response=response)]

    def _on_error(self, error: ApiError) -> Iterator[Json]:
        """Clients look for an error in three places: in its event, beneath it, and in the end."""
        yield from self._begin()
        yield error.body["error"] | error.body | {"type": "error"}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield _event("failed", response=self._empty | failed)

    def _encode(self, events: Events) -> bytes:
        numbered = zip(events, self._sequence_numbers, strict=False)
        return b"".join(event(e | {"sequence_number": at}, e["type"]) for e, at in numbered)

    def _names(self, block: Block) -> tuple[str, str, Json]:
        """How events name a block's one part and that part's text, and where they place them."""
        place = {"item_id": _item_id(block), "output_index": block.index}
        if block.kind == "call":
            return "", "function_call_arguments", place
        if block.kind == "thought" and self._as_summary:
            return "reasoning_summary_part", "reasoning_summary_text", place | {"summary_index": 0}
        text = "output_text" if block.kind == "text" else "reasoning_text"
        return "content_part", text, place | {"content_index": 0}

    def _part(self, block: Block) -> Json:
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text}
            return part | {"annotations": [], "logprobs": list(block.logprobs)}
        kind = "summary_text" if self._as_summary else "reasoning_text"
        return {"type": kind, "text": block.text}

    def _item(self, block: Block, *, begun_only: bool = False) -> Json:
        status = "in_progress" if begun_only else "incomplete" if block.cut_short else "completed"
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        parts = [] if begun_only else [self._part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        key = "summary" if self._as_summary else "content"
        return item | {"type": "reasoning", "summary": [], key: parts}


def _item_id(block: Block) -> str:
    return f"{_ITEM_PREFIX[block.kind]}_{block.id}"


def _event(kind: str, /, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}
