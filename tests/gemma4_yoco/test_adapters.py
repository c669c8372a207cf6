"""Adapters that PEFT wrote, against what PEFT computed (scripts/tools/make_tuning_goldens.py)."""

import json
import shutil
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma4_yoco import LLM, InputError, load, logprobs, state_dict, with_weights
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.adapter import WEIGHTS, _warn_once
from gemma4_yoco.checkpoint.convert import convert
from tests.gemma4_yoco.goldens import (
    GOLDENS,
    GREEDY,
    assert_close,
    assert_same_weights,
    goldens_of,
    poisoned,
)

E4B, TUNING, STEPS = "gemma4-e4b-like", GOLDENS / "tuning", 6
BOTH = {name: TUNING / name for name in ("all-linear", "rslora")}
SIZES = {"max_model_len": 128, "max_num_seqs": 4, "max_batch_tokens": 256}
PARAMS = replace(GREEDY, max_tokens=STEPS)
PROMPT = goldens_of(E4B)[2].prompt
Q = "base_model.model.model.layers.0.self_attn.q_proj"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def beside_the_bases(monkeypatch):
    """An adapter names its base by a relative path."""
    monkeypatch.chdir(GOLDENS)


@pytest.fixture(scope="module")
def llm():
    return poisoned(LLM(GOLDENS / E4B, **SIZES, lora_modules=BOTH))


@cache
def recorded(name):
    """A prompt and its greedy answer, and the log-probability of each token but the first."""
    if name is None:
        base = goldens_of(E4B)[2]
        scores = np.concatenate([base.prompt_logprobs, base.greedy_logprobs[:STEPS]])
        return base.whole[: len(PROMPT) + STEPS], scores
    golden = load_file(TUNING / name / "golden.safetensors")
    return golden["tokens"], golden["logprobs"]


def assert_generates_as_peft(llm, names):
    prompts = [recorded(name)[0][:-STEPS] for name in names]
    completions = llm.generate(prompts, PARAMS, lora=names)
    for name, completion in zip(names, completions, strict=True):
        tokens, scores = recorded(name)
        assert completion.token_ids == tokens[-STEPS:].tolist()
        assert_close(completion.logprobs, scores[-STEPS:], str(name))
    return [completion.cached_tokens for completion in completions]


def changed(folder, tensors=lambda tensors: tensors, **fields):
    """A copy of the rsLoRA adapter."""
    folder.mkdir(exist_ok=True)
    config = json.loads((TUNING / "rslora" / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | fields), "utf-8-sig")
    save_file(tensors(load_file(TUNING / "rslora" / WEIGHTS)), folder / WEIGHTS)
    return folder


def adding(name, *shape, value=1.0):
    return lambda tensors: tensors | {name: np.full(shape, value, np.float32)}


@pytest.mark.parametrize("name", [*BOTH, "multimodal", pytest.param("experts", marks=slow)])
def test_an_adapter_as_the_model_is_merged(name):
    tokens, scores = recorded(name)
    assert_close(logprobs(load(TUNING / name), tokens[None])[0], scores)


def test_merging_leaves_the_bases_structure_and_so_its_programs():
    merged, base = load(TUNING / "all-linear"), load(E4B)
    assert jax.tree.structure(merged) == jax.tree.structure(base)


@slow
def test_a_merged_model_can_be_split():
    tokens, scores = recorded("all-linear")
    assert_close(LLM(TUNING / "all-linear", **SIZES, tensor_parallel=2).score(tokens)[0], scores)


def test_a_conversion_holds_the_merged_weights(tmp_path):
    convert(open_checkpoint(TUNING / "rslora"), tmp_path / "merged")
    assert_same_weights(load(tmp_path / "merged", "bfloat16"), load(TUNING / "rslora", "bfloat16"))


def test_adapters_and_the_base_share_a_batch_but_no_page(llm):
    names = ["rslora", None, "all-linear"]
    llm.engine.scheduler.reset()
    assert assert_generates_as_peft(llm, names) == [0, 0, 0]  # of one prompt
    assert assert_generates_as_peft(llm, names[::-1]) == [32, 32, 32]


@slow
def test_prompts_in_chunks_share_steps_with_decode(llm):
    chunking = LLM(llm, **SIZES | {"max_batch_tokens": 32}, lora_modules=BOTH)
    assert_generates_as_peft(chunking, ["rslora", None, "all-linear"])


def test_each_prompt_is_scored_with_its_own_adapter(llm):
    names = ["all-linear", None, "rslora"]
    tokens, scores = zip(*map(recorded, names), strict=True)
    assert_close(llm.score(tokens, lora=names), scores)


@pytest.mark.parametrize(
    ("base", "name"),
    [("gemma4-26b-like", "experts"), pytest.param("qwen3.5", "qwen", marks=slow)],
)
def test_routers_and_recurrent_layers_take_adapters(base, name):
    tokens, scores = recorded(name)
    llm = LLM(base, max_model_len=64, max_num_seqs=1, lora_modules={name: TUNING / name})
    assert_close(llm.score(tokens, lora=name)[0], scores)


def test_drafts_are_verified_with_each_sequences_adapter(llm):
    drafting = LLM(llm, **SIZES, draft="ngram", num_draft_tokens=2, lora_modules=BOTH)
    assert_generates_as_peft(drafting, ["rslora", None, "all-linear"])


