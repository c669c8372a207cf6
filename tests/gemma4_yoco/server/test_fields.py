"""A field that OpenAI or vLLM defines is honoured if it changes the answer, and taken if not."""

import json

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params

from gemma4_yoco.server import fields, protocol
from gemma4_yoco.text import load_tokenizer
from tests.gemma4_yoco.server.scripted import Scripted
from tests.gemma4_yoco.server.test_chat import THOUGHT, TOOLS, WEATHER, prompt
from tests.gemma4_yoco.text.families import (
    GEMMA,
    GEMMA_MARKERS,
    GPT_OSS,
    QWEN,
    TEMPLATES,
    published,
    with_markers,
)

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hi"}
CALL = {"id": "a", "type": "function", "function": {"name": "now", "arguments": '{"zone": 1}'}}
CALLING = {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "noon"}


def ask(server, path=CHAT, **body):
    reply = server.fetch(path, ({"messages": [USER]} if path == CHAT else {"prompt": "Hi"}) | body)
    assert reply.status == 200, reply.text
    if not body.get("stream"):
        return reply.json
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def text(reply):
    [choice] = reply["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@pytest.fixture(params=[CHAT, COMPLETIONS], ids=["chat", "completions"])
def path(request):
    return request.param


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat_params.CompletionCreateParamsBase, protocol.ChatRequest),
        (completion_create_params.CompletionCreateParamsBase, protocol.CompletionRequest),
    ],
)
def test_every_field_of_the_openai_client_is_known(theirs, ours):
    known = {*ours.model_fields, *fields.WITHOUT_EFFECT, *fields._UNSUPPORTED}
    assert set(theirs.__annotations__) - known == set()


def test_fields_that_cannot_change_the_answer_are_taken(server):
    ask(server)
    idle = {"metadata": {"run": "7"}, "service_tier": "flex", "store": True, "priority": 3}
    idle |= {"modalities": ["text"], "verbosity": "low", "use_beam_search": False}
    idle |= {"functions": [], "function_call": "auto"}
    idle |= {"bad_words": [], "stream_options": {"include_usage": True}, "min_tokens": 0.0}
    idle |= {"best_of": 1, "logits_processors": [], "guided_whitespace_pattern": " "}
    ask(server, **idle, reasoning_effort="minimal", chat_template_kwargs={"unread": [1]})
    plain, decorated = server.service.requests
    assert (plain.prompt, plain.params) == (decorated.prompt, decorated.params)


def test_vllms_settings_reach_the_engine(server, path):
    ask(server, path, logit_bias={"7": -100}, min_tokens=3, max_tokens=8.0, cache_salt="tenant")
    [request] = server.service.requests
    params = request.params
    assert (params.logit_bias, params.min_tokens, params.max_tokens) == ({7: -100}, 3, 8)
    assert request.cache_salt == "tenant"


@pytest.mark.parametrize(
    ("body", "answer", "stop_reason"),
    [
        ({}, "Hello", None),
        ({"stop": ["x", "l"]}, "He", "l"),
        ({"stop": "l", "min_tokens": 3}, "Hel", "l"),
        ({"stop": "el", "include_stop_str_in_output": True}, "Hel", "el"),
        ({"stop_token_ids": [1]}, "Hello", 1),
        ({"allowed_token_ids": [1, *GEMMA.encode_rendered("He")]}, "He", None),
    ],
)
def test_where_an_answer_stops_and_why(server, path, body, answer, stop_reason):
    reply = ask(server, path, **body)
    assert (text(reply), reply["choices"][0]["stop_reason"]) == (answer, stop_reason)


def test_a_stop_id_of_the_clients_ends_a_call_unfinished(serve):
    server = serve()
    server.service.script = WEATHER
    submit, stop = server.service.submit, GEMMA.token_id("K")

    def stopping(request):
        report = request.on_token
        request.on_token = lambda t: report(t._replace(finish_reason="stop") if t.id == stop else t)
        submit(request)

    server.service.submit = stopping
    [choice] = ask(server, tools=TOOLS, stop_token_ids=[stop])["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert "tool_calls" not in choice["message"]


@pytest.mark.parametrize(
    ("outputs", "script", "answer"),
    [
        ({"choice": ["yes", "no", ""]}, "no way", "no"),
        ({"regex": r"\d+/\d"}, "12/34", "12/3"),
        ({"json": {"enum": [[1, 2]]}}, "[1, 2]3", "[1, 2]"),
        ({"json": '{"type": "boolean"}'}, "true!", "true"),
        ({"json_object": True}, "{]", "{}"),
        ({"json": {"const": [1]}, "whitespace_pattern": r"\n"}, "[\n1\n]", "[\n1\n]"),
        ({"json": {"properties": {}}, "disable_additional_properties": True}, '{"a":1}', "{}"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, "((x)))", "((x))"),
        ({"grammar": 'start: TEXT "!"\nTEXT: /a+/'}, "aa!!", "aa!"),
        ({"grammar": '?start: "a" N\n%import common.INT -> N'}, "a12b", "a12"),
    ],
)
def test_structured_outputs_bind_the_answer(server, path, outputs, script, answer):
    server.service.script = script
    assert text(ask(server, path, structured_outputs=outputs)) == answer


def test_a_choice_follows_the_thought_and_has_vllms_older_name_too(server):
    server.service.script = THOUGHT + "nope"
    [choice] = ask(server, guided_choice=["yes", "no"], reasoning_effort="max")["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm", "no")


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (["H"], ""),
        (["ell"], "Hel"),
        ([" there", "x"], "Hello ther"),
        (["lol"], "Hello there"),
    ],
)
def test_a_bad_word_is_never_completed(server, path, words, kept):
    server.service.script = "Hello there"
    for choice in ask(server, path, bad_words=words, n=2)["choices"]:
        assert text({"choices": [choice]}).removesuffix("}") == kept  # } is its second choice


