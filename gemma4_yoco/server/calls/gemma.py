"""Gemma 4's calls: `<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:3}<tool_call|>`."""

from collections.abc import Sequence
from enum import Enum, auto

from gemma4_yoco.server.calls.base import CallDelta, CallReader, Notation, Signature, escaped
from gemma4_yoco.server.calls.gemma_arguments import QUOTE, Arguments
from gemma4_yoco.server.grammar import literal
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import Tokenizer

_OPEN, _CLOSE = "<|tool_call>", "<tool_call|>"


class GemmaNotation(Notation):
    MARKERS = (_OPEN, _CLOSE, QUOTE)

    def rule(self, functions: Sequence[Signature], *, several: bool) -> str:
        grammar = self._grammar
        bodies = [
            f"{literal(f'call:{function.name}')} {Arguments(grammar, function.enforced).rule()}"
            for function in functions
        ]
        call = f"{grammar.marker(_OPEN)} {grammar.either(bodies)} {grammar.marker(_CLOSE)} space"
        return grammar.rule(f"({call})+" if several else call)

    def reader(self, prompt: Sequence[int]) -> CallReader:
        return _Reader(self._tokenizer, self._vocabulary)


class _Reader(CallReader):
    def __init__(self, tokenizer: Tokenizer, vocabulary: TokenTable) -> None:
        super().__init__(vocabulary)
        self._open, self._close, self._quote = map(tokenizer.token_id, GemmaNotation.MARKERS)
        self._head: str | None = None  # `call:name`, while it is being written
        self._json: _JsonWriter | None = None  # from the first call on

    def push(self, token_id: int) -> list[CallDelta] | None:
        if token_id == self._open:
            self._head, self._json = "", _JsonWriter()
            return []
        if self._json is None:
            return None
        if token_id == self._close:
            self.unfinished = False
            return []
        if token_id == self._quote:
            return [CallDelta(arguments=self._json.quote())]
        text = self._text(token_id)
        if self._head is None:
            return [CallDelta(arguments=self._json.write(text))]
        self._head, brace, rest = (self._head + text).partition("{")
        if not brace:
            return []
        name, self._head = self._head.removeprefix("call:"), None
        return [self._begin(name), CallDelta(arguments=self._json.write(brace + rest))]


class _Place(Enum):
    BETWEEN = auto()  # outside any key or string
    BEFORE_KEY = auto()
    KEY = auto()
    QUOTED = auto()  # between two quote tokens
    STRING = auto()  # in a string of plain JSON
    ESCAPE = auto()  # after a backslash in one


class _JsonWriter:
    """Turns arguments into JSON as they are written."""

    def __init__(self) -> None:
        self._place = _Place.BETWEEN
        self._brackets: list[str] = []  # those that are open
        self._key = ""

    def quote(self) -> str:
        self._place = _Place.BETWEEN if self._place is _Place.QUOTED else _Place.QUOTED
        return '"'

    def write(self, text: str) -> str:
        return escaped(text) if self._place is _Place.QUOTED else "".join(map(self._step, text))

    def _step(self, letter: str) -> str:
        match self._place, letter:
            case _Place.STRING, "\\":
                self._place = _Place.ESCAPE
            case _Place.STRING, '"':
                self._place = _Place.BETWEEN
            case ((_Place.STRING | _Place.ESCAPE), _):
                self._place = _Place.STRING
            case _Place.KEY, ":":
                self._place = _Place.BETWEEN
                return f'"{escaped(self._key.rstrip(" "))}":'
            case _Place.KEY, _:
                self._key += letter
                return ""
            case _, " " | "\n" | "\t":
                return ""
            case _, '"':
                self._place = _Place.STRING
            case _Place.BEFORE_KEY, _ if letter != "}":
                self._place, self._key = _Place.KEY, letter
                return ""
            case _:
                self._punctuate(letter)
        return letter

    def _punctuate(self, letter: str) -> None:
        if letter in "{[":
            self._brackets.append(letter)
        elif letter in "}]":
            self._brackets.pop()
        opens_member = letter in "{," and self._brackets[-1] == "{"
        self._place = _Place.BEFORE_KEY if opens_member else _Place.BETWEEN
