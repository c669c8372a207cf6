from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np
import pytest

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.engine import memory
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.requests import Request
from gemma4_yoco.sampling.logits_processors import LogitsProcessors, apply_bitmask, process_logits
from tests.gemma4_yoco.engine.test_async_engine import Counting, check_random_traffic
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of


def penalised(logits, prompt, generated, presence, frequency, repetition):
    logits = logits.copy()
    for token in {*prompt, *generated}:
        logits[token] *= repetition if logits[token] < 0 else 1 / repetition
    for token in set(generated):
        logits[token] -= presence + frequency * generated.count(token)
    return logits


def test_biases_and_penalties_are_the_plain_maths():
    rng = np.random.default_rng(0)
    logits, tokens = rng.normal(size=(3, 40)).astype(np.float32), rng.integers(9, size=(3, 20))
    rows = [  # penalties, biases, the prompt's length and the sequence's
        ((0.5, 0, 1), {0: 2, 39: -3.5}, 3, 20),
        ((0, 0.25, 1.5), {}, 1, 9),
        ((-2, 1, 0.5), {5: 100}, 8, 8),
    ]
    for i, (penalties, biases, prompt, length) in enumerate(rows):
        names = "presence_penalty", "frequency_penalty", "repetition_penalty"
        params = SamplingParams(**dict(zip(names, penalties, strict=True)), logit_bias=biases)
        row = jax.tree.map(lambda x: x[None], LogitsProcessors.of(params, prompt, ()))
        biased = logits[i] + [biases.get(token, 0) for token in range(40)]
        past = tokens[i, :prompt].tolist(), tokens[i, prompt:length].tolist()
        [actual] = process_logits(logits[[i]], row, tokens[[i]], np.array([length]))
        np.testing.assert_allclose(actual, penalised(biased, *past, *penalties), 1e-5)


def test_a_bitmask_has_its_lowest_bit_first():
    allowed = np.random.default_rng(0).random((3, 64)) < 0.8
    words = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)
    np.testing.assert_array_equal(apply_bitmask(np.ones((3, 40)), words) == 1, allowed[:, :40])


@pytest.fixture(
    scope="module",
    params=[(1, None), (3, None), (3, "ngram")],
    ids=["separate sampler", "multi-step", "multi-step drafts"],
)
def llm(request):
    steps, draft = request.param
    settings = {"max_model_len": 128, "max_num_seqs": 2, "max_batch_tokens": 16}
    with patch.object(memory, "default_decode_steps", lambda *_: steps):
        return LLM(GOLDENS / "llama", dtype="float32", **settings, draft=draft, num_draft_tokens=2)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, -2)])
def test_the_engine_penalises_the_generated_tokens_alone(llm, presence, frequency):
    prompt, generated = goldens_of("llama")[2].prompt.tolist(), []
    params = replace(GREEDY, max_tokens=40, presence_penalty=presence, frequency_penalty=frequency)
    plain, completion = llm.generate([prompt] * 2, [replace(GREEDY, max_tokens=40), params])
    [rows] = llm.next_logprobs(prompt + completion.token_ids[:-1], last=40)
    for row in rows:
        generated.append(int(penalised(row, prompt, generated, presence, frequency, 1).argmax()))
    assert completion.token_ids == generated != plain.token_ids
    assert plain.token_ids[:12] == goldens_of("llama")[2].greedy.tolist()


def test_min_tokens_holds_back_a_stop_id_that_a_bias_asks_for(llm):
    golden = goldens_of("llama")[1]
    stop = next(token for token in range(256) if token not in golden.greedy)
    params = replace(GREEDY, logit_bias={stop: 100}, stop_token_ids=[stop])
    at_once, later = llm.generate([golden.prompt] * 2, [params, replace(params, min_tokens=7)])
    assert (at_once.token_ids, later.token_ids) == ([stop], [*golden.greedy[:7], stop])
    # The next sequences in those slots inherit nothing, and log-probabilities are the model's own.
    assert_close(later.logprobs[-1], golden.logprobs[7, stop])
    both = [GREEDY, replace(GREEDY, logit_bias={stop: -1})]
    for completion in llm.generate([golden.prompt] * 2, both):
        assert completion.token_ids == golden.greedy.tolist()


def test_every_step_reports_its_alternatives(llm):
    golden = goldens_of("llama")[1]
    [completion] = llm.generate(golden.prompt, replace(GREEDY, logprobs=5))
    assert [list(top) for top in completion.top_logprobs] == np.argsort(-golden.logprobs)[
        :, :5
    ].tolist()
    assert_close(
        [list(top.values()) for top in completion.top_logprobs], -np.sort(-golden.logprobs)[:, :5]
    )


def test_a_grammar_beside_a_free_sequence_takes_none_of_its_tokens_and_has_drafts_of_its_own(llm):
    prompt, task = llm.inputs.prompt([5, 6, 5, 6]), GenerateTask(llm.engine.runner)
    [params] = llm.inputs.params(replace(GREEDY, max_tokens=20, frequency_penalty=-2))
    tokens = [], []
    requests = (
        Request(prompt, params, tokens[0].append, constraint=Counting()),
        Request(prompt, params, tokens[1].append),
    )
    held, free = (task.sequence(request, prompt, params) for request in requests)
    llm.engine.run([held, free], task)
    assert [token.id for token in tokens[0]] == list(range(30, 50))
    assert_close(
        [[token.logprob for token in tokens[0]]], llm.score([5, 6, 5, 6, *range(30, 50)], 4)
    )
    assert [token.id for token in tokens[1]] == llm.generate(prompt, params)[0].token_ids
    assert bool(free.accepted) == bool(llm.config.limits.draft_tokens) and not held.accepted

    if llm.config.limits.draft_tokens:  # a grammar accepts the right ones, and changes no token
        held = [sequence for sequence in check_random_traffic(llm, 20) if sequence.has_grammar]
        assert 0 < sum(s.accepted for s in held) < 2 * sum(s.draft_steps for s in held)
