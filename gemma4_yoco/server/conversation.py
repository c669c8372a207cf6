"""A chat request as `Tokenizer.render_chat` takes it.

Clients replay whole messages, this server's and others', so history is read generously. Only what
leaves the model without a call or its result is refused.
"""

from itertools import pairwise, starmap
from typing import Any, NamedTuple

from gemma4_yoco.errors import PromptError
from gemma4_yoco.media.parts import Given
from gemma4_yoco.media.processor import MediaProcessor
from gemma4_yoco.server.body import count_values
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.protocol import ChatMessage, ChatRequest, PastCall
from gemma4_yoco.text import Message, Tokenizer
from gemma4_yoco.text.chat import PER_CONVERSATION
from gemma4_yoco.text.messages import call_arguments, check_messages, text_of

MAX_VALUES = 2**17  # a template writes them one by one, and a body of millions takes half a minute

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")  # LangChain's copies of `tool_calls`
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three


class Rendered(NamedTuple):
    text: str
    thinking: bool  # whether the text turns it on
    media: list[Given]  # what its placeholders stand for
    last: Message


def render(request: ChatRequest, tokenizer: Tokenizer, media: MediaProcessor) -> Rendered:
    try:
        variables = _variables(request, tokenizer.chat_variables)
        conversation = media.with_placeholders(_messages(request))
        if count_values([conversation, variables]) > MAX_VALUES:
            raise PromptError(f"messages and tools hold more than {MAX_VALUES:,} JSON values")
        opened = request.add_generation_prompt
        _check_results(conversation, may_end_in_calls=opened is False)
        text = tokenizer.chat_template.render(
            joined := _with_calls_joined(conversation),
            variables,
            add_generation_prompt=not request.continue_final_message if opened is None else opened,
            continue_final_message=request.continue_final_message,
        )
    except PromptError as error:
        raise ApiError(str(error), "messages") from None
    thinking = {**tokenizer.chat_template.defaults, **variables}.get("enable_thinking")
    unread = media.in_chat(joined, variables.get("tools"))
    return Rendered(text, bool(thinking), unread, conversation[-1])


def _messages(request: ChatRequest) -> list[Message]:
    return [_message(each, f"messages[{at}]") for at, each in enumerate(request.messages)]


def _message(message: ChatMessage, where: str) -> Message:
    role = "tool" if message.role == "function" else message.role
    content = message.refusal if message.refusal and not message.content else message.content
    thoughts = []
    if isinstance(content, list):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
        if role == "assistant":
            thoughts = [part for part in parts if part.get("type") in _THOUGHT_PARTS]
            copies = _CALL_PARTS if message.tool_calls else ()
            parts = [part for part in parts if part.get("type") not in (*_THOUGHT_PARTS, *copies)]
        content = [_text_part(part) for part in parts] or ""
    if content is None and role in ("assistant", "tool"):
        content = ""
    fields = {"role": role, "content": content, "name": message.name}

    calls = message.tool_calls
    if message.function_call and not calls:  # OpenAI's older form
        calls = [PastCall(function=message.function_call)]
    if role == "assistant":
        fields["reasoning_content"] = _reasoning(message, thoughts + message.thinking_blocks)
        fields["tool_calls"] = [_call(call) for call in calls]
    elif calls:
        raise ApiError(f"{where}.tool_calls is only for the role assistant", f"{where}.tool_calls")
    elif role == "tool":
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _text_part(part: dict[str, Any]) -> dict[str, Any]:
    key = _TEXT_PARTS.get(str(part.get("type")))
    return {"type": "text", "text": part.get(key)} if key else part


def _reasoning(message: ChatMessage, blocks: list[dict[str, Any]]) -> str | None:
    """Servers name it in many ways. What is encrypted, or no text, is of no use to this model."""
    joined = "\n".join(_thoughts_in(blocks))
    names = (message.reasoning_content, message.reasoning, message.thinking, joined)
    return next((text for text in names if text and isinstance(text, str)), None)


