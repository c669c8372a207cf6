"""Tokenising, the version, unknown routes and CORS, and the limits that every route shares."""

import http.client
import select
import socket
import time

import pytest

import gemma4_yoco
from gemma4_yoco.errors import SettingError
from gemma4_yoco.server import tokenization
from gemma4_yoco.server.settings import Settings
from tests.gemma4_yoco.server.scripted import eventually
from tests.gemma4_yoco.server.test_bad_input import refusal

USER = {"role": "user", "content": "Hi"}
BODIES = {
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [USER], "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": [USER]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


def test_a_prompt_is_tokenised_as_completions_would(server):
    server.complete("Hé")
    ids = server.service.requests[0].prompt
    reply = server.fetch("/tokenize", {"prompt": "Hé"}).json
    assert reply == {"count": 4, "max_model_len": 2048, "tokens": ids, "token_strs": None}
    bare = {"prompt": "Hi", "add_special_tokens": False, "return_token_strs": True}
    assert server.fetch("/tokenize", bare).json["token_strs"] == ["H", "i"]
    assert server.fetch("/detokenize", {"tokens": ids}).json == {"prompt": "<bos>Hé"}


def test_a_conversation_is_tokenised_as_chat_would(server):
    tools = [{"type": "function", "function": {"name": "f"}}]
    fields = {"messages": [USER], "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    server.fetch("/v1/chat/completions", fields)
    assert server.fetch("/tokenize", fields).json["tokens"] == server.service.requests[0].prompt


def test_a_conversation_that_prompts_for_nothing_may_end_in_a_call(server):
    calling = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "clock"}}]}
    fields = {"messages": [USER, calling]}
    tokens = server.fetch("/tokenize", fields | {"add_generation_prompt": False}).json["tokens"]
    assert "clock" in server.service.tokenizer.decode(tokens)
    assert "answers the call a" in refusal(server, "/tokenize", fields)["message"]


def test_tokens_are_counted_beyond_the_context_but_not_without_end(server, monkeypatch):
    monkeypatch.setattr(tokenization, "MAX_TOKENS", 4000)
    assert server.fetch("/tokenize", {"prompt": "a" * 3000}).json["count"] == 3001
    assert "at most 4,000" in refusal(server, "/tokenize", {"prompt": "a" * 10**5})["message"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": [USER]}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "tools": []}, "tools is not supported"),
        ("/tokenize", {"messages": [{"content": "a"}]}, "messages[0].role"),
        ("/detokenize", {"tokens": [5, 300]}, "300 is outside"),
        ("/detokenize", {"tokens": [-1]}, "-1 is outside"),
    ],
)
def test_bad_input_to_the_tokenizer(server, path, fields, cause):
    assert cause in refusal(server, path, fields)["message"]


@pytest.mark.parametrize("path", BODIES)
def test_every_route_has_the_same_limits_and_key(serve, path):
    server, key = serve(api_key="key", max_body_bytes=200, max_queue=1), {"x-api-key": "key"}

    def status(body, headers=key):
        reply = server.fetch(path, body, headers)
        if reply.status != 200:  # Anthropic's form has a type beside the error
            assert reply.json["error"]["message"]
            assert reply.json.get("type") == ("error" if "messages" in path else None)
        return reply.status

    body = BODIES[path]
    assert (status(body), status(body, {}), status(body | {"model": "other"})) == (200, 401, 404)
    assert (status(b"{"), status(b"[" * 100), status(b" " * 201)) == (400, 400, 413)
    server.service.hold()
    connection = server.open("/v1/completions", {"prompt": "a"}, key)
    eventually(lambda: server.service.live)
    assert status(body) == 429
    connection.close()


