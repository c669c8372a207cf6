"""A request for a message, and the chat request that means the same."""

import base64
import json
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gemma4_yoco.server.errors import ApiError, unsupported
from gemma4_yoco.server.job import Json
from gemma4_yoco.server.protocol import MAX_TOOLS, Count, Generous, Items, Name, Schema, Strict
from gemma4_yoco.server.transcript import Said, Transcript, function_tool, unreadable

_PARAMS = {  # chat's fields, by their names here
    "stop": "stop_sequences",
    "response_format": "output_config.format",
}

# These cannot change the answer. `context_management` could, but a prompt too long is refused.
_WITHOUT_EFFECT = {
    *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics"),
    *("context_management", "billing_policy", "fallbacks", "fallback_credit_token"),
    *("server_timeout_minutes", "user_profile_id", "workspace_id"),
}
# Chat reads these as they are. The last three are vLLM's additions.
_AS_IN_CHAT = {
    *("temperature", "top_p", "top_k"),
    *("chat_template_kwargs", "cache_salt", "mm_processor_kwargs"),
}
_EFFORTS = ((4096, "low"), (16384, "medium"))  # for a budget of thinking below so many tokens
_SIGNED = "thought:"  # starts a signature that holds the thought, in base 64
_BILLING = "x-anthropic-billing-header:"  # starts a system block that differs with each request
_EXAMPLE = [
    {"role": "user", "content": "What time is it?"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "now", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "noon"}]},
]

type Content = str | Items[Json]


class Turn(Generous):
    role: Literal["user", "assistant", "system"]
    content: Content


class ClientTool(Generous):
    name: Name
    description: str | None = None
    input_schema: Schema
    input_examples: Items[Json] = Field([])
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_a_schema_of_its_own(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (kind := fields.get("type")) not in ("custom", None):
            raise ApiError(f"tools need an input_schema: there is no {kind} tool here", "tools")
        return fields

    def as_chat(self) -> Json:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return function_tool(self.name, description, self.input_schema, self.strict)


class ToolUse(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise ApiError("tool_choice.name and the type tool go together", "tool_choice")
        if self.name:
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Generous):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=1)
    display: str = "summarized"


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Strict, extra="allow"):
    """The fields that make the prompt. Those that chat reads as they are stay as extras."""

    AS_IN_CHAT: ClassVar[set[str]] = _AS_IN_CHAT

    model: str | None = None
    messages: Annotated[Items[Turn], Field(min_length=1, examples=[_EXAMPLE])]
    system: Content = ""
    tools: Items[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    stop_sequences: Items[str] = Field([])
    max_tokens: Count | None = None
    stream: bool = False

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name == "thread":  # at this code, Anthropic's clients go on without one
                message = "thread is not supported: nothing is stored, so send all the messages"
                raise ApiError(message, name, code="thread_unsupported_request")
            if name not in _WITHOUT_EFFECT | _AS_IN_CHAT and value != []:  # as `mcp_servers` may be
                raise unsupported(name)
        return self

    @property
    def params(self) -> dict[str, str]:
        """What this request calls the fields and messages of `as_chat`."""
        schemas = {
            f"tools.{tool.name}.parameters": f"tools[{index}].input_schema"
            for index, tool in enumerate(self.tools)
        }
        effort = {"reasoning_effort": "thinking" if self.thinking else "output_config.effort"}
        return _PARAMS | effort | schemas | self._transcript.places

    def as_chat(self) -> Json:
        extras, transcript = self.model_extra or {}, self._transcript
        fields = {name: value for name, value in extras.items() if name in _AS_IN_CHAT}
        if form := self.output_config.format or self.output_format:
            schema = {"schema": form.schema_}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields | {
            "model": self.model,
            **transcript.as_chat(unfinished=transcript.last_role == "assistant"),
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "thinking_token_budget": self._budget(),
        }

    def _budget(self) -> int | None:
        """One that `max_tokens` already keeps is left out, since its masks slow decoding."""
        budget = self.thinking.budget_tokens if self.thinking else None
        return budget if budget and budget < (self.max_tokens or 0) else None

    def _effort(self) -> str | None:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking and thinking.type == "disabled":
            return "none"
        if effort or not thinking:
            return effort
        if (budget := thinking.budget_tokens) is None:
            return "medium"
        return next((effort for limit, effort in _EFFORTS if budget < limit), "high")

    @cached_property
    def _transcript(self) -> Transcript:
        transcript = Transcript()
        if system := _system_text(self.system):
            transcript.place = "system"
            transcript.say("system", system)
        for index, turn in enumerate(self.messages):
            content, transcript.place = turn.content or "", f"messages[{index}]"
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            # Results must follow their calls, so they go before any text beside them.
            for at, block in sorted(enumerate(blocks), key=lambda b: "tool_use_id" not in b[1]):
                _read_block(turn.role, block, transcript, f"{transcript.place}.content[{at}]")
        return transcript


class MessagesRequest(CountTokensRequest):
    max_tokens: Count


def signature_of(thought: str) -> str:
    """Holds a thought that the reply does not show, so that it comes back in the next request."""
    return _SIGNED + base64.b64encode(thought.encode()).decode()


def _thought_in(signature: object) -> str:
    if isinstance(signature, str) and signature.startswith(_SIGNED):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNED)).decode()
    return ""  # another server's


def _read_block(role: str, block: Json, transcript: Transcript, where: str) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(thought)}:
            transcript.think(thought or _thought_in(block.get("signature")))
        case "assistant", {"type": "tool_use", "id": str(id), "name": str(name), "input": input}:
            transcript.call(id, name, input)
        case "user", {"type": "tool_result", "tool_use_id": str(id)}:
            said = _said(block.get("content"), f"{where}.content")
            if block.get("is_error"):
                has_text = said and isinstance(said[0], str)
                said[: bool(has_text)] = [f"Error: {said[0] if has_text else ''}"]
            transcript.answer(id, *said)
        case "assistant", {"type": str(kind)} if _is_anthropics_own(kind):
            pass
        case _:
            transcript.say(role, _block(block, where))


def _is_anthropics_own(kind: str) -> bool:
    """An encrypted thought, or what a hosted tool did. The text after them has their outcome."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _system_text(system: Content) -> str:
    """Without Claude Code's note for billing, after which the prefix cache would hold nothing."""
    if isinstance(system, str):
        return system
    texts = (_block_text(block, f"system[{at}]") for at, block in enumerate(system))
    return "\n".join(text for text in texts if not text.startswith(_BILLING))


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a string or a list of blocks", where)
    return "\n".join(_block_text(block, f"{where}[{at}]") for at, block in enumerate(content))


def _said(content: object, where: str) -> list[Said]:
    if isinstance(content, list):
        return [_block(block, f"{where}[{at}]") for at, block in enumerate(content)]
    return [_text(content, where)]


def _block(block: Any, where: str) -> Said:
    match block:
        case {"type": "image" | "audio", "source": {"data": str()} | {"url": str()}}:
            return block
    return _block_text(block, where)


def _block_text(block: Any, where: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"content": content},
        } | {"type": "search_result", "content": content}:
            about = (block.get(key) for key in ("title", "source", "context"))
            return "\n".join([*(a for a in about if isinstance(a, str)), _text(content, where)])
    raise unreadable(block, where)