@pytest.mark.parametrize(
    ("family", "script"),
    [
        (GEMMA, "<|channel>thought\nHmé, well"),
        (QWEN, "Hmé, well"),
        (GPT_OSS, "<|channel|>analysis<|message|>Hmé, well"),
    ],
    ids=["gemma", "qwen", "gpt-oss"],
)
def test_a_thought_ends_at_its_budget(serve, family, script):
    server = serve(family)
    server.service.script = script

    def thought(budget, **body):
        reply = ask(server, thinking_token_budget=budget, reasoning_effort="high", **body)
        return reply["choices"][0]["message"].get("reasoning", "")

    assert [thought(budget) for budget in (0, 2, 5, -1)] == ["", "Hm", "Hmé,", "Hmé, well"]
    assert thought(3, guided_choice=["yes"]) == "Hmé"  # a grammar has it finish the character


def test_opening_a_thought_within_a_thought_counts_against_the_budget(server):
    server.service.script = "<|channel>" * 30
    [choice] = ask(server, thinking_token_budget=2, return_token_ids=True)["choices"]
    assert choice["token_ids"].index(GEMMA.token_id("<channel|>")) == 1 + len("thought\n") + 2


def test_a_thinking_budget_leaves_gpt_osss_calls_whole(serve):
    server = serve(GPT_OSS)
    server.service.script = '<|channel|>analysis to=functions.weather<|message|>{"city": "Ulm"}'
    [choice] = ask(server, tools=TOOLS, thinking_token_budget=0)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Ulm"}'


def test_reasoning_can_be_left_out(server):
    server.service.script = THOUGHT + "Yes"
    [choice] = ask(server, include_reasoning=False)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Yes"}


def test_a_default_template_variable_holds_until_a_request_sets_it(serve):
    template = "{{ enable_thinking }}{{ messages[0].content }}{{ documents[0].text if documents }}"
    defaults = {"enable_thinking": True}
    server = serve(
        load_tokenizer(None, None, chat_template=template, chat_template_kwargs=defaults)
    )
    for body, expected in [
        ({}, "TrueHi"),
        ({"reasoning_effort": "none", "documents": [{"text": "!"}]}, "FalseHi!"),
    ]:
        assert ask(server, **body, return_prompt_text=True)["prompt_text"] == expected


@pytest.mark.parametrize(("effort", "level"), [("minimal", "low"), ("xhigh", "high")])
def test_efforts_beyond_gpt_osss_own_take_the_nearest(serve, effort, level):
    reply = ask(serve(GPT_OSS), reasoning_effort=effort, return_prompt_text=True)
    assert reply["prompt_text"].startswith(f"Reasoning: {level}<")


def test_token_ids_are_returned(server, path):
    def prompt_ids(reply):
        return (reply if path == CHAT else reply["choices"][0]).get("prompt_token_ids")

    whole, chunks = (ask(server, path, return_token_ids=True, stream=s) for s in (False, True))
    sent, said = server.service.requests[0].prompt, [*GEMMA.encode_rendered("Hello"), 1]
    assert (prompt_ids(whole), whole["choices"][0]["token_ids"]) == (sent, said)
    assert list(map(prompt_ids, chunks)) == [sent, *[None] * (len(chunks) - 1)]
    assert [i for chunk in chunks for i in chunk["choices"][0]["token_ids"]] == said


