"""Each published template's own notation: what it writes for a call, the server reads back."""

import json
from itertools import takewhile

import pytest

from tests.gemma4_yoco.server.test_chat import calls, prompt
from tests.gemma4_yoco.text.families import GPT_OSS, TEMPLATES, published

USER = {"role": "user", "content": "Save it."}
ARGUMENTS = {
    "body": 'if a < b:\n    print("é\\n", {c: 3})\n' * 3,
    "force": True,
    "meta": {"tags": ["x", "y"], "weight": 1.5},
    "title": "12",
}
KINDS = {"body": "string", "force": "boolean", "meta": "object", "title": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("s", "save")]
CALL = {"id": "1", "type": "function", "function": {"name": "save", "arguments": ARGUMENTS}}
THINKING = {"tools": TOOLS, "reasoning_effort": "high"}


@pytest.fixture(params=TEMPLATES)
def server(request, serve, shared_data):
    """Its model thinks and then calls, in the very text that its template writes for that."""
    tokenizer = published(shared_data, request.param)
    message = {"role": "assistant", "reasoning": "Hm", "tool_calls": [CALL]}
    before = tokenizer.render_chat([USER], enable_thinking=True)
    after = tokenizer.render_chat(
        [USER, message], enable_thinking=True, add_generation_prompt=False
    )
    assert after.startswith(before)
    ends = {tokenizer.token_id(piece) for piece in ("<|tool_response>", "<|im_end|>")}
    ids = tokenizer.encode_rendered(after[len(before) :])
    server = serve(tokenizer)
    server.service.script = list(takewhile(lambda token: token not in ends, ids))
    return server


@pytest.fixture(autouse=True)
def _room_for_qwens_instructions(monkeypatch):
    monkeypatch.setattr("tests.gemma4_yoco.server.scripted.Scripted.max_model_len", 8192)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_makes_a_round_trip(server, streamed, tool_choice):
    [choice] = server.chat([USER], **THINKING, tool_choice=tool_choice, streamed=streamed).choices
    assert (calls(choice), choice.finish_reason) == ([("save", ARGUMENTS)], "tool_calls")
    assert (choice.message.reasoning.strip(), choice.message.content or "") == ("Hm", "")

    written = server.service.tokenizer.decode(server.service.script, skip_special_tokens=False)
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Saved"}
    server.chat([USER, choice.message.model_dump(), result], **THINKING, max_tokens=1)
    assert written.partition("Hm")[2].strip() in prompt(server) and "Saved" in prompt(server)


def test_arguments_stream_as_they_are_written(server):
    chunks = server.client.chat.completions.create(
        model="scripted", messages=[USER], stream=True, **THINKING
    )
    first, *rest = (call for c in chunks for call in c.choices[0].delta.tool_calls or ())
    assert (first.index, first.function.name) == (0, "save") and first.id
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    parts = [call.function.arguments for call in (first, *rest)]
    assert json.loads("".join(parts)) == ARGUMENTS
    assert max(map(len, parts)) <= len(',"force":')  # a token here is one byte


def test_a_call_that_is_cut_short_is_only_in_the_stream(server, streamed):
    [choice] = server.chat([USER], **THINKING, max_tokens=120, streamed=streamed).choices
    assert (len(choice.message.tool_calls or ()), choice.finish_reason) == (streamed, "length")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.save <|constrain|>json",
        "<|channel|>commentary to=functions.save json",
        "<|channel|>analysis to=functions.save",
        " to=functions.save<|channel|>commentary <|constrain|>json",
    ],
)
def test_gpt_oss_may_remark_and_then_address_a_function_in_any_of_its_ways(serve, header):
    server = serve(GPT_OSS)
    remark = "<|channel|>commentary<|message|>Saving<|end|><|start|>assistant"
    server.service.script = f"{remark}{header}<|message|>{json.dumps(ARGUMENTS, indent=2)}"
    [choice] = server.chat(tools=TOOLS).choices
    assert (choice.message.content, calls(choice)) == ("Saving", [("save", ARGUMENTS)])


@pytest.mark.parametrize("server", ["qwen3_5_nothink"], indirect=True)
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_qwen_may_write_text_and_then_several_calls(server, streamed, parallel, count):
    call = "<tool_call>\n<function=s>\n</function>\n</tool_call>"
    server.service.script = f"Saving\n\n{call}\n{call}"
    [choice] = server.chat(tools=TOOLS, parallel_tool_calls=parallel, streamed=streamed).choices
    assert (choice.message.content.strip(), calls(choice)) == ("Saving", [("s", {})] * count)


def test_a_name_may_have_the_separators_that_mcp_clients_put_in_it(server):
    tokenizer, name = server.service.tokenizer, "files:home/save.v-2"
    written = tokenizer.decode(server.service.script, skip_special_tokens=False)
    server.service.script = written.replace("save", name)
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}}]
    assert calls(server.chat(**THINKING | {"tools": tools}).choices[0]) == [(name, ARGUMENTS)]


def test_the_model_may_answer_without_a_call(server):
    harmony = server.service.tokenizer.token_id("<|start|>") is not None
    server.service.script = "<|channel|>final<|message|>No" if harmony else "No"
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    [choice] = server.chat(tools=TOOLS, extra_body=off).choices
    assert (choice.message.content, calls(choice), choice.finish_reason) == ("No", [], "stop")