def test_a_quantised_base_takes_adapters(tmp_path):
    """The base's weights are ones that FP8 holds exactly, so that merging gives the truth."""
    quantized, sizes = load(E4B, quantization="fp8"), {"max_model_len": 64, "max_num_seqs": 1}
    stored, plain = state_dict(quantized), state_dict(load(E4B))
    merged = state_dict(tuned := load(TUNING / "all-linear"))
    for name, weight in plain.items():
        if (scales := stored.get(f"{name}_scale")) is not None:
            rounded = np.asarray(stored[name], np.float32) * np.asarray(scales)[:, None]
            merged[name] = np.asarray(merged[name]) + rounded - np.asarray(weight)
    tokens, _ = recorded("all-linear")
    served = LLM(quantized, **sizes, lora_modules=BOTH).score(tokens, lora="all-linear")
    assert_close(served, logprobs(with_weights(tuned, merged), tokens[None]))


def test_a_saved_prefix_belongs_to_its_adapter(llm, tmp_path):
    llm.update_weights(llm.model)  # which empties the cache, and keeps the adapters
    assert llm.save_prefix(PROMPT, tmp_path / "prefix", lora="rslora") == 32
    llm.engine.scheduler.reset()
    for other in (None, "all-linear"):
        with pytest.raises(InputError, match="another model or adapter"):
            llm.load_prefix(tmp_path / "prefix", lora=other)
    llm.load_prefix(tmp_path / "prefix", lora="rslora")
    assert assert_generates_as_peft(llm, ["rslora"] * 3) == [32] * 3
    assert llm.engine.scheduler.prefixes.match("the base's", PROMPT) == 0


def test_unsloths_names_and_unused_factors_change_nothing(tmp_path, caplog):
    prefix = "base_model.model.model.language_model."

    def renamed(tensors):
        tensors = {k.replace("base_model.model.model.", prefix): x for k, x in tensors.items()}
        tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.linear"
        for module in (tower, *(f"{prefix}layers.6.self_attn.{kv}_proj" for kv in "kv")):
            tensors |= {f"{module}.lora_{side}.weight": np.ones((4, 4)) for side in "AB"}
        return tensors

    fields = {"auto_mapping": {"unsloth_fixed": True}, "target_modules": "(?:.*?language.*?)"}
    _warn_once.cache_clear()
    assert_same_weights(load(changed(tmp_path, renamed, **fields)), load(TUNING / "rslora"))
    assert ["unused, as in transformers" in message for message in caplog.messages] == [True]


def test_a_model_beside_its_adapter_is_the_base(tmp_path):
    changed(shutil.copytree(E4B, tmp_path / "both"), base_model_name_or_path="/gone")
    assert_same_weights(load(tmp_path / "both"), load(TUNING / "rslora"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "saved modules"),
        ({"trainable_token_indices": [7]}, "added tokens"),
        ({"tensors": adding("base_model.model.model.embed_tokens.weight", 9, 9)}, "added tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "on experts"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"bias": "all"}, "bias"),
        ({"use_new_variant": True}, "use_new_variant"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 5}, "has shape .* its base is"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"tensors": adding(f"{Q}.lora_magnitude_vector", 4)}, "no factor"),
        ({"tensors": adding(f"{Q.replace('q_', 'o_')}.lora_A.weight", 4, 4)}, "other factor"),
        ({"tensors": lambda tensors: {k: x * np.nan for k, x in tensors.items()}}, "NaN"),
        ({"tensors": lambda tensors: {}}, "changes no weight"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(llm, tmp_path, changes, cause):
    folder = changed(tmp_path, **changes)
    with pytest.raises(InputError, match=cause):
        load(folder)
    with pytest.raises(InputError, match=cause):
        LLM(llm, **SIZES, lora_modules={"a": folder})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(PROMPT, lora="b"), "no adapter 'b'.* 'all-linear', 'rslora'"),
        (lambda llm: llm.score([PROMPT] * 2, lora=["rslora"]), "one for each of the 2"),
        (lambda llm: LLM(llm, **SIZES).generate(PROMPT, lora="rslora"), "has none"),
        (lambda llm: LLM(llm, lora_modules={"a": E4B}), "not an adapter"),
        (lambda llm: LLM(llm, lora_modules={"a": None}), "must map each name"),
        (lambda llm: LLM(E4B, lora_modules=BOTH, tensor_parallel=2), "tensor_parallel=1"),
        (lambda llm: LLM("llama", lora_modules=BOTH), "its base is gemma4-e4b-like"),
    ],
)
def test_a_bad_choice_of_adapter_is_refused(llm, call, cause):
    with pytest.raises(InputError, match=cause):
        call(llm)


def test_another_base_template_or_tokenizer_is_named(llm, tmp_path, caplog):
    folder = changed(tmp_path, base_model_name_or_path="/models/other")
    with pytest.raises(InputError, match=r"base cannot be opened.* Set base_model_name_or_path"):
        load(folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    LLM(llm, **SIZES, lora_modules={"a": folder})
    assert "trained on /models/other" in caplog.text and "own chat template" in caplog.text
    (folder / "tokenizer.json").write_text('{"added_tokens": [{"id": 9, "content": "<new>"}]}')
    with pytest.raises(InputError, match="added tokens, such as '<new>'"):
        LLM(llm, **SIZES, lora_modules={"a": folder})
