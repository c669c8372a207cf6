"""The model's own fields that transformers spells the same way in every family."""

from typing import Any

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.models.config import ModelConfig


def model_config(fields: Fields, **own: Any) -> ModelConfig:
    return ModelConfig(
        vocab_size=fields.integer("vocab_size"),
        hidden_size=fields.integer("hidden_size"),
        max_positions=fields.integer("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps"),
        tied_head=fields.flag("tie_word_embeddings"),
        **own,
    )
