"""A request's model name picks its adapter."""

import pytest

from tests.gemma4_yoco.server.scripted import Scripted, running
from tests.gemma4_yoco.text.families import GEMMA

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
GENERATING = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": MESSAGES,
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": MESSAGES | {"max_tokens": 9},
}
TOKENIZING = {
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": MESSAGES,
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def server():
    service = Scripted(GEMMA)
    service.loras = ("sql", "acme/chat")
    with running(service) as server:
        yield server


@pytest.mark.parametrize("path", GENERATING)
def test_the_engine_gets_the_adapter_and_the_reply_names_it(server, path, streamed):
    for name, lora in (("sql", "sql"), ("scripted", None)):
        reply = server.fetch(path, GENERATING[path] | {"model": name, "stream": streamed})
        assert f'"model":"{name}"' in reply.text.replace(" ", "")
        assert server.service.requests[-1].lora == lora


@pytest.mark.parametrize("path", GENERATING | TOKENIZING)
def test_every_route_knows_the_names(server, path):
    body = (GENERATING | TOKENIZING)[path]
    known, unknown = (server.fetch(path, body | {"model": name}) for name in ("acme/chat", "sq"))
    assert (known.status, unknown.status) == (200, 404) and "sql or acme/chat" in unknown.text


def test_adapters_are_listed_under_their_base(server):
    listed = [(card.id, getattr(card, "parent", None)) for card in server.client.models.list()]
    assert listed == [("scripted", None), ("sql", "scripted"), ("acme/chat", "scripted")]
    assert server.client.models.retrieve("acme/chat").parent == "scripted"
