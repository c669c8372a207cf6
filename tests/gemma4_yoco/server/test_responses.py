"""`/v1/responses`, through the `openai` client and against its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.gemma4_yoco.server.agent import (
    ANSWER,
    CALL,
    ORDER,
    RESULT,
    THOUGHT,
    Address,
    Ship,
    events_of,
    prompt_of,
)
from tests.gemma4_yoco.server.scripted import eventually
from tests.gemma4_yoco.server.test_bad_input import refusal

PATH = "/v1/responses"
SHIP = {"type": "function", "name": "ship", "parameters": Ship.model_json_schema()}
NOW = {"type": "function", "name": "now"}
THINKING = {"reasoning": {"effort": "low"}}


def respond(server, streamed, **fields):
    """The response. A stream must keep to OpenAI's types, and its deltas must add up to it."""
    reply = server.fetch(PATH, {"input": "Hi", "stream": streamed} | fields)
    assert reply.status == 200, reply.text
    if not streamed:
        return Response.model_validate(reply.json)
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(reply))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for item in response.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(deltas) == text_of(item)
    return response


def text_of(item):
    if item.type == "function_call":
        return item.arguments
    [part] = item.content or item.summary
    return part.text


def test_thoughts_text_and_calls_are_items_in_their_order(server, streamed):
    server.service.script = f"{THOUGHT}Já, so{CALL}<|tool_call>call:now{{}}<tool_call|>"
    response = respond(server, streamed, tools=[SHIP, NOW], metadata={"a": "b"}, **THINKING)
    thought, message, ship, now = response.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm", "Já, so")
    assert (ship.name, Ship.model_validate_json(ship.arguments).order) == ("ship", ORDER)
    assert (now.name, now.arguments) == ("now", "{}") and now.call_id != ship.call_id
    assert (response.status, response.metadata) == ("completed", {"a": "b"})


def test_arguments_stream_as_they_are_written(serve):
    server = serve()
    server.service.write_until(CALL, "ln 1")
    arguments = ""
    with server.client.responses.create(input="Hi", tools=[SHIP], stream=True) as events:
        while not arguments.endswith("Kö"):
            if (event := next(events)).type == "response.function_call_arguments.delta":
                arguments += event.delta
        assert server.service.live


@pytest.mark.parametrize(("missing", "status"), [(0, "completed"), (9, "incomplete")])
def test_a_call_is_incomplete_only_if_it_was_cut(server, streamed, missing, status):
    server.service.script = CALL
    most = len(server.service.tokenizer.encode_rendered(CALL)) - missing
    response = respond(server, streamed, tools=[SHIP], max_output_tokens=most)
    assert (response.status, response.output[0].status) == ("incomplete", status)


def test_an_unfinished_last_message_is_continued(server):
    begun = {"role": "assistant", "content": "It is", "status": "incomplete"}
    respond(server, False, input=[{"role": "user", "content": "Time?"}, begun])
    assert prompt_of(server.service).endswith("It is")


def test_vllms_fields_do_what_they_do_in_chat(server):
    assert respond(server, False, stop="ll", priority=0, vllm_xargs={}).output_text == "He"
    assert respond(server, False, structured_outputs={"choice": ["Hey"]}).output_text == "Hey"


def test_usage_counts_what_chat_counts(server, streamed):
    server.service.script = f"{THOUGHT}Yes"
    usage = respond(server, streamed, **THINKING).usage
    chat = server.chat(reasoning_effort="low").usage
    assert (usage.input_tokens, usage.total_tokens) == (chat.prompt_tokens, chat.total_tokens)
    assert usage.input_tokens_details.cached_tokens == chat.prompt_tokens_details.cached_tokens > 0
    assert usage.output_tokens_details.reasoning_tokens == 1 + len("thought\nHm")


def test_a_client_that_asks_for_a_summary_gets_the_thought_there(server, streamed):
    server.service.script = f"{THOUGHT}Yes"
    thought, _ = respond(server, streamed, reasoning={"effort": "low", "summary": "auto"}).output
    assert (thought.summary[0].text, thought.content) == ("Hm", None)


def test_logprobs_are_those_of_the_text_alone(server, streamed):
    server.service.script = f"{THOUGHT}éa"
    _, message = respond(server, streamed, top_logprobs=2, **THINKING).output
    tokens = message.content[0].logprobs
    assert [token.bytes for token in tokens] == [[0xC3], [0xA9], [97]]
    assert [top.logprob for top in tokens[2].top_logprobs] == [-0.5, -2]


def test_max_output_tokens_cuts_the_response_and_need_not_fit(server, streamed):
    response = respond(server, streamed, max_output_tokens=2)
    assert (response.output_text, response.output[0].status) == ("He", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert respond(server, streamed, max_output_tokens=10**6).output_text == "Hello"


def test_sampling_settings_reach_the_engine(server):
    response = respond(server, False, temperature=0.25, top_p=0.5, top_k=7, store=True, user="me")
    params = server.service.requests[0].params
    assert (params.temperature, params.top_p, params.top_k) == (0.25, 0.5, 7)
    assert (response.temperature, response.store) == (0.25, False)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("auto", ["ship"]),
        ("none", []),
        (NOW, ["now"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [NOW]}, ["now"]),
    ],
)
def test_tool_choice_binds_the_model(server, choice, names):
    server.service.script = CALL
    output = respond(server, False, tools=[SHIP, NOW], tool_choice=choice).output
    assert [item.name for item in output if item.type == "function_call"] == names


