"""Prefill and decode workers on loopback, against what transformers and one engine generate."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import jax
import numpy as np
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.bench.client import Client
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.engine.roles import decode as decoding
from gemma4_yoco.runtime.link import Link
from gemma4_yoco.server.peers import is_allowed
from gemma4_yoco.server.roles import engine_and_role
from gemma4_yoco.server.settings import Settings
from scripts.tools.check_workers import Cluster, tokens, with_tokenizer
from tests.gemma4_yoco.goldens import GOLDENS, assert_close, goldens_of
from tests.gemma4_yoco.media import goldens as media
from tests.gemma4_yoco.media.samples import picture, text
from tests.gemma4_yoco.media.test_files import in_base64, saved
from tests.gemma4_yoco.server.scripted import eventually, running

SLIDING, RECURRENT, PAGE = "gemma4-e4b-like", "qwen3.5", 4
SIZES = {"max_model_len": 128, "max_num_seqs": 1, "max_batch_tokens": 16, "page_size": PAGE}
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
PREFILL = {"kv_transfer_params": {"do_remote_decode": True}}
FP8, INT4 = {"kv_dtype": "fp8"}, {"quantization": "int4"}
LAYER_MAJOR = {"kv_layout": "layer-major"}
DRAFTS = {"draft": "random:tiny-assistant"}  # which looks a little further back than the window
ADAPTERS = {"lora_modules": {"a": GOLDENS / "tuning" / "all-linear"}}
PATH = "/v1/completions"
rng = np.random.default_rng(0)
FOLDERS = {}


@pytest.fixture(scope="module", autouse=True)
def _folders(tmp_path_factory):
    for model in (SLIDING, RECURRENT, "gemma4-e2b-like"):
        FOLDERS[model] = with_tokenizer(GOLDENS / model, tmp_path_factory.mktemp("models"))


def load(model, role, **settings):
    """The plain sliding workers all have an adapter, and so share their programs."""
    settings = ADAPTERS if model == SLIDING and not settings else settings
    config = resolve(EngineArgs(FOLDERS.get(model, model), **SIZES | settings), role=role)
    return LLM.of(config, InputProcessor.of(config))


@contextmanager
def worker(model, role, server=(), **settings):
    """It compiles on first use, so the first pulls take long."""
    server = {"kv_timeout_seconds": 120, "served_model_name": "m", **dict(server)}
    engine, own = engine_and_role(load(model, role, **settings), Settings(**server))
    engine.start()
    try:
        with running(engine, own, **server) as handle:
            yield handle
            eventually(lambda: is_idle(handle))
    finally:
        engine.stop()


@pytest.fixture(scope="module")
def workers():
    """The same arguments give the same worker. All their pages must be free at the end."""
    with ExitStack() as stack:
        yield cache(lambda *args, number=0, **more: stack.enter_context(worker(*args, **more)))


@pytest.fixture
def prefill(workers):
    return workers(SLIDING, "prefill")


@pytest.fixture
def decode(workers):
    return workers(SLIDING, "decode")


def is_idle(server):
    stats = server.service.stats()
    return stats.free_pages == stats.pages and not stats.waiting


def fresh(length=61):
    return rng.integers(3, 256, length).tolist()


def answer(server, prompt, **fields):
    reply = server.fetch(PATH, GREEDY | {"prompt": prompt, "logprobs": 0} | fields)
    assert reply.status == 200, reply.text
    return reply.json


def held(prefill, prompt, **fields):
    """The fields with which a decode worker finds the prompt's pages."""
    return {
        "kv_transfer_params": answer(prefill, prompt, **PREFILL, **fields)["kv_transfer_params"]
    }


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_as_computed(decode, prompt, reply, **fields):
    """A new salt keeps the worker from its pages."""
    own = answer(decode, prompt, **fields | {"cache_salt": str(rng.random())})
    assert cached(own) == 0
    for got, wanted in zip(reply["choices"], own["choices"], strict=True):
        assert got["token_ids"] == wanted["token_ids"]
        scores = (each["logprobs"]["token_logprobs"] for each in (got, wanted))
        np.testing.assert_allclose(*scores, atol=1e-4)


def assert_handed_over(prefill, decode, prompt, **fields):
    reply = answer(decode, prompt, **held(prefill, prompt, **fields), **fields)
    assert cached(reply) == (len(prompt) - 1) // PAGE * PAGE
    assert_as_computed(decode, prompt, reply, **fields)
    eventually(lambda: is_idle(prefill))


