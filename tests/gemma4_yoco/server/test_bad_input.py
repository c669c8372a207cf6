import json
import socket
import time

import pytest

from gemma4_yoco.server import body, conversation, protocol
from gemma4_yoco.server.schema import MAX_SCHEMA_BYTES
from tests.gemma4_yoco.server.scripted import Scripted
from tests.gemma4_yoco.text.families import GEMMA, GPT_OSS, QWEN, published
from tests.gemma4_yoco.text.test_templates import doubling

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Hi"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Done"}
MANY = {"enum": [0] * conversation.MAX_VALUES}
TOOL = {"type": "function", "function": {"name": "f"}}


def refusal(server, path, data, status=400, **options):
    reply = server.fetch(path, data, **options)
    assert reply.status == status, reply.text
    assert not server.service.live
    [error] = reply.json.values()
    assert list(error) == ["message", "type", "param", "code"]
    assert len(reply.text) < 2000
    return error


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def outputs(**fields):
    return {"structured_outputs": fields}


def called(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a"} {}', "not valid JSON"),
        (b'["a"]', "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid UTF-8"),
        (b'{"prompt": "a", "stop": "\\ud83d"}', "not valid UTF-8"),
        (b'{"\\ud83d": 1, "\\ud83d": 1}', "more than once"),
        (b'{"prompt": "a", "temperature": NaN}', "not a finite number"),
        (b'{"prompt": "a", "temperature": 1e999}', "not a finite number"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a":' * (body.MAX_DEPTH + 1) + b"1" + b"}" * (body.MAX_DEPTH + 1), "64 levels"),
        (b"[" * 10**6, "64 levels"),
        (json.dumps(dict.fromkeys(range(body.MAX_KEYS + 1))).encode(), "1024 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body(server, data, cause):
    assert cause in refusal(server, "/v1/completions", data)["message"]


def test_what_clients_really_send_is_taken(server):
    usual = {
        "prompt": "🙂",
        "suffix": None,
        "logit_bias": {},
        "best_of": 1,
        "user": "me",
        "stop": [],
    }
    data = b"\xef\xbb\xbf" + json.dumps(usual).encode()
    assert server.fetch("/v1/completions", data).status == 200


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": 3}, "prompt", "valid string"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [[5], []]}, "prompt", "empty"),
        ({"prompt": [5, True]}, "prompt[1]", "integer"),
        ({"prompt": [[5], [5, "a"]]}, "prompt[1][1]", "integer"),
        ({"prompt": [300]}, "prompt", "outside the vocabulary"),
        ({"prompt": [5, 2**70]}, "prompt", "token ids"),
        ({"prompt": [5] * 2048}, "prompt", "context length is 2048"),
        ({"prompt": "a" * 2047}, "prompt", "has 2048 tokens"),
        ({"prompt": "a" * 10**6}, "prompt", "over 2048 tokens"),
        ({"prompt": ["a"] * 9, "n": 128}, None, "1152 choices"),
        ({"max_tokens": 2047}, "prompt", "asks for 2047 more"),
        ({"max_tokens": "3"}, "max_tokens", "integer"),
        ({"temperature": 10**400}, "temperature", "number"),
        ({"stream": 1}, "stream", "boolean"),
        ({"max_tokens": 2.5}, "max_tokens", "integer"),
        ({"min_tokens": 17}, "min_tokens", "at most 16"),
        ({"allowed_token_ids": [300]}, "allowed_token_ids", "outside the vocabulary"),
        ({"use_beam_search": True}, "use_beam_search", "not supported: draw"),
        ({"bad_words": [""]}, "bad_words[0]", "at least 1"),
        (outputs(regex="ab") | {"bad_words": ["ab"]}, "bad_words", "forbids every token"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "or equal to 0"),
        (outputs(choice=[]), "structured_outputs.choice", "at least 1"),
        (outputs(regex="("), "structured_outputs", "cannot be enforced"),
        (outputs(regex="a", choice=["a"]), "structured_outputs", "takes one of"),
        (outputs(regex="a") | schema({}), "structured_outputs", "not both"),
        (outputs(regex="a") | {"allowed_token_ids": [2]}, "allowed_token_ids", "decides the end"),
        (outputs(json="{"), "structured_outputs.json", "not valid JSON"),
        (outputs(grammar="root ::= none"), "structured_outputs", "neither Lark nor GBNF"),
        (outputs(grammar="start: none"), "structured_outputs", "cannot be enforced"),
        (outputs(structural_tag="{}"), "structured_outputs.structural_tag", "not supported"),
        (schema({"type": "string", "format": "iri"}), "response_format", "iri"),
        ({"stop": [""]}, "stop[0]", "at least 1"),
        ({"stop": ["a"] * (protocol.MAX_STOPS + 1)}, "stop", "at most 32"),
        ({"stop_token_ids": [300]}, None, "outside the vocabulary"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"suffix": "a"}, "suffix", "not supported"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5", "100"),
        ({"logit_bias": {"five": 1}}, None, "token id of logit_bias"),
        ({"logit_bias": {"300": 1}}, None, "outside the vocabulary"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"x" * 10**4: 1}, "x" * 500, "xxx"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "go together"),
        (schema({"type": "text"}), "response_format", "cannot be enforced"),
        (schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema({"$ref": "other.json"}), "response_format", "cannot be enforced"),
        (schema({"$ref": "#"}), "response_format", "cannot be enforced"),
        (schema({"title": "a" * MAX_SCHEMA_BYTES}), "response_format", "65,536 bytes"),
        (schema({}) | {"ignore_eos": True}, "ignore_eos", "decides the end"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_completion(server, fields, param, cause):
    error = refusal(server, "/v1/completions", {"prompt": "a"} | fields)
    assert error["param"] == param and cause in error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [USER] * (protocol.MAX_MESSAGES + 1)}, "messages", "at most 1024"),
        ({"messages": [USER, {"content": "a"}]}, "messages[1].role", "required"),
        ({"messages": [{"role": "user"}]}, "messages", "needs content"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages", "text-only"),
        ({"messages": [called("") | USER]}, "messages[0].tool_calls", "only for the role"),
        ({"messages": [USER | {"role": "tool", "tool_call_id": "1"}]}, "messages[0]", "no call"),
        ({"messages": [called(""), RESULT | {"tool_call_id": "2"}]}, "messages[1]", "no call"),
        ({"messages": [USER, called("{}")]}, "messages[1]", "no tool's message"),
        ({"messages": [called(""), USER, called(""), RESULT]}, "messages[0]", "no tool's message"),
        ({"messages": [called(json.dumps(MANY)), RESULT]}, "messages", "131,072 JSON values"),
        ({"tools": [TOOL | {"function": {"name": "f", "parameters": MANY}}]}, "messages", "values"),
        ({"top_logprobs": 1}, "top_logprobs", "needs logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "contradicts"),
        ({"modalities": ["audio"]}, "modalities", "not supported"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "messages", "false"),
        (outputs(grammar='start: "a"') | {"tools": [TOOL]}, "structured_outputs", "with tools"),
        ({"chat_template_kwargs": {"messages": "a"}}, "chat_template_kwargs", "a field of"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "chat_template_kwargs", "true or"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": TOOL}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        ({"tools": [TOOL, TOOL]}, "tools", "same name"),
        ({"tools": [TOOL | {"function": {"name": "a{"}}]}, "tools[0].function.name", "pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat(server, fields, param, cause):
    error = refusal(server, "/v1/chat/completions", {"messages": [USER]} | fields)
    assert error["param"] == param and cause in error["message"]


def test_a_large_body_is_refused_with_or_without_its_length(serve):
    server, data = serve(max_body_bytes=100), b'{"prompt": "a"}'.ljust(101)
    assert server.fetch("/v1/completions", data[:100]).status == 200
    assert "100 bytes" in refusal(server, "/v1/completions", data, 413)["message"]
    refusal(server, "/v1/completions", iter([data[:60], data[60:]]), 413)
    refusal(server, "/v1/completions", b"", 413, headers={"Content-Length": 10**12})


def test_unknown_names_and_methods(server):
    error = refusal(server, "/v1/completions", {"prompt": "a", "model": "gpt"}, 404)
    assert error["code"] == "model_not_found"
    refusal(server, "/v1/models/gpt", None, 404)
    refusal(server, "/v1/embeddings", {}, 404)
    refusal(server, "/v1/completions", None, 405)


def chain(levels, wrap):
    """As deep a schema as the limit on its size allows: definitions of which each uses the next."""
    definitions = {"d0": {}}
    while len(json.dumps(definitions)) < MAX_SCHEMA_BYTES - 2000:
        inner = {"$ref": f"#/$defs/d{len(definitions) - 1}"}
        for _ in range(levels):
            inner = wrap(inner)
        definitions[f"d{len(definitions)}"] = inner
    top = {"$ref": f"#/$defs/d{len(definitions) - 1}"}
    return {"properties": {"a": top}, "required": ["a"], "$defs": definitions}


@pytest.mark.parametrize(
    "parameters",
    [
        {"required": [f"k{i}" for i in range(6000)]},
        {"properties": {"a": {"enum": [str(i) for i in range(6000)]}}, "required": ["a"]},
        chain(50, lambda inner: {"type": "array", "items": inner}),
        chain(50, lambda inner: {"items": inner}),
        chain(25, lambda inner: {"anyOf": [inner]}),
    ],
    ids=["keys", "words", "arrays", "items", "options"],
)
def test_the_largest_schemas_do_not_overflow_the_stack(serve, monkeypatch, parameters):
    monkeypatch.setattr(Scripted, "max_model_len", 2**17)
    server = serve()
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    [choice] = server.chat(tools=tools, tool_choice="required", max_tokens=14).choices
    assert choice.finish_reason == "length"


def uses_of(value):
    """Each way in which a request can hold a schema."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": value}}]
    forced = {"tools": tools, "tool_choice": "required"}
    return [schema(value), outputs(json=value), {"tools": tools}, forced]


def product(levels, keyword):
    """Definitions of which each uses the next twice, so that writing them out never ends."""
    definitions = {"d0": {"type": "string"}}
    for level in range(1, levels):
        inner = {"$ref": f"#/$defs/d{level - 1}"}
        definitions[f"d{level}"] = {keyword: [inner, inner | {"minLength": level}]}
    return {"properties": {"a": {"$ref": f"#/$defs/d{levels - 1}"}}, "$defs": definitions}


@pytest.mark.parametrize("family", [GEMMA, QWEN, GPT_OSS], ids=["gemma", "qwen", "gpt-oss"])
def test_a_schema_without_end_gets_an_answer_or_a_refusal_quickly(serve, monkeypatch, family):
    monkeypatch.setattr(Scripted, "max_model_len", 2**17)
    server, own = serve(family), {"$ref": "#/$defs/a"}
    for value in (
        {"$ref": "#"},
        {"properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {"properties": {"a": own}, "$defs": {"a": own}},
        {"properties": {"a": own}, "$defs": {"a": {"anyOf": [own, own]}}},
        {"properties": {"a": {"type": "array", "minItems": 10**9}}},
        {"properties": {"a": {"type": "string", "pattern": "((a{999}){999}){999}"}}},
        doubling(100),
        product(100, "anyOf"),
        product(100, "allOf"),
    ):
        for fields in uses_of(value):
            began = time.process_time()
            reply = server.fetch(CHAT, {"messages": [USER], "max_tokens": 20} | fields)
            assert reply.status in (200, 400) and time.process_time() - began < 10, fields


def test_the_limits_on_a_schemas_work_hold_for_all_of_a_requests_tools(
    serve, shared_data, monkeypatch
):
    def copies(parameters):
        functions = (
            {"name": f"f{n}", "parameters": parameters | {"title": f"{n}"}} for n in range(128)
        )
        return {"messages": [USER], "tools": [{"function": each} for each in functions]}

    either = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(9)]
    monkeypatch.setattr(Scripted, "max_model_len", 2**17)
    monkeypatch.setattr("gemma4_yoco.server.grammar.MAX_COMPILE_SECONDS", 0.5)
    server = serve(published(shared_data, "gptoss"))
    for fields, cause in [
        (copies(doubling(100)), "context length"),
        (copies({"properties": {"a": {"allOf": either}}}), "seconds to compile"),
    ]:
        began = time.process_time()
        error = refusal(server, CHAT, fields | {"tool_choice": "required"})
        assert cause in error["message"] and time.process_time() - began < 8


def test_a_reference_is_never_fetched(server, tmp_path):
    (tmp_path / "a.json").write_text('{"const": "secret"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"
        for reference in (address, (tmp_path / "a.json").as_uri()):
            for fields in uses_of({"properties": {"a": {"$ref": reference}}, "required": ["a"]}):
                reply = server.fetch(CHAT, {"messages": [USER]} | fields)
                assert reply.status == (200 if list(fields) == ["tools"] else 400)
                assert "secret" not in reply.text
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "fields",
    [
        outputs(regex="(" * 8000 + "a" + ")" * 8000),
        outputs(grammar="start: " + "(" * 8000 + '"a"' + ")" * 8000),
        outputs(grammar="root ::= " + "(" * 8000 + '"a"' + ")" * 8000),
        outputs(grammar="start: A\nA: " + "~" * 16000 + '"a"'),
        outputs(grammar="start: " + "%lark {start: " * 1000 + '"a"' + "}" * 1000),
        outputs(grammar="start: A0\n" + "".join(f"A{n}: A{n + 1}\n" for n in range(1300))),
        outputs(grammar="start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(1300))),
        outputs(grammar="start: a0\n" + "".join(f"a{n}: ((((a{n + 1}))))\n" for n in range(100))),
        outputs(grammar='start: a{999999999}\na: "a"'),
    ],
    ids=["regex", "lark", "gbnf", "negations", "nested", "terminals", "rules", "limit", "repeats"],
)
def test_the_deepest_grammars_get_an_answer_or_a_refusal_quickly(server, fields):
    began = time.process_time()
    assert server.fetch("/v1/completions", {"prompt": "a"} | fields).status in (200, 400)
    assert time.process_time() - began < 6
