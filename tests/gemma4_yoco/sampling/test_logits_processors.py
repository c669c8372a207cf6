from dataclasses import replace

import numpy as np
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.sampling.logits_processors import LogitsProcessors, process_logits
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, goldens_of


def penalised(logits, prompt, generated, presence, frequency, repetition):
    logits = logits.copy()
    for token in {*prompt, *generated}:
        logits[token] *= repetition if logits[token] < 0 else 1 / repetition
    for token in set(generated):
        logits[token] -= presence + frequency * generated.count(token)
    return logits


def test_penalties_and_masks_are_the_plain_maths():
    rng = np.random.default_rng(0)
    logits, tokens = rng.normal(size=(3, 40)).astype(np.float32), rng.integers(9, size=(3, 20))
    penalties = np.array([[0.5, 0, -2], [0, 0.25, 1], [1, 1.5, 0.5]], np.float32)
    prompts, lengths, allowed = np.array([3, 1, 8]), np.array([20, 9, 8]), rng.random((3, 64)) < 0.8
    words = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)
    steered = process_logits(logits, LogitsProcessors(*penalties, prompts, words), tokens, lengths)
    for i, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        past = tokens[i, :prompt].tolist(), tokens[i, prompt:length].tolist()
        expected = np.where(allowed[i, :40], penalised(logits[i], *past, *penalties[:, i]), -np.inf)
        np.testing.assert_allclose(steered[i], expected, 1e-6)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, -2)])
def test_the_engine_penalises_the_generated_tokens_alone(presence, frequency):
    llm = LLM(GOLDENS / "llama", dtype="float32", max_model_len=128, max_num_seqs=1)
    prompt, generated = goldens_of("llama")[2].prompt.tolist(), []
    params = replace(GREEDY, max_tokens=40, presence_penalty=presence, frequency_penalty=frequency)
    plain, completion = llm.generate([prompt] * 2, [replace(GREEDY, max_tokens=40), params])
    [rows] = llm.next_logprobs(prompt + completion.token_ids[:-1], last=40)
    for row in rows:
        generated.append(int(penalised(row, prompt, generated, presence, frequency, 1).argmax()))
    assert completion.token_ids == generated != plain.token_ids
