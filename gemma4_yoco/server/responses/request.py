"""A request for a response, and the chat request that means the same."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gemma4_yoco.server.errors import ApiError, unsupported
from gemma4_yoco.server.fields import WITHOUT_EFFECT
from gemma4_yoco.server.job import Json
from gemma4_yoco.server.protocol import (
    MAX_TOOLS,
    Alternatives,
    Effort,
    Generous,
    Items,
    Name,
    Positive,
    Schema,
    Strict,
)
from gemma4_yoco.server.transcript import Said, Transcript, function_tool, unreadable

_PARAMS = {  # chat's fields, by their names here
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}

# These cannot change the answer. `truncation` could, but a prompt that is too long is refused.
_WITHOUT_EFFECT = WITHOUT_EFFECT | {
    *("stream_options", "client_metadata", "storage_routing", "background_options", "request_id"),
    *("truncation", "context_management", "max_tool_calls", "access_programs", "image"),
}
_NEED_STATE = (
    *("previous_response_id", "conversation", "prompt", "background"),
    *("previous_response", "previous_input_messages"),  # vLLM's
)
# Chat honours, takes or refuses these. All but the first two are vLLM's additions.
_AS_IN_CHAT = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "ignore_eos", "skip_special_tokens"),
    *("stop", "include_stop_str_in_output", "structured_outputs", "include_reasoning"),
    *("chat_template_kwargs", "cache_salt", "vllm_xargs", "kv_transfer_params"),
    *("mm_processor_kwargs", "media_io_kwargs"),
}
# What OpenAI's own tools did in a past turn. The text after them has their outcome.
_HOSTED_ITEMS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output"),
}
_EXAMPLE = [
    {"role": "user", "content": [{"type": "input_text", "text": "What time is it?"}]},
    {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "noon"},
]


class FunctionTool(Generous):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (kind := fields.get("type")) not in ("function", None):
            raise ApiError(f"tools must be functions: there is no {kind} tool here", "tools")
        return fields


class ChosenFunction(Strict):
    type: Literal["function"]
    name: Name

    def as_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenFunction] = Field(max_length=MAX_TOOLS)

    def as_chat(self) -> Json:
        subset = {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": subset}


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Strict):
    format: TextFormat = TextFormat(type="text", schema=None)
    verbosity: Literal["low", "medium", "high"] | None = None  # no model here has this setting


class ReasoningOptions(Strict):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name
    context: str | None = None  # the template decides which past thoughts the model reads
    mode: str | None = None  # no model here has this setting


class ResponsesRequest(Strict, extra="allow"):
    """The fields that are translated. Those that chat reads as they are stay as extras."""

    AS_IN_CHAT: ClassVar[set[str]] = _AS_IN_CHAT

    model: str | None = None
    input: str | Annotated[Items[Json], Field(min_length=1, examples=[_EXAMPLE])]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Positive | None = None
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = Field([])
    top_logprobs: Alternatives = 0
    metadata: Json = Field({})
    enable_response_messages: Literal[False] = False  # vLLM's, for gpt-oss's raw messages

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _NEED_STATE and value:
                raise unsupported(name, "nothing is stored, so send it all as input")
            if name not in {*_NEED_STATE, *_WITHOUT_EFFECT, *_AS_IN_CHAT}:
                raise unsupported(name)
        return self

    @property
    def params(self) -> dict[str, str]:
        """What this request calls the fields and messages of `as_chat`."""
        return _PARAMS | self._transcript.places

    def as_chat(self) -> Json:
        extras = self.model_extra or {}
        fields = {name: value for name, value in extras.items() if name in _AS_IN_CHAT}
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        return fields | {
            "model": self.model,
            **self._transcript.as_chat(unfinished=self._ends_unfinished()),
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.effort,
            **self._tools(),
        }

    def _ends_unfinished(self) -> bool:
        match self.input:
            case [*_, {"role": "assistant", "content": _, "status": "in_progress" | "incomplete"}]:
                return True
        return False

    @cached_property
    def _transcript(self) -> Transcript:
        transcript = Transcript()
        if self.instructions:
            transcript.place = "instructions"
            transcript.say("system", self.instructions)
        if isinstance(self.input, str):
            transcript.place = "input"
            transcript.say("user", self.input)
        else:
            for index, item in enumerate(self.input):
                transcript.place = f"input[{index}]"
                _read_item(item, transcript, transcript.place)
        return transcript

    def _response_format(self) -> Json:
        form = self.text.format
        if form.type != "json_schema":
            return {"type": form.type}
        if form.schema_ is None:
            raise ApiError("text.format.schema is required", "text.format.schema")
        return {"type": form.type, "json_schema": {"name": form.name, "schema": form.schema_}}

    def _tools(self) -> Json:
        tools, choice = self.tools, self.tool_choice
        return {
            "tools": [function_tool(t.name, t.description, t.parameters, t.strict) for t in tools],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _read_item(item: Json, transcript: Transcript, where: str) -> None:
    match item:
        case {"role": "assistant", "tool_calls": [_, *_] as calls}:  # chat's form, as vLLM reads it
            if text := _text(item.get("content"), f"{where}.content"):
                transcript.say("assistant", text)
            for call in calls:
                _read_chat_call(call, transcript, where)
        case {"role": "tool", "tool_call_id": str(id)}:
            transcript.answer(id, *_said(item.get("content"), f"{where}.content"))
        case {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            said = _said(content, f"{where}.content")
            transcript.say("system" if role == "developer" else role, *said)
        case {"type": "reasoning"}:
            key = "content" if item.get("content") else "summary"
            transcript.think(_text(item.get(key), f"{where}.{key}"))
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": given}:
            transcript.call(id, name, given)
        case {"type": "custom_tool_call", "call_id": str(id), "name": str(name), "input": str(a)}:
            transcript.call(id, name, a)
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(id)}:
            transcript.answer(id, *_said(item.get("output"), f"{where}.output"))
        case {"type": "item_reference" | "compaction"}:
            raise ApiError(f"{where} refers to stored items, and nothing is stored here", where)
        case {"type": str(kind)} if kind in _HOSTED_ITEMS:
            pass
        case _:
            raise unreadable(item, where)


def _read_chat_call(call: object, transcript: Transcript, where: str) -> None:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": given}}:
            transcript.call(id, name, given)
        case _:
            raise unreadable(call, f"{where}.tool_calls")


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a string or a list of parts", where, code="invalid_value")
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _said(content: object, where: str) -> list[Said]:
    if content and isinstance(content, list):
        return [_part(part, f"{where}[{index}]") for index, part in enumerate(content)]
    return [_text(content, where)]


def _part(part: Any, where: str) -> Said:
    match part:
        case {"type": "input_image" | "image_url", "image_url": str() | {"url": str()}}:
            return part
        case {"type": "input_audio", "input_audio": {"data": str()}}:
            return part
    return _part_text(part, where)


def _part_text(part: object, where: str) -> str:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise unreadable(part, where)
