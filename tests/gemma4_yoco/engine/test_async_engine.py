"""Requests that come and go, on real models in pools that barely hold one."""

import copy
import queue
from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np
import pytest

from gemma4_yoco import LLM, InputError, SamplingParams
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.async_engine import AsyncEngine, Request
from gemma4_yoco.engine.generation import GenerateTask
from kv_layout import Geometry
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of, poisoned

MODELS = {"llama": "layer-major", "gemma4-unshared": "page-major", "qwen3.5": "page-major"}


@pytest.fixture(
    scope="module",
    params=[pytest.param("llama", marks=pytest.mark.slow), "gemma4-unshared", "qwen3.5"],
)
def llm(request):
    settings = {"max_model_len": 116, "max_num_seqs": 4, "max_batch_tokens": 16, "page_size": 2}
    roomy = LLM(GOLDENS / request.param, dtype="float32", **settings)
    geometry = Geometry(roomy.model.config.cache_groups, page_size=2, dtype="float32")
    # Room for one long sequence or a few short ones, and for their states.
    slots = sum(4 * geometry.page_bytes(g) for g in geometry.groups if g not in geometry.kv_groups)
    settings["kv_cache_bytes"] = memory.bytes_needed(geometry, 116, 1, 16) * 5 // 4 + slots
    # Multi-step decode, as on a GPU.
    with patch.multiple(memory, _TOKENS_PER_SLOT=8, default_decode_steps=lambda *_: 3):
        llm = LLM(roomy, kv_layout=MODELS[request.param], host_cache_bytes=2**20, **settings)
    AsyncEngine(llm.engine, llm.inputs).warm_up()
    poisoned(llm)
    llm.goldens = goldens_of(request.param)
    return llm


@pytest.fixture
def engine(llm):
    llm.engine.scheduler.reset()
    engine = AsyncEngine(llm.engine, llm.inputs)
    engine.start()
    yield engine
    engine.stop()
    stats = engine.stats()
    assert (engine.failure, stats.running, stats.free_pages) == (None, 0, stats.pages)


def submit(engine, prompt, params=GREEDY, **options):
    events = queue.Queue()
    request = Request(prompt, params, events.put, events.put, **options)
    engine.submit(request)
    return request, events


def collect(events):
    tokens = []
    while not tokens or not tokens[-1].finish_reason:
        if isinstance(event := events.get(timeout=120), BaseException):
            raise event
        tokens.append(event)
    return tokens


def ask(engine, prompt, params=GREEDY, **options):
    request, events = submit(engine, prompt, params, **options)
    return request, collect(events)


def ids(tokens):
    return [token.id for token in tokens]


class Counting:
    """Allows only the token after the last one, and fails at `breaks`."""

    failed = False

    def __init__(self, breaks=None):
        self.next, self.breaks = 30, breaks

    def allowed(self):
        if self.next == self.breaks:
            raise LookupError("no way on")
        return np.arange(256) == self.next

    def mask(self):
        return np.packbits(self.allowed(), bitorder="little").view(np.int32)

    def accept(self, token):
        self.next = token + 1

    def copy(self):
        return copy.copy(self)


class Cycling(Counting):
    """Allows three pairs of tokens in turn, so that some n-gram drafts are right and some wrong."""

    def allowed(self):
        return np.isin(np.arange(256), [30 + self.next % 3, 60 + self.next % 3])


def check_random_traffic(llm, count):
    """Each request must get what it gets alone and without drafts. Returns them as sequences."""
    rng, engine = np.random.default_rng(0), llm.engine
    task = GenerateTask(engine.runner, prompt_logprobs=True)
    stems, jobs = rng.integers(256, size=(3, 80)), []
    for seed in range(count):
        own = rng.integers(256, size=rng.integers(4))
        prompt = np.concatenate([stems[rng.integers(3), : rng.choice([1, 9, 30, 80])], own])
        params = SamplingParams(
            max_tokens=int(rng.integers(1, 60)),
            temperature=float(rng.choice([0, 2])),
            frequency_penalty=float(rng.choice([0, 0, 1])),
            stop_token_ids=[7, 8],
            logit_bias={7: 3} if seed % 4 == 0 else None,
            min_tokens=int(seed % 8 == 0),
            logprobs=seed % 3,
            top_k=(0, 5, 100)[seed % 3],
            seed=seed,
        )
        jobs.append((llm.inputs.prompt(prompt), params.resolved(llm.model.generation)))

    def sequence(job):
        tokens, constraint = [], Cycling() if job[1].seed % 5 in (1, 2) else None
        return task.sequence(Request(*job, tokens.append, constraint=constraint), *job), tokens

    alone = []
    for job in jobs:
        engine.scheduler.reset()
        one, tokens = sequence(job)
        with patch.object(memory, "_DRAFT_ROWS", 0):
            engine.run([one], task)
        alone.append(tokens)

    engine.scheduler.reset()
    crowd, cancelled = [sequence(job) for job in jobs], set()
    coming = [each for each, _ in crowd]

    def poll():
        while coming and rng.random() < 0.3:
            engine.scheduler.waiting.append(coming.pop())
        if (running := engine.scheduler.running) and rng.random() < 0.02:
            cancelled.add(victim := running[rng.integers(len(running))])
            engine.end(victim)

    while coming:
        engine.run((), task, poll)

    for (each, tokens), expected in zip(crowd, alone, strict=True):
        expected = expected[: len(tokens)] if each in cancelled else expected
        assert ids(tokens) == ids(expected)
        assert_close([t.logprob for t in tokens], [t.logprob for t in expected])
        assert [list(t.top) for t in tokens] == [list(t.top) for t in expected]
    stats = AsyncEngine(llm.engine, llm.inputs).stats()
    assert stats.free_pages == stats.pages
    assert cancelled and stats.cached_tokens
    return [each for each, _ in crowd]


