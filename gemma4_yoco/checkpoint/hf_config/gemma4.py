"""Gemma 4's text config, as published and as transformers saves it."""

from dataclasses import replace

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config.attention import (
    GLOBAL,
    SLIDING,
    layer_types,
    parse_attention,
    parse_rope,
)
from gemma4_yoco.checkpoint.hf_config.common import model_config
from gemma4_yoco.models.config import AttentionConfig, ExpertsConfig, LayerConfig, ModelConfig

DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_kv_shared_layers": 0,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_DEFAULT_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def parse(fields: Fields) -> ModelConfig:
    fields.require("attention_bias", False)
    fields.require("use_bidirectional_attention", "vision")  # which leaves text causal
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    fields.require("rope_scaling")
    fields.require("partial_rotary_factor")
    fields = fields.with_fallbacks(rope_parameters=_DEFAULT_ROPE)

    # The last layer is global, as in transformers, whatever the file says.
    types = [*layer_types(fields, SLIDING, global_every=6)[:-1], GLOBAL]
    shared = _shared_layers(fields, types)
    attention = {kind: _attention(fields, types, kind) for kind in dict.fromkeys(types)}
    mlp_size = fields.integer("intermediate_size")
    shared_mlp_size = 2 * mlp_size if fields.flag("use_double_wide_mlp") else mlp_size
    mlp_sizes = [mlp_size] * (len(types) - shared) + [shared_mlp_size] * shared

    vocab_size = fields.integer("vocab_size")
    per_layer_size = fields.integer("hidden_size_per_layer_input", least=0)
    if per_layer_size:
        fields.require("vocab_size_per_layer_input", vocab_size)
    cap = "final_logit_softcapping"
    return model_config(
        fields,
        family="gemma4",
        layers=tuple(LayerConfig(attention[kind], mlp_sizes[i]) for i, kind in enumerate(types)),
        shared_layers=shared,
        per_layer_size=per_layer_size,
        logit_cap=fields.number(cap) if fields.has(cap) else None,
        experts=_experts(fields) if fields.flag("enable_moe_block") else None,
    )


def _experts(fields: Fields) -> ExpertsConfig:
    count = fields.integer("num_experts")
    chosen = fields.integer("top_k_experts", most=count)
    return ExpertsConfig(count, chosen, fields.integer("moe_intermediate_size"))


def _shared_layers(fields: Fields, types: list[str]) -> int:
    shared = fields.integer("num_kv_shared_layers", least=0)
    if shared >= len(types):
        fields.refuse("num_kv_shared_layers", "leaves no layer with keys and values of its own")
    for kind in set(types) - set(types[: len(types) - shared]):
        fields.refuse("num_kv_shared_layers", f"leaves the shared {kind} layers without a donor")
    return shared


def _attention(fields: Fields, types: list[str], kind: str) -> AttentionConfig:
    """The attention of all layers of one type. They must agree, since they share a pool."""
    rope = parse_rope(fields.section("rope_parameters").section(kind))
    window = fields.integer("sliding_window") if kind == SLIDING else None
    overrides = _layer_overrides(fields, types)
    found = {
        parse_attention(fields.with_overrides(overrides.get(layer, {})), rope, window)
        for layer in range(len(types))
        if types[layer] == kind
    }
    if len(found) > 1:
        fields.refuse("per_layer_config", f"gives the {kind} layers different shapes")
    k_is_v = kind == GLOBAL and fields.flag("attention_k_eq_v")
    return replace(found.pop(), head_norms="qkv", k_is_v=k_is_v)


def _layer_overrides(fields: Fields, types: list[str]) -> dict[int, dict[str, int]]:
    """Published files have `global_head_dim`; transformers saves it as `per_layer_config`."""
    if "per_layer_config" not in fields.values:
        wide = {"head_dim": fields.integer("global_head_dim")}
        if fields.flag("attention_k_eq_v") and fields.has("num_global_key_value_heads"):
            wide["num_key_value_heads"] = fields.integer("num_global_key_value_heads")
        return {layer: wide for layer, kind in enumerate(types) if kind == GLOBAL}

    layers = fields.section("per_layer_config")
    overrides = {}
    for index in layers.values:
        if not index.isdecimal() or int(index) >= len(types):
            layers.refuse(index, f"is not for one of the {len(types)} layers")
        layer = layers.section(index)
        for key in layer.values.keys() - {"head_dim", "num_key_value_heads"}:
            layer.refuse(key, "is not supported for a single layer")
        overrides[int(index)] = {key: layer.integer(key) for key in layer.values}
    return overrides
