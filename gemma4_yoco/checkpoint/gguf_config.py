"""From a GGUF header to the configs that transformers would have for the same model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.gguf_file import Header
from gemma4_yoco.checkpoint.gguf_source import ROPE_FACTORS
from gemma4_yoco.checkpoint.hf_config.attention import GLOBAL, SLIDING
from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.errors import CheckpointError

_ARCHITECTURES = ("gemma4", "gemma4-assistant", "llama")
_UNROTATED = 1e20  # llama.cpp divides the frequency of a channel that RoPE leaves alone by 1e30
_GEMMA_STOPS = ("<eos>", "<turn|>", "<|tool_response>")
_MEDIA_TOKENS = {
    "boi_token_id": "<|image>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "eoi_token_id": "<image|>",
    "boa_token_id": "<|audio>",
    "audio_token_id": "<|audio|>",
    "eoa_token_index": "<audio|>",
}
# Keys with which llama.cpp would compute something else, and their values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "rope.scaling.type": ("none",),
    "rope.scaling.factor": (0, 1),  # scales linearly where no type is given
    "rope.scale_linear": (0, 1),
    "rope.scaling.attn_factor": (1,),
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def config_of(header: Header, read_small: Callable[[Tensor], bytes]) -> dict[str, Any]:
    """config.json. `read_small` gives a tensor's bytes, even if the file is not downloaded."""
    key = "general.architecture"
    if (architecture := header.metadata.text(key)) == "clip":
        header.metadata.refuse(key, "is an mmproj file's, with towers alone; give the model's file")
    if architecture not in _ARCHITECTURES:
        header.metadata.refuse(key, f"is not supported in GGUF (only {', '.join(_ARCHITECTURES)})")
    if (table := header.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{header.metadata.file}: tensor 'token_embd.weight' is missing")
    fields = _under(header.metadata, f"{architecture}.")
    for key, values in _NEUTRAL.items():
        fields.require(key, *values)
    config = {
        "vocab_size": table.shape[0],
        "hidden_size": fields.integer("embedding_length"),
        "num_hidden_layers": fields.integer("block_count", most=1024),
        "num_attention_heads": fields.integer("attention.head_count"),
        "max_position_embeddings": fields.integer("context_length"),
        "rms_norm_eps": _short(fields.number("attention.layer_norm_rms_epsilon")),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **_special_ids(header.metadata, bos="bos", eos="eos", pad="padding"),
    }
    if architecture == "llama":
        return config | _llama(fields, header)
    config |= _gemma4(fields, header, read_small)
    if architecture == "gemma4":
        tokens = header.metadata.get("tokenizer.ggml.tokens")
        known = tokens if isinstance(tokens, list) else []
        return config | {k: known.index(own) for k, own in _MEDIA_TOKENS.items() if own in known}
    target = fields.integer("embedding_length_out")
    return {"model_type": "gemma4_assistant", "backbone_hidden_size": target, "text_config": config}


def generation_of(header: Header) -> dict[str, Any]:
    """generation_config.json. A header has one id to stop at, where Gemma 4 has three."""
    metadata, sampling = header.metadata, _under(header.metadata, "general.sampling.")
    stops = list(_special_ids(metadata, eos="eos", eot="eot").values())
    tokens = metadata.get("tokenizer.ggml.tokens")
    if metadata.get("general.architecture") == "gemma4" and isinstance(tokens, list):
        stops += [tokens.index(stop) for stop in _GEMMA_STOPS if stop in tokens]
    settings = {name: _short(sampling.get(key)) for key, name in _SAMPLING.items()}
    if isinstance(top_k := settings["top_k"], int):
        settings["top_k"] = max(top_k, 0)  # llama.cpp turns it off with -1, too
    settings["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    given = {name: value for name, value in settings.items() if value is not None}
    return given | {"eos_token_id": sorted(set(stops))}


def _llama(fields: Fields, header: Header) -> dict[str, Any]:
    if ROPE_FACTORS in header.tensors:
        raise CheckpointError(
            f"{fields.file}: tensor {ROPE_FACTORS!r} is not supported for llama; "
            "give the safetensors checkpoint"
        )
    fields.require("expert_count", 0)
    fields.require("attention.scale", 0)  # which stands for the usual one
    heads = fields.integer("attention.head_count")
    head_dim = fields.integer("embedding_length") // heads
    defaults = {"attention.head_count_kv": heads, "attention.key_length": head_dim}
    fields = fields.with_defaults(defaults | {"rope.freq_base": 1e4})
    fields.require("rope.dimension_count", fields.integer("attention.key_length"))
    return {
        "model_type": "llama",
        "intermediate_size": fields.integer("feed_forward_length"),
        "num_key_value_heads": fields.integer("attention.head_count_kv"),
        "head_dim": fields.integer("attention.key_length"),
        "rope_theta": fields.number("rope.freq_base"),
    }


def _gemma4(
    fields: Fields, header: Header, read_small: Callable[[Tensor], bytes]
) -> dict[str, Any]:
    optional = ("attention.shared_kv_layers", "embedding_length_per_layer_input", "expert_count")
    fields = fields.with_defaults(dict.fromkeys(optional, 0) | {"rope.freq_base_swa": 1e4})
    shared, per_layer, experts = (fields.integer(key, least=0) for key in optional)
    key = "attention.sliding_window_pattern"
    if not isinstance(fields.get(key), list) or all(slides := _each_layer(fields, key)):
        fields.refuse(key, "must say of each layer whether it slides, and the last does not")
    first_global, own = slides.index(False), len(slides) - shared

    widths = _each_layer(fields, "feed_forward_length")
    if widths not in ([widths[0]] * own + [n * widths[0]] * shared for n in (1, 2)):
        fields.refuse("feed_forward_length", "may differ only by being double on shared layers")
    heads = dict(zip(slides, _each_layer(fields, "attention.head_count_kv"), strict=True))
    wide, narrow = (fields.integer(f"attention.key_length{end}") for end in ("", "_swa"))
    fields.require("rope.dimension_count", wide)
    fields.require("rope.dimension_count_swa", narrow)
    on_global = {"head_dim": wide, "num_key_value_heads": heads[False]}
    config = {
        "model_type": "gemma4_text",
        "layer_types": [SLIDING if each else GLOBAL for each in slides],
        "sliding_window": fields.integer("attention.sliding_window"),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": narrow,
        "num_key_value_heads": heads.get(True, heads[False]),
        "per_layer_config": {str(i): on_global for i, each in enumerate(slides) if not each},
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in header.tensors,
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": header.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": fields.get("final_logit_softcapping") or None,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": fields.number("rope.freq_base_swa")},
            GLOBAL: {
                "rope_type": "proportional",
                "rope_theta": fields.number("rope.freq_base"),
                "partial_rotary_factor": _rotated_share(header, wide, read_small),
            },
        },
    }
    if not per_layer:  # as in every published size
        config["use_bidirectional_attention"] = "vision"
    if experts:
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": fields.integer("expert_used_count"),
            "moe_intermediate_size": fields.integer("expert_feed_forward_length"),
        }
    return config


