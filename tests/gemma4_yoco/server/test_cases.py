"""Requests that real clients send, from ../shared/cases/requests.json, with every template."""

import json
from itertools import product
from types import SimpleNamespace

import jsonschema
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.engine.inputs import InputProcessor
from tests.gemma4_yoco.server.scripted import Scripted
from tests.gemma4_yoco.server.test_chat import THOUGHT, prompt
from tests.gemma4_yoco.server.test_fields import ask, text
from tests.gemma4_yoco.text.families import GEMMA_TEMPLATES, QWEN_TEMPLATES, TEMPLATES, published

FINAL = "<|channel|>final<|message|>"
ANALYSIS = f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{FINAL}"
THINKING = {"reasoning_effort": "high"}


def nested_parameters(server, body, template):
    ask(server, **body)
    assert "street" in prompt(server) and "floor" in prompt(server)
    if template not in QWEN_TEMPLATES:  # which write a schema as it came
        referring = prompt(server)
        schema = body["tools"][0]["function"]["parameters"]
        copies = {"type": "integer", "nullable": True}
        schema["properties"] = {"to": schema.pop("$defs")["Address"], "copies": copies}
        ask(server, **body)
        assert prompt(server) == referring


def named_assistant(server, body, template):
    ask(server, **body)
    assert all(message["content"] in prompt(server) for message in body["messages"])


def reasoning(server, body, template):
    thoughts = {"gptoss": ANALYSIS} | dict.fromkeys(QWEN_TEMPLATES, "Hm</think>\n\n")
    server.service.script = thoughts.get(template, THOUGHT) + "Hello"
    message = ask(server, **body, **THINKING)["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "Hm"
    ask(server, **body)
    given, answer = prompt(server), body["messages"][1]
    answer["reasoning_content"] = answer.pop("reasoning")
    ask(server, **body)
    assert prompt(server) == given


def idle_fields(server, body, template):
    ask(server, **body)
    ask(
        server,
        messages=body["messages"],
        reasoning_effort="low" if template == "gptoss" else "none",
    )
    decorated, plain = server.service.requests
    assert (decorated.prompt, decorated.params) == (plain.prompt, plain.params)


def continuation(server, body, template):
    ask(server, **body)
    assert prompt(server).endswith("I would say")


def choice(server, body, template):
    server.service.script = unprompted(server, body, template) + "nobody knows"
    assert text(ask(server, **body)) == "no"


def bias_and_least_length(server, body, template):
    """test_end_to_end.py holds the engine to them."""
    ask(server, **body)
    params = server.service.requests[-1].params
    assert (params.min_tokens, params.logit_bias) == (5, {108: -100})


def unknown_format(server, body, template):
    server.service.script = unprompted(server, body, template) + '{"file": "a b"} and so on'
    answer = json.loads(text(ask(server, **body)))
    jsonschema.validate(answer, body["response_format"]["json_schema"]["schema"])
    assert answer == {"file": "a b"}


def text_beside_a_call(server, body, template):
    ask(server, **body)
    openings = dict.fromkeys(GEMMA_TEMPLATES, "<turn|>\n<|turn>model\n")
    openings |= dict.fromkeys(QWEN_TEMPLATES, "<|im_start|>assistant\n<think>\n")
    assert prompt(server).endswith(openings.get(template, "<|end|><|start|>assistant"))
    assert "Let me look." in prompt(server) and "noon" in prompt(server)


def unprompted(server, body, template):
    """What the model has to write before its answer."""
    rendered = server.service.tokenizer.render_chat(body["messages"])
    return FINAL if template == "gptoss" else "</think>\n\n" * rendered.endswith("<think>\n")


CHECKS = [  # in the file's order
    *(nested_parameters, named_assistant, reasoning, idle_fields, continuation, choice),
    *(bias_and_least_length, unknown_format, text_beside_a_call),
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_request_gives_its_right_result(serve, shared_data, monkeypatch, template):
    monkeypatch.setattr(Scripted, "max_model_len", 8192)
    cases = json.loads((shared_data.parent / "cases/requests.json").read_bytes())
    server = serve(published(shared_data, template))
    for check, case in zip(CHECKS, cases, strict=True):
        server.service.script = "Hello"
        server.service.requests.clear()
        check(server, case["body"], template)


@pytest.mark.parametrize("template", TEMPLATES)
def test_llm_chat_gives_each_conversation_the_servers_prompt(
    serve, shared_data, monkeypatch, template
):
    monkeypatch.setattr(Scripted, "max_model_len", 8192)
    cases = json.loads((shared_data.parent / "cases/requests.json").read_bytes())
    server = serve(published(shared_data, template))
    inputs = InputProcessor(server.service.tokenizer, Scripted.defaults, 300, 8192)
    without_weights = SimpleNamespace(inputs=inputs, generate=lambda prompts, *_, **__: prompts)
    for case, thinking in product(cases, (False, True)):
        given = case["body"].keys() & {"messages", "tools", "continue_final_message"}
        body = {name: case["body"][name] for name in given}
        body["chat_template_kwargs"] = {"enable_thinking": thinking}
        ask(server, **body, max_tokens=1)
        [own] = LLM.chat(without_weights, **body)
        assert own.token_ids.tolist() == server.service.requests[-1].prompt