@contextmanager
def routed(workers, model):
    pytest.importorskip("vllm_router")
    pairs = [
        [workers(model, role), workers(model, role, number=1)] for role in ("prefill", "decode")
    ]
    with Cluster() as cluster:
        urls = ([f"http://127.0.0.1:{each.port}" for each in pair] for pair in pairs)
        yield Client(cluster.route(*urls, "--policy=round_robin")), *pairs


@pytest.mark.parametrize("model", [SLIDING, RECURRENT])
def test_two_workers_of_each_role_behind_the_router_give_transformers_tokens(workers, model):
    with routed(workers, model) as (router, prefills, decodes):
        for streamed in (False, True):
            for golden in goldens_of(model):
                body = GREEDY | {"prompt": golden.prompt.tolist(), "cache_salt": str(streamed)}
                wanted = golden.whole[len(golden.prompt) :][:4].tolist()
                assert tokens(router, body, streamed) == {0: wanted}
    assert all(each.metric("kv_sent_bytes_total") for each in prefills)
    assert all(each.metric("kv_pulled_tokens_total") for each in decodes)
    assert not any(each.metric("kv_failed_pulls_total") for each in decodes)


def test_every_api_works_through_the_router(workers, decode):
    with routed(workers, SLIDING) as (router, _, decodes):
        for path, field, limit, result in (
            ("/v1/chat/completions", "messages", "max_tokens", lambda r: r["choices"][0]),
            ("/v1/messages", "messages", "max_tokens", lambda r: r["content"]),
            ("/v1/responses", "input", "max_output_tokens", lambda r: r["output"][0]["content"]),
        ):
            body = {field: [{"role": "user", "content": path}], limit: 4, "temperature": 0}
            before = sum(each.metric("kv_pulled_tokens_total") for each in decodes)
            got = router.json(path, body)
            assert sum(each.metric("kv_pulled_tokens_total") for each in decodes) > before
            assert result(got) == result(decode.fetch(path, body | {"cache_salt": "own"}).json)

        body = GREEDY | {"prompt": fresh(9), "echo": True, "logprobs": 0, "prompt_logprobs": 0}
        assert router.json(PATH, body)["choices"] == decode.fetch(PATH, body).json["choices"]


@pytest.mark.slow  # engine/test_blocks.py has the same moves, without the model's programs
@pytest.mark.parametrize(
    ("model", "ours", "theirs"),
    [
        (SLIDING, FP8 | LAYER_MAJOR | {"tensor_parallel": 4}, FP8 | {"tensor_parallel": 2}),
        ("random:tiny", INT4, INT4 | DRAFTS),
        (RECURRENT, {"tensor_parallel": 2}, {}),
        (RECURRENT, {}, LAYER_MAJOR | {"tensor_parallel": 2}),
    ],
)
def test_the_two_sides_may_differ_in_layout_and_devices(workers, model, ours, theirs):
    prefill, decode = workers(model, "prefill", **ours), workers(model, "decode", **theirs)
    assert_handed_over(prefill, decode, fresh())


def test_adapters_and_salts_keep_their_pages_apart(prefill, decode):
    prompt, before = fresh(), decode.metric("kv_pulls_total")
    for fields in ({}, {"model": "a"}, {"cache_salt": "other"}):
        assert_handed_over(prefill, decode, prompt, **fields)
    assert decode.metric("kv_pulls_total") == before + 3
    body = {"prompt": prompt} | held(prefill, prompt, model="a")
    assert "another model or adapter" in decode.fetch(PATH, body).text
    answer(decode, **body, model="a")


