"""From transformers' config.json to a `ModelConfig`.

A family is a module with transformers' `DEFAULTS` for it and a `parse` function.
"""

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config import gemma4, gemma4_unified, gpt_oss, llama, qwen3_5
from gemma4_yoco.checkpoint.schemes import parse_schemes
from gemma4_yoco.models.config import ModelConfig

_FAMILIES = {
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "gemma4_unified": gemma4_unified,
    "gemma4_unified_text": gemma4_unified,
    "gpt_oss": gpt_oss,
    "llama": llama,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
}


def parse_config(config: Fields) -> ModelConfig:
    text = text_fields(config)
    parse_schemes(config)  # refuses a quantisation that is not supported
    text.require("is_causal", True)
    return _FAMILIES[config.get("model_type")].parse(text)


def text_fields(config: Fields) -> Fields:
    """The text model's part of a config, with its family's defaults for the absent fields."""
    model_type = config.text("model_type") or ""
    if model_type.endswith("_assistant"):
        config.refuse("model_type", "drafts tokens for another model and cannot run alone")
    if model_type not in _FAMILIES:
        config.refuse("model_type", f"is an unknown architecture; known: {', '.join(_FAMILIES)}")
    defaults = _FAMILIES[model_type].DEFAULTS
    if config.has("text_config"):
        # The head belongs to the outer model, and so does the choice to tie it.
        tied = config.with_defaults(defaults).flag("tie_word_embeddings")
        config = config.section("text_config").with_overrides({"tie_word_embeddings": tied})
    return config.with_defaults(defaults)