def _thoughts_in(value: Any) -> list[str]:
    """A block holds its text or, as Mistral's and OpenAI's do, a list of further blocks."""
    if isinstance(value, dict):
        value = [value.get(key) for key in ("thinking", "reasoning", "summary", "text")]
    if isinstance(value, list):
        return [text for each in value for text in _thoughts_in(each)]
    return [value] if isinstance(value, str) else []


def _call(call: PastCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call_arguments(call.function.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _goes_on(before: Message, message: Message) -> bool:
    """Whether an assistant's message follows one of its own that has calls."""
    return before["role"] == message["role"] == "assistant" and bool(before["tool_calls"])


def _with_calls_joined(conversation: list[Message]) -> list[Message]:
    """Bridges from the Responses API give each call of one turn a message of its own."""
    if not any(starmap(_goes_on, pairwise(conversation))):
        return conversation
    check_messages(conversation)  # while an error can still name the client's own index
    joined = conversation[:1]
    for message in conversation[1:]:
        if _goes_on(before := joined[-1], message):
            texts = {
                key: "\n".join(text_of(each[key]) for each in (before, message) if each[key])
                for key in ("content", "reasoning_content")
            }
            calls = before["tool_calls"] + message["tool_calls"]
            joined[-1] = {**before, **texts, "tool_calls": calls}
        else:
            joined.append(message)
    return joined


def _check_results(conversation: list[Message], *, may_end_in_calls: bool) -> None:
    """A template leaves the place for a missing result open, and the model would fill it."""
    ids: list[str] = []  # of the calls of the message `caller`
    waiting: list[str] = []  # those without a result so far
    caller = ""
    end = [] if may_end_in_calls else [{"role": "end"}]
    for index, message in enumerate([*conversation, *end]):
        where = f"messages[{index}]"
        if waiting and conversation[index - 1]["role"] == message["role"] == "assistant":
            more = [call["id"] for call in message["tool_calls"]]
            ids, waiting = ids + more, waiting + more
        elif message["role"] != "tool":
            if waiting:
                cause = f"no tool's message answers the call {waiting[0]} of {caller}"
                raise ApiError(cause, caller)
            ids = [call["id"] for call in message.get("tool_calls", ())]
            waiting, caller = list(ids), where
        elif (answered := message["tool_call_id"]) in waiting:
            waiting.remove(answered)
        elif waiting and not (answered and waiting[0]):  # without ids, they are paired by place
            del waiting[0]
        elif answered not in ids:
            raise ApiError(f"{where} answers no call of the assistant's message before it", where)


def _variables(request: ChatRequest, known: frozenset[str]) -> dict[str, Any]:
    """`known` holds those that the template reads. Any other cannot change the prompt."""
    given = {k: v for k, v in request.chat_template_kwargs.items() if v is not None}
    if reserved := sorted(PER_CONVERSATION & given.keys()):
        message = f"{reserved[0]} is a field of the request, not of chat_template_kwargs"
        raise ApiError(message, "chat_template_kwargs")
    if not isinstance(given.get("enable_thinking", False), bool):
        raise ApiError("enable_thinking must be true or false", "chat_template_kwargs")
    if request.documents:
        given["documents"] = request.documents
    given = {name: value for name, value in given.items() if name in known}

    for name, value in _effort_variables(request.reasoning_effort, known).items():
        if given.setdefault(name, value) != value:
            raise ApiError("reasoning_effort contradicts chat_template_kwargs", "reasoning_effort")
    if request.tools and "tools" in known:
        unseen = {"function": {"strict"}}
        given["tools"] = [t.model_dump(exclude_none=True, exclude=unseen) for t in request.tools]
    return given


def _effort_variables(effort: str | None, known: frozenset[str]) -> dict[str, str | bool]:
    if effort is None:
        return {}
    thinks, variables = effort not in ("none", "minimal"), dict[str, str | bool]()
    if "enable_thinking" in known:
        variables["enable_thinking"] = thinks
    if "reasoning_effort" in known and effort != "none":
        variables["reasoning_effort"] = _EFFORTS.get(effort, effort)
    if not variables and (thinks or "reasoning_effort" in known):
        raise ApiError(f"this model has no reasoning_effort {effort}", "reasoning_effort")
    return variables
