"""Llama's config, in the spellings of transformers 4 and 5."""

from dataclasses import replace

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config.attention import parse_attention, parse_rope, rope_fields
from gemma4_yoco.checkpoint.hf_config.common import model_config
from gemma4_yoco.models.config import LayerConfig, ModelConfig

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def parse(fields: Fields) -> ModelConfig:
    fields.require("hidden_act", "silu", "swish")
    fields.require("mlp_bias", False)
    fields.require("partial_rotary_factor", 1)
    fields.require("rope_interleaved", False)
    fields.require("sliding_window")
    fields.require("per_layer_config", {})

    hidden_size, heads = fields.integer("hidden_size"), fields.integer("num_attention_heads")
    fields = fields.with_fallbacks(head_dim=hidden_size // heads, num_key_value_heads=heads)
    attention = parse_attention(fields, parse_rope(rope_fields(fields)), window=None)
    attention = replace(attention, biased=fields.flag("attention_bias"))
    layer = LayerConfig(attention, fields.integer("intermediate_size"))
    return model_config(
        fields,
        family="llama",
        layers=(layer,) * fields.integer("num_hidden_layers", most=1024),
    )