@pytest.mark.parametrize("kind", [media.B12, pytest.param(media.E4B, marks=pytest.mark.slow)])
def test_images_keep_their_keys(workers, kind):
    sizes = media.SIZES | {"page_size": 16}
    prefill, decode = (workers(media.MEDIA / kind, role, **sizes) for role in ("prefill", "decode"))

    def chat(server, seed, question, **fields):
        url = f"data:image/png;base64,{in_base64(saved(picture(seed)))}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, text(question)]
        body = GREEDY | {"messages": [{"role": "user", "content": parts}], "logprobs": True}
        reply = server.fetch("/v1/chat/completions", body | fields)
        assert reply.status == 200, reply.text
        return reply.json

    def scores(reply):
        return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    def handed_over(*turn):
        params = chat(prefill, *turn, **PREFILL)["kv_transfer_params"]
        return chat(decode, *turn, kv_transfer_params=params)

    question, replies = "And what is in this picture, if you look at it for long enough?", []
    for seed in (1, 2):  # the same token ids
        before = decode.metric("kv_pulled_tokens_total")
        replies.append(reply := handed_over(seed, question))
        whole = (reply["usage"]["prompt_tokens"] - 1) // 16 * 16
        assert cached(reply) == decode.metric("kv_pulled_tokens_total") - before == whole
        assert_close(scores(reply), scores(chat(decode, seed, question, cache_salt=str(seed))))
    assert scores(replies[0]) != scores(replies[1])
    golden = media.goldens_of(kind)["image"]
    assert_close(scores(handed_over(0, "What is this?")), golden.logprobs)
    assert not decode.metric("kv_failed_pulls_total")


def test_only_missing_pages_and_the_last_window_are_pulled(prefill, decode, monkeypatch):
    asked, offer = [], prefill.service.offer

    def spy(transfer, blocks, link):
        asked.append({name: sum(len(b.keys) for b in blocks if b.group == name) for name in groups})
        return offer(transfer, blocks, link)

    groups = {group.name: group for group in load(SLIDING, None).config.geometry.groups}
    monkeypatch.setattr(prefill.service, "offer", spy)
    prompt = fresh(109)
    for length in (101, 109, 109):
        reply = answer(decode, prompt[:length], **held(prefill, prompt[:length]), n=3)
        assert cached(reply) == length - 1
    window = -(-(groups["sliding"].window - 1) // PAGE)
    assert window < 25
    assert asked == [{"sliding": window, "global": 25}, {"sliding": 2, "global": 2}]
    eventually(lambda: is_idle(prefill))


def test_a_long_prompt_goes_in_several_rounds(prefill, decode, monkeypatch):
    monkeypatch.setattr(decoding, "ROUND_BYTES", 1)
    assert_handed_over(prefill, decode, fresh(120))


def flip_a_bit(payloads):
    pages = np.array(payloads[-1].pages)
    pages.view(np.uint32).flat[5] ^= 1
    return [*payloads[:-1], payloads[-1]._replace(pages=jax.device_put(pages))]


@pytest.mark.parametrize("fault", ["damaged", "stalled", "expired", "silent", "gone"])
def test_a_pull_that_fails_is_recomputed_and_counted(prefill, decode, monkeypatch, caplog, fault):
    assert_handed_over(prefill, decode, fresh())  # so that nothing compiles within a timeout
    prompt, failed, offer = fresh(), decode.metric("kv_failed_pulls_total"), Link.offer
    expired = prefill.metric("kv_expired_total")
    monkeypatch.setattr(prefill.service, "_hold", 120 if fault in ("damaged", "stalled") else 0.1)
    fields = held(prefill, prompt)
    if fault == "damaged":
        monkeypatch.setattr(Link, "offer", lambda link, x, s: offer(link, flip_a_bit(x), s))
    elif fault == "stalled":
        monkeypatch.setattr(Link, "offer", lambda *_: 7)
    else:
        eventually(lambda: prefill.metric("kv_expired_total") > expired and is_idle(prefill))
    if fault in ("stalled", "silent"):
        monkeypatch.setattr(decode.service, "timeout", 0.5)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if fault == "silent":
            other.listen()
        if fault in ("silent", "gone"):
            fields["kv_transfer_params"]["remote_port"] = other.getsockname()[1]
        reply = answer(decode, prompt, **fields, n=2)

    assert cached(reply) == 0
    assert_as_computed(decode, prompt, reply, n=2)
    assert decode.metric("kv_failed_pulls_total") == failed + 1
    causes = {"damaged": "damaged", "expired": "no longer", "gone": "refused"}
    assert causes.get(fault, "timed out") in caplog.text
    monkeypatch.undo()
    assert_handed_over(prefill, decode, fresh())


def test_a_full_prefill_worker_waits_for_pulls(prefill, decode):
    prompts = [fresh(120) for _ in range(4)]
    first = [held(prefill, prompt) for prompt in prompts[:2]]
    with ThreadPoolExecutor() as threads:
        later = [threads.submit(held, prefill, prompt) for prompt in prompts[2:]]
        eventually(lambda: prefill.metric("waiting") == 2)
        for prompt, fields in zip(prompts, first, strict=False):
            assert cached(answer(decode, prompt, **fields)) == 116
        for prompt, fields in zip(prompts[2:], later, strict=True):
            assert cached(answer(decode, prompt, **fields.result())) == 116


def test_a_request_whose_prompts_do_not_fit_together_is_answered(prefill, decode):
    prompts = [fresh(120) for _ in range(3)]
    assert_as_computed(decode, prompts, answer(decode, prompts, **held(prefill, prompts)))


def test_a_client_that_leaves_during_a_pull_frees_both_workers(prefill, decode, monkeypatch):
    monkeypatch.setattr(Link, "offer", lambda *_: 7)
    monkeypatch.setattr(decode.service, "timeout", 1)
    prompt, left = fresh(), decode.metric('requests_total{status="499"}')
    connection = decode.open(PATH, {"prompt": prompt, "n": 2} | held(prefill, prompt))
    eventually(lambda: decode.metric("waiting") == 2)
    assert decode.fetch("/get_load").json == {"load": 2}
    connection.close()
    eventually(lambda: is_idle(decode) and is_idle(prefill))
    assert decode.metric('requests_total{status="499"}') == left + 1


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("gemma4-e2b-like", {}, "another model"),
        (SLIDING, {"dtype": "bfloat16"}, "dtype is bfloat16"),
        (SLIDING, {"kv_dtype": "fp8"}, "kv_dtype is fp8"),
        (SLIDING, {"page_size": 8}, "page_size is 8"),
    ],
)
def test_other_pages_are_refused(decode, model, settings, cause):
    with worker(model, "prefill", {"kv_hold_seconds": 0.01}, **settings) as prefill:
        reply = decode.fetch(PATH, {"prompt": [5]} | held(prefill, [5]))
    assert reply.status == 400 and cause in reply.text


