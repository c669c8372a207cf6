"""One Jinja chat template, run as transformers runs it, and what sample conversations show of it.

Templates differ in what they read, and most drop the rest without a word. Rendering a sample tells
which kind this one is, whatever its text.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemma4_yoco.errors import PromptError

type Message = Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_MARK = "SampleMark"  # the text to look for in a rendered sample
_USER = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": _MARK}
_RESULT = {"role": "tool", "tool_call_id": "sample001", "name": "f", "content": "Done"}


class Template:
    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        self._source = source
        self._defaults = {"tools": None, "documents": None, **defaults}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        with _as_prompt_error():
            return self._compiled.render({**self._defaults, **variables, "messages": messages})

    @cached_property
    def variables(self) -> frozenset[str]:
        with _as_prompt_error():
            return frozenset(meta.find_undeclared_variables(_environment().parse(self._source)))

    @cached_property
    def reads_parts(self) -> bool:
        """Whether content may be a list of text parts."""
        as_parts = self._sample(_USER | {"content": [{"type": "text", "text": "Hi"}]})
        return as_parts == self._sample(_USER)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which past reasoning is read."""
        samples = ((key, _calling("f") | {key: _MARK}) for key in REASONING_KEYS)
        return next((key for key, turn in samples if _MARK in self._sample(_USER, turn)), None)

    @cached_property
    def reads_final_reasoning(self) -> bool:
        """Whether the last message's reasoning is rendered though it has no calls."""
        turn = _ANSWER | {"content": "Hello", self.reasoning_key or "reasoning": _MARK}
        return _MARK in self._sample(_USER, turn)

    def thought(self, reasoning: str) -> str:
        """Reasoning with its markers, as it stands at the start of a message with calls."""
        start = self._sample(_USER, _ANSWER).find(_MARK)
        head, call = self.sample_call[:start], self.sample_call[start:]
        text = self._sample(_USER, _calling("f") | {self.reasoning_key or "reasoning": reasoning})
        if not (text.startswith(head) and text.endswith(call)):
            raise PromptError("this model's chat template has no place for an answer's reasoning")
        return text[start : -len(call)]

    @cached_property
    def refuses_text_beside_reasoning(self) -> bool:
        """Whether a message with calls may hold only one of the two."""
        turn = _calling("f") | {"content": "Hello", self.reasoning_key or "reasoning": "Hm"}
        return self.reasoning_key is not None and not self._sample(_USER, turn)

    @cached_property
    def sample_call(self) -> str:
        """A conversation that ends with a call of `f`, or nothing if calls are not rendered."""
        shown = _MARK in self._sample(_USER, _calling(_MARK))
        return self._sample(_USER, _calling("f")) if shown else ""

    @cached_property
    def reads_one_call(self) -> bool:
        """Whether a message's calls after the first are lost."""
        return bool(self.sample_call) and _MARK not in self._sample(_USER, _calling("f", _MARK))

    @cached_property
    def reads_lone_results(self) -> bool:
        """Whether a tool's message is rendered without a call before it."""
        return _MARK in self._sample(_USER, _RESULT | {"content": _MARK})

    @cached_property
    def reads_media_in_results(self) -> bool:
        """Whether an image in a tool's message has a place of its own, as in Gemma 4's."""
        text = {"type": "text", "text": _MARK}
        plain, shown = (
            self._sample(_USER, _calling("f"), _RESULT | {"content": parts})
            for parts in ([text], [text, {"type": "image"}])
        )
        return _MARK in shown and shown != plain and "'text'" not in shown

    @cached_property
    def reads_late_system(self) -> bool:
        """Whether a system message is rendered anywhere but at the start."""
        return _MARK in self._sample(_USER, {"role": "system", "content": _MARK})

    @cached_property
    def reads_whole_schemas(self) -> bool:
        """Whether tools are written as JSON, and not from a few of a schema's keywords."""
        parameters = {"type": "object", "properties": {}, "$defs": {_MARK: {}}}
        function = {"name": "f", "description": "Does", "parameters": parameters}
        return _MARK in self.declaration({"type": "function", "function": function})

    def declaration(self, tool: Mapping[str, Any]) -> str:
        """A short conversation that offers this tool."""
        return self._sample(_USER, tools=[tool])

    @cached_property
    def turn_end(self) -> str:
        """What follows the text of an assistant's last message."""
        return self._sample(_USER, _ANSWER).partition(_MARK)[2]

    @cached_property
    def leaves_turns_unopened(self) -> bool:
        """Whether it ends the turn between two assistant's messages, and begins no other."""
        unopened = f"{_MARK}{self.turn_end}{_MARK}"
        return bool(self.turn_end.strip()) and unopened in self._sample(_USER, _ANSWER, _ANSWER)

    def generation_prompt(self, variables: Mapping[str, Any]) -> str:
        """What opens the assistant's turn after a user's message."""
        without = self._sample(_USER, **{**variables, "add_generation_prompt": False})
        opened = self._sample(_USER, **{**variables, "add_generation_prompt": True})
        return opened[len(without) :] if opened.startswith(without) else ""

    def _sample(self, /, *messages: Message, **variables: Any) -> str:
        """Renders a sample conversation, or gives nothing if the template refuses it."""
        with suppress(PromptError):
            return self.render(messages, {"add_generation_prompt": False, **variables})
        return ""

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """Compiled on first use, so that a broken template does not stop raw prompts."""
        return _environment().from_string(self._source)


def _calling(*names: str) -> dict[str, Any]:
    functions = ({"name": name, "arguments": {"a": "b"}} for name in names)
    calls = [{"id": "sample001", "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class _Generation(ext.Extension):
    """`{% generation %}` marks the text that a fine-tune was trained on, and writes it as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment


@contextmanager
def _as_prompt_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and can raise anything
        cause = " ".join(str(error).split()) or type(error).__name__
        raise PromptError(f"the chat template failed: {cause}") from error


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
