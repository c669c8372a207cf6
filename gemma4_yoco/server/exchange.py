"""A job, and the bytes in which its API replies."""

import json
import re
import uuid

from pydantic_core import to_json

from gemma4_yoco.server.calls import CallDelta
from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.job import Job, Json

_DONE = b"data: [DONE]\n\n"
_GAP = uuid.uuid4().hex  # stands for the text in a template
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")


class Exchange:
    """Replies with the job's own JSON, as OpenAI's completions and chat do."""

    def __init__(self, job: Job) -> None:
        self.job, self.streamed = job, job.streamed
        self._begun = False
        self._templates: dict[tuple[int, str, str, str], list[bytes]] = {}

    def whole(self, pieces: list[list[Piece]]) -> Json:
        return self.job.whole(pieces)

    def events(self, index: int, piece: Piece) -> bytes:
        """What a stream sends for the next piece of choice `index`."""
        if self.job.is_plain(index, piece):
            return self._from_template(index, piece)
        self._templates.clear()  # a new call has a new number
        first = [] if self._begun else self.job.first_chunks()
        self._begun = True
        return b"".join(map(event, [*first, self.job.chunk(index, piece)]))

    def last_events(self) -> bytes:
        return b"".join(map(event, self.job.last_chunks())) + _DONE

    def error_events(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""
        return event(error.body) + _DONE

    def _from_template(self, index: int, piece: Piece) -> bytes:
        """Most of a choice's events differ only in their text, so the rest is encoded once."""
        arguments = "".join(call.arguments for call in piece.calls)
        text, reasoning, rest = (own and _GAP for own in (piece.text, piece.reasoning, arguments))
        if (key := (index, text, reasoning, rest)) not in self._templates:
            blank = Piece(text, reasoning, [CallDelta(arguments=rest)] if rest else [])
            self._templates[key] = event(self.job.chunk(index, blank)).split(f'"{_GAP}"'.encode())
        filling = piece.text or piece.reasoning or arguments
        return json.dumps(filling).encode().join(self._templates[key])


def event(value: Json, name: str | None = None) -> bytes:
    """A server-sent event."""
    data = b"data: %b\n\n" % _to_json(value)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def _to_json(value: Json) -> bytes:
    """In ASCII, because some clients split lines at U+2028 and its kin too."""
    data = to_json(value)  # the standard library takes five times as long
    if b"NaN" in data or b"Infinity" in data:  # which JSON allows only as text
        json.dumps(value, allow_nan=False)
    if data.isascii():
        return data
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0].decode())[1:-1].encode(), data)