def test_the_client_parses_structured_output(server):
    server.service.script = '{"floor": 1, "street": "A" is what I would say'
    response = server.client.responses.parse(model="scripted", input="Hi", text_format=Address)
    assert response.output_parsed == Address(street="A", floor=1)


@pytest.mark.parametrize("key", ["content", "summary"])
def test_history_gives_the_prompt_that_chat_gives(published, key):
    server = published
    call = {"name": "now", "arguments": '{"zone": 1}'}
    items = [
        {"role": "developer", "content": "Really."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Time?"}]},
        {"type": "reasoning", "id": "rs_1", key: [{"type": "summary_text", "text": "A clock."}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "phase": "commentary", "content": [{"text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "status": None, **call},
        {"type": "function_call", "call_id": "b", **call},
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
        {"type": "function_call_output", "call_id": "b", "output": [{"text": "later"}]},
    ]
    respond(server, False, instructions="Be brief.", input=items, tools=[NOW], **THINKING)
    translated = prompt_of(server.service)
    calls = [{"id": each, "type": "function", "function": call} for each in "ab"]
    messages = [
        {"role": "system", "content": "Be brief.\nReally."},
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": "Wait.", "reasoning": "A clock.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
        {"role": "tool", "tool_call_id": "b", "content": "later"},
    ]
    tools = [{"type": "function", "function": {"name": "now"}}]
    server.chat(messages, tools=tools, reasoning_effort="low")
    assert translated == prompt_of(server.service) and "A clock." in translated


def test_calls_in_chats_form_are_read_too(server):
    function = {"name": "now", "arguments": {"zone": 1}}
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": "So", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
    ]
    respond(server, False, input=messages)
    server.chat(messages)
    translated, chat = server.service.requests
    assert translated.prompt == chat.prompt


def test_an_agent_completes_a_round_trip(shipper, streamed):
    def ask(items):
        tools = [openai.pydantic_function_tool(Ship, name="ship")]
        fields = {"model": "scripted", "input": items, "tools": tools, **THINKING}
        if not streamed:
            return shipper.client.responses.parse(**fields)
        with shipper.client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    items = [{"role": "user", "content": "Send it."}]
    thought, call = ask(items).output
    assert call.parsed_arguments.order == ORDER
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert ask([*items, thought, call, result]).output_text == ANSWER


def test_an_agent_completes_a_round_trip_in_chat_too(shipper, streamed):
    def ask(messages):
        tools = [openai.pydantic_function_tool(Ship, name="ship")]
        fields = {"model": "scripted", "messages": messages, "tools": tools}
        if not streamed:
            return shipper.client.chat.completions.parse(**fields).choices[0].message
        with shipper.client.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": "Send it."}]
    [call] = (message := ask(messages)).tool_calls
    assert call.function.parsed_arguments.order == ORDER
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert ask([*messages, message, result]).content == ANSWER


def test_a_stream_that_fails_says_so(serve):
    server = serve()
    server.service.submit = lambda request: request.on_error(ValueError("a secret"))
    reply = server.fetch(PATH, {"input": "Hi", "stream": True})
    *_, error, last = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(reply))
    assert (error.type, last.response.error.code) == ("error", "server_error")
    assert "secret" not in reply.text
    with pytest.raises(openai.APIError, match="server failed"):
        list(server.client.responses.create(model="scripted", input="Hi", stream=True))
    eventually(lambda: server.metric("held") == 0)


def schema(value):
    return {"text": {"format": {"type": "json_schema", "name": "a", "schema": value}}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "at least 1"),
        ({"input": [3]}, "input[0]", "dictionary"),
        ({"input": [{"type": "function_call"}]}, "input[0]", "a field is missing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "nothing is stored"),
        ({"input": [{"role": "user", "content": 3}]}, "input[0].content", "a string or"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "input_image content that cannot be read",
        ),
        (
            {"instructions": "a", "input": [{"type": "function_call_output", "call_id": "1"}]},
            "input[0]",
            "input[0] answers no call",
        ),
        ({"input": "a" * 3000}, "input", "context length"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"background": True}, "background", "nothing is stored"),
        ({"max_tokens": 3}, "max_tokens", "not supported"),
        ({"reasoning": {"mode": "pro", "enabled": True}}, "reasoning.enabled", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"temperature": 3}, "temperature", "2"),
        ({"tools": [{"type": "web_search"}]}, "tools", "no web_search tool"),
        ({"tool_choice": NOW}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [NOW]}}, "tool_choice", "not in tools"),
        (schema(None), "text.format.schema", "required"),
        (schema({"$ref": "#"}), "text.format", "text.format cannot be enforced"),
        (schema({"$ref": "other.json"}), "text.format", "cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(server, fields, param, cause):
    error = refusal(server, PATH, json.dumps({"input": "Hi"} | fields).encode())
    assert error["param"] == param and cause in error["message"]
