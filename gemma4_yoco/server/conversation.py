"""A chat request as its template wants it. What a template would drop unread is refused."""

from typing import Any

from gemma4_yoco.server.body import count_values, parse_object
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.protocol import ChatMessage, ChatRequest
from gemma4_yoco.text import Message, Tokenizer

MAX_VALUES = 2**17  # a template writes them one by one, and a body of millions takes half a minute

_OURS = {"messages", "tools", "add_generation_prompt"}  # variables that the server sets
_ROLE_OF = {
    "reasoning_content": "assistant",
    "tool_calls": "assistant",
    "tool_call_id": "tool",
    "name": "tool",
}


def messages(request: ChatRequest, known: frozenset[str]) -> list[Message]:
    """`known` holds the variables that the template reads."""
    calls: set[str] = set()  # those that a tool's message may answer
    for index, message in enumerate(request.messages):
        where = f"messages[{index}]"
        for name, role in _ROLE_OF.items():
            if getattr(message, name) and message.role != role:
                raise ApiError(f"{where}.{name} is only for the role {role}", f"{where}.{name}")
        if message.tool_calls and "tools" not in known:
            raise ApiError("this model's chat template has no place for past tool calls", where)
        if message.role != "tool":
            calls = {call.id for call in message.tool_calls}
        elif message.tool_call_id not in calls:
            raise ApiError(f"{where} answers no call of the assistant's message before it", where)
    read = [_message(each, f"messages[{index}]") for index, each in enumerate(request.messages)]
    _check_answered(request.messages)
    return read


def _check_answered(conversation: list[ChatMessage]) -> None:
    """A template leaves the place for a missing result open, and the model would fill it."""
    answered: set[str | None] = set()
    for index, message in reversed(list(enumerate(conversation))):
        if missing := [call.id for call in message.tool_calls if call.id not in answered]:
            where = f"messages[{index}]"
            raise ApiError(f"no tool's message answers the call {missing[0]} of {where}", where)
        answered = answered | {message.tool_call_id} if message.role == "tool" else set()


def _message(message: ChatMessage, where: str) -> Message:
    fields = message.model_dump(exclude_defaults=True)
    if message.role == "developer":  # OpenAI's newer name, which few templates know
        fields["role"] = "system"
    if message.role == "assistant":
        fields.setdefault("content", "")
    for index, call in enumerate(fields.get("tool_calls", ())):
        function, param = call["function"], f"{where}.tool_calls[{index}].function.arguments"
        function["arguments"] = parse_object(function["arguments"] or "{}", param, by_model=True)
    return fields


def render(tokenizer: Tokenizer, conversation: list[Message], settings: dict[str, Any]) -> str:
    if count_values([conversation, settings]) > MAX_VALUES:
        raise ApiError(f"messages and tools hold more than {MAX_VALUES:,} JSON values", "messages")
    return tokenizer.render_chat(conversation, **settings)


def variables(request: ChatRequest, known: frozenset[str]) -> dict[str, Any]:
    given: dict[str, Any] = dict(request.chat_template_kwargs)
    if unread := sorted(given.keys() - (known - _OURS)):
        message = f"this model's chat template has no setting {unread[0]}"
        raise ApiError(message, "chat_template_kwargs")
    if not isinstance(given.get("enable_thinking", False), bool):
        raise ApiError("enable_thinking must be true or false", "chat_template_kwargs")

    if (effort := request.reasoning_effort) is not None:
        value: str | bool
        if "reasoning_effort" in known and effort != "none":
            name, value = "reasoning_effort", effort
        elif "enable_thinking" in known:
            name, value = "enable_thinking", effort != "none"
        else:
            raise ApiError(f"this model has no reasoning_effort {effort}", "reasoning_effort")
        if given.setdefault(name, value) != value:
            raise ApiError("reasoning_effort contradicts chat_template_kwargs", "reasoning_effort")
    if request.tools and "tools" in known:
        unseen = {"function": {"strict"}}
        given["tools"] = [t.model_dump(exclude_none=True, exclude=unseen) for t in request.tools]
    return given
