import json

import openai
import pytest

from tests.gemma4_yoco.server.scripted import eventually
from tests.gemma4_yoco.text.families import GEMMA, GPT_OSS, QWEN

Q = '<|"|>'
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER = f"<|tool_call>call:weather{{city:{Q}Köln{Q},days:2}}<tool_call|>"
NOW = "<|tool_call>call:now{}<tool_call|>"
THOUGHT = "<|channel>thought\nHm<channel|>"
THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
AS_PLACE = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": PLACE}}
}


def named(name):
    return {"type": "function", "function": {"name": name}}


def only(mode, name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}}


def calls(choice):
    functions = (call.function for call in choice.message.tool_calls or ())
    return [(function.name, json.loads(function.arguments)) for function in functions]


def prompt(server):
    ids = server.service.requests[-1].prompt
    return server.service.tokenizer.decode(ids, skip_special_tokens=False)


def test_thinking_arrives_apart_from_the_answer(server, streamed):
    server.service.script = f"{THOUGHT}Yes é"
    reply = server.chat(n=2, streamed=streamed, **THINKING)
    assert prompt(server).startswith("think")
    assert reply.usage.completion_tokens == 2 * 19
    for choice in reply.choices:
        message = choice.message
        assert (message.role, message.reasoning_content) == ("assistant", "Hm")
        assert (message.content, choice.finish_reason) == ("Yes é", "stop")


@pytest.mark.parametrize(
    ("family", "effort", "sign"),
    [(GEMMA, "low", "think<"), (QWEN, "none", "</think>"), (GPT_OSS, "high", "Reasoning: high")],
)
def test_reasoning_effort_reaches_each_familys_template(serve, family, effort, sign):
    server = serve(family)
    server.chat()
    assert sign not in prompt(server)
    server.chat(reasoning_effort=effort)
    assert sign in prompt(server)


def test_logprobs_give_each_tokens_bytes(server, streamed):
    server.service.script = "aé"
    reply = server.chat(logprobs=True, top_logprobs=2, max_completion_tokens=3, streamed=streamed)
    tokens = reply.choices[0].logprobs.content
    assert [token.bytes for token in tokens] == [[97], [0xC3], [0xA9]]
    assert [(top.token, top.logprob) for top in tokens[0].top_logprobs] == [("a", -0.5), ("\0", -2)]


def test_choices_may_begin_in_any_order(serve, streamed):
    server, waiting = serve(), []
    submit = server.service.submit

    def last_first(request):
        waiting.append(request)
        if len(waiting) == 3:
            for each in reversed(waiting):
                submit(each)
                eventually(lambda: not server.service.live)

    server.service.submit = last_first
    choices = server.chat(n=3, logprobs=True, max_tokens=2, streamed=streamed).choices
    assert [(c.index, c.message.content) for c in choices] == [(i, "He") for i in range(3)]
    assert [[token.token for token in c.logprobs.content] for c in choices] == [["H", "e"]] * 3


