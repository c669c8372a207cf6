"""Qwen3.5's calls. A string is written bare and any other value as JSON, so only the tool's schema
tells the number 3 from the text "3".

    <tool_call>
    <function=weather>
    <parameter=city>
    Paris
    </parameter>
    </function>
    </tool_call>
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from gemma4_yoco.server.calls.base import CallDelta, CallReader, Notation, Signature, escaped
from gemma4_yoco.server.calls.qwen_parameters import END, WORDS, Kinds, Parameters
from gemma4_yoco.server.grammar import Grammar, literal
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import Tokenizer

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>]*)>")
_PARAMETER = re.compile(r"<parameter=([^>]*)>\n")
_NUMBER_SO_FAR = re.compile(r"[-+.0-9eE]{0,64}")
_KINDS_OF = {dict: {"object"}, list: {"array"}, int: {"integer", "number"}, float: {"number"}}


class QwenNotation(Notation):
    MARKERS = (_OPEN, _CLOSE)

    def __init__(self, tokenizer: Tokenizer, vocabulary: TokenTable, grammar: Grammar) -> None:
        super().__init__(tokenizer, vocabulary, grammar)
        self._parameters: dict[str, Parameters] = {}

    @classmethod
    def fits(cls, tokenizer: Tokenizer) -> bool:
        """Other models put JSON between the same two tokens."""
        return super().fits(tokenizer) and "<function=f>" in tokenizer.chat_template.sample_call

    def rule(self, functions: Sequence[Signature], *, several: bool) -> str:
        grammar = self._grammar
        self._parameters = {each.name: Parameters(grammar, each) for each in functions}
        bodies = [
            f"{literal(f'\n<function={name}>\n')} {parameters.rule()}"
            for name, parameters in self._parameters.items()
        ]
        body = f"{grammar.either(bodies)} {literal('</function>\n')}"
        call = f"{grammar.marker(_OPEN)} {body} {grammar.marker(_CLOSE)} space"
        return grammar.rule(f"({call})+" if several else call)

    def reader(self, prompt: Sequence[int]) -> CallReader:
        return _Reader(self._tokenizer, self._vocabulary, self._kinds)

    def _kinds(self, function: str, key: str) -> Kinds:
        return self._parameters[function].kinds(key)


class _Reader(CallReader):
    def __init__(
        self, tokenizer: Tokenizer, vocabulary: TokenTable, kinds: Callable[[str, str], Kinds]
    ) -> None:
        """`kinds` gives the types of a function's parameter."""
        super().__init__(vocabulary)
        self._open, self._close = map(tokenizer.token_id, QwenNotation.MARKERS)
        self._kinds = kinds
        self._called = False
        self._unread, self._name, self._comma = "", "", ""
        self._value: _Value | None = None

    def push(self, token_id: int) -> list[CallDelta] | None:
        if token_id == self._open:
            self._called, self._unread, self._comma = True, "", ""
            return []
        if not self._called:
            return None
        if token_id == self._close:
            self.unfinished, self._unread = False, ""
            return [CallDelta(arguments="}")]
        self._unread += self._text(token_id)
        return list(iter(self._read, None))

    def _read(self) -> CallDelta | None:
        """Takes the next thing that is complete off the unread text."""
        if self._value is not None:
            return self._read_value(self._value)
        if not (tag := (_PARAMETER if self.unfinished else _FUNCTION).search(self._unread)):
            return None
        self._unread = self._unread[tag.end() :]
        if not self.unfinished:
            self._name = tag[1]
            return self._begin(self._name)._replace(arguments="{")
        self._value = _Value(self._kinds(self._name, tag[1]))
        comma, self._comma = self._comma, ","
        return CallDelta(arguments=f'{comma}"{escaped(tag[1])}":')

    def _read_value(self, value: "_Value") -> CallDelta | None:
        text, ended, rest = self._unread.partition(END)
        if ended:
            self._unread, self._value = rest, None
            return CallDelta(arguments=value.write(text) + value.end())
        line = text.rfind("\n")
        safe = line if line >= 0 and END.startswith(text[line:]) else len(text)
        self._unread = text[safe:]
        return CallDelta(arguments=value.write(text[:safe])) if safe else None


class _Value:
    """Turns one value into JSON as it is written. Text is held while its type is in doubt."""

    def __init__(self, kinds: Kinds) -> None:
        self._kinds, self._is_text = kinds, "string" in kinds
        self._words = {w: json for k in kinds & WORDS.keys() for w, json in WORDS[k].items()}
        self._held: str | None = ""

    def write(self, text: str) -> str:
        if self._held is None:
            return escaped(text) if self._is_text else text
        self._held += text
        if self._in_doubt(self._held):
            return ""
        text, self._held = self._held, None
        return f'"{escaped(text)}' if self._is_text else text

    def end(self) -> str:
        if (text := self._held) is None:
            return '"' if self._is_text else ""
        if text in self._words:
            return self._words[text]
        with suppress(ValueError, RecursionError):
            if _KINDS_OF.get(type(json.loads(text, parse_constant=_refuse)), set()) & self._kinds:
                return text
        return f'"{escaped(text)}"'

    def _in_doubt(self, text: str) -> bool:
        if not text or any(word.startswith(text) for word in self._words):
            return True
        if text[0] in "{[":
            return self._is_text and ("object" if text[0] == "{" else "array") in self._kinds
        numeric = self._is_text and self._kinds & {"number", "integer"}
        return bool(numeric and _NUMBER_SO_FAR.fullmatch(text))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
