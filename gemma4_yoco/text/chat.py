"""Render a conversation as transformers does, except where a template would lose a part of it."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from gemma4_yoco.errors import PromptError
from gemma4_yoco.text.declarations import adapt_tools
from gemma4_yoco.text.messages import (
    PLACEHOLDERS,
    Placeholder,
    adapt_messages,
    check_messages,
    placeholders_in,
)
from gemma4_yoco.text.template import Message, Template

__all__ = ["PER_CONVERSATION", "ChatTemplate", "Message", "check_messages"]

PER_CONVERSATION = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
)


class ChatTemplate:
    """A checkpoint's template, and the one for conversations with tools if it has its own."""

    def __init__(
        self, source: str, defaults: Mapping[str, Any], tool_use: str | None = None
    ) -> None:
        """`defaults` are template variables: special tokens, and those that a user chose."""
        self.defaults = defaults
        self.plain = Template(source, defaults)
        self.tool_use = self.plain if tool_use is None else Template(tool_use, defaults)

    @property
    def variables(self) -> frozenset[str]:
        return self.plain.variables | self.tool_use.variables

    @property
    def sample_call(self) -> str:
        """A conversation that ends with a call of `f`, or nothing if calls are not rendered."""
        return self.tool_use.sample_call

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if add_generation_prompt and continue_final_message:
            raise PromptError("continue_final_message needs add_generation_prompt to be false")
        check_messages(messages)
        tools = variables.get("tools")
        template = self._template_for(messages, tools)
        variables = {**variables, "add_generation_prompt": add_generation_prompt}
        if tools:
            variables["tools"] = adapt_tools(tools, template)
        messages = adapt_messages(messages, template)

        if continue_final_message:
            return _continued(template, messages, variables)
        text = _render(template, messages, variables)
        if add_generation_prompt and _has_text_before_results(messages):
            return _reopened(template, messages, variables, text)
        return text

    def placeholders(self, messages: Sequence[Message], tools: Any) -> list[Placeholder]:
        """In the order in which they are rendered, where results follow their calls' order."""
        if not any(placeholders_in(message.get("content")) for message in messages):
            return []
        adapted = adapt_messages(messages, self._template_for(messages, tools))
        return [part for message in adapted for part in message.get(PLACEHOLDERS, ())]

    def _template_for(self, messages: Sequence[Message], tools: Any) -> Template:
        has_calls = any(message.get("tool_calls") for message in messages)
        return self.tool_use if tools or has_calls else self.plain

    def stop_tokens(self, special: Sequence[str]) -> set[str]:
        """Those of the `special` tokens with which the template ends an answer, or calls."""
        answered, called = self.plain.turn_end.strip(), self.sample_call.rstrip()
        stops = {token for token in special if answered.startswith(token)}
        # What ends both may be a header that the template always writes.
        return stops | {t for t in special if called.endswith(t) and not answered.endswith(t)}


def _render(template: Template, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """Keeps an assistant's messages in one turn, where the template would end it after the first
    and leave the next outside any turn. Gemma 4's first template does, and its second does not."""
    spoken = [at for at, message in enumerate(messages) if message["role"] != "tool"]
    joined = [
        at
        for at, after in pairwise(spoken)
        if messages[at]["role"] == messages[after]["role"] == "assistant"
    ]
    if not (joined and template.leaves_turns_unopened):
        return template.render(messages, variables)
    mark, messages = secrets.token_hex(), list(messages)
    for at in joined:
        messages[at] = _marked(messages[at], mark, strip=True)
    return template.render(messages, variables).replace(mark + template.turn_end, "")


def _continued(template: Template, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """The conversation up to the end of its last message's text."""
    *earlier, last = messages
    if last.get("tool_calls"):
        raise PromptError("continue_final_message cannot continue a message with tool calls")
    mark = secrets.token_hex()

    def around_end(message: Message) -> tuple[str, str]:
        marked = [*earlier, _marked(message, f"{mark} ")]
        before, found, after = _render(template, marked, variables).partition(mark)
        if not found:
            raise PromptError("continue_final_message needs a message that the template renders")
        return before, after

    text, rest = around_end(last)
    reasoning = last["role"] == "assistant" and last.get(template.reasoning_key or "")
    if isinstance(reasoning, str) and reasoning and not template.reads_final_reasoning:
        start, _ = around_end({**last, "content": ""})
        text = start + template.thought(reasoning) + text[len(start) :]
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims a message


def _reopened(
    template: Template, messages: list[Message], variables: Mapping[str, Any], text: str
) -> str:
    """Gemma 4's templates write a call's text after its result and end the turn, and then prompt
    as if the turn were open. So the prompt that would follow a user's message takes that place."""
    opening = template.generation_prompt(variables)
    if not (opening.strip() and template.turn_end.strip()):
        return text
    body = _render(template, messages, {**variables, "add_generation_prompt": False})
    if not (body.endswith(template.turn_end) and text.startswith(body)):
        return text
    header = opening.split()[0]
    return text if header in text[len(body) :] else body + opening


def _has_text_before_results(messages: list[Message]) -> bool:
    """Whether the conversation ends with the results of calls that came with text."""
    last = next((m for m in reversed(messages) if m["role"] != "tool"), messages[-1])
    return bool(last["content"] and (messages[-1]["role"] == "tool" or last.get("tool_responses")))


def _marked(message: Message, mark: str, *, strip: bool = False) -> Message:
    """The message with `mark` after its text."""

    def extended(text: str) -> str:
        return (text.rstrip() if strip else text) + mark

    content = message["content"] or ""
    if isinstance(content, str):
        return {**message, "content": extended(content)}
    *first, last = content
    return {**message, "content": [*first, {**last, "text": extended(last["text"])}]}
