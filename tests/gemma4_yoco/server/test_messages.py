"""`/v1/messages`, through the `anthropic` client and against its types."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.gemma4_yoco.server.agent import (
    ANSWER,
    CALL,
    ORDER,
    RESULT,
    THOUGHT,
    Address,
    Order,
    Ship,
    events_of,
    prompt_of,
)

PATH = "/v1/messages"
USER = {"role": "user", "content": "Hi"}
REQUEST = {"model": "scripted", "max_tokens": 200, "messages": [USER]}
SHIP = {"name": "ship", "input_schema": Ship.model_json_schema()}
NOW = {"name": "now", "input_schema": {"type": "object", "properties": {}}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def client_of(server, **options):
    url = f"http://127.0.0.1:{server.port}"
    return anthropic.Anthropic(
        base_url=url, max_retries=0, timeout=60, **{"api_key": "key"} | options
    )


def ask(server, streamed=False, **fields):
    with client_of(server) as client:
        if not streamed:
            return client.messages.create(**REQUEST | fields)
        with client.messages.stream(**REQUEST | fields) as stream:
            return stream.get_final_message()


def test_thoughts_text_and_calls_are_blocks_in_their_order(server, streamed):
    server.service.script = f"{THOUGHT}Já, so{CALL}<|tool_call>call:now{{}}<tool_call|>"
    message = ask(server, streamed, tools=[SHIP, NOW], **THINKING)
    thought, text, ship, now = message.content
    assert (thought.thinking, text.text) == ("Hm", "Já, so") and thought.signature
    assert (ship.name, Ship(**ship.input).order) == ("ship", ORDER)
    assert (now.name, now.input, message.stop_reason) == ("now", {}, "tool_use")


def test_replies_keep_to_anthropics_types(server):
    server.service.script = f"{THOUGHT}Yes{CALL}"
    request = REQUEST | THINKING | {"tools": [SHIP]}
    assert len(Message.model_validate(server.fetch(PATH, request).json).content) == 3
    events = events_of(server.fetch(PATH, request | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [event["type"] for event in events if event["type"] != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize(
    ("fields", "texts", "ending"),
    [
        ({}, ["Hello"], ("end_turn", None)),
        ({"max_tokens": 20_000}, ["Hello"], ("end_turn", None)),
        ({"max_tokens": 2}, ["He"], ("max_tokens", None)),
        ({"max_tokens": 0}, [], ("max_tokens", None)),
        ({"stop_sequences": ["x", "ll"]}, ["He"], ("stop_sequence", "ll")),
    ],
)
def test_a_message_says_why_it_ended(server, streamed, fields, texts, ending):
    message = ask(server, streamed, **fields)
    assert [block.text for block in message.content] == texts
    assert (message.stop_reason, message.stop_sequence) == ending


def test_arguments_stream_as_they_are_written(serve):
    server = serve()
    server.service.write_until(CALL, "ln 1")
    arguments = ""
    with client_of(server) as client, client.messages.stream(**REQUEST, tools=[SHIP]) as events:
        while not arguments.endswith("Kö"):
            if (event := next(events)).type == "input_json":
                arguments += event.partial_json
        assert server.service.live


def test_a_last_message_of_the_assistants_is_continued(server, streamed):
    message = ask(server, streamed, messages=[USER, {"role": "assistant", "content": "I say:"}])
    assert prompt_of(server.service).endswith("I say:") and message.content[0].text == "Hello"


def test_an_empty_last_message_of_the_assistants_changes_nothing(server):
    for more in ([], [{"role": "assistant", "content": ""}]):
        ask(server, messages=[USER, *more])
    plain, begun = server.service.requests
    assert begun.prompt == plain.prompt


def test_a_note_for_billing_is_no_part_of_the_prompt(server):
    texts = ("x-anthropic-billing-header: cc_version=2.1; cch=4f2a1;", "Be brief.")
    ask(server, system=[{"type": "text", "text": text} for text in texts])
    ask(server, system="Be brief.")
    noted, plain = server.service.requests
    assert noted.prompt == plain.prompt


def test_a_thought_ends_at_its_budget(server):
    server.service.script = THOUGHT + "Yes"
    for budget, thought in ((1, "H"), (REQUEST["max_tokens"], "Hm")):
        message = ask(server, thinking={"type": "enabled", "budget_tokens": budget})
        assert message.content[0].thinking == thought
    assert server.service.requests[-1].constraint is None


def test_a_full_context_is_told_from_max_tokens(server):
    server.service.script = "a" * 2048
    assert ask(server, max_tokens=4096).stop_reason == "model_context_window_exceeded"


def test_a_call_that_is_cut_short_is_left_out(server):
    server.service.script = CALL
    message = ask(server, tools=[SHIP], max_tokens=30)
    assert (message.content, message.stop_reason) == ([], "max_tokens")


def test_usage_sets_cached_tokens_apart_and_adds_up_to_the_count(server, streamed):
    usage = ask(server, streamed, tools=[SHIP], system="Be brief.").usage
    length = len(server.service.requests[0].prompt)
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (length // 4, 6)
    with client_of(server) as client:
        fields = {"model": "scripted", "messages": [USER], "tools": [SHIP]}
        count = client.messages.count_tokens(**fields, system="Be brief.").input_tokens
        assert count == usage.input_tokens + usage.cache_read_input_tokens == length
        longer = client.messages.count_tokens(**fields, system="Be brief." + "a" * 5000)
        assert longer.input_tokens == length + 5000 > server.service.max_model_len
    assert len(server.service.requests) == 1


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto"}, ["ship", "ship"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["ship"]),
        ({"type": "tool", "name": "now"}, ["now"]),
        ({"type": "none"}, []),
    ],
)
def test_tool_choice_binds_the_model(server, choice, names):
    server.service.script = CALL * 2
    content = ask(server, tools=[SHIP, NOW], tool_choice=choice).content
    assert [block.name for block in content if block.type == "tool_use"] == names


def test_the_client_parses_structured_output(server):
    server.service.script = '{"floor": 1, "street": "A" is what I would say'
    with client_of(server) as client:
        message = client.messages.parse(**REQUEST, output_format=Address)
    assert message.parsed_output == Address(street="A", floor=1)


def test_history_gives_the_prompt_that_chat_gives(published):
    server = published
    cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
    source = {"type": "text", "media_type": "text/plain", "data": "Noon is at 12."}
    asked = [{"type": "document", "title": "Notes", "source": source}, cached | {"text": "Time?"}]
    called = [
        {"type": "redacted_thinking", "data": "another server's"},
        {"type": "thinking", "thinking": "A clock.", "signature": "another server's"},
        {"type": "tool_use", "id": "a", "name": "now", "input": {"zone": 1}},
    ]
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    answered = [failed | {"content": [cached | {"text": "stopped"}]}]
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": '{"zone": 1}'}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Notes\nNoon is at 12.\nTime?"},
        {"role": "assistant", "reasoning": "A clock.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: stopped"},
    ]
    tools = [{"type": "function", "function": {"name": "now", "parameters": NOW["input_schema"]}}]
    for more in ([], ["Again"]):
        beside = [cached | {"text": text} for text in more]
        turns = [("user", asked), ("assistant", called), ("user", beside + answered)]
        messages = [{"role": role, "content": content} for role, content in turns]
        system = [cached | {"text": "Be brief."}]
        ask(server, system=system, messages=messages, tools=[NOW], **THINKING)
        translated = prompt_of(server.service)
        after = [{"role": "user", "content": text} for text in more]
        server.chat(chat + after, tools=tools, reasoning_effort="low")
        assert translated == prompt_of(server.service)


def test_a_thought_that_is_not_shown_still_comes_back(published, streamed):
    server = published
    fields = {"tools": [SHIP], "thinking": {"type": "adaptive", "display": "omitted"}}
    thought, call = content = ask(server, streamed, **fields).content
    assert thought.thinking == ""
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [USER, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    ask(server, messages=turns, **fields)
    assert "thought\nHm" in prompt_of(server.service)


def test_an_agent_completes_a_round_trip(shipper, streamed):
    orders = []

    @anthropic.beta_tool
    def ship(express: bool, order: Order) -> str:
        """Sends an order."""
        orders.append(order)
        return RESULT

    with client_of(shipper) as client:
        runner = client.beta.messages.tool_runner(**REQUEST, tools=[ship], stream=streamed)
        assert runner.until_done().content[0].text == ANSWER
    assert orders == [ORDER]


def test_the_key_is_taken_in_either_header(serve):
    server = serve(api_key="key")
    for options in ({}, {"api_key": None, "auth_token": "key"}):
        with client_of(server, **options) as client:
            assert client.messages.create(**REQUEST).content[0].text == "Hello"
    with client_of(server, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as raised:
            client.messages.create(**REQUEST)
        assert raised.value.body["type"] == "error"
        assert raised.value.body["error"]["type"] == "authentication_error"


def test_a_stream_that_fails_says_so(serve):
    server = serve()
    server.service.submit = lambda request: request.on_error(ValueError("a secret"))
    with pytest.raises(anthropic.APIStatusError, match="the server failed"):
        ask(server, streamed=True)


TOO_MANY_CALLS = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "a", "name": "now", "input": {}}] * 129,
}


def said(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "at least 1"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (said({"type": "image"}), "messages[0].content[0] holds image content"),
        (
            said({"type": "document", "source": {"type": "url", "url": "a"}}),
            "only images and audio",
        ),
        (said({"type": "text"}), "messages[0].content[0] cannot be read"),
        (said({"type": "tool_result", "tool_use_id": "a", "content": 3}), "a string or"),
        (said({"type": "tool_result", "tool_use_id": "a"}) | {"system": "a"}, "messages[0] answ"),
        ({"tools": [NOW | {"input_schema": {"type": "null"}}]}, "tools[0].input_schema must"),
        ({"system": "a", "messages": [USER, TOO_MANY_CALLS]}, "messages[1]: List should have"),
        (
            {"output_config": {"effort": "low"}}
            | {"chat_template_kwargs": {"enable_thinking": False}},
            "output_config.effort contradicts",
        ),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "no bash_20250124 tool"),
        ({"tool_choice": {"type": "tool"}}, "go together"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"output_format": {"type": "json_schema", "schema": {"$ref": "#"}}}, "be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(server, path, fields, cause):
    reply = server.fetch(path, REQUEST | fields)
    assert (reply.status, reply.json["type"]) == (400, "error")
    assert reply.json["error"]["type"] == "invalid_request_error"
    assert cause in reply.json["error"]["message"]
