"""What the two endpoints share: the model that is served, and the frame of a reply."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from gemma4_yoco.server.choice import Choice, Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.protocol import GenerationRequest
from gemma4_yoco.server.vocabulary import Constraint, TokenTable
from gemma4_yoco.text import Tokenizer

type Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes
_CUT_SLACK = 256  # the most tokens that cutting a text short could add


@dataclass(frozen=True)
class Served:
    name: str
    tokenizer: Tokenizer
    vocabulary: TokenTable
    vocab_size: int
    max_model_len: int
    max_sequences: int  # that the server holds at once
    other_names: tuple[str, ...] = ()  # which requests may use too

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, *self.other_names):
            message = f"the model here is {self.name}, not {name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def encode(self, text: str, encode: Callable[[str], list[int]], param: str) -> list[int]:
        """A text far over the context is refused from its start, since all of it takes seconds."""
        size = 8 * (self.max_model_len + _CUT_SLACK)
        while size < len(text):
            if len(encode(text[:size])) > self.max_model_len + _CUT_SLACK:
                raise self._too_long(f"the prompt has over {self.max_model_len} tokens", param)
            size *= 2
        return encode(text)

    def room(self, prompt: list[int], max_tokens: int | None, param: str) -> int:
        """How many tokens can follow the prompt. It is at least `max_tokens`."""
        room, size = self.max_model_len - len(prompt), f"the prompt has {len(prompt)} tokens"
        if room < 1:
            raise self._too_long(f"{size}, which leaves no room for another", param)
        if room < (max_tokens or 0):
            raise self._too_long(f"{size}, and max_tokens asks for {max_tokens} more", param)
        return room

    def _too_long(self, cause: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.max_model_len} tokens: {cause}"
        return ApiError(message, param, code="context_length_exceeded")


class Job(ABC):
    """A request that has been checked and tokenised, and how its reply is written."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, served: Served, request: GenerationRequest, prompts: int) -> None:
        served.check_name(request.model)
        if prompts * request.n > served.max_sequences:
            raise ApiError(
                f"{prompts * request.n} choices are more than the {served.max_sequences} that this "
                "server holds at once"
            )
        self.choices: list[Choice] = []  # `n` for each prompt
        self.streamed = request.stream
        self._served, self._request = served, request
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._id, self._created = f"{self.ID_PREFIX}-{uuid.uuid4().hex}", int(time.time())

    @abstractmethod
    def _write(self, index: int, piece: Piece) -> Json:
        """An entry of `choices`, less its index and finish reason. Pieces come in order."""

    def whole(self, pieces: list[list[Piece]]) -> Json:
        choices = [self._entry(index, Piece.sum(own)) for index, own in enumerate(pieces)]
        return self._frame(self.OBJECT, choices) | {"usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        """What a stream sends just before its first token."""
        return []

    def chunk(self, index: int, piece: Piece) -> Json:
        chunk = self._frame(self.CHUNK_OBJECT, [self._entry(index, piece)])
        return chunk | {"usage": None} if self._with_usage else chunk

    def last_chunks(self) -> list[Json]:
        usage = self._frame(self.CHUNK_OBJECT, []) | {"usage": self._usage()}
        return [usage] if self._with_usage else []

    def _constraint(self, lark: str, param: str) -> Constraint:
        for name in ("ignore_eos", "stop_token_ids"):
            if getattr(self._request, name):
                raise ApiError(f"{name} cannot be used with {param}, which decides the end", name)
        return self._served.vocabulary.constraint(lark, param)

    def _entry(self, index: int, piece: Piece) -> Json:
        ending = {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
        return {"index": index, **self._write(index, piece), **ending}

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created}
        return head | {"model": self._served.name, "choices": choices}

    def _usage(self) -> Json:
        firsts = self.choices[:: self._request.n]  # a prompt counts once, whatever `n`
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(choice.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }
