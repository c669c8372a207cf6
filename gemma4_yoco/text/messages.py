"""Check a conversation, and reshape it where its template would drop or refuse a part of it."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from gemma4_yoco.errors import PromptError
from gemma4_yoco.text.template import REASONING_KEYS, Message, Template

type _Draft = dict[str, Any]  # our own copy of a message

_ROLES = ("system", "developer", "user", "assistant", "model", "tool")
_USUAL_ROLE = {"developer": "system", "model": "assistant"}  # few templates know these names
PLACEHOLDERS = "_placeholders"  # the key under which an adapted message keeps its own
_MEDIA = ("image", "audio", "video")


class Placeholder(dict[str, Any]):
    """A part that stands for an image, a clip or a video. Its `text` is the token for that."""

    def __init__(self, modality: str, text: str, given: Any) -> None:
        super().__init__(type=modality, text=text)
        self.given = given


def placeholders_in(content: Any) -> list[Placeholder]:
    parts = content if isinstance(content, list | tuple) else ()
    return [part for part in parts if isinstance(part, Placeholder)]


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
        calls = message.get("tool_calls") or []
        if not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
            raise PromptError(f"{where}.tool_calls must be a list of calls of named functions")
        if isinstance(content, list | tuple):
            for part in content:
                _check_part(part, where)
        elif isinstance(content, Mapping) and role == "tool":
            _result_text(content, where)
        elif not (isinstance(content, str) or (content is None and calls)):
            raise PromptError(f"{where} needs content: a string or a list of text parts")


def _is_call(call: object) -> bool:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _check_part(part: object, where: str) -> None:
    fields = part if isinstance(part, Mapping) else {}
    if fields.get("type") == "text" and isinstance(fields.get("text"), str):
        return
    if isinstance(part, Placeholder):
        return
    for medium in _MEDIA:
        if medium in str(fields.get("type", list(fields))):  # image, image_url, input_audio...
            raise PromptError(f"{where} holds {medium} content, but this input is text-only")
    raise PromptError(f'{where} has a part that is not {{"type": "text", "text": "..."}}')


def _result_text(result: Mapping[str, Any], where: str = "a tool's message") -> str:
    try:
        return json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise PromptError(f"{where} has content that is not JSON: {error}") from None


def text_of(content: Any) -> str:
    """Text parts are joined by newlines, as vLLM does."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def call_arguments(given: Any) -> Mapping[str, Any]:
    """A past call's arguments as an object. Any that were malformed are shown as they came."""
    try:
        value = json.loads(given.strip() or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    return value if isinstance(value, Mapping) else {} if value is None else {"arguments": given}


def adapt_messages(messages: Sequence[Message], template: Template) -> list[Message]:
    """A checked conversation, in a form of which `template` renders every part."""
    drafts = [_adapt(message, template) for message in messages]
    if any(m["role"] == "system" for m in drafts[1:]) and not template.reads_late_system:
        drafts = _with_one_system(drafts)

    adapted: list[Message] = []
    for message, results in _with_results(drafts):
        calls = message.get("tool_calls", [])
        if results and not calls and not template.reads_lone_results:
            raise PromptError("a tool's message must follow an assistant's message with its call")
        if calls and not template.sample_call:
            raise PromptError("this model's chat template has no place for past tool calls")
        if calls:
            results = _in_order(calls, results)
        if len(calls) > 1 and template.reads_one_call:
            for at, call in enumerate(calls):
                rest = {"role": "assistant", "content": ""} if at else message
                own = results[at : at + 1] if at + 1 < len(calls) else results[at:]
                adapted += [{**rest, "tool_calls": [call]}, *own]
        else:
            adapted += [message, *results]
    return adapted


def _adapt(message: Message, template: Template) -> _Draft:
    draft = {key: value for key, value in message.items() if value is not None}
    draft["role"] = _USUAL_ROLE.get(message["role"], message["role"])
    content = draft.setdefault("content", "")
    if isinstance(content, Mapping):
        draft["content"] = _result_text(content)
    elif not isinstance(content, str):
        draft["content"] = _adapt_parts(content, draft["role"], template)
    if media := placeholders_in(content):
        draft[PLACEHOLDERS] = media
    if calls := draft.pop("tool_calls", None):  # templates test for the key, not for a call
        draft["tool_calls"] = [_adapt_call(call) for call in calls]

    reasoning = next(filter(None, map(draft.get, REASONING_KEYS)), None)
    if reasoning and (key := template.reasoning_key):
        draft[key] = reasoning
        if calls and content and template.refuses_text_beside_reasoning:
            draft[key], draft["content"] = f"{reasoning}\n\n{text_of(content)}", ""
    return draft


def _adapt_parts(parts: Sequence[Any], role: str, template: Template) -> Any:
    """Where a template has no place for media, their placeholders go in as text."""
    media = placeholders_in(parts)
    if media and role == "tool" and template.reads_media_in_results:
        texts = [part for part in parts if not isinstance(part, Placeholder)]
        return [{"type": "text", "text": text_of(texts)}, *media]
    if role == "tool" or not template.reads_parts:
        return text_of(parts)
    return [{**part, "type": "text"} for part in parts]


def _adapt_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    parsed = {**function, "arguments": call_arguments(function.get("arguments"))}
    return {**call, "function": parsed}


def _with_one_system(drafts: list[_Draft]) -> list[_Draft]:
    """Joins the system messages at the start. A later one keeps its place, as the user's."""
    count = next((at for at, m in enumerate(drafts) if m["role"] != "system"), len(drafts))
    text = "\n\n".join(text_of(message["content"]) for message in drafts[:count])
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in drafts[count:]]
    media = [part for message in drafts[:count] for part in message.get(PLACEHOLDERS, ())]
    joined = {"content": text} | ({PLACEHOLDERS: media} if media else {})
    return [drafts[0] | joined, *rest] if count else rest


def _with_results(drafts: list[_Draft]) -> list[tuple[_Draft, list[_Draft]]]:
    """Each message with the tools' messages that follow it."""
    groups: list[tuple[_Draft, list[_Draft]]] = []
    for message in drafts:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _in_order(calls: list[dict[str, Any]], results: list[_Draft]) -> list[_Draft]:
    """Results in the order of their calls, since some templates pair them by place and others by
    id. Where ids are missing or repeated, they are paired by place and given ids."""
    ids = [call.get("id") for call in calls]
    answered = [result.get("tool_call_id") for result in results]
    if all(each in ids and ids.count(each) == 1 for each in answered):
        return sorted(results, key=lambda result: ids.index(result.get("tool_call_id")))
    for at, (call, result) in enumerate(zip(calls, results, strict=False)):
        call["id"] = result["tool_call_id"] = f"call{at:05}"  # Mistral's need nine characters
    return results
