"""Answer another API's request through chat, by regrouping chat's stream into blocks.

Responses and Messages both reply with a list of thoughts, texts and calls, and stream each as a
start, deltas and an end. A reply that is not streamed is the state that its stream ends in.
"""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from gemma4_yoco.server.chat import ChatJob
from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.exchange import Exchange, event
from gemma4_yoco.server.job import Json, Served

type Kind = Literal["thought", "text", "call"]
type Events = Iterable[Json]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""  # the called function's
    deltas: list[str] = field(default_factory=list)  # a call's are its arguments, in JSON
    logprobs: list[Json] = field(default_factory=list)
    cut_short: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.deltas)


def chat_job(served: Served, fields: Json, params: Mapping[str, str]) -> ChatJob:
    """`params` gives the other API's name for a field of chat, by which an error then calls it."""

    def renamed(param: str) -> str:
        heads = (param, re.sub(r"(?<=\]).*", "", param), re.split(r"[.\[]", param)[0])
        return next((params[head] for head in heads if head in params), param)

    try:
        return ChatJob(served, {name: value for name, value in fields.items() if value is not None})
    except ApiError as error:
        if (param := error.param) is None:
            raise
        mentions = rf"messages\[\d+\](\.content\[\d+\]|\.\w+)*|^{re.escape(param)}"
        message = re.sub(mentions, lambda found: renamed(found[0]), str(error))
        raise ApiError(message, renamed(param), status=error.status, code=error.code) from None


class Translation(Exchange, ABC):
    """A subclass writes the events for the reply's start, for each block, and for its end."""

    def __init__(self, job: ChatJob, streamed: bool, max_tokens: int | None) -> None:
        """`job` streams, and may fill the context. `max_tokens` need not fit in it."""
        super().__init__(job)
        self.streamed = streamed
        [self.choice] = job.choices
        if max_tokens is not None and max_tokens <= self.choice.params.max_tokens:
            self.choice.params = replace(self.choice.params, max_tokens=max_tokens or 1)
            self.choice.empty = not max_tokens
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.reasoning_tokens = 0
        self._unwritten: list[Json | None] = []  # tokens since the last delta, as their logprobs

    @abstractmethod
    def _result(self) -> Json:
        """The whole reply, once the last piece has been read."""

    @abstractmethod
    def _on_start(self) -> Events: ...

    @abstractmethod
    def _on_block_start(self, block: Block) -> Events: ...

    @abstractmethod
    def _on_delta(self, block: Block, delta: str, logprobs: list[Json]) -> Events: ...

    @abstractmethod
    def _on_block_end(self, block: Block) -> Events: ...

    @abstractmethod
    def _on_end(self) -> Events: ...

    @abstractmethod
    def _on_error(self, error: ApiError) -> Events: ...

    def whole(self, pieces: list[list[Piece]]) -> Json:
        for piece in pieces[0]:
            list(self._read(piece))
        return self._result()

    def events(self, index: int, piece: Piece) -> bytes:
        return self._encode(self._read(piece))

    def last_events(self) -> bytes:
        return self._encode(self._on_end())

    def error_events(self, error: ApiError) -> bytes:
        return self._encode(self._on_error(error))

    def _encode(self, events: Events) -> bytes:
        return b"".join(event(each, each["type"]) for each in events)

    def _begin(self) -> Events:
        begun, self._begun = self._begun, True
        return () if begun else self._on_start()

    def _read(self, piece: Piece) -> Iterator[Json]:
        yield from self._begin()
        [choice] = self.job.chunk(0, piece)["choices"]
        delta = choice["delta"]
        self._unwritten += choice["logprobs"]["content"] if choice["logprobs"] else [None]
        calls = list(delta.get("tool_calls") or ())
        if calls and not calls[0].get("id"):  # the open call goes on, before any text closes it
            yield from self._write("call", calls.pop(0)["function"]["arguments"])
        if thought := delta.get("reasoning_content"):
            self.reasoning_tokens += len(self._unwritten)
            yield from self._write("thought", thought)
        if text := delta.get("content"):
            yield from self._write("text", text)
        for call in calls:
            function = call["function"]
            if call.get("id"):  # only a call's first piece has one
                yield from self._open("call", call["id"], function["name"])
            if arguments := function.get("arguments"):
                yield from self._write("call", arguments)
        if choice["finish_reason"]:
            self.finish_reason, self.stop_reason = choice["finish_reason"], choice["stop_reason"]
            if self.blocks:
                last = self.blocks[-1]
                ran_out = self.finish_reason == "length"
                last.cut_short = piece.cuts_call if last.kind == "call" else ran_out
                yield from self._on_block_end(last)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self._on_block_end(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        yield from self._on_block_start(self.blocks[-1])

    def _write(self, kind: Kind, delta: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        block, logprobs = self.blocks[-1], _spelling(delta, self._unwritten)
        self._unwritten = []
        block.deltas.append(delta)
        block.logprobs += logprobs
        yield from self._on_delta(block, delta, logprobs)


def _spelling(text: str, tokens: list[Json | None]) -> list[Json]:
    """The last of `tokens`, which spell `text`. Any before them are markers."""
    own, missing = [], len(text.encode())
    for token in reversed(tokens):
        if token is None or missing <= 0:
            break
        own.append(token)
        missing -= len(token["bytes"])
    return own[::-1]
