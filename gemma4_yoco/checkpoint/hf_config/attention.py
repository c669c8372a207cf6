"""The attention fields that transformers spells the same way in every family."""

import math
from collections.abc import Callable

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.models.config import AttentionConfig
from gemma4_yoco.models.rope import Llama3Scaling, Rope, Scaling, YarnScaling

SLIDING, GLOBAL = "sliding_attention", "full_attention"
_TRAINED = "original_max_position_embeddings"


def parse_attention(fields: Fields, rope: Rope, window: int | None) -> AttentionConfig:
    heads, kv_heads = fields.integer("num_attention_heads"), fields.integer("num_key_value_heads")
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"must divide the {heads} query heads")
    head_dim = fields.integer("head_dim")
    if head_dim % 2:
        fields.refuse("head_dim", "must be even, since RoPE turns pairs of channels")
    return AttentionConfig(heads, kv_heads, head_dim, window, rope)


def layer_types(fields: Fields, other: str, global_every: int) -> list[str]:
    """Each layer's type, global or `other`. Unless they are listed, they follow a period."""
    count = fields.integer("num_hidden_layers", most=1024)
    types = fields.get("layer_types")
    if types is None:
        return [other if (layer + 1) % global_every else GLOBAL for layer in range(count)]
    if not isinstance(types, list) or len(types) != count:
        fields.refuse("layer_types", f"must list {count} layers")
    if any(kind not in (other, GLOBAL) for kind in types):
        fields.refuse("layer_types", f"may hold only {other} and {GLOBAL}")
    return types


def rope_fields(fields: Fields) -> Fields:
    """The RoPE of a model that has one for all layers, as transformers 4 or 5 spells it."""
    rope = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    for key in ("rope_theta", "partial_rotary_factor"):
        if fields.has(key) and not rope.has(key):
            rope = rope.with_overrides({key: fields.number(key)})
    # As in transformers, this one field is the model's own before it is the RoPE's.
    if fields.has(_TRAINED):
        return rope.with_overrides({_TRAINED: fields.integer(_TRAINED)})
    return rope.with_fallbacks(**{_TRAINED: fields.integer("max_position_embeddings")})


def parse_rope(rope: Fields, *, partial: bool = False) -> Rope:
    """A checked `Rope`. With `partial`, the family may rotate only a head's first channels."""
    key = "rope_type" if rope.has("rope_type") else "type"
    rope.require(key, *_SCALINGS)
    kind, theta = rope.get(key) or "default", rope.number("rope_theta")
    if theta <= 1:
        rope.refuse("rope_theta", "must be above 1")
    if not (partial or kind == "proportional"):
        rope.require("partial_rotary_factor", 1)
    fraction = rope.with_fallbacks(partial_rotary_factor=1).number("partial_rotary_factor", most=1)
    return Rope(
        theta,
        fraction,
        leading=fraction < 1 and kind != "proportional",
        scaling=_SCALINGS[kind](rope),
        magnitude=_yarn_magnitude(rope) if kind == "yarn" else 1.0,
    )


def _ramp(rope: Fields, few: str, many: str) -> tuple[float, int, float, float]:
    if rope.number(many) <= rope.number(few):
        rope.refuse(many, f"must be above {few}")
    trained = rope.integer(_TRAINED)
    return rope.number("factor"), trained, rope.number(few), rope.number(many)


def _yarn(rope: Fields) -> Scaling:
    rope = rope.with_fallbacks(beta_slow=1, beta_fast=32).with_defaults({"truncate": True})
    return YarnScaling(*_ramp(rope, "beta_slow", "beta_fast"), rope.flag("truncate"))


def _yarn_magnitude(rope: Fields) -> float:
    if rope.has("attention_factor"):
        return rope.number("attention_factor")
    rope.require("mscale_all_dim")
    return 1 + 0.1 * math.log(max(rope.number("factor"), 1))


# The types that are missing ("dynamic", "longrope") change with a sequence's length, so the keys
# in a cache would go stale.
_SCALINGS: dict[str, Callable[[Fields], Scaling | None]] = {
    "default": lambda rope: rope.require("factor", 1),
    "proportional": lambda rope: rope.require("factor", 1),
    "linear": lambda rope: Scaling(rope.number("factor")),
    "llama3": lambda rope: Llama3Scaling(*_ramp(rope, "low_freq_factor", "high_freq_factor")),
    "yarn": _yarn,
}
