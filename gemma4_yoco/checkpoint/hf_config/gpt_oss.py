"""gpt-oss's config, with its experts in MXFP4 or unquantised."""

from dataclasses import replace

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config.attention import (
    SLIDING,
    layer_types,
    parse_attention,
    parse_rope,
    rope_fields,
)
from gemma4_yoco.checkpoint.hf_config.common import model_config
from gemma4_yoco.models.config import ExpertsConfig, LayerConfig, ModelConfig
from gemma4_yoco.models.gpt_oss import GLU_ALPHA, GLU_LIMIT
from pallas_kernels.quantized import MXFP4_BLOCK

DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "tie_word_embeddings": False,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def parse(fields: Fields) -> ModelConfig:
    fields.require("hidden_act", "silu", "swish")
    # transformers 5.17 has these two as constants, so nothing could check another value.
    fields.require("swiglu_alpha", GLU_ALPHA)
    fields.require("swiglu_limit", GLU_LIMIT)
    fields.require("per_layer_config", {})
    rope = parse_rope(rope_fields(fields.with_fallbacks(rope_parameters=_DEFAULT_ROPE)))

    def layer(kind: str) -> LayerConfig:
        window = fields.integer("sliding_window") if kind == SLIDING else None
        attention = parse_attention(fields, rope, window)
        return LayerConfig(replace(attention, biased=fields.flag("attention_bias"), sinks=True), 0)

    return model_config(
        fields,
        family="gpt_oss",
        layers=tuple(map(layer, layer_types(fields, SLIDING, global_every=2))),
        experts=_experts(fields),
    )


def _experts(fields: Fields) -> ExpertsConfig:
    packed = fields.has("quantization_config")
    for key in ("hidden_size", "intermediate_size"):
        if packed and fields.integer(key) % MXFP4_BLOCK:
            fields.refuse(key, f"must be a multiple of MXFP4's blocks of {MXFP4_BLOCK}")
    count = fields.integer("num_experts" if fields.has("num_experts") else "num_local_experts")
    chosen = fields.integer("num_experts_per_tok", most=count)
    fields.require("experts_per_token", chosen)  # OpenAI's name for it, which transformers ignores
    return ExpertsConfig(count, chosen, fields.integer("intermediate_size"), packed)