def _rotated_share(header: Header, head_dim: int, read_small: Callable[[Tensor], bytes]) -> float:
    if (tensor := header.tensors.get(ROPE_FACTORS)) is None:
        raise CheckpointError(f"{header.metadata.file}: tensor {ROPE_FACTORS!r} is missing")
    if (tensor.dtype, tensor.shape) == ("F32", (head_dim // 2,)):
        factors = np.frombuffer(read_small(tensor), "<f4")
        rotated = int((factors == 1).sum())
        if rotated and (factors[rotated:] > _UNROTATED).all():
            return rotated / len(factors)
    raise CheckpointError(f"{tensor.file}: tensor {tensor.name!r} is not proportional RoPE's")


def _each_layer(fields: Fields, key: str) -> list[int]:
    value, layers = fields.get(key), fields.integer("block_count")
    values = value if isinstance(value, list) else [value] * layers
    if len(values) != layers or not all(isinstance(each, int) for each in values):
        fields.refuse(key, f"must be an integer, or one for each of the {layers} layers")
    return values


def _special_ids(metadata: Fields, **names: str) -> dict[str, int]:
    """The ids that the header has, given as transformers' name = GGUF's."""
    keys = {name: f"tokenizer.ggml.{own}_token_id" for name, own in names.items()}
    return {f"{n}_token_id": metadata.integer(k, 0) for n, k in keys.items() if metadata.has(k)}


def _under(metadata: Fields, prefix: str) -> Fields:
    own = {k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)}
    return replace(metadata, values=own, prefix=prefix)


def _short(value: Any) -> Any:
    """The decimal that a float32 was made from."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
