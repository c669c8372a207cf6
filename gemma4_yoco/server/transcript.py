"""Chat's messages and tools, built from the items or blocks of another API."""

import json
import reprlib
from collections import defaultdict
from itertools import groupby
from typing import Any

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.job import Json

_MEDIA = ("image", "audio", "video", "file", "document")

type Said = str | Json  # text, or a part of chat's that holds media


class Transcript:
    """What one role says in a row becomes one message, its texts joined by newlines."""

    def __init__(self) -> None:
        self._turns: list[tuple[str, defaultdict[str, list[Any]]]] = []
        self.place = ""  # in the request, of the item that is being read
        self.places: dict[str, str] = {}  # where each message began, by chat's name for it

    def say(self, role: str, *said: Said) -> None:
        self._turn(role)["content"].extend(said)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant")["reasoning_content"].append(text)

    @property
    def last_role(self) -> str | None:
        return self._turns[-1][0] if self._turns else None

    def call(self, call_id: str, name: str, arguments: object) -> None:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant")["tool_calls"].append(call)

    def answer(self, call_id: str, *said: Said) -> None:
        self._begin("tool").update(content=list(said), tool_call_id=[call_id])

    def as_chat(self, *, unfinished: bool) -> Json:
        """If `unfinished`, the last message is the start of the answer. It may be empty."""
        messages = self._messages()
        if unfinished and not (messages[-1]["content"] or "tool_calls" in messages[-1]):
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": unfinished}

    def _messages(self) -> list[Json]:
        return [
            {"role": role, "content": ""}
            | {key: each if key == "tool_calls" else _joined(each) for key, each in turn.items()}
            for role, turn in self._turns
        ]

    def _turn(self, role: str) -> defaultdict[str, list[Any]]:
        if not self._turns or self._turns[-1][0] != role:
            return self._begin(role)
        return self._turns[-1][1]

    def _begin(self, role: str) -> defaultdict[str, list[Any]]:
        self.places[f"messages[{len(self._turns)}]"] = self.place
        self._turns.append((role, defaultdict(list)))
        return self._turns[-1][1]


def _joined(said: list[Said]) -> str | list[Json]:
    parts: list[Any] = []
    for is_text, run in groupby(said, lambda each: isinstance(each, str)):
        own: list[Any] = list(run)
        parts += [{"type": "text", "text": "\n".join(own)}] if is_text else own
    has_media = any(part["type"] != "text" for part in parts)
    return parts if has_media else "".join(part["text"] for part in parts)


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool
) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def unreadable(part: object, where: str) -> ApiError:
    """The error for an item or a block that matches no form that is read."""
    if not isinstance(part, dict):
        return ApiError(f"{where} must be an object", where, code="invalid_value")
    kind = part.get("type")
    if isinstance(kind, str) and any(medium in kind for medium in _MEDIA):
        cause = "of media, only images and audio are read, from a URL or from base64"
        return ApiError(f"{where} holds {kind} content that cannot be read: {cause}", where)
    cause = f"its type, {reprlib.repr(kind)}, is not read there, or a field is missing or wrong"
    return ApiError(f"{where} cannot be read: {cause}", where, code="invalid_value")
