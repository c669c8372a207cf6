"""Gemma 4 12B. Its text model is Gemma 4's, without per-layer inputs or experts."""

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config import gemma4
from gemma4_yoco.models.config import ModelConfig

DEFAULTS = gemma4.DEFAULTS | {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
}


def parse(fields: Fields) -> ModelConfig:
    fields.require("hidden_size_per_layer_input", 0)
    fields.require("enable_moe_block", False)
    return gemma4.parse(fields)
