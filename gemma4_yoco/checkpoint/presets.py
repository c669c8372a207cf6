"""The shapes behind "random:<preset>", as `transformers.AutoConfig.for_model` takes them."""

import re
from typing import Any


def _layer_types(layers: int, global_every: int) -> list[str]:
    period = ["sliding_attention"] * (global_every - 1) + ["full_attention"]
    return period * (layers // global_every)


_GEMMA4 = {"model_type": "gemma4_text", "dtype": "bfloat16", "final_logit_softcapping": 30.0}
_LARGE_GEMMA4 = {
    **_GEMMA4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262_144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}
_QWEN = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
    "eos_token_id": 248_044,
}
_LLAMA = {"model_type": "llama", "dtype": "bfloat16", "rms_norm_eps": 1e-5}

# Fields at transformers' defaults are left out.
PRESETS: dict[str, dict[str, Any]] = {
    "gemma-4-E2B": {
        **_GEMMA4,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_hidden_layers": 35,
        "num_kv_shared_layers": 20,
        "layer_types": _layer_types(35, global_every=5),
        "num_key_value_heads": 1,
    },
    "gemma-4-E4B": {
        **_GEMMA4,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "num_kv_shared_layers": 18,
        "layer_types": _layer_types(42, global_every=6),
        "num_key_value_heads": 2,
    },
    "gemma-4-12B": {
        **_LARGE_GEMMA4,
        "model_type": "gemma4_unified_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_global_key_value_heads": 1,
    },
    "gemma-4-26B-A4B": {
        **_LARGE_GEMMA4,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gemma-4-31B": {
        **_LARGE_GEMMA4,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 60,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
        "eos_token_id": 200_002,
    },
    "Qwen3.5-0.8B": {
        **_QWEN,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "Qwen3.5-4B": {**_QWEN, "hidden_size": 2560, "intermediate_size": 9216},
    "SmolLM2-135M": {
        **_LLAMA,
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "rope_theta": 100_000.0,
        "tie_word_embeddings": True,
    },
    "Llama-2-7b": {**_LLAMA, "max_position_embeddings": 4096},
    "Llama-3.1-8B": {
        **_LLAMA,
        "vocab_size": 128_256,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "bos_token_id": 128_000,
        "eos_token_id": 128_001,
    },
    # Every feature of E2B, with the smallest heads that the GPU kernels take.
    "tiny": {
        **_GEMMA4,
        "vocab_size": 512,
        "vocab_size_per_layer_input": 512,
        "hidden_size": 128,
        "hidden_size_per_layer_input": 16,
        "intermediate_size": 256,
        "use_double_wide_mlp": True,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 3,
        "layer_types": _layer_types(6, global_every=3),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "global_head_dim": 128,
        "sliding_window": 32,
        "max_position_embeddings": 4096,
    },
}


def _assistant(target: str, head: dict[str, Any], **text: Any) -> dict[str, Any]:
    """An assistant's config. It reads the target's keys and values, and so has their shapes."""
    shared = {k: v for k, v in PRESETS[target].items() if re.search("head|window|vocab|k_eq_v", k)}
    own = {"num_hidden_layers": 4, "layer_types": _layer_types(4, global_every=4)}
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": PRESETS[target]["hidden_size"],
        "text_config": shared
        | own
        | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        | text,
        **head,
    }


_CENTROIDS = {"use_ordered_embeddings": True}
_SMALL_ASSISTANT = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4}
ASSISTANTS = {
    "gemma-4-E2B-assistant": _assistant("gemma-4-E2B", _CENTROIDS, **_SMALL_ASSISTANT),
    "gemma-4-E4B-assistant": _assistant("gemma-4-E4B", _CENTROIDS, **_SMALL_ASSISTANT),
    "gemma-4-26B-A4B-assistant": _assistant(
        "gemma-4-26B-A4B",
        {},
        hidden_size=1024,
        intermediate_size=8192,
        max_position_embeddings=262_144,
    ),
    "tiny-assistant": _assistant(
        "tiny", _CENTROIDS | {"num_centroids": 64}, hidden_size=128, intermediate_size=128
    ),
}

# The markers are control characters of the presets' tokenizer, which has one token for each byte.
_MARKERS = {"boi_token_id": 17, "eoi_token_id": 18, "image_token_id": 19, "video_token_id": 20}
_MARKERS |= {"boa_token_id": 21, "eoa_token_index": 22, "audio_token_id": 23}
_SMALL_TOWERS = {
    **_MARKERS,
    "model_type": "gemma4",
    "vision_config": {"use_clipped_linears": True},
    "audio_config": {},
}
_LARGE_TOWERS = {
    **_MARKERS,
    "model_type": "gemma4",
    "text_config": {"use_bidirectional_attention": "vision"},
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "standardize": True,
    },
}
# What a preset's config.json would have around its text model.
TOWERS: dict[str, dict[str, Any]] = {
    "gemma-4-E2B": _SMALL_TOWERS,
    "gemma-4-E4B": _SMALL_TOWERS,
    "gemma-4-12B": _SMALL_TOWERS | {"model_type": "gemma4_unified", "vision_config": {}},
    "gemma-4-26B-A4B": _LARGE_TOWERS,
    "gemma-4-31B": _LARGE_TOWERS,
}

_GEMMA4_GENERATION = {"eos_token_id": [1, 106, 50], "temperature": 1.0, "top_k": 64, "top_p": 0.95}

# The presets' generation_config.json, where they have one.
GENERATION: dict[str, dict[str, Any]] = {
    **{name: _GEMMA4_GENERATION for name in PRESETS if name.startswith("gemma-4")},
    "Llama-2-7b": {"temperature": 0.6, "top_p": 0.9},
    "tiny": _GEMMA4_GENERATION,
}