def test_random_traffic_gives_each_request_what_it_gets_alone(llm, compilations):
    check_random_traffic(llm, 40)
    assert llm.engine.scheduler.counters.preemptions
    assert llm.engine.scheduler.prefixes.host.nbytes
    assert not compilations


def test_one_grammar_holds_no_other_sequence_to_a_step_a_launch_unless_state_recurs(llm):
    engine, task = llm.engine, GenerateTask(llm.engine.runner, prompt_logprobs=True)
    prompt = llm.inputs.prompt([5, 6])
    [params] = llm.inputs.params(
        SamplingParams(max_tokens=13, temperature=2, seed=0, ignore_eos=True)
    )

    def run(*constraints):
        engine.scheduler.reset()
        tokens = [[] for _ in constraints]
        requests = (
            Request(prompt, params, own.append, constraint=constraint)
            for own, constraint in zip(tokens, constraints, strict=True)
        )
        sequences, held_had = [task.sequence(request, prompt, params) for request in requests], []
        engine.run(sequences, task, lambda: sequences[-1].ended or held_had.append(len(tokens[0])))
        return tokens, held_had[-1]

    (held, *_, free), progress = run(Counting(), None, None, None)
    for tokens, constraint in ((held, Counting()), (free, None)):
        [expected], _ = run(constraint)
        assert ids(tokens) == ids(expected)
        assert_close([t.logprob for t in tokens], [t.logprob for t in expected])
    assert progress == (6 if engine.geometry.groups == engine.geometry.kv_groups else 12)


def test_a_prefix_several_windows_long_hits_on_the_device_and_from_the_host(engine, llm):
    golden, rng = llm.goldens[3], np.random.default_rng(1)
    hits = []
    for evict in (False, False, True):
        for _ in range(4 * evict):
            ask(engine, rng.integers(256, size=100))
        request, tokens = ask(engine, golden.prompt)
        hits.append(request.cached_tokens)
        assert ids(tokens) == golden.greedy.tolist()
        assert_close([token.logprob for token in tokens], golden.greedy_logprobs)
    assert hits == [0, 100, 100]


def test_prompt_logprobs_are_whole_though_the_prompt_is_cached(engine, llm, compilations):
    for golden in (*llm.goldens, llm.goldens[2]):
        ask(engine, golden.prompt[:17])
        request, tokens = ask(engine, golden.prompt, replace(GREEDY, logprobs=3, prompt_logprobs=3))
        assert ids(request.prompt_tokens) == golden.prompt[1:].tolist()
        assert_close([token.logprob for token in request.prompt_tokens], golden.prompt_logprobs)
        assert all(max(t.top.values()) >= t.logprob - 1e-5 for t in request.prompt_tokens)
        assert [list(token.top) for token in tokens] == np.argsort(-golden.logprobs)[:, :3].tolist()
    assert not compilations


def test_a_mask_follows_every_token_and_one_that_fails_disturbs_nobody(engine, llm):
    golden = llm.goldens[1]
    jobs = [submit(engine, golden.prompt, constraint=c) for c in (Counting(), Counting(33), None)]
    (_, counted), (_, broken), (_, free) = jobs
    assert ids(collect(counted)) == list(range(30, 42))
    with pytest.raises(LookupError):
        collect(broken)
    assert ids(collect(free)) == golden.greedy.tolist()


def test_no_more_than_two_steps_of_a_long_prompt_are_ever_queued(engine, monkeypatch):
    """Each is waited for, though it has no output. A new request would wait behind the queue."""
    awaited, device_get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: awaited.append(x) or device_get(x))
    before = engine.stats().launches
    ask(engine, [4] * 100, replace(GREEDY, max_tokens=1))
    assert len(awaited) == engine.stats().launches - before >= 100 / 16
    assert all(map(jax.tree.leaves, awaited))


def test_a_cancelled_request_ends_at_once_and_frees_its_pages(engine):
    tokens = []
    request = Request([5], replace(GREEDY, max_tokens=100), None)
    request.on_token = lambda token: (tokens.append(token), engine.cancel(request))
    engine.submit(request)
    ask(engine, [6], replace(GREEDY, max_tokens=20))
    assert len(tokens) == 1


def test_stopping_tells_those_who_are_left(engine):
    with pytest.raises(InputError, match="too long"):
        submit(engine, [1] * 116)
    jobs = [submit(engine, [5], replace(GREEDY, max_tokens=100)) for _ in range(9)]
    jobs[0][1].get(timeout=120)
    engine.stop()
    with pytest.raises(RuntimeError, match="stopped"):
        collect(jobs[-1][1])
    with pytest.raises(RuntimeError, match="stopped"):
        submit(engine, [5])


def test_rows_count_as_skipped_only_with_fast_prefill(engine, llm, monkeypatch):
    before = engine.stats().skipped_rows
    ask(engine, [3] * 40)
    assert engine.stats().skipped_rows == before + 39
    monkeypatch.setattr(llm.engine.runner, "fast_prefill", False)
    assert engine.stats().skipped_rows == 0
