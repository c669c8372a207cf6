import json
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.stats import chisquare

from gemma4_yoco import LLM, InputError, SamplingParams, generate, init_cache, load, load_draft
from gemma4_yoco.checkpoint import Checkpoint, open_checkpoint
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.requests import Request
from gemma4_yoco.engine.scheduler import Scheduler
from gemma4_yoco.functional import static_cache
from gemma4_yoco.models.assistant import _best
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.registry import abstract_model
from gemma4_yoco.sampling.sampler import Sampling
from gemma4_yoco.sampling.validation import padded_prompts
from gemma4_yoco.server.vocabulary import Constraint
from gemma4_yoco.speculative import verify
from kv_layout import Cache, Geometry, ring_tables
from pallas_kernels import Backend
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of, poisoned

TARGET = "gemma4-e4b-like"  # with a window of 24
ALL = goldens_of(TARGET)
SETTINGS = {"max_model_len": 160, "max_num_seqs": 1, "max_batch_tokens": 16, "page_size": 4}
LONG = replace(GREEDY, max_tokens=50)


@pytest.fixture(scope="module")
def plain():
    return LLM(GOLDENS / TARGET, dtype="float32", **SETTINGS)


@pytest.mark.parametrize("name", ["assistant-centroids", "assistant-dense"])
def test_an_assistants_logits_are_transformers(plain, name):
    model = plain.model
    cache = init_cache(model, 4, 128, page_size=4)
    prompts = padded_prompts([golden.prompt for golden in ALL], None, 256)
    logits, hidden, cache = static_cache.prefill(model, cache, *prompts, fast=True)
    live = np.array([True, name == "assistant-dense", True, True])

    @jax.jit
    def draft(model, assistant, cache, newest, hidden):
        state = cache.kv, static_cache.tables(cache.shape), newest, hidden, cache.lengths, live
        return assistant.decoder(model.decoder.vocabulary, *state, 3, Backend.XLA)

    drafts, steps = draft(model, load_draft(GOLDENS / name, model), cache, logits.argmax(1), hidden)
    goldens = load_file(GOLDENS / name / "golden.safetensors")
    for i in np.flatnonzero(live):
        ours = np.full((3, 256), -np.inf)
        for row, (ids, values) in zip(ours, steps, strict=True):
            row[ids[i]] = values[i]
        assert_close(ours, goldens[f"logits.{i}"])
        assert drafts[i].tolist() == ours.argmax(axis=1).tolist()


@pytest.mark.parametrize("page_size", [1, 2, 4])
def test_the_page_tables_are_as_wide_as_the_windows_that_an_assistant_keeps(plain, page_size):
    engine = LLM(
        plain, draft=GOLDENS / "assistant-dense", **SETTINGS | {"page_size": page_size}
    ).engine
    lent = engine.scheduler.allocator.tables([], 1)
    assert engine.runner.page_tables.widths == tuple((n, own.shape[1]) for n, own in lent.items())


