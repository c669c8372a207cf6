"""What a notation provides."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import Tokenizer
from gemma4_yoco.text.schemas import Schema


class Signature(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: Schema
    strict: bool  # whether `parameters` is enforced, or only advice that may be malformed

    @property
    def enforced(self) -> Schema:
        return self.parameters if self.strict else {"type": "object"}


class CallDelta(NamedTuple):
    """A part of a call. A call's first has its name, and its parts' arguments add up to JSON."""

    name: str | None = None
    arguments: str = ""


class CallReader(ABC):
    """Takes the calls out of a completion, token by token. The grammar makes them well formed."""

    def __init__(self, vocabulary: TokenTable) -> None:
        self.unfinished = False  # whether a call has been named, and has not ended
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @abstractmethod
    def push(self, token_id: int) -> list[CallDelta] | None:
        """None for a token that is no part of a call."""

    def finish(self) -> None:  # noqa: B027
        """The model has ended its turn, which in some notations is the end of a call."""

    def _text(self, token_id: int) -> str:
        """The characters that this token completes."""
        return self._decoder.decode(self._vocabulary.bytes_of(token_id))

    def _begin(self, name: str) -> CallDelta:
        self.unfinished = True
        return CallDelta(name)


class Notation(ABC):
    """The calls of one request's functions."""

    MARKERS: ClassVar[tuple[str, ...]] = ()  # the tokens by which its family is known

    def __init__(self, tokenizer: Tokenizer, vocabulary: TokenTable, grammar: Grammar) -> None:
        self._tokenizer, self._vocabulary, self._grammar = tokenizer, vocabulary, grammar

    @classmethod
    def fits(cls, tokenizer: Tokenizer) -> bool:
        return all(tokenizer.token_id(piece) is not None for piece in cls.MARKERS)

    @abstractmethod
    def rule(self, functions: Sequence[Signature], *, several: bool) -> str:
        """One call or, where the notation has that and `several` allows it, more."""

    @abstractmethod
    def reader(self, prompt: Sequence[int]) -> CallReader:
        """For one completion under `rule`."""


def escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