def with_schema(schema):
    """A request for each place in the translated APIs that takes a schema."""
    form = {"type": "json_schema", "schema": schema}
    function, tool = {"type": "function", "name": "f"}, {"name": "f", "input_schema": schema}
    yield "/v1/responses", {"text": {"format": form}}
    yield "/v1/messages", {"output_config": {"format": form}}
    for strict in ({"strict": False}, {"strict": True}):
        yield "/v1/responses", {"tools": [function | strict | {"parameters": schema}]}
        yield "/v1/messages", {"tools": [tool | strict]}
        yield "/v1/messages/count_tokens", {"tools": [tool | strict]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema} | strict}]
        yield "/tokenize", {"prompt": None, "messages": [USER], "tools": tools}


def doubling(depth):
    """A schema with 2 ** depth leaves, once its references are written out."""
    pair = [{key: {"$ref": f"#/$defs/{at + 1}"} for key in "ab"} for at in range(depth)]
    levels = {str(at): {"type": "object", "properties": each} for at, each in enumerate(pair)}
    return levels["0"] | {"$defs": levels | {str(depth): {"type": "null"}}}


def test_an_endless_schema_is_dealt_with_quickly_and_no_reference_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = f"http://127.0.0.1:{elsewhere.getsockname()[1]}/schema.json"
        holding = ({"type": "object", "properties": {"a": {"$ref": to}}} for to in ("#", url))
        for schema in ({"$ref": "#"}, doubling(40), *holding):
            for path, fields in with_schema(schema):
                start = time.process_time()
                assert server.fetch(path, BODIES[path] | fields).status in (200, 400)
                assert time.process_time() - start < 5
        assert not select.select([elsewhere], [], [], 0)[0]


def test_requests_may_use_any_of_the_models_names(serve):
    server = serve(served_model_name="a", other_model_names=("b",))
    assert [model.id for model in server.client.models.list()] == ["a", "b"]
    assert server.client.responses.create(model="b", input="Hi").model == "a"


def test_openapi_describes_the_fields_that_are_passed_on_to_chat(server):
    schemas = server.fetch("/openapi.json").json["components"]["schemas"]
    top_k = schemas["ChatRequest"]["properties"]["top_k"]
    for name in ("ResponsesRequest", "MessagesRequest"):
        assert schemas[name]["properties"]["top_k"] == top_k


def test_the_version_is_the_packages(server):
    assert server.fetch("/version").json == {"version": gemma4_yoco.__version__}


def test_an_unknown_route_is_named_as_the_cause(server):
    error = refusal(server, "/v1/embeddings", {}, 404)
    assert error["message"] == "this server has no route POST /v1/embeddings"
    assert "but has /v1/responses" in refusal(server, "/responses", {}, 404)["message"]
    reply = server.fetch("/v1/v1/messages", {}, {"anthropic-version": "2023-06-01"})
    assert reply.json["error"]["type"] == "not_found_error"
    assert "but has /v1/messages" in reply.json["error"]["message"]


def allowed_by_preflight(server, origin):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    connection.request("OPTIONS", "/v1/messages", headers={"Origin": origin, **asks})
    response = connection.getresponse()
    connection.close()
    return response.status == 200 and response.headers["Access-Control-Allow-Origin"] == origin


def test_only_named_origins_may_call_from_a_browser(serve, streamed):
    page, other = "http://localhost:3000", "http://localhost:3001"
    assert not allowed_by_preflight(serve(), page)
    server = serve(api_key="key", allowed_origins=(page,))
    assert allowed_by_preflight(server, page) and not allowed_by_preflight(server, other)
    for origin, key, allowed in ((page, "key", page), (page, "", page), (other, "key", None)):
        headers = {"Origin": origin, "x-api-key": key}
        reply = server.fetch("/v1/responses", {"input": "Hi", "stream": streamed}, headers)
        assert reply.headers["Access-Control-Allow-Origin"] == allowed


@pytest.mark.parametrize(
    "origin", ["localhost:3000", "http://localhost/", "http://*.localhost", ""]
)
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(SettingError, match="origin such as"):
        Settings(allowed_origins=(origin,))
