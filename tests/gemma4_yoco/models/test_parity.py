"""`LLM` in float32 against transformers.

Each value of each setting is covered. With FULL_PARITY=1, every combination runs on every model.
"""

import itertools
import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.errors import CheckpointError
from tests.gemma4_yoco.goldens import (
    FULL_PARITY,
    GOLDENS,
    GREEDY,
    assert_close,
    goldens_of,
    poisoned,
)

SMOLLM2 = json.loads((GOLDENS / "smollm2.json").read_text())


class Case(NamedTuple):
    model: str
    prefill: str
    layout: str
    page_size: int
    prompts: str
    company: str

    def __str__(self):
        return "-".join(map(str, self))

    def llm(self, model):
        # A chunk seldom spans more than two prompts, and each batch size costs programs.
        tokens, seqs = (14, 2) if self.prompts == "chunked" else (256, 4)
        llm = LLM(
            model,
            dtype="float32",
            fast_prefill=self.prefill == "fast",
            kv_layout=self.layout,
            page_size=self.page_size,
            max_batch_tokens=tokens,
            max_num_seqs=seqs if self.company == "batch" else 1,
            max_model_len=192,
        )
        return poisoned(llm)


# test_tensor_parallel.py has the later families in layer-major, with whole prompts.
SMALL = [
    Case("gemma4-e2b-like", "fast", "page-major", 16, "whole", "batch"),
    Case("gemma4-e4b-like", "fast", "layer-major", 1, "chunked", "batch"),
    Case("llama3", "plain", "page-major", 16, "chunked", "alone"),
    Case("gemma4-26b-like", "fast", "page-major", 16, "chunked", "batch"),
    Case("gpt-oss", "fast", "page-major", 1, "chunked", "batch"),
    Case("qwen3.5", "fast", "page-major", 16, "chunked", "batch"),
]
LAYER_BY_LAYER = [
    SMALL[1],
    Case("gemma4-e2b-like", "plain", "layer-major", 16, "chunked", "alone"),
    Case("gemma4-12b-like", "fast", "layer-major", 16, "whole", "batch"),
    Case("llama", "fast", "layer-major", 1, "whole", "alone"),
]
TRAINED = [Case("smollm2", "fast", "page-major", 16, "whole", "batch")]


def cases(chosen):
    if not FULL_PARITY:
        return chosen
    models, *settings = (dict.fromkeys(x) for x in zip(*SMALL, *LAYER_BY_LAYER, strict=True))
    models = ["smollm2"] if chosen is TRAINED else models
    return [Case(*values) for values in itertools.product(models, *settings)]


@pytest.mark.parametrize("case", cases(SMALL), ids=str)
def test_small_models_generate_and_score_as_transformers_does(case):
    # The longest come first, so that the one-token prompt gets pages and a slot that were used.
    llm, goldens = case.llm(GOLDENS / case.model), goldens_of(case.model)[::-1]
    prompts = [golden.prompt for golden in goldens]
    completions = llm.generate(prompts, replace(GREEDY, logprobs=20))
    for completion, golden in zip(completions, goldens, strict=True):
        assert completion.token_ids == golden.greedy.tolist()
        assert_close(completion.logprobs, golden.greedy_logprobs)
        for top, expected in zip(completion.top_logprobs, golden.logprobs, strict=True):
            assert_close(list(top.values()), expected[list(top)])
            assert_close(list(top.values()), np.sort(expected)[:-21:-1])

    for scores, golden in zip(llm.score(prompts), goldens, strict=True):
        assert_close(scores, golden.prompt_logprobs)


@pytest.mark.parametrize("case", cases(SMALL[:1]), ids=str)
def test_whole_distributions_are_transformers(case):
    llm, goldens = case.llm(GOLDENS / case.model), goldens_of(case.model)
    rows = llm.next_logprobs([golden.whole[:-1] for golden in goldens], last=GREEDY.max_tokens)
    assert_close(rows, [golden.logprobs for golden in goldens])


@pytest.mark.parametrize("case", cases(LAYER_BY_LAYER), ids=str)
def test_each_layers_output_is_transformers(case):
    llm, golden = case.llm(GOLDENS / case.model), goldens_of(case.model)[2]
    layers = range(len(golden.hidden))
    whole, suffix = llm.hidden_states([golden.prompt] * 2, layers, start=[0, 31])
    for layer in layers:
        assert_close(whole[layer], golden.hidden[layer], f"layer {layer}")
        assert_close(suffix[layer], golden.hidden[layer, 31:], f"layer {layer}, from token 31")


@pytest.mark.parametrize("case", cases(TRAINED), ids=str)
def test_smollm2_generates_and_scores_as_transformers_does(case):
    try:
        llm, goldens = case.llm(SMOLLM2["model"]), SMOLLM2["prompts"]
    except CheckpointError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    params = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True, logprobs=5)
    completions = llm.generate([golden["text"] for golden in goldens], params)
    for completion, golden in zip(completions, goldens, strict=True):
        assert completion.prompt_token_ids == golden["ids"]
        assert (completion.token_ids, completion.text) == (golden["greedy"], golden["greedy_text"])
        assert_close(completion.logprobs, golden["logprobs"])
        assert [list(top) for top in completion.top_logprobs] == golden["top_ids"]
        assert_close([[*top.values()] for top in completion.top_logprobs], golden["top_logprobs"])
    for scores, golden in zip(llm.score([g["ids"] for g in goldens]), goldens, strict=True):
        assert_close(scores, golden["prompt_logprobs"])
