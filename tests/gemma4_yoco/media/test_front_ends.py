"""Every chat route and command gives transformers' answer about an image and a clip."""

import json
import threading

import anthropic
import openai
import pytest

from gemma4_yoco.cli.options import EngineOptions
from gemma4_yoco.engine.async_engine import AsyncEngine
from tests.gemma4_yoco.cli.conftest import refusal as refusal
from tests.gemma4_yoco.cli.conftest import run as run
from tests.gemma4_yoco.goldens import assert_close
from tests.gemma4_yoco.media.goldens import E4B, MEDIA, engine, goldens_of
from tests.gemma4_yoco.media.samples import clip, picture, text
from tests.gemma4_yoco.media.test_files import in_base64, recorded, saved
from tests.gemma4_yoco.server.scripted import running

PNG, WAV = saved(picture(0)), recorded(clip(0), subtype="FLOAT")
URL, QUESTION = f"data:image/png;base64,{in_base64(PNG)}", "What is this?"
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
GOLDENS, MODEL = goldens_of(E4B), str(MEDIA / E4B)
GREEDY = "--temperature", 0, "--max-tokens", 4, "--json"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def server():
    llm = engine(E4B)
    (service := AsyncEngine(llm.engine, llm.inputs, "small")).start()
    with running(service) as server:
        server.answer = llm.inputs.tokenizer.decode(GOLDENS["image"].greedy)
        yield server
    service.stop()


def test_chat_completions(server):
    audio = {"type": "input_audio", "input_audio": {"data": in_base64(WAV), "format": "wav"}}
    turns = {"image": user(IMAGE, text(QUESTION)), "audio": user(audio, text("Transcribe."))}
    for case, messages in turns.items():
        reply = server.chat(messages, temperature=0, max_tokens=4, logprobs=True, n=2)
        assert reply.usage.prompt_tokens == len(GOLDENS[case].prompt)
        for choice in reply.choices:
            assert_close([t.logprob for t in choice.logprobs.content], GOLDENS[case].logprobs)


def test_responses(server):
    parts = {"type": "input_image", "image_url": URL}, {"type": "input_text", "text": QUESTION}
    reply = server.client.responses.create(input=user(*parts), temperature=0, max_output_tokens=4)
    assert reply.output_text == server.answer


def test_messages_and_their_count(server):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(PNG)}
    fields = {
        "model": "small",
        "messages": user({"type": "image", "source": source}, text(QUESTION)),
    }
    with anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="key") as client:
        reply = client.messages.create(**fields, max_tokens=4, extra_body={"temperature": 0})
        assert reply.content[0].text == server.answer
        assert client.messages.count_tokens(**fields).input_tokens == len(GOLDENS["image"].prompt)


def test_a_request_sets_its_own_budget(server):
    fields = {"messages": user(IMAGE, text(QUESTION))}
    assert server.fetch("/tokenize", fields).json["tokens"] == GOLDENS["image"].prompt.tolist()
    more = server.fetch("/tokenize", fields | {"mm_processor_kwargs": {"max_soft_tokens": 140}})
    assert more.json["count"] == len(GOLDENS["image"].prompt) - 6 * 10 + 9 * 14


def test_text_is_answered_while_a_tower_is_prepared(server, monkeypatch):
    begun, go_on, prepare = threading.Event(), threading.Event(), server.service.prepare

    def held(prompt, params):
        if prompt.media:
            begun.set()
            go_on.wait(60)
        prepare(prompt, params)

    monkeypatch.setattr(server.service, "prepare", held)
    waiting = server.open("/v1/chat/completions", {"messages": user(IMAGE), "max_tokens": 1})
    assert begun.wait(60) and server.chat("Hello" * 14, max_tokens=1).usage.completion_tokens == 1
    go_on.set()
    assert waiting.getresponse().status == 200
    waiting.close()


@pytest.mark.parametrize(
    ("url", "fields", "cause"),
    [
        (URL[:400], {}, r"messages\[0\].content\[0\] is damaged"),
        (__file__, {}, "only under allowed_local_media_path"),
        (f"file://{__file__}", {}, "only under allowed_local_media_path"),
        ("http://127.0.0.1:{port}/health", {}, "not in allowed_media_domains"),
        (URL, {"mm_processor_kwargs": {"max_soft_tokens": 9}}, "one of 70, 140"),
        (URL, {"truncate_prompt_tokens": 20}, "cannot be used with images"),
    ],
    ids=range(6),
)
def test_the_server_refuses(server, url, fields, cause):
    part = {"type": "image_url", "image_url": {"url": url.format(port=server.port)}}
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(user(part), extra_body=fields)


@pytest.fixture
def files(tmp_path, run, monkeypatch):
    monkeypatch.setattr(EngineOptions, "load", lambda _: engine(E4B))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.png").write_bytes(PNG)
    (tmp_path / "a.wav").write_bytes(WAV)
    return tmp_path


def test_generate_and_chat(run, files):
    [seen] = run("generate", QUESTION, "--image", "a b.png", *GREEDY, model=MODEL).records
    [heard] = run("generate", "Transcribe.", "--audio", "a.wav", *GREEDY, model=MODEL).records
    lines = f"/image 'a b.png'\n{QUESTION}\n/clear\n/audio a.wav\nTranscribe.\n"
    lines = "/image a\\ b.png\n/image a b.png\n/clear\n" + lines
    expected = [GOLDENS[case].greedy.tolist() for case in ("image", "audio")]
    for records in ([seen, heard], run("chat", *GREEDY, stdin=lines, model=MODEL).records):
        assert [record["token_ids"] for record in records] == expected


def test_a_file_that_is_no_image_is_named_before_any_weight_loads(refusal):
    assert f"{__file__!r} is damaged" in refusal("generate", "Hi", "--image", __file__, model=MODEL)


@pytest.mark.slow
def test_parity(run, files):
    record = {"messages": user({"type": "image", "path": "a b.png"}, text(QUESTION))}
    (files / "prompts.jsonl").write_text(json.dumps(record))
    flags = "--prompts prompts.jsonl --max-tokens 2 --kv-layout page-major --json"
    [report] = run("parity", *flags.split(), model=MODEL).records
    assert {(r["tokens"], r["verdict"]) for r in report["results"]} == {(88, "same")}


def test_plan_counts_the_towers_that_can_be_reached(run):
    def plan(*flags):
        return run(
            "plan", "--memory", "80GiB", "--json", *flags, model="random:gemma-4-E4B"
        ).records[0]

    whole, deaf, none = (
        plan(),
        plan("--limit-mm-per-prompt.audio", 0),
        plan("--language-model-only"),
    )
    assert whole["tower_bytes"] > deaf["tower_bytes"] > none["tower_bytes"] == 0
    assert none["kv_cache_bytes"] - whole["kv_cache_bytes"] == whole["tower_bytes"]
