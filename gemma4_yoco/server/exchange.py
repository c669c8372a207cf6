"""A job, and the bytes in which its API replies."""

import json

from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.job import Job, Json

_DONE = b"data: [DONE]\n\n"


class Exchange:
    """Replies with the job's own JSON, as OpenAI's completions and chat do."""

    def __init__(self, job: Job) -> None:
        self.job, self.streamed = job, job.streamed
        self._begun = False

    def whole(self, pieces: list[list[Piece]]) -> Json:
        return self.job.whole(pieces)

    def events(self, index: int, piece: Piece) -> bytes:
        """What a stream sends for the next piece of choice `index`."""
        first = [] if self._begun else self.job.first_chunks()
        self._begun = True
        return b"".join(map(event, [*first, self.job.chunk(index, piece)]))

    def last_events(self) -> bytes:
        return b"".join(map(event, self.job.last_chunks())) + _DONE

    def error_events(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""
        return event(error.body) + _DONE


def event(value: Json, name: str | None = None) -> bytes:
    """A server-sent event. In ASCII, because some clients split lines at U+2028 and its kin too."""
    data = json.dumps(value, allow_nan=False, separators=(",", ":"))
    return (f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n").encode()
