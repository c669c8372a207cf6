"""Write grammars in llguidance's Lark: an answer's form, and the turn around it."""

import json
import time
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.text import Tokenizer
from gemma4_yoco.text.channels import HARMONY, Bracketed, Channel, Harmony, channels_after
from gemma4_yoco.text.schemas import Schema

MAX_COMPILE_SECONDS = 2  # of CPU, for one request. llguidance limits each schema, but not their sum

ANY_TEXT = "TEXT?"
SPACE = r"[ \n\t]{1,64}"  # bounded, because a weak model may write nothing else
SHORT_TEXT = "/(?s:.){1,1000}/?"

_COMMON = {"TEXT": "/(?s:.+)/", "space": f"/{SPACE}/?", "comma": 'space "," space'}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ESCAPES = {"json_allow_general_unicode_escapes": True}  # else `\u` must spell a control code


class Grammar:
    """Collects rules. Each method gives an expression to build others from."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}  # llguidance takes 65,525 symbols at most
        self._nested: list[dict[str, Any]] = []
        self._faults: dict[str, str] = {}  # by schema
        self._compile_seconds = 0.0

    def rule(self, body: str) -> str:
        """The name of a rule with this body."""
        return self._named("rule", body)

    def declare(self) -> str:
        """The name of a rule that may refer to itself, and gets its body from `define`."""
        self._rules[name := f"rule{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def either(self, options: Sequence[str]) -> str:
        return self.rule(" | ".join(options))

    def lexeme(self, body: str) -> str:
        """A regular expression in Lark's terms, which costs the parser nothing however long."""
        return self._named("LEXEME", body)

    def one_of(self, words: Sequence[str]) -> str:
        return self.lexeme(" | ".join(literal(word) or "/.{0}/" for word in words))

    def marker(self, piece: str) -> str:
        """That one token, never its spelling in others."""
        return f"<[{self._tokenizer.token_id(piece)}]>"

    def json(self, schema: Schema, whitespace: str | None = None) -> str:
        """On one line, unless `whitespace` is a pattern for what may stand between its tokens."""
        self.fault_of(schema)  # for its cost alone: a fault shows when the grammar is compiled
        spacing: Schema = _ONE_LINE if whitespace is None else {"whitespace_pattern": whitespace}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': spacing | _ESCAPES})}")

    def fault_of(self, schema: Schema) -> str:
        """Why llguidance cannot compile this schema, or nothing if it can."""
        began = time.thread_time()
        if (text := json.dumps(schema)) not in self._faults:
            try:
                fault = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))
            except ValueError as error:
                fault = str(error)
            self._faults[text] = fault
        self._compile_seconds += time.thread_time() - began
        if self._compile_seconds > MAX_COMPILE_SECONDS:
            raise ApiError(f"the schemas take over {MAX_COMPILE_SECONDS} seconds to compile")
        return self._faults[text]

    def nested(self, lark: str) -> str:
        """A whole grammar, whose names are its own."""
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name, "lark_grammar": lark})
        return self.rule(f"@{name}")

    def turn(
        self, prompt: Sequence[int], answer: str | None, calls: str | None, thought: str | None
    ) -> str:
        """From the prompt's end: thinking, then the answer or calls. Text may precede calls.

        `thought` is the text of a thought that the model may open, where the prompt has not.
        """
        channels = channels_after(self._tokenizer, prompt)
        if isinstance(channels, Harmony):
            return self._harmony_turn(channels, answer, calls)
        if answer == ANY_TEXT and calls:
            body = f"{ANY_TEXT} ({calls})?"
        else:
            body = self.either([each for each in (answer, calls) if each])
        if isinstance(channels, Bracketed):
            style = channels.style
            close = f"{self.marker(style.close)} {literal(style.gap)}"
            if channels.current is Channel.THOUGHT:
                return f"{ANY_TEXT} {close} {body}"
            if thought:
                return f"({self.marker(style.open)} {thought} {close})? {body}"
        return body

    def _harmony_turn(self, channels: Harmony, answer: str | None, calls: str | None) -> str:
        start, channel, message, end = map(self.marker, HARMONY)
        next_message = f'{end} {start} "assistant"'
        if channels.current is not Channel.MARKUP:  # the prompt has begun the answer
            return answer or f"{next_message} {calls}"

        def aside(name: str) -> str:
            return f'({channel} "{name}" {message} {ANY_TEXT} {next_message})?'

        endings = [f'{channel} "final" {message} {answer}'] if answer else []
        remark = aside("commentary") if answer == ANY_TEXT else ""
        return f"{aside('analysis')} {remark} {self.either([*endings, *filter(None, [calls])])}"

    def source(self, start: str) -> str:
        """What llguidance compiles."""
        rules = {"start": start, **_COMMON, **self._rules}
        lark = "\n".join(f"{name}: {body}" for name, body in rules.items())
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._nested]})

    def _named(self, prefix: str, body: str) -> str:
        if (name := self._names.get((prefix, body))) is None:
            name = self._names[prefix, body] = f"{prefix}{len(self._rules)}"
            self.define(name, body)
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def regex(pattern: str) -> str:
    """`\\d` and `\\w` match only ASCII, as in JSON Schema."""
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"