@pytest.mark.slow
def test_the_engine_and_generate_hand_the_assistant_the_same_past(plain, monkeypatch):
    """Wrong inputs would change no token, and only make drafts worse. So look at the drafts."""
    seen, num_accepted = [], verify.num_accepted

    def spy(drafts, tokens):
        jax.debug.callback(lambda rows: seen.append(rows[0].tolist()), drafts, ordered=True)
        return num_accepted(drafts, tokens)

    monkeypatch.setattr(verify, "num_accepted", spy)
    folder, golden, options = GOLDENS / "assistant-centroids", ALL[2], {"num_draft_tokens": 3}
    llm = poisoned(LLM(plain, draft=folder, **options, **SETTINGS | {"page_size": 1}))
    runs = []
    for cached in (0, 44):
        [completion] = llm.generate(golden.prompt, GREEDY)
        assert (completion.token_ids, completion.cached_tokens) == (golden.greedy.tolist(), cached)
        jax.effects_barrier()
        runs.append(seen[:8])
        seen.clear()
    given, task = (llm.inputs.prompt(golden.prompt), *llm.inputs.params(GREEDY)), llm._task
    request = Request(*given, lambda _: None, constraint=Constraint(np.full(8, -1, np.int32)))
    llm.engine.run([task.sequence(request, *given)], task)
    jax.effects_barrier()
    runs.append(seen[:8])
    seen.clear()
    options |= {"draft": load_draft(folder, plain.model), "page_size": 1, "max_batch_tokens": 2}
    out = generate(plain.model, [golden.prompt], GREEDY, kv_layout="layer-major", **options)
    assert out.tokens[0].tolist() == golden.greedy.tolist()
    jax.effects_barrier()
    assert runs == [seen[:8]] * 3
    assert seen[0] == load_file(folder / "golden.safetensors")["logits.2"].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("layout", "k", "decode_steps"),
    [("page-major", 2, 3), pytest.param("layer-major", 5, 1, marks=pytest.mark.slow)],
)
def test_greedy_tokens_stay_when_none_some_and_all_drafts_are_right(
    plain, monkeypatch, layout, k, decode_steps
):
    monkeypatch.setattr(memory, "default_decode_steps", lambda *_: decode_steps)
    golden = ALL[1]  # of 7 tokens, so that the window fills on the way
    [expected] = plain.generate(golden.prompt, LONG)
    assert expected.token_ids[:12] == golden.greedy.tolist()
    truth = jnp.array([*golden.prompt, *expected.token_ids, *[0] * k])
    # From the first token on, steps get 0, 1, ... k drafts right in turn.
    rights = [0] * 7 + [n for n in [*range(k + 1)] * 20 for _ in range(n + 1)]

    def oracle(tokens, newest, k):
        wrong = jnp.arange(k) == jnp.array(rights)[newest]
        return (truth[newest + 1 + jnp.arange(k)] + wrong) % 256

    counts, confirm = Counter(), Scheduler.confirm

    def spy(scheduler, sequence, accepted):
        counts[accepted] += sequence.owner is not None  # or it is a preview's
        confirm(scheduler, sequence, accepted)

    monkeypatch.setattr(verify, "look_up", oracle)
    monkeypatch.setattr(Scheduler, "confirm", spy)
    options = {"draft": "ngram", "num_draft_tokens": k, "kv_layout": layout}
    llm = poisoned(LLM(plain, **options, **SETTINGS))
    assert llm.engine.limits.decode_steps == decode_steps
    [completion] = llm.generate(golden.prompt, LONG)
    assert counts[0] and counts[1] and counts[k]
    assert completion.token_ids == expected.token_ids
    assert completion.accepted_length == pytest.approx(49 / (steps := counts.total()))
    assert_close(completion.logprobs, expected.logprobs)

    # The prefix cache holds what was accepted, and nothing else.
    [resumed] = llm.generate(truth[:49], replace(GREEDY, max_tokens=8))
    assert resumed.cached_tokens == 48
    assert_close(resumed.logprobs, expected.logprobs[42:])

    stop = expected.token_ids.index(expected.token_ids[30])
    stopping = replace(LONG, stop_token_ids=[expected.token_ids[stop]])
    params, options = [LONG, stopping], options | {"page_size": 4, "max_batch_tokens": 2}
    out = generate(plain.model, [golden.prompt] * 2, params, **options)
    assert (out.lengths.tolist(), out.steps[0]) == ([50, stop + 1], 1 + steps)
    assert out.tokens.tolist() == [
        expected.token_ids,
        expected.token_ids[: stop + 1] + [0] * (49 - stop),
    ]
    assert_close(out.logprobs[0], expected.logprobs)


@pytest.mark.slow
def test_ngram_drafts_change_no_token_in_a_crowd(monkeypatch):
    settings = SETTINGS | {"max_num_seqs": 2, "max_batch_tokens": 32, "dtype": "float32"}
    plain = LLM(GOLDENS / "llama", **settings)
    monkeypatch.setattr(memory, "default_decode_steps", lambda *_: 3)
    prompts = [golden.prompt for golden in goldens_of("llama")]
    drawn = replace(LONG, temperature=1, top_k=2, seed=1, logprobs=2)
    params = [LONG, drawn, replace(LONG, max_tokens=9, repetition_penalty=2), LONG]
    drafted = poisoned(LLM(plain, draft="ngram", **settings)).generate(prompts, params)
    for ours, theirs in zip(drafted, plain.generate(prompts, params), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert [list(top) for top in ours.top_logprobs] == [
            list(top) for top in theirs.top_logprobs
        ]
    assert max(completion.accepted_length or 0 for completion in drafted) > 1


@pytest.mark.parametrize(
    ("past", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 8, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 4, 2, 5, 6, 7, 2], [5, 6, 7]),  # the latest
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3], [3, 3, 3]),
    ],
)
def test_ngrams_are_looked_up_in_the_past_alone(past, drafts):
    stale = [*past[-3:], 7, 7, 7, *past[-3:-1]]
    assert verify.look_up(jnp.array(past + stale), len(past) - 1, 3).tolist() == drafts


