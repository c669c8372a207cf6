"""The requests that the server honours. A null counts as absent.

`fields.py` lists the other fields that OpenAI and vLLM define. One that neither does is refused.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gemma4_yoco.sampling.params import MAX_CHOICES, MAX_LOGPROBS, SamplingParams
from gemma4_yoco.server.errors import ApiError, unsupported
from gemma4_yoco.server.fields import acted_on

MAX_MESSAGES = 1024  # Gemma 4's template takes time quadratic in their number
MAX_TOOLS = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_GRAMMAR_LENGTH = 2**14
MAX_WORDS = 4096
MAX_BAD_WORDS = 1024

_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
}


def _whole(value: Any) -> Any:
    """JSON Schema counts 8.0 as an integer, and pandas writes integers so."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


type Items[T] = Annotated[list[T], Field(fail_fast=True)]
type Schema = dict[str, Any]
type Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
type Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
type Positive = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
type Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_whole)]
type Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
type Source = Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal(error, fields) from None


class Generous(Strict, extra="ignore"):
    """For what clients replay or decorate with the fields of other servers."""


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # pads OpenAI's chunks, and leaves their content alone


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool = True  # enforced either way


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Strict):
    json_: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Items[Source] | None = Field(default=None, min_length=1, max_length=MAX_WORDS)
    grammar: Source | None = None
    whitespace_pattern: Source | None = None
    disable_any_whitespace: bool = True  # JSON is on one line, unless there is a pattern
    disable_additional_properties: bool = False
    disable_fallback: bool = True  # there is one backend, and none to fall back to


class GenerationRequest(Strict):
    """What both endpoints take. Those from `top_k` on are vLLM's additions."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), BeforeValidator(_whole)] = 1
    best_of: Positive | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)] | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    echo: bool = False
    top_k: Annotated[int, Field(ge=-1), BeforeValidator(_whole)] | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=2)
    stop_token_ids: Items[int] = Field([], max_length=MAX_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Count = 0
    allowed_token_ids: Items[int] | None = Field(None, min_length=1)
    bad_words: Items[Stop] = Field([], max_length=MAX_BAD_WORDS)
    thinking_token_budget: Count | Literal[-1] = -1  # -1 is no limit
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    add_special_tokens: bool
    truncate_prompt_tokens: Positive | Literal[-1] | None = None  # -1 keeps what fits
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    request_id: str | None = Field(None, max_length=256)
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return super().parse(acted_on(fields))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        form = self.response_format
        if form and (form.type == "json_schema") != (form.json_schema is not None):
            raise ApiError("json_schema and the type json_schema go together", "response_format")
        if self.best_of not in (None, self.n):
            raise ApiError("best_of is not supported, unless it equals n", "best_of")
        return self

    def sampling(
        self, choice: int, max_tokens: int, logprobs: int | None, prompt_logprobs: int | None
    ) -> SamplingParams:
        if self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens}, but at most {max_tokens} tokens may follow"
            raise ApiError(message, "min_tokens")
        given = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_p == 0:  # OpenAI's range has it, and the likeliest token is always kept
            given |= {"top_p": 1, "top_k": 1}
        if self.seed is not None:
            given["seed"] = (self.seed + choice) % 2**64
        given |= {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
        return SamplingParams(**given, max_tokens=max_tokens)


class CompletionRequest(GenerationRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count | None = None
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class CalledFunction(Generous):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Generous):
    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, fields: Any) -> Any:
        match fields:
            case {"custom": {"name": name, "input": text}}:
                return fields | {"function": {"name": name, "arguments": text}}
        return fields


class ChatMessage(Generous):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[dict[str, Any] | str] | dict[str, Any] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None
    thinking_blocks: Items[dict[str, Any]] = []
    tool_calls: Items[PastCall] = Field([], max_length=MAX_TOOLS)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class Function(Generous):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Generous):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Generous):
    name: Name


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Strict):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ChatRequest(GenerationRequest):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    documents: Items[dict[str, str]] = []
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_prompt_text: bool = False

    @model_validator(mode="after")
    def _unambiguous(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens contradicts max_completion_tokens", "max_tokens")
        return self


def _refusal(error: ValidationError, fields: dict[str, Any]) -> ApiError:
    """A union reports a fault for each of its members. The one that got furthest is the cause."""
    faults = [(_path(fields, fault), fault) for fault in error.errors(include_input=False)]
    path, fault = max(
        faults, key=lambda each: (len(each[0]), not each[1]["type"].endswith("_type"))
    )
    param = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in path).lstrip(".")
    if fault["type"] == "extra_forbidden":
        return unsupported(param)
    return ApiError(f"{param}: {fault['msg']}", param, code="invalid_value")


def _path(value: Any, fault: Any) -> list[int | str]:
    """Where a fault is in the request, without the names that pydantic gives a union's members."""
    path, missing = [], fault["type"] == "missing"
    for at in fault["loc"][:-1] if missing else fault["loc"]:
        if at in value if isinstance(value, dict) else isinstance(at, int):
            path.append(at)
            value = value[at]
    return [*path, fault["loc"][-1]] if missing else path
