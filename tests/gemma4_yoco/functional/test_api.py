from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco import InputError, SamplingParams, decode, generate, init_cache, load, prefill
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of

E2B, CHUNKED = "gemma4-e2b-like", {"page_size": 1, "max_batch_tokens": 40}


@cache
def model_of(name):
    return load(GOLDENS / name, "float32")


def padded(prompts):
    """With an id that must never be looked at."""
    rows = [np.pad(prompt, (0, 101 - len(prompt)), constant_values=-7) for prompt in prompts]
    return np.stack(rows), np.array([len(prompt) for prompt in prompts])


@pytest.mark.parametrize(
    ("name", "fast", "settings"),
    [
        ("gemma4-e4b-like", True, {"kv_layout": "layer-major", "max_batch_tokens": 40}),
        ("gemma4-unshared", False, {"page_size": 1}),
    ],
)
def test_prefill_and_decode_match_transformers_in_a_cache_of_nan(name, fast, settings):
    model, goldens = model_of(name), goldens_of(name)
    empty = init_cache(model, 4, 113, **settings)
    empty = replace(empty, kv=jax.tree.map(lambda pool: jnp.full_like(pool, jnp.nan), empty.kv))
    logits, cache = prefill(model, empty, [g.prompt for g in goldens], fast_prefill=fast)
    assert all(pool.is_deleted() for pool in jax.tree.leaves(empty.kv))
    for i in range(12):
        assert_close(jax.nn.log_softmax(logits), [g.logprobs[i] for g in goldens], f"step {i}")
        logits, cache = decode(model, cache, logits.argmax(-1))
    with pytest.raises(InputError, match="for 113 tokens, not 114"):
        decode(model, cache, logits.argmax(-1))
    assert cache.lengths.tolist() == [len(g.whole) for g in goldens]


def test_a_callers_jit_can_append_to_a_cache_and_gets_nan_for_what_cannot_raise():
    model, goldens = model_of("llama"), goldens_of("llama")
    golden, longest = goldens[2], goldens[3]

    @jax.jit
    def run(model, first, lengths, second):
        _, cache = prefill(model, init_cache(model, 3, 101), first, lengths)
        logits, _ = decode(model, cache, second)
        return jax.nn.log_softmax(logits)

    prompts = padded([golden.prompt, longest.prompt, golden.prompt])
    sound, outgrown, bad_id = run(model, *prompts, np.array([golden.greedy[0], 0, 256]))
    assert_close(sound, golden.logprobs[1])
    assert np.isnan(outgrown).all() and np.isnan(bad_id).all()


def test_a_second_prefill_continues_the_first():
    model, golden = model_of("gemma4-unshared"), goldens_of("gemma4-unshared")[2]
    cache = init_cache(model, 1, 45, max_batch_tokens=5)
    for part in np.split(golden.prompt, 3):
        logits, cache = prefill(model, cache, [part])
    assert_close(jax.nn.log_softmax(logits[0]), golden.logprobs[0])


def test_generate_matches_transformers_and_each_sequence_stops_by_itself(compilations):
    model, goldens = model_of(E2B), goldens_of(E2B)
    prompts = [golden.prompt for golden in goldens]
    out = generate(model, prompts, GREEDY, **CHUNKED)
    assert out.tokens.tolist() == [golden.greedy.tolist() for golden in goldens]
    assert_close(out.logprobs, [golden.greedy_logprobs for golden in goldens])

    compilations.clear()
    stop = int(goldens[1].greedy[4])
    params = [replace(GREEDY, max_tokens=1), replace(GREEDY, stop_token_ids=[stop]), GREEDY]
    drawn = replace(GREEDY, temperature=2, top_k=50, top_p=0.99, min_p=1e-4, seed=1)
    out = generate(model, [*prompts[:3], prompts[3][:70]], [*params, drawn], **CHUNKED)
    assert not compilations
    tokens, lengths, logprobs, _ = jax.device_get(out)
    assert lengths.tolist() == [1, goldens[1].greedy.tolist().index(stop) + 1, 12, 12]
    for i, golden in enumerate(goldens[:3]):
        kept = np.arange(12) < lengths[i]
        assert (tokens[i] == golden.greedy * kept).all()
        assert_close(logprobs[i], golden.greedy_logprobs * kept)


def test_generate_runs_inside_a_callers_jit():
    model, golden = model_of("llama"), goldens_of("llama")[3]
    params = [GREEDY, replace(GREEDY, temperature=5), *[GREEDY] * 3]

    @jax.jit
    def run(model, tokens, lengths, key):
        return generate(model, tokens, params, lengths=lengths, key=key, fast_prefill=False)

    tokens, _ = padded([golden.prompt] * 4 + [[5, 256]])
    lengths = np.array([101, 101, 0, 102, 2])
    out, again, other = (run(model, tokens, lengths, jax.random.key(i)) for i in (0, 0, 1))
    assert out.tokens[0].tolist() == golden.greedy.tolist()
    assert_close(out.logprobs[0], golden.greedy_logprobs)
    assert out.tokens[1].tolist() == again.tokens[1].tolist() != other.tokens[1].tolist()
    assert out.lengths.tolist() == [12, 12, 0, 0, 0]
    assert np.isfinite(out.logprobs).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: generate(m, []), "no prompts"),
        (lambda m: generate(m, [[]]), "empty"),
        (lambda m: generate(m, [1, 2]), "list of prompts"),
        (lambda m: generate(m, ["text"]), "list of prompts"),
        (lambda m: generate(m, np.array(1)), "list of prompts"),
        (lambda m: generate(m, [[1], [256]]), "prompt 1 has token id 256"),
        (lambda m: generate(m, [[1] * 512]), "too long"),
        (lambda m: generate(m, [[1]], lengths=[2]), "a length is 2"),
        (lambda m: generate(m, [[1]], lengths=[1, 1]), "2 lengths"),
        (lambda m: generate(m, [[1]], SamplingParams(stop="x")), "need the LLM class"),
        (lambda m: jax.jit(lambda n: generate(m, [[1]], lengths=n))(1.5), "lengths must be"),
        (lambda m: jax.jit(lambda t: generate(m, t))(np.ones(3, int)), "tokens must be"),
        (lambda m: init_cache(m, 0, 8), "batch_size"),
        (lambda m: init_cache(m, 1, 513), "512 positions"),
        (lambda m: prefill(m, init_cache(m, 1, 8), [[1] * 9]), "too small"),
        (lambda m: prefill(m, init_cache(m, 1, 8), [[1], [1]]), "for 1 sequences, not 2"),
        (lambda m: decode(m, init_cache(m, 1, 8), [-1]), "token id -1"),
        (lambda m: load(GOLDENS / E2B, "float16"), "overflows"),
    ],
)
def test_bad_input_is_refused_in_one_line(call, cause):
    with pytest.raises(InputError, match=cause) as raised:
        call(model_of(E2B))
    assert "\n" not in str(raised.value)