@pytest.mark.parametrize("broken", [False, True])
def test_drawn_tokens_keep_the_targets_distribution_unless_the_rule_is_broken(monkeypatch, broken):
    llm = LLM(GOLDENS / "llama", dtype="float32", **SETTINGS)
    draws = 512 + broken  # another shape, so that jit traces the broken rule
    prompt = goldens_of("llama")[1].prompt.tolist()
    odds = {(): 1.0}
    for _ in range(3):  # a vocabulary of the 3 likeliest tokens, so 27 outcomes
        rows = llm.next_logprobs([[*prompt, *path] for path in odds])
        best = [(np.argsort(-row)[:3], np.exp(np.sort(row)[:-4:-1] / 9)) for [row] in rows]
        odds = {
            (*path, int(token)): odds[path] * weight / weights.sum()
            for path, (tokens, weights) in zip(odds, best, strict=True)
            for token, weight in zip(tokens, weights, strict=True)
        }

    seconds = np.zeros(256, np.int32)
    for first, second, _ in odds:
        seconds[first] = second
    monkeypatch.setattr(verify, "look_up", lambda x, i, k: jnp.array(seconds)[x[i]][None])
    if broken:
        monkeypatch.setattr(verify, "num_accepted", lambda drafts, _: jnp.ones(len(drafts), int))
    params = SamplingParams(max_tokens=3, temperature=9, top_k=3, ignore_eos=True)
    options = {"draft": "ngram", "num_draft_tokens": 1, "max_batch_tokens": 16 * draws}
    out = generate(llm.model, [prompt] * draws, params, key=jax.random.key(0), **options)
    assert broken or set(out.steps.tolist()) == {2, 3}

    counts = Counter(map(tuple, out.tokens.tolist()))
    observed = np.array([counts[path] for path in odds])
    expected = np.array(list(odds.values()), np.float64)
    fits = chisquare(observed, expected / expected.sum() * observed.sum()).pvalue > 1e-3
    assert fits != broken
    assert broken or observed.sum() == draws


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"backbone_hidden_size": 48}, "hidden size 48, and this one has 40"),
        ({"vocab_size": 512}, "vocabulary 512"),
        ({"head_dim": 8}, "sliding head size 8"),
        ({"num_key_value_heads": 1}, "KV heads 1"),
        ({"sliding_window": 8}, "window 8"),
        ({"num_centroids": 7}, "num_centroids"),
    ],
    ids=str,
)
def test_an_assistant_for_another_model_is_refused_unread(tmp_path, monkeypatch, change, cause):
    config = json.loads((GOLDENS / "assistant-centroids" / "config.json").read_text())
    (config if change.keys() <= config.keys() else config["text_config"]).update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match=cause):
        LLM(GOLDENS / TARGET, draft=tmp_path)


def test_a_damaged_assistant_is_refused_before_its_target_loads(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text((GOLDENS / "assistant-dense" / "config.json").read_text())
    (tmp_path / "model.safetensors").write_bytes(b"short")
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match="truncated"):
        LLM(GOLDENS / TARGET, draft=tmp_path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: LLM(GOLDENS / "assistant-dense"), "cannot run alone"),
        (lambda _: load(GOLDENS / "assistant-dense"), "cannot run alone"),
        (lambda llm: LLM(llm, draft=GOLDENS / TARGET), "is no assistant"),
        (lambda llm: LLM(llm, draft=True), "draft must be"),
        (lambda llm: LLM(llm, draft="ngram", num_draft_tokens=17), "at most 16"),
        (lambda _: LLM(GOLDENS / "llama", draft=GOLDENS / "assistant-dense"), "family"),
        (lambda _: LLM(GOLDENS / "qwen3.5", draft="ngram"), "recurrent"),
        (lambda llm: generate(llm.model, [[1]], draft="folder"), "load_draft"),
        (lambda llm: generate(llm.model, [[1]], draft=llm.model), "is no assistant"),
        (
            lambda llm: generate(load_draft(GOLDENS / "assistant-dense", llm.model), [[1]]),
            "cannot run alone",
        ),
    ],
)
def test_a_draft_that_cannot_work_is_refused(plain, call, cause):
    with pytest.raises(InputError, match=cause):
        call(plain)


@pytest.mark.parametrize("size", ["E2B", "E4B", "26B-A4B"])
def test_a_published_assistant_is_its_preset(shared_data, size):
    published = shared_data / "checkpoints" / f"gemma-4-{size}-it-assistant"
    preset = open_checkpoint(f"random:gemma-4-{size}-assistant", assistant=True)
    assert preset.config == open_checkpoint(published, assistant=True).config


@pytest.mark.parametrize(
    "size", ["E4B", *(pytest.param(size, marks=pytest.mark.slow) for size in ("E2B", "26B-A4B"))]
)
def test_a_step_with_a_published_assistant_lowers_for_cuda(size):
    def abstract(name, **options):
        checkpoint = open_checkpoint(f"random:gemma-4-{name}", **options)
        leaves = jax.tree.map(lambda x: x.struct("bfloat16"), abstract_model(checkpoint.config))
        return Model.of(leaves, checkpoint.generation)

    model, assistant = abstract(size), abstract(f"{size}-assistant", assistant=True)
    geometry, ints = Geometry(model.config.cache_groups), np.zeros(1, np.int32)
    tables = ring_tables(geometry, 1, 4096, 16)
    cache = jax.eval_shape(lambda: Cache.zeros(geometry, dict.fromkeys(tables, 256)))
    hidden = jnp.zeros((1, model.config.hidden_size), "bfloat16")
    past = verify.TokenState(np.zeros((1, 4096), np.int32), ints, hidden)

    @jax.jit
    def step(model, assistant, sampling, *given):
        drafts = verify.draft(model, assistant, *given, k=4, backend=Backend.MOSAIC)
        return verify.verify(model, *given, drafts, sampling, backend=Backend.MOSAIC)

    traced = step.trace(model, assistant, Sampling.of((), 1), cache, tables, past, ints)
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_an_assistant_chooses_the_clusters_that_top_k_would_with_ties_too():
    scores = np.random.default_rng(0).integers(-5, 5, (3, 64)).astype(np.float32)
    np.testing.assert_array_equal(_best(scores, 9), jax.lax.top_k(scores, 9)[1])