def test_calls_are_taken_out_of_the_text(server, streamed):
    server.service.script = f"{THOUGHT}Looking é{WEATHER}{NOW}"
    [choice] = server.chat(tools=TOOLS, streamed=streamed, **THINKING).choices
    assert calls(choice) == [("weather", {"city": "Köln", "days": 2}), ("now", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm", "Looking é")
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("script", "fields", "names"),
    [
        ("Hello", {}, []),
        (WEATHER, {"tool_choice": "none"}, []),
        ("Hello", {"tool_choice": named("now")}, ["now"]),
        (WEATHER + NOW, {"tool_choice": named("now")}, ["now"]),
        (NOW + NOW, {"tool_choice": named("now")}, ["now"]),
        ("Hello", {"tool_choice": "required"}, ["now"]),
        (WEATHER + NOW, {"tool_choice": "required"}, ["weather", "now"]),
        (WEATHER + NOW, {"parallel_tool_calls": False}, ["weather"]),
        ("<|tool_call>call:nobody{}<tool_call|>", {}, ["now"]),
        (WEATHER, {"tool_choice": only("auto", "now")}, ["now"]),
        ("Hello", {"tool_choice": only("auto", "now")}, []),
        (NOW + NOW, {"tool_choice": only("required", "now")}, ["now", "now"]),
        (WEATHER, AS_PLACE, ["weather"]),
        ('{"city": "A"}', AS_PLACE, []),
    ],
)
def test_tool_choice_binds_a_model_that_wants_otherwise(server, script, fields, names):
    server.service.script = script
    [choice] = server.chat(tools=TOOLS, **fields).choices
    assert [name for name, _ in calls(choice)] == names
    assert choice.finish_reason == ("tool_calls" if names else "stop")


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_tools_arguments_follow_its_schema(server, strict):
    server.service.script = WEATHER.replace("2", "9")
    tool = {"type": "function", "function": TOOLS[0]["function"] | {"strict": strict}}
    [(_, arguments)] = calls(server.chat(tools=[tool]).choices[0])
    assert (arguments["days"] <= 7) == strict


def test_whatever_call_the_server_gives_can_be_sent_back(server):
    server.service.script = "<|tool_call>call:weather{days:1e999,days:2}<tool_call|>"
    message = server.chat(tools=TOOLS).choices[0].message
    server.chat(
        [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": ""}]
    )
    assert '{"days": 2}' in prompt(server)


def test_calls_in_messages_of_their_own_are_one_turn(server):
    past = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in ("weather", "now")
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"].upper()} for c in past]
    turns = (
        [{"content": "Wait", "tool_calls": past}],
        [{"tool_calls": past[:1]}, {"content": "Wait"}, {"tool_calls": past[1:]}],
    )
    prompts = []
    for turn in turns:
        said = [{"role": "assistant", **message} for message in turn]
        messages = [{"role": "user", "content": "Hi"}, *said, *results]
        server.client.chat.completions.create(model="scripted", messages=messages, tools=TOOLS)
        prompts.append(prompt(server))
    assert prompts[0] == prompts[1] and all(x in prompts[0] for x in ("Wait", "WEATHER", "NOW"))


def test_a_call_that_is_cut_short_is_left_out(server):
    server.service.script = NOW + WEATHER
    [choice] = server.chat(tools=TOOLS, max_tokens=20).choices
    assert (calls(choice), choice.message.content) == ([("now", {})], None)
    assert choice.finish_reason == "length"


@pytest.mark.parametrize(
    ("family", "before", "fields"),
    [
        (GEMMA, THOUGHT, THINKING),
        (QWEN, "Hm</think>\n\n", {}),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>",
            {},
        ),
    ],
)
def test_a_schema_binds_the_answer_and_leaves_thinking_free(serve, family, before, fields):
    server = serve(family)
    server.service.script = before + '{"city": "A" is what I would say'
    message = server.chat(**AS_PLACE, **fields).choices[0].message
    assert message.reasoning_content == "Hm"
    assert json.loads(message.content)["city"] == "A"


def test_another_family_can_be_made_to_call_but_not_asked(serve, builtin, streamed):
    server = serve(builtin)
    server.service.script = '{"name": "weather", "arguments": {"city": "}"}}'
    [choice] = server.chat(tools=TOOLS, tool_choice="required", stop="}", streamed=streamed).choices
    assert (calls(choice), choice.finish_reason) == ([("weather", {"city": "}"})], "tool_calls")
    assert not choice.message.content
    with pytest.raises(openai.BadRequestError, match="only Gemma 4"):
        server.chat(tools=TOOLS)


def test_gemma_may_think_before_a_call_when_thinking_is_off(server):
    server.service.script = f"{THOUGHT}{WEATHER}\n{NOW}\n"
    for tool_choice in ("auto", "required"):
        [choice] = server.chat(tools=TOOLS, tool_choice=tool_choice).choices
        assert (choice.message.reasoning, choice.message.content) == ("Hm", None)
        assert [name for name, _ in calls(choice)] == ["weather", "now"]


def test_a_round_of_tool_use_in_gemmas_published_template(serve, gemma):
    server = serve(gemma, 262144)
    server.service.script = THOUGHT + WEATHER
    history = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    options = {"tools": TOOLS, "reasoning_effort": "medium"}
    for streamed in (False, True):
        message = server.chat(history, **options, tool_choice="required", streamed=streamed)
        message = message.choices[0].message
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "No."}
        server.chat([*history, message.model_dump(), answer], **options, tool_choice="none")
        assert prompt(server).startswith("<bos><|turn>system\n<|think|>\nBe brief.<|tool>declar")
        assert prompt(server).endswith(
            f"<|turn>model\n<|channel>thought\nHm\n<channel|>{WEATHER}"
            f"<|tool_response>response:weather{{value:{Q}No.{Q}}}<tool_response|>"
        )

    message.content = "Looking"
    server.chat([*history, message.model_dump(), answer])
    assert prompt(server).endswith("<tool_response|>Looking<turn|>\n<|turn>model\n")

    message.content, server.service.script = None, "Dry"
    reply = server.chat([*history, message.model_dump(), answer | {"content": "<|channel>"}])
    assert reply.choices[0].message.content == "Dry"
