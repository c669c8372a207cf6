"""A prompt's media on their way through a warm server, and from a prefill to a decode worker."""

import threading
from contextlib import contextmanager

import jax
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.server.roles import engine_and_role
from gemma4_yoco.server.settings import Settings
from tests.gemma4_yoco.goldens import assert_close
from tests.gemma4_yoco.media.goldens import B12, MEDIA, SIZES, goldens_of
from tests.gemma4_yoco.media.samples import picture, text
from tests.gemma4_yoco.media.test_files import in_base64, saved
from tests.gemma4_yoco.server.scripted import running

PATH = "/v1/chat/completions"


@contextmanager
def serving(role, *, warm=False, **settings):
    config = resolve(EngineArgs(MEDIA / B12, **SIZES | settings), role=role)
    llm, server = LLM.of(config, InputProcessor.of(config)), {"kv_timeout_seconds": 120}
    engine, own = engine_and_role(llm, Settings(**server))
    if warm:
        engine.warm_up()
    engine.start()
    try:
        with running(engine, own, **server) as handle:
            yield handle
    finally:
        engine.stop()


def request(seed, question="What is this?"):
    url = f"data:image/png;base64,{in_base64(saved(picture(seed)))}"
    content = [{"type": "image_url", "image_url": {"url": url}}, text(question)]
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True}


def cached_in(reply, case):
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert_close(logprobs, goldens_of(B12)[case].logprobs)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_decode_worker_pulls_its_own_images_pages():
    held = {"kv_transfer_params": {"do_remote_decode": True}}
    with serving("prefill") as prefill, serving("decode") as decode:
        for seed, case in enumerate(("image", "other")):
            params = prefill.fetch(PATH, request(seed) | held).json["kv_transfer_params"]
            reply = decode.fetch(PATH, request(seed) | {"kv_transfer_params": params}).json
            assert cached_in(reply, case) == 80


@pytest.mark.slow
def test_a_warm_engine_never_waits_for_an_images_programs():
    threads = []

    def listen(event, *_, **__):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            threads.append(threading.current_thread().name)

    with serving(None, warm=True, max_batch_tokens=64) as server:
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            assert cached_in(server.fetch(PATH, request(0)).json, "image") == 0
            assert cached_in(server.fetch(PATH, request(0, "Say more of it.")).json, "again") == 67
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
    assert threads and "engine" not in threads
