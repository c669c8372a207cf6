"""Qwen3.5's text config. Its three-axis RoPE is the plain one for text, where the axes agree."""

from dataclasses import replace

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config.attention import (
    GLOBAL,
    layer_types,
    parse_attention,
    parse_rope,
    rope_fields,
)
from gemma4_yoco.checkpoint.hf_config.common import model_config
from gemma4_yoco.models.config import DeltaConfig, LayerConfig, ModelConfig

DEFAULTS = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 0.25,
    "tie_word_embeddings": False,
}


def parse(fields: Fields) -> ModelConfig:
    fields.require("hidden_act", "silu", "swish")
    fields.require("attention_bias", False)
    fields.require("attn_output_gate", True)
    fields.require("mlp_only_layers", [])
    fields.require("mamba_ssm_dtype", "float32")
    fields.require("per_layer_config", {})

    types = layer_types(fields, "linear_attention", fields.integer("full_attention_interval"))
    if GLOBAL not in types:
        fields.refuse("layer_types", f"must have a {GLOBAL} layer")
    attention = parse_attention(fields, parse_rope(rope_fields(fields), partial=True), window=None)
    attention, delta = replace(attention, head_norms="qk", gated=True), _delta(fields)
    mlp_size = fields.integer("intermediate_size")
    return model_config(
        fields,
        family="qwen3_5",
        layers=tuple(LayerConfig(attention if t == GLOBAL else delta, mlp_size) for t in types),
        norm_offset=1.0,
    )


def _delta(fields: Fields) -> DeltaConfig:
    heads = fields.integer("linear_num_value_heads")
    key_heads = fields.integer("linear_num_key_heads")
    if heads % key_heads:
        fields.refuse("linear_num_key_heads", f"must divide the {heads} value heads")
    return DeltaConfig(
        heads,
        key_heads,
        key_dim=fields.integer("linear_key_head_dim"),
        value_dim=fields.integer("linear_value_head_dim"),
        conv_taps=fields.integer("linear_conv_kernel_dim", least=2),
    )