@pytest.mark.parametrize("stream", [False, True])
def test_the_prompt_is_scored_in_vllms_form(server, path, stream):
    counts = {"logprobs": 2} if path == COMPLETIONS else {"logprobs": True, "top_logprobs": 2}
    replies = ask(server, path, prompt_logprobs=2, stream=stream, **counts)
    holders = [r if path == CHAT else r["choices"][0] for r in (replies if stream else [replies])]
    [(first, *scores)] = (each["prompt_logprobs"] for each in holders if "prompt_logprobs" in each)
    sent = server.service.requests[0].prompt
    assert first is None and [int(next(iter(each))) for each in scores] == sent[1:]
    assert scores[-1]["3"] == {"logprob": -2.0, "rank": 2, "decoded_token": "\0"}


def test_replies_can_name_tokens_by_id_and_count_usage_as_they_go(server):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    body = {"logprobs": 0, "return_tokens_as_token_ids": True, "request_id": "r1"}
    first, second, *_ = ask(server, COMPLETIONS, **body, stream=True, stream_options=usage)
    assert first["choices"][0]["logprobs"]["tokens"] == [f"token_id:{GEMMA.token_id('H')}"]
    assert (second["id"], second["usage"]["completion_tokens"]) == ("cmpl-r1", 2)


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        ({"add_special_tokens": False}, "abcdef"),
        ({"truncate_prompt_tokens": 3}, "<bos>ef"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<bos>ab"),
        ({"truncate_prompt_tokens": -1, "max_tokens": Scripted.max_model_len - 4}, "<bos>def"),
        ({"truncate_prompt_tokens": 9}, "<bos>abcdef"),
    ],
)
def test_how_a_prompt_is_encoded(server, body, seen):
    ask(server, COMPLETIONS, prompt="abcdef", **body)
    assert prompt(server) == seen


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_final_message_is_continued_in_its_form(serve, shared_data, name):
    server = serve(published(shared_data, name))
    server.service.script = " pears"
    body = {"continue_final_message": True, "echo": True, "structured_outputs": {"regex": " pear"}}
    reply = ask(server, messages=[USER, {"role": "assistant", "content": "I say"}], **body)
    assert prompt(server).endswith("I say") and text(reply) == "I say pear"


def thinking(part):
    return CALLING | {"reasoning_content": None, "content": [part, "So"]}


def calling(**function):
    return CALLING | {"tool_calls": [CALL | {"function": CALL["function"] | function}]}


@pytest.mark.parametrize(
    ("message", "result"),
    [
        (CALLING | {"name": "planner", "annotations": [], "audio": None, "refusal": None}, RESULT),
        (CALLING | {"provider_specific_fields": {"a": 1}, "parsed": {}}, RESULT | {"name": "now"}),
        (CALLING | {"reasoning_content": None, "reasoning": "Hm"}, RESULT),
        (CALLING | {"reasoning_content": "", "thinking_blocks": [{"thinking": "Hm"}]}, RESULT),
        (CALLING | {"reasoning": {"id": "encrypted"}, "content": None, "refusal": "So"}, RESULT),
        (
            CALLING
            | {"reasoning_content": None}
            | {
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    {"type": "output_text", "text": "So", "annotations": []},
                    {"type": "tool_use", "id": "a"},
                ]
            },
            RESULT | {"content": ["noon"]},
        ),
        (thinking({"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}), RESULT),
        (thinking({"type": "reasoning", "summary": [{"text": "Hm"}]}), RESULT),
        (CALLING | {"tool_calls": [{"custom": {"name": "now", "input": '{"zone": 1}'}}]}, RESULT),
        (calling(arguments={"zone": 1}), RESULT | {"tool_call_id": None}),
        (CALLING | {"tool_calls": [{"function": CALL["function"], "index": 0}]}, RESULT),
        (
            CALLING | {"tool_calls": None, "function_call": CALL["function"]},
            {"role": "function", "name": "now", "content": "noon"},
        ),
    ],
)
def test_other_servers_messages_give_the_same_prompt(serve, shared_data, message, result):
    server = serve(published(shared_data, "chat_template"))
    ask(server, messages=[USER, CALLING, RESULT])
    expected = prompt(server)
    ask(server, messages=[USER, message, result])
    assert prompt(server) == expected and "Hm" in expected and "response:now" in expected


def test_a_past_call_that_was_cut_short_is_shown_as_it_came(server):
    ask(server, messages=[USER, calling(arguments='{"zone": "Ber'), RESULT])
    assert r'{"arguments": "{\"zone\": \"Ber"}' in prompt(server)


def test_a_result_that_is_an_object_is_shown_as_json(server):
    ask(server, messages=[USER, CALLING, RESULT | {"content": {"hour": "zwölf"}}])
    assert '{"hour": "zwölf"}' in prompt(server)


def test_tools_that_the_template_would_not_show_cannot_be_left_to_the_model(serve):
    server = serve(with_markers("{{ messages[0].content }}", GEMMA_MARKERS))
    reply = server.fetch(CHAT, {"messages": [USER], "tools": TOOLS})
    assert reply.status == 400 and "no place for tools" in reply.text
