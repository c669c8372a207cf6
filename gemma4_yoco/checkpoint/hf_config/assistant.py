"""A Gemma 4 assistant's config: a text config of shared layers, and its target's hidden size."""

from dataclasses import replace

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config import gemma4, gemma4_unified
from gemma4_yoco.models.config import AssistantConfig, ModelConfig

_TEXT_DEFAULTS = {
    "gemma4_assistant": gemma4.DEFAULTS,
    "gemma4_unified_assistant": gemma4_unified.DEFAULTS,
}
_DEFAULTS = {
    "backbone_hidden_size": 1536,
    "num_centroids": 2048,
    "centroid_intermediate_top_k": 32,
    "tie_word_embeddings": True,
}


def parse(config: Fields) -> ModelConfig:
    if (model_type := config.text("model_type") or "") not in _TEXT_DEFAULTS:
        config.refuse("model_type", 'is no assistant; a draft is "ngram" or a Gemma 4 assistant')
    config = config.with_defaults(_DEFAULTS)
    config.require("tie_word_embeddings", True)
    text = config.section("text_config").with_defaults(_TEXT_DEFAULTS[model_type])
    layers = text.integer("num_hidden_layers")
    text.require("num_kv_shared_layers", 0, layers)  # transformers takes 0 to mean all
    text.require("hidden_size_per_layer_input", 0)
    text.require("enable_moe_block", False)
    text.require("use_double_wide_mlp", False)
    alone = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    model = gemma4.parse(text.with_overrides(alone))

    clusters = chosen = 0
    if config.flag("use_ordered_embeddings"):
        if model.vocab_size % (clusters := config.integer("num_centroids")):
            config.refuse("num_centroids", f"does not divide the {model.vocab_size} tokens")
        chosen = config.integer("centroid_intermediate_top_k", most=clusters)
    joint = AssistantConfig(config.integer("backbone_hidden_size"), clusters, chosen)
    return replace(model, shared_layers=layers, tied_head=True, logit_cap=None, assistant=joint)