def test_a_decode_worker_connects_only_to_its_peers(prefill):
    with socket.create_server(("127.0.0.1", 0)) as other:
        peers = {"kv_peers": (f"localhost:{prefill.port}",)}
        with worker(SLIDING, "decode", peers) as decode:
            params = held(prefill, prompt := fresh())["kv_transfer_params"]
            elsewhere = params | {"remote_port": other.getsockname()[1]}
            reply = decode.fetch(PATH, {"prompt": prompt, "kv_transfer_params": elsewhere})
            assert reply.status == 400 and "--kv-peers" in reply.text
            assert cached(answer(decode, prompt, kv_transfer_params=params)) == 60
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert is_allowed((), "::1", 80) and not is_allowed((), "192.0.2.1", 80)
    assert is_allowed(("192.0.2.1",), "192.0.2.1", 80)
    assert not is_allowed(("192.0.2.1",), "127.0.0.1", 80)


def test_pages_are_offered_only_under_their_transfers_id(prefill, decode):
    fields, again = held(prefill, prompt := fresh()), held(prefill, prompt)
    assert fields != again
    wrong = {"kv_transfer_params": fields["kv_transfer_params"] | {"transfer_id": "0" * 32}}
    sent = prefill.metric("kv_sent_bytes_total")
    assert cached(answer(decode, prompt, **wrong)) == 0
    assert prefill.metric("kv_sent_bytes_total") == sent
    for each in (fields, again):
        answer(decode, prompt, **each)


def test_a_request_for_the_other_role_is_refused(prefill, decode, server):
    remote = {"do_remote_prefill": True, "remote_port": decode.port, "transfer_id": "0" * 32}
    named = remote | {"remote_host": "localhost", "pages": {}}
    for target, fields, cause in (
        (prefill, {}, "do_remote_decode"),
        (prefill, PREFILL | {"stream": True}, "cannot be streamed"),
        (decode, PREFILL, "is for a prefill worker"),
        (decode, {"kv_transfer_params": remote}, "kv_transfer_params.remote_host"),
        (decode, {"kv_transfer_params": named}, "an IP address"),
        (decode, {"kv_transfer_params": 5}, "kv_transfer_params"),
        (server, PREFILL, "--role"),
    ):
        reply = target.fetch(PATH, {"prompt": "Hi"} | fields)
        assert reply.status == 400 and cause in reply.text
