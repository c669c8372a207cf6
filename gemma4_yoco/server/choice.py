"""One choice of a reply: what it asks of the engine, and what its tokens turn into."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.media.item import MediaSpan
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.server.calls import CallDelta, CallReader
from gemma4_yoco.server.vocabulary import Constraint
from gemma4_yoco.text import TextStream


@dataclass
class Piece:
    """A part of a choice that no later token can change. Streamed or not, a reply is their sum."""

    text: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the request's own stop string or id, if one ended it
    cuts_call: bool = False  # whether the choice ends here, within its last call

    @staticmethod
    def sum(pieces: Sequence["Piece"]) -> "Piece":
        """Without a call that was cut short, which a stream cannot take back."""
        calls = _joined(call for piece in pieces for call in piece.calls)
        return Piece(
            "".join(piece.text for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            calls[:-1] if pieces[-1].cuts_call else calls,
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
    lora: str | None = None
    transfer: object = None  # as the engine's `Request` takes it
    media: tuple[MediaSpan, ...] = ()
    empty: bool = False  # for max_tokens=0: the engine's one token is dropped
    call_reader: CallReader | None = None
    eos_ids: Sequence[int] = ()  # the stop ids with which the model ends its turn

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
        piece, reader = Piece(tokens=[token], finish_reason=token.finish_reason), self.call_reader
        if token.finish_reason == "stop":  # a stop id, which is no part of the text
            piece.stop_reason = token.id if token.id in self.params.stop_token_ids else None
            if reader and token.id in self.eos_ids:
                reader.finish()
        elif reader and (calls := reader.push(token.id)) is not None:
            piece.calls = _joined(calls)
            if not self._called:  # the text has ended, and none of it may follow a call
                piece.text, piece.reasoning = self.stream.flush()
        else:
            piece.text, piece.reasoning = self.stream.push(token.id)

        if piece.finish_reason:
            text, reasoning = self.stream.flush()
            piece.text, piece.reasoning = piece.text + text, piece.reasoning + reasoning
        self._called |= bool(piece.calls)
        if self.stream.stopped:
            piece.finish_reason, piece.stop_reason = "stop", self.stream.stop_string
        piece.cuts_call = bool(piece.finish_reason and reader and reader.unfinished)
        if piece.finish_reason == "stop" and self._called and not piece.cuts_call:
            piece.finish_reason = "tool_calls"
        return piece


def _joined(deltas: Iterable[CallDelta]) -> list[CallDelta]:
    """One for each call that they have anything of."""
    calls: list[tuple[str | None, list[str]]] = []
    for name, arguments in filter(any, deltas):
        if name or not calls:
            calls.append((name, []))
        calls[-1][1].append(arguments)
    return [CallDelta(name, "".join(parts)) for name, parts in calls]
