"""One choice of a reply: what it asks of the engine, and what its tokens turn into."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.server.tools import Call, CallReader, json_call
from gemma4_yoco.server.vocabulary import Constraint
from gemma4_yoco.text import TextStream


@dataclass
class Piece:
    """A part of a choice that no later token can change. Streamed or not, a reply is their sum."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the request's own stop string or id, if one ended it

    @staticmethod
    def sum(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [call for piece in pieces for call in piece.calls],
            [token for piece in pieces for token in piece.tokens],
            pieces[-1].finish_reason,
            pieces[-1].stop_reason,
        )


@dataclass(eq=False)
class Choice:
    prompt: list[int]
    params: SamplingParams
    stream: TextStream
    constraint: Constraint | None = None
    cache_salt: str | None = None
    empty: bool = False  # for max_tokens=0: the engine's one token is dropped
    call_reader: CallReader | None = None
    answer_is_call: bool = False

    # Known from the first token on.
    cached_tokens: int = field(default=0, init=False)
    prompt_tokens: list[Token] = field(default_factory=list, init=False)
    generated: int = field(default=0, init=False)
    _called: bool = field(default=False, init=False)

    @property
    def prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None

    def push(self, token: Token) -> Piece:
        if self.empty:
            return Piece(finish_reason="length")
        if self.constraint:
            self.constraint.check()
        self.generated += 1
        piece = Piece(tokens=[token], finish_reason=token.finish_reason)
        if token.finish_reason == "stop":  # a stop id, which is no part of the text
            piece.stop_reason = token.id if token.id in self.params.stop_token_ids else None
        elif self.call_reader and self.call_reader.takes(token.id):
            piece.calls += filter(None, [self.call_reader.push(token.id)])
        else:
            piece.text, piece.reasoning = self.stream.push(token.id)

        if piece.finish_reason:
            text, reasoning = self.stream.flush()
            piece.text, piece.reasoning = piece.text + text, piece.reasoning + reasoning
        if self.answer_is_call:
            piece.text = ""
            if piece.finish_reason == "stop":
                piece.calls.append(json_call(self.stream.text))
        self._called |= bool(piece.calls)
        piece.stop_reason = self.stream.stop_string or piece.stop_reason
        if self.stream.stopped or piece.finish_reason == "stop":
            piece.finish_reason = "tool_calls" if self._called else "stop"
        return piece
