"""The command itself, with the real engine on random weights."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from gemma4_yoco.bench.client import Client
from gemma4_yoco.server.vocabulary import TokenTable
from gemma4_yoco.text import load_tokenizer
from scripts.bench.soak import soak
from tests.gemma4_yoco.server.scripted import Running

TOKENIZER = load_tokenizer(None, None)
SIZES = "--max-model-len 512 --max-num-seqs 2 --max-batch-tokens 16"  # few programs to compile


@pytest.fixture(scope="module")
def process():
    command = f"-m gemma4_yoco serve --model random:tiny --port 0 {SIZES}".split()
    with subprocess.Popen(
        [sys.executable, *command], cwd=Path(__file__).parents[3], stderr=subprocess.PIPE, text=True
    ) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def real(process):
    log = ""
    for line in process.stderr:
        if line.startswith("Listening on http://127.0.0.1:"):
            return Running(SimpleNamespace(name="random:tiny"), None, int(line.split(":")[-1]))
        log += line
    pytest.fail(log)


def test_a_prompt_scores_as_it_did_when_it_was_generated(real):
    fields = {"temperature": 0, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    prompt = list(range(200, 240))
    first, again = (real.complete(prompt, max_tokens=1, **fields) for _ in range(2))
    assert again.usage.prompt_tokens_details.cached_tokens == 32

    vocabulary = TokenTable(TOKENIZER, 512, [1])
    [spelling] = first.choices[0].logprobs.tokens
    [token] = (i for i in range(512) if vocabulary.spelling(i) == spelling)
    echoed = real.complete([*prompt, token], max_tokens=0, echo=True, **fields).choices[0].logprobs
    assert len(echoed.tokens) == 41
    assert echoed.token_logprobs[-1:] == pytest.approx(
        first.choices[0].logprobs.token_logprobs, abs=1e-4
    )


def test_random_weights_write_valid_json_and_a_seed_repeats_it(real):
    word = {"enum": ["one-eye", "three"]}  # a byte tokenizer could take e and - for stop ids
    schema = {"type": "array", "items": {"anyOf": [word, {"type": "boolean"}]}}
    schema |= {"minItems": 4, "maxItems": 4}
    form = {"type": "json_schema", "json_schema": {"name": "words", "schema": schema}}
    whole, streamed = (
        [
            c.message.content
            for c in real.chat(n=3, seed=1, response_format=form, streamed=s).choices
        ]
        for s in (False, True)
    )
    assert whole == streamed and len(set(whole)) > 1
    for text in whole:
        jsonschema.validate(json.loads(text), schema)


def test_a_bias_and_a_least_length_hold_against_a_model_that_would_stop(real):
    def said(**fields):
        body = {"logit_bias": {"1": 100}, "return_token_ids": True} | fields
        return real.chat(temperature=0, max_tokens=9, extra_body=body).choices[0].token_ids

    first, *others = said(min_tokens=5)
    assert said() == [1] and others[4:] == [1]
    assert first not in said(min_tokens=5, logit_bias={"1": 100, str(first): -100})


def test_a_least_length_holds_until_a_grammar_allows_only_the_end(real):
    def said(least):
        body = {"structured_outputs": {"regex": "a{1,4}"}, "min_tokens": least}
        reply = real.chat(logit_bias={"1": 100}, max_tokens=9, extra_body=body)
        return reply.choices[0].message.content, reply.choices[0].finish_reason

    assert [said(least) for least in (0, 3, 8)] == [("a" * n, "stop") for n in (1, 3, 4)]


def test_a_bad_word_changes_the_answer_from_its_last_token_on(real):
    def said(**fields):
        body = {"allowed_token_ids": TOKENIZER.encode_rendered("abc"), **fields}
        return real.complete(temperature=0, max_tokens=8, extra_body=body).choices[0].text

    free = said()
    bound = said(bad_words=[free[:2]])
    assert bound[0] == free[0] and free[:2] not in bound and len(bound) == 8


def test_only_requests_with_the_same_salt_share_the_cache(real):
    def cached(salt):
        reply = real.chat("Salt " * 9, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert list(map(cached, ("a", "b", None, "a"))) == [False, False, False, True]


def test_a_chats_prompt_scores_as_the_same_tokens_do_with_echo(real):
    reply = real.chat(max_tokens=1, extra_body={"prompt_logprobs": 0, "return_token_ids": True})
    ids, scores = reply.prompt_token_ids, reply.prompt_logprobs
    echoed = real.complete(ids, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs
    given = [each[str(token)]["logprob"] for token, each in zip(ids[1:], scores[1:], strict=True)]
    assert given == pytest.approx(echoed.token_logprobs[1:], abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="the server reads its memory from /proc")
def test_a_small_soak_loses_and_leaks_nothing(real):
    report = soak(Client(f"http://127.0.0.1:{real.port}"), 60, clients=8, max_growth=32)
    assert not report["faults"] and report["cached_tokens"] > 0


def test_sigterm_lets_a_stream_finish_and_exits_quietly(real, process):
    chunks = real.complete(max_tokens=200, stream=True, extra_body={"ignore_eos": True})
    next(chunks)
    process.send_signal(signal.SIGTERM)
    assert len(list(chunks)) == 199
    assert (process.wait(30), process.stderr.read()) == (0, "")
