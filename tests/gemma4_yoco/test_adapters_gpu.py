"""Served adapters in bfloat16 on the Mosaic kernels, against the same ones merged in float32."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from gemma4_yoco import LLM, SamplingParams, load, logprobs
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.adapter import WEIGHTS
from gemma4_yoco.checkpoint.presets import PRESETS
from gemma4_yoco.models.adapters import adaptable

pytestmark = pytest.mark.gpu

BASE, PROMPT = "random:tiny", 40
TWO_LAYERS = {  # with sizes that the Mosaic matmuls take
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 256,
    "hidden_size_per_layer_input": 256,
}
SETTINGS = {"dtype": "bfloat16", "attention": "mosaic", "kv_cache_bytes": 2**26}
SETTINGS |= {"max_model_len": 128, "max_num_seqs": 4}


def write_adapter(folder, rank):
    """A random one, on every projection."""
    rng, tensors = np.random.default_rng(rank), {}
    for name, (outputs, inputs) in adaptable(open_checkpoint(BASE).config).items():
        module = f"base_model.model.model.{name.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs))
        tensors[f"{module}.lora_B.weight"] = rng.normal(0, 0.3 * rank**-0.5, (outputs, rank))
    folder.mkdir()
    save_file({name: x.astype(np.float32) for name, x in tensors.items()}, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "base_model_name_or_path": BASE}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_a_mixed_batch_and_then_one_row_agree_with_merged_weights(tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["tiny"] | TWO_LAYERS)
    modules = {name: write_adapter(tmp_path / name, rank) for name, rank in (("a", 16), ("b", 5))}
    names, prompt = ["a", None, "b"], np.random.default_rng(0).integers(512, size=PROMPT)
    params = SamplingParams(max_tokens=9, temperature=1, seed=0, ignore_eos=True, logprobs=0)
    llm = LLM(BASE, **SETTINGS, lora_modules=modules)
    # The last goes on alone. The others end in turn, so each of the sampler's branches runs.
    each = [
        replace(params, top_k=0, top_p=0.9),
        replace(params, max_tokens=25, top_k=0, top_p=1),
        replace(params, max_tokens=49, top_k=64),
    ]
    completions = llm.generate([prompt] * 3, each, lora=names)

    rows = [c.prompt_token_ids + c.token_ids for c in completions]
    for own, name in enumerate(names):
        merged = load(modules.get(name, BASE), "float32")
        expected = np.asarray(logprobs(merged, rows, start=PROMPT))
        errors = [
            np.abs(completion.logprobs - row[: len(completion.logprobs)]).max()
            for completion, row in zip(completions, expected, strict=True)
        ]
        print(f"each sequence's error against {name}: {np.round(errors, 3)}")
        assert errors[own] < 0.1 and max(errors) > 0.3
