"""Render a conversation with a checkpoint's Jinja template, as transformers does."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemma4_yoco.errors import PromptError

type Message = Mapping[str, Any]

PER_CONVERSATION = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
)

_ROLES = ("system", "developer", "user", "assistant", "model", "tool")
_MEDIA = ("image", "audio", "video")


class ChatTemplate:
    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        self._source = source
        self._defaults = {"tools": None, "documents": None, **defaults}

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        check_messages(messages)
        return self._render([self._readable(message) for message in messages], **variables)

    @cached_property
    def variables(self) -> frozenset[str]:
        with _as_prompt_error():
            return frozenset(meta.find_undeclared_variables(_environment().parse(self._source)))

    def _render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        with _as_prompt_error():
            return self._template.render({**self._defaults, **variables, "messages": messages})

    def _readable(self, message: Message) -> Message:
        """Join text parts by newlines, as vLLM does, for a template that knows only strings."""
        content = message.get("content")
        if content is None or isinstance(content, str) or self._reads_parts:
            return message
        return {**message, "content": "\n".join(part["text"] for part in content)}

    @cached_property
    def _reads_parts(self) -> bool:
        as_string = [{"role": "user", "content": "Hi"}]
        as_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        try:
            return self._render(as_parts) == self._render(as_string)
        except PromptError:
            return False

    @cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so that a broken template does not stop raw prompts."""
        return _environment().from_string(self._source)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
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


def check_messages(messages: object) -> None:
    """Refuse what a template would render as nonsense, or drop without a word."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise PromptError("a conversation must be a non-empty list of messages")
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise PromptError(f"{where} must be an object with a role and content")
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            roles = ", ".join(_ROLES)
            raise PromptError(f"{where} needs one of the roles {roles}, not {reprlib.repr(role)}")
        if isinstance(content, list | tuple):
            for part in content:
                _check_part(part, where)
        elif not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise PromptError(f"{where} needs content: a string or a list of text parts")


def _check_part(part: object, where: str) -> None:
    fields = part if isinstance(part, Mapping) else {}
    if fields.get("type") == "text" and isinstance(fields.get("text"), str):
        return
    for medium in _MEDIA:
        if medium in str(fields.get("type", list(fields))):  # image, image_url, input_audio...
            raise PromptError(f"{where} holds {medium} content, but gemma4-yoco is text-only")
    raise PromptError(f'{where} has a part that is not {{"type": "text", "text": "..."}}')


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
