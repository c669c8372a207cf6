"""`serve`, as a process of its own on the loopback address."""

import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.released.common import ROOT, TINY, assert_has, assert_holds

KEY, NAME = "released-key", "tiny"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 3}
SHARED = {
    "model": NAME,
    "temperature": 0.7,
    "top_p": 0.9,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "n": 2,
    "seed": 1,
    "stop": ["never said"],
    "stream": False,
    "response_format": {"type": "text"},
    "top_k": 40,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "stop_token_ids": [0],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "user": "someone",
    "logit_bias": {},
    "max_tokens": 3,
}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
FUNCTION = {"name": "mark", "description": "Marks.", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "1", "type": "function", "function": {"name": "mark", "arguments": "{}"}}
PAST_CALL = [
    {"role": "assistant", "content": None, "reasoning_content": "So", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "name": "mark", "content": "done"},
]
METRICS = {
    "histogram": "first_token_seconds request_seconds per_token_seconds",
    "gauge": "running waiting held pages free_pages",
    "counter": "requests_total prompt_tokens_total cached_tokens_total generated_tokens_total "
    "skipped_rows_total preemptions_total drafted_total accepted_total",
}


class Server:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, key=KEY):
        """The response and its text. A body makes it a POST."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response, response.read().decode()

    def text(self, path, body=None, key=KEY):
        response, text = self.send(path, body, key)
        assert response.status == 200, text
        return text

    def json(self, path, body=None, key=KEY):
        return json.loads(self.text(path, body, key))


@pytest.fixture(scope="module")
def server():
    flags = (
        f"{TINY} --dtype float32 --host 127.0.0.1 --port 0 --api-key {KEY} "
        f"--served-model-name {NAME} --max-queue 8 --max-body-bytes 8KiB --drain-seconds 5"
    )
    command = [sys.executable, "-m", "gemma4_yoco", "serve", *flags.split()]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield Server(int(address[1]))
            process.send_signal(signal.SIGTERM)
            _, log = process.communicate(timeout=60)
            assert process.returncode == 0, log
        finally:
            process.kill()


def test_the_routes_that_describe_it(server):
    assert_holds(server.json("/health", key=None), {"status": "ok"})
    assert_has(server.json("/openapi.json", key=None)["paths"], f"{COMPLETIONS} {CHAT} /v1/models")
    listing = server.json("/v1/models")
    assert listing["object"] == "list"
    for card in (listing["data"][0], server.json(f"/v1/models/{NAME}")):
        assert_has(card, "created owned_by")
        assert_holds(card, {"id": NAME, "object": "model", "max_model_len": 256, "vocab_size": 512})


def test_completions_take_every_field(server):
    body = SHARED | {"prompt": "Hi", "echo": False, "logprobs": 2, "best_of": 2}
    reply = server.json(COMPLETIONS, body)
    assert_has(reply, "id created")
    assert_holds(reply, {"object": "text_completion", "model": NAME})
    assert_has(reply["usage"], "prompt_tokens completion_tokens total_tokens")
    first, second = reply["choices"]
    assert_holds(first, {"index": 0, "finish_reason": "length"})
    assert_has(first["logprobs"], "tokens token_logprobs top_logprobs text_offset")
    [alone] = server.json(COMPLETIONS, body | {"n": 1, "best_of": None, "seed": 2})["choices"]
    assert (alone["text"], alone["logprobs"]["tokens"]) == (
        second["text"],
        second["logprobs"]["tokens"],
    )


@pytest.mark.parametrize(
    ("prompt", "count"), [("Hi", 1), ([2, 7], 1), (["a", "b"], 2), ([[2], [2, 7]], 2)], ids=str
)
def test_each_form_of_prompt_gets_16_tokens_by_default(server, prompt, count):
    reply = server.json(COMPLETIONS, {"prompt": prompt, "ignore_eos": True})
    assert (len(reply["choices"]), reply["usage"]["completion_tokens"]) == (count, 16 * count)


def test_echo_scores_a_prompt(server, llm):
    body = {"prompt": "Hello", "max_tokens": 0, "echo": True, "logprobs": 1}
    [choice] = server.json(COMPLETIONS, body)["choices"]
    assert choice["text"].endswith("Hello")
    scores = choice["logprobs"]["token_logprobs"]
    assert scores[0] is None and scores[1:] == pytest.approx(llm.score("Hello")[0], abs=2e-3)


def test_usage_counts_cached_tokens(server):
    usages = [server.json(COMPLETIONS, GREEDY | {"prompt": [9] * 20})["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 16]


def test_chat_takes_every_field(server):
    body = SHARED | {
        "messages": [
            {"role": "developer", "content": "Go"},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        ],
        "max_completion_tokens": 3,
        "logprobs": True,
        "top_logprobs": 2,
        "chat_template_kwargs": {},
        "store": False,
    }
    reply = server.json(CHAT, body)
    assert (reply["object"], len(reply["choices"])) == ("chat.completion", 2)
    choice = reply["choices"][0]
    assert_holds(choice, {"index": 0, "finish_reason": "length", "message": {"role": "assistant"}})
    assert isinstance(choice["message"]["content"], str)
    tokens = choice["logprobs"]["content"]
    assert [len(token["top_logprobs"]) for token in tokens] == [2] * 3
    assert_has(tokens[0], "token logprob bytes")


@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": MESSAGES})]
)
def test_a_stream_adds_up_to_the_whole_reply(server, path, body):
    def text_of(reply, part):
        [choice] = reply["choices"]
        return choice[part].get("content", "") if path == CHAT else choice["text"]

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *events, done = re.findall(r"data: (.*)\n\n", server.text(path, body | GREEDY | streaming))
    *chunks, last = map(json.loads, events)
    assert (done, last["usage"]["completion_tokens"]) == ("[DONE]", 3)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    whole = text_of(server.json(path, body | GREEDY), "message")
    assert "".join(text_of(chunk, "delta") for chunk in chunks) == whole


def test_structured_output(server):
    body = {"messages": MESSAGES, "temperature": 0}
    form = {"type": "json_schema", "json_schema": {"name": "mark", "schema": SCHEMA}}
    [choice] = server.json(CHAT, body | {"response_format": form})["choices"]
    assert json.loads(choice["message"]["content"]) in ({"ok": True}, {"ok": False})
    body |= {"response_format": {"type": "json_object"}, "max_tokens": 4}
    assert server.json(CHAT, body)["choices"][0]["message"]["content"].startswith("{")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "mark"}}], ids=str
)
def test_a_tool_is_called(server, choice):
    body = {"tools": TOOLS, "parallel_tool_calls": False}
    [reply] = server.json(CHAT, body | {"messages": MESSAGES, "tool_choice": choice})["choices"]
    [call] = reply["message"]["tool_calls"]
    assert_holds(call, {"type": "function", "function": {"name": "mark"}})
    assert json.loads(call["function"]["arguments"]) in ({"ok": True}, {"ok": False})
    assert call["id"] and reply["finish_reason"] in ("tool_calls", "stop")


@pytest.mark.parametrize(
    "fields",
    [
        *({"reasoning_effort": effort} for effort in ("none", "low", "medium", "high")),
        {"chat_template_kwargs": {"enable_thinking": True}},
        *({"tools": TOOLS, "tool_choice": choice} for choice in ("auto", "none")),
        {"messages": [*MESSAGES, *PAST_CALL]},
    ],
)
def test_fields_that_need_another_template_are_still_understood(server, fields):
    """This model may have no use for them, but they are neither unknown nor malformed."""
    response, text = server.send(CHAT, {"messages": MESSAGES, "max_tokens": 1} | fields)
    assert response.status in (200, 400)
    code = json.loads(text).get("error", {}).get("code")
    assert code not in ("unsupported_parameter", "invalid_value")


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "fields"),
    [
        (COMPLETIONS, "{", KEY, 400, {"type": "invalid_request_error"}),
        (COMPLETIONS, {"prompt": "a", "no_such": 1}, KEY, 400, {"code": "unsupported_parameter"}),
        (
            COMPLETIONS,
            {"prompt": "a", "top_p": 9},
            KEY,
            400,
            {"param": "top_p", "code": "invalid_value"},
        ),
        (COMPLETIONS, {"prompt": [2] * 300}, KEY, 400, {"code": "context_length_exceeded"}),
        ("/v1/models", None, None, 401, {"code": "invalid_api_key"}),
        ("/metrics", None, "wrong", 401, {"type": "authentication_error"}),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, KEY, 404, {}),
        ("/no-such-route", None, KEY, 404, {}),
        (COMPLETIONS, {"prompt": "a" * 9000}, KEY, 413, {}),
    ],
)
def test_errors_have_openais_form(server, path, body, key, status, fields):
    response, text = server.send(path, body, key)
    assert response.status == status
    error = json.loads(text)["error"]
    assert_has(error, "message type param code")
    assert_holds(error, fields)


def test_metrics(server):
    server.json(COMPLETIONS, GREEDY | {"prompt": "Hi"})
    text = server.text("/metrics")
    for kind, names in METRICS.items():
        for name in names.split():
            assert f"# TYPE gemma4_yoco_{name} {kind}\n" in text
    for name, label in (("requests_total", "status"), ("pages", "group"), ("free_pages", "group")):
        assert re.search(rf'^gemma4_yoco_{name}{{.*\b{label}="', text, re.MULTILINE)
    assert sys.platform != "linux" or "process_resident_memory_bytes" in text


def test_bench_drives_it(server, run, monkeypatch):
    monkeypatch.setenv("GEMMA4_YOCO_API_KEY", KEY)
    traffic = "--requests 2 --request-rate 100 --prompt-len 8 --output-len 2"
    line = f"bench --model {NAME} --url http://127.0.0.1:{server.port} {traffic} --json"
    report = json.loads(run(line).out)
    assert_holds(report, {"version": 1, "model": NAME, "requests": 2, "completed": 2, "rate": 100})
    assert_has(report, "vocab_size prompt_len output_len seconds cached_tokens failures")
    assert_has(report, "requests_per_second tokens_per_second")
    for times in ("first_token_seconds", "per_token_seconds"):
        assert_has(report[times], "p50 p99")
