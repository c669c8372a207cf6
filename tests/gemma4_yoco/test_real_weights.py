"""Gemma 4 E2B's trained weights against transformers' float32 results on them.

The weights come from the folder in GEMMA4_E2B, or from the hub's cache. They are never downloaded
here, and take 18 GiB in float32.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.checkpoint.safetensors_files import weight_files
from gemma4_yoco.errors import CheckpointError
from tests.gemma4_yoco.goldens import assert_close

REPO = "google/gemma-4-E2B-it"


def find_weights():
    if folder := os.environ.get("GEMMA4_E2B"):
        return Path(folder)
    if isinstance(config := try_to_load_from_cache(REPO, "config.json"), str):
        folder = Path(config).parent
        with suppress(CheckpointError):
            if all((folder / file).exists() for file in weight_files(folder)):
                return folder
    pytest.skip(f"needs {REPO}'s weights in the hub's cache, or their folder in GEMMA4_E2B")


@pytest.fixture(scope="module")
def golden(shared_data):
    folder = shared_data / "checkpoints/gemma-4-E2B-it/goldens"
    return lambda name: json.loads((folder / f"{name}_golden.json").read_bytes())


@pytest.fixture(scope="module")
def llm(golden):
    return LLM(find_weights(), dtype="float32", max_num_seqs=1, kv_cache_bytes=2**27)


def assert_continues_alike(llm, case):
    ids, top = case["input_ids"], case["final_logits_last_pos_top8"]
    [hidden] = llm.hidden_states(ids, [-1], start=len(ids) - 1)
    [logits] = np.asarray(llm.model.decoder.vocabulary.logits(hidden[0]))
    assert_close(logits[top["indices"]], top["values"])
    assert_close(np.sort(logits)[:-9:-1], top["values"])
    params = SamplingParams(max_tokens=len(case["greedy_tokens"]), temperature=0, ignore_eos=True)
    assert llm.generate(ids, params)[0].token_ids == case["greedy_tokens"]


def test_layer_outputs_at_the_last_token(llm, golden):
    case = golden("e2e")
    [states] = llm.hidden_states(case["input_ids"], case["probe_layers"])
    for layer, state in zip(case["probe_layers"], states, strict=True):
        assert_close(state[-1], case["hidden_state_last_pos"][str(layer)], f"layer {layer}")


def test_logits_and_greedy_tokens(llm, golden):
    assert_continues_alike(llm, golden("e2e"))


@pytest.mark.parametrize("case", range(3), ids=["within", "at", "beyond"])
def test_logits_and_greedy_tokens_around_the_windows_edge(llm, golden, case):
    assert_continues_alike(llm, golden("boundary")["cases"][case])
