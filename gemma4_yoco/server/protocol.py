"""The requests that the server honours. Any other field is refused, and a null counts as absent."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gemma4_yoco.sampling.params import MAX_LOGPROBS, SamplingParams
from gemma4_yoco.server.errors import ApiError

MAX_CHOICES = 128
MAX_MESSAGES = 1024  # Gemma 4's template takes time quadratic in their number
MAX_TOOLS = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 256

_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
}

type Items[T] = Annotated[list[T], Field(fail_fast=True)]
type Schema = dict[str, Any]
type Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
type Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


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


class StreamOptions(Strict):
    include_usage: bool = False


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: Schema = Field(alias="schema")
    strict: bool = True  # enforced either way


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationRequest(Strict):
    """What both endpoints take. Those from `top_k` on are vLLM's additions."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] | None = None
    logit_bias: dict[str, float] = Field({}, max_length=0)  # some clients always send it
    user: str | None = None  # names the caller, and asks for nothing
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=2)
    stop_token_ids: Items[int] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stream_options and not self.stream:
            raise ApiError("stream_options needs stream to be true", "stream_options")
        form = self.response_format
        if form and (form.type == "json_schema") != (form.json_schema is not None):
            raise ApiError("json_schema and the type json_schema go together", "response_format")
        return self

    @property
    def answer_schema(self) -> Schema | None:
        if (form := self.response_format) is None or form.type == "text":
            return None
        return form.json_schema.schema_ if form.json_schema else {"type": "object"}

    def sampling(self, choice: int, max_tokens: int, logprobs: int | None) -> SamplingParams:
        given = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_p == 0:  # OpenAI's range has it, and the likeliest token is always kept
            given |= {"top_p": 1, "top_k": 1}
        if self.seed is not None:
            given["seed"] = (self.seed + choice) % 2**64
        return SamplingParams(**given, max_tokens=max_tokens, logprobs=logprobs)


class CompletionRequest(GenerationRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = Field(None, ge=1, le=MAX_CHOICES)

    @model_validator(mode="after")
    def _all_are_returned(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ApiError("best_of is not supported, unless it equals n", "best_of")
        return self


class CalledFunction(Strict):
    name: Name
    arguments: str
    parsed_arguments: Any = Field(None, exclude=True)  # the `openai` client's copy of them


class PastCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # left in by clients that join a stream's deltas


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[PastCall] = Field([], max_length=MAX_TOOLS)
    parsed: Any = Field(None, exclude=True)  # the `openai` client's copy of the content
    tool_call_id: str | None = None
    name: str | None = None


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: Name


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(GenerationRequest):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    store: Literal[False] = False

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
    if fault["type"] == "extra_forbidden" or param == "logit_bias":
        return ApiError(f"{param} is not supported", param, code="unsupported_parameter")
    return ApiError(f"{param}: {fault['msg']}", param, code="invalid_value")


def _path(value: Any, fault: Any) -> list[int | str]:
    """Where a fault is in the request, without the names that pydantic gives a union's members."""
    path, missing = [], fault["type"] == "missing"
    for at in fault["loc"][:-1] if missing else fault["loc"]:
        if at in value if isinstance(value, dict) else isinstance(at, int):
            path.append(at)
            value = value[at]
    return [*path, fault["loc"][-1]] if missing else path
