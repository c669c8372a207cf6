import json
from dataclasses import replace
from pathlib import Path

import pytest

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.presets import PRESETS
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.config import AttentionConfig, LayerConfig
from gemma4_yoco.models.rope import Rope
from gemma4_yoco.sampling.params import GenerationDefaults

GOLDENS = Path(__file__).parents[2] / "goldens"
SLIDING, GLOBAL = "sliding_attention", "full_attention"
GEMMA, LLAMA = PRESETS["tiny"], PRESETS["SmolLM2-135M"]
MOE, GPT_OSS, QWEN = (PRESETS[name] for name in ("gemma-4-26B-A4B", "gpt-oss-20b", "Qwen3.5-4B"))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def parse(tmp_path):
    def parse(config, generation=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return open_checkpoint(tmp_path)

    return parse


def global_layers(config):
    return [i for i, layer in enumerate(config.layers) if layer.attention.window is None]


def test_published_e2b(shared_data):
    checkpoint = open_checkpoint(shared_data / "checkpoints/gemma-4-E2B-it/config.json")
    config = checkpoint.config
    wide = AttentionConfig(8, 1, 512, None, Rope(1e6, 0.25), "qkv")
    sliding = AttentionConfig(8, 1, 256, 512, Rope(1e4), "qkv")
    assert config.layers[14:16] == (LayerConfig(wide, 6144), LayerConfig(sliding, 12288))
    assert global_layers(config) == list(range(4, 35, 5))
    assert (config.shared_layers, config.per_layer_size, config.logit_cap) == (20, 256, 30.0)
    assert config.tied_head
    assert checkpoint.dtype == "bfloat16"
    assert checkpoint.generation == GenerationDefaults(bos_id=2, stop_ids=(1, 106))


def test_published_llama(shared_data):
    checkpoint = open_checkpoint(shared_data / "checkpoints/Llama-2-7b-chat")
    layer = LayerConfig(AttentionConfig(32, 32, 128, None, Rope(1e4)), 11008)
    assert checkpoint.config.layers == (layer,) * 32
    assert not checkpoint.config.tied_head
    assert checkpoint.dtype == "float16"


def test_both_spellings_of_the_global_head_size_agree(parse):
    saved = json.loads((GOLDENS / "gemma4-e2b-like/config.json").read_text())
    config = parse(saved).config
    assert [layer.attention.head_dim for layer in config.layers[:2]] == [16, 32]
    del saved["per_layer_config"]
    assert parse({**saved, "global_head_dim": 32}).config == config


def test_an_empty_per_layer_config_means_one_head_size(parse):
    config = parse({**GEMMA, "per_layer_config": {}}).config
    assert {layer.attention.head_dim for layer in config.layers} == {64}


def test_every_sixth_layer_is_global_by_default_and_the_last_always(parse):
    config = parse({"model_type": "gemma4_text", "num_hidden_layers": 14}).config
    assert global_layers(config) == [5, 11, 13]
    listed = {**GEMMA, "layer_types": [GLOBAL] + [SLIDING] * 5}
    assert global_layers(parse(listed).config) == [0, 5]


def test_the_outer_config_decides_whether_the_head_is_tied(parse):
    outer = {"model_type": "gemma4", "text_config": GEMMA}
    tied = parse(GEMMA).config
    assert parse(outer).config == tied
    assert parse({**outer, "tie_word_embeddings": False}).config == replace(tied, tied_head=False)


def test_both_spellings_of_llamas_rope_agree(parse):
    old = parse({"model_type": "llama", "rope_theta": 5e5, "rope_scaling": None}).config
    new = {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    assert old.layers[0].attention.rope == Rope(5e5)
    assert parse(new).config == old


def test_the_trained_length_is_found_where_transformers_looks(parse):
    def trained(**fields):
        return parse(LLAMA | fields).config.layers[0].attention.rope.scaling.trained_positions

    assert trained(rope_scaling=YARN) == 64
    assert trained(rope_scaling=YARN, original_max_position_embeddings=32) == 32
    assert trained(rope_scaling={"type": "yarn", "factor": 2}, max_position_embeddings=99) == 99


def test_bidirectional_vision_leaves_text_as_it_is(parse):
    assert parse({**GEMMA, "use_bidirectional_attention": "vision"}).config == parse(GEMMA).config


def ropes(**changes):
    plain = {"rope_type": "default", "rope_theta": 1e4}
    return {SLIDING: plain, GLOBAL: {**plain, **changes}}


@pytest.mark.parametrize(
    ("base", "field", "value"),
    [
        (GEMMA, "model_type", "bert"),
        (GEMMA, "model_type", None),
        (GEMMA, "model_type", ["llama"]),
        (GEMMA, "model_type", "gemma4_assistant"),
        (MOE, "num_experts", None),
        (MOE, "top_k_experts", 129),
        (PRESETS["gemma-4-12B"], "enable_moe_block", True),
        (PRESETS["gemma-4-12B"], "hidden_size_per_layer_input", 256),
        (GEMMA, "use_bidirectional_attention", "all"),
        (GEMMA, "is_causal", False),
        (GEMMA, "attention_bias", True),
        (GEMMA, "hidden_activation", "gelu"),
        (GEMMA, "quantization_config", {"quant_method": "awq"}),
        ({"model_type": "gemma4", "text_config": GEMMA}, "quantization_config", {"bits": 4}),
        (GEMMA, "rope_parameters", ropes(rope_type="yarn")),
        (GEMMA, "rope_parameters", ropes(rope_type="proportional", factor=8.0)),
        (GEMMA, "rope_parameters", ropes(rope_type="proportional", partial_rotary_factor=2)),
        (GEMMA, "rope_parameters", ropes(partial_rotary_factor=0.5)),
        (GEMMA, "rope_parameters", {"rope_theta": 1e4}),
        (GEMMA, "num_kv_shared_layers", 6),  # all of them
        (GEMMA, "num_kv_shared_layers", 4),  # no global donor
        (GEMMA, "num_kv_shared_layers", -1),
        (GEMMA, "layer_types", [GLOBAL]),
        (GEMMA, "layer_types", ["linear_attention"] * 6),
        (GEMMA, "per_layer_config", {"2": {"head_dim": 128}}),  # but not layer 5
        (GEMMA, "per_layer_config", {"2": {"intermediate_size": 8}}),
        (GEMMA, "per_layer_config", {"6": {"head_dim": 128}}),
        (GEMMA, "vocab_size_per_layer_input", 256),
        (GEMMA, "num_key_value_heads", 3),
        (GEMMA, "head_dim", 63),
        (GEMMA, "sliding_window", 0),
        (GEMMA, "sliding_window", None),
        (GEMMA, "hidden_size", "128"),
        (GEMMA, "hidden_size", True),
        (GEMMA, "num_hidden_layers", 10**9),
        (GEMMA, "rms_norm_eps", float("nan")),
        (GEMMA, "final_logit_softcapping", 0),
        (GEMMA, "use_double_wide_mlp", "false"),
        (GEMMA, "eos_token_id", ["1"]),
        (LLAMA, "hidden_act", "gelu"),
        (LLAMA, "mlp_bias", True),
        (LLAMA, "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        (LLAMA, "rope_scaling", {"type": "dynamic"}),
        (LLAMA, "rope_parameters", {"rope_type": "yarn"}),
        (LLAMA, "rope_theta", -1),
        (LLAMA, "sliding_window", 128),
        (LLAMA, "rope_scaling", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}),
        (LLAMA, "rope_scaling", YARN | {"beta_fast": 0.5}),
        (LLAMA, "quantization_config", {"quant_method": "mxfp4"}),
        (GPT_OSS, "quantization_config", {"quant_method": "fp8"}),
        (GPT_OSS, "intermediate_size", 48),
        (GPT_OSS, "experts_per_token", 1),
        (GPT_OSS, "swiglu_alpha", 1.0),
        (GPT_OSS, "swiglu_limit", 5.0),
        (GPT_OSS, "rope_scaling", {"rope_type": "longrope"}),
        (QWEN, "model_type", "qwen3_5_moe"),
        (QWEN, "attn_output_gate", False),
        (QWEN, "mamba_ssm_dtype", "bfloat16"),
        (QWEN, "linear_num_key_heads", 3),
        (QWEN, "layer_types", ["linear_attention"] * 32),
        (LLAMA, "rope_scaling", YARN | {"partial_rotary_factor": 0.5}),
    ],
)
def test_a_refusal_is_one_line_that_names_the_field(parse, base, field, value):
    with pytest.raises(CheckpointError, match=rf"\A.*config\.json: {field}\b.*\Z"):
        parse({**base, field: value})


@pytest.mark.parametrize("content", [b"", b'{"model_type": ', b"[]", b"\xff\xfe{}"])
def test_broken_json_is_refused(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json .*JSON"):
        open_checkpoint(tmp_path)


def test_a_byte_order_mark_is_fine(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA), encoding="utf-8-sig")
    assert open_checkpoint(tmp_path).config.hidden_size == 128


def test_stop_ids_come_from_every_file(parse):
    config = {"model_type": "gemma4", "eos_token_id": [106], "text_config": GEMMA}
    generation = parse(config, {"eos_token_id": 50, "bos_token_id": 0, "min_p": 0.1}).generation
    assert generation == GenerationDefaults(bos_id=0, stop_ids=(1, 50, 106), min_p=0.1)


def test_the_tokenizers_end_of_turn_stops_too(parse, tmp_path):
    added = {"7": {"content": "<|im_start|>"}, "8": {"content": "<|im_end|>"}}
    tokenizer = {"eos_token": "<|im_end|>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    assert parse(QWEN).generation.stop_ids == (8, 248_044)


def test_the_end_of_turn_stops_where_tokenizer_json_alone_has_its_id(parse, tmp_path):
    """As transformers 5 saves a tokenizer."""
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    assert parse(QWEN).generation.stop_ids == (248_044,)
    added = [{"id": 7, "content": "<|im_start|>"}, {"id": 8, "content": "<|im_end|>"}]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": added}, indent=2))
    assert parse(QWEN).generation.stop_ids == (8, 248_044)


@pytest.mark.parametrize(("do_sample", "temperature"), [(False, 0.0), (True, 0.7), (None, 0.7)])
def test_only_an_explicit_do_sample_false_is_greedy(parse, do_sample, temperature):
    generation = parse(GEMMA, {"do_sample": do_sample, "temperature": 0.7}).generation
    assert generation.temperature == temperature


@pytest.mark.parametrize(("field", "value"), [("temperature", -1), ("top_p", 2), ("top_k", 1.5)])
def test_a_bad_generation_default_is_refused(parse, field, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: {field}"):
        parse(GEMMA, {field: value})


def test_gpt_oss_takes_transformers_other_name_for_its_experts(parse):
    assert parse(GPT_OSS | {"num_experts": 16}).config.experts.count == 16


def test_generation_settings_that_are_not_applied_are_named_once(parse, caplog):
    neutral = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "max_length": 4096}
    parse(GEMMA, neutral)
    assert not caplog.messages
    for _ in range(2):
        parse(GEMMA, neutral | {"num_beams": 4, "forced_bos_token_id": 0, "min_length": 5})
    (message,) = caplog.messages
    assert "generation_config.json sets forced_bos_token_id, min_length, num_beams, " in message


def test_generation_settings_in_config_json_are_named_too(parse, caplog):
    parse(GEMMA | {"begin_suppress_tokens": [7]})
    (message,) = caplog.messages
    assert "/config.json sets begin_suppress_tokens, " in message
