"""What makes a stream cheap changes none of its events."""

import json
import re

import pytest

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.server import dispatch, exchange
from gemma4_yoco.server.job import Job
from tests.gemma4_yoco.server.scripted import eventually

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Hi", "echo": True},
        {"prompt": "Hi", "return_token_ids": True},
        CHAT | {"stream_options": {"include_usage": True}},
        CHAT | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
        CHAT | {"include_reasoning": False},
        CHAT | {"logprobs": True},
        CHAT | {"n": 2},
    ],
)
def test_an_event_from_a_template_is_the_one_that_would_be_encoded(server, fields, monkeypatch):
    server.service.script = '<|channel>thought\nSo "é"\\<channel|>It is\u2028\n😀.'
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"

    def events():
        body = fields | {"stream": True, "max_tokens": 99, "request_id": "same"}
        text = re.sub(r'"created":\d+', "", server.fetch(path, body).text)
        return sorted(text.split("\n\n"), key=lambda event: '"index":1' in event)

    quick = events()
    monkeypatch.setattr(Job, "is_plain", lambda *_: False)
    assert quick == events() and len(quick) > 20 and all(map(str.isascii, quick))


@pytest.mark.parametrize("name", ["NaN", "Infinity", "-Infinity"])
def test_an_event_is_refused_for_a_number_that_json_lacks_but_not_for_its_name(name):
    with pytest.raises(ValueError, match="not JSON compliant"):
        exchange.event({"logprob": float(name)})
    assert exchange.event({"text": name}) == f'data: {{"text":"{name}"}}\n\n'.encode()


def test_tokens_that_have_arrived_share_a_write_and_none_is_held_back(serve):
    server = serve()
    server.service.hold()
    connection = server.open("/v1/completions", {"prompt": "a", "stream": True})
    response = connection.getresponse()
    eventually(lambda: server.service.requests)
    [request], loop = server.service.requests, server.server.config.app.state.dispatcher._loop
    ids = server.service.tokenizer.encode_rendered("word")
    loop.call_soon_threadsafe(lambda: [request.on_token(Token(i, 0.0, {})) for i in ids])
    *events, _ = response.read1().split(b"\n\n")  # which reads no more than one HTTP chunk
    assert [json.loads(event[5:])["choices"][0]["text"] for event in events] == list("word")
    connection.close()


def test_a_first_and_a_last_token_do_not_wait_for_a_loop_that_rests(serve, monkeypatch):
    monkeypatch.setattr(dispatch, "_REST_SECONDS", 600)
    monkeypatch.setattr(dispatch, "_LONGEST_REST_SECONDS", 600)
    server = serve()
    assert server.complete().choices[0].text == "Hello"  # and from here on it rests
    server.service.write_until("Hello", "llo")
    with server.complete(stream=True) as stream:
        assert next(stream).choices[0].text == "H"
        server.service.tokens.release(9)
        assert "".join(chunk.choices[0].text for chunk in stream) == "ello"
