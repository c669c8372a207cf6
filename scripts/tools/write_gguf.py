"""Writes a Gemma 4 or Llama text model as GGUF, with the `gguf` package and llama.cpp's keys.

    python scripts/tools/write_gguf.py tests/goldens/small-gemma4 small.gguf F16

llama.cpp's `llama-quantize` makes K-quants from the result. It needs no torch.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (NumPy then knows bfloat16)
import numpy as np
from safetensors.numpy import load_file

type Tensors = Mapping[str, np.ndarray]

_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
_VISIBLE = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')


def write(
    file: Path,
    config: Mapping[str, Any],
    tensors: Tensors,
    type_of: Callable[[str], str],
    tokenizer: Path | None = None,
    **options: Any,
) -> dict[str, np.ndarray]:
    """`type_of` gives a matrix's type by its GGUF name. Returns Gemma's tensors, dequantised."""
    target = config.get("backbone_hidden_size")  # of an assistant, which the package does not know
    config = config.get("text_config", config)
    config = {"head_dim": config["hidden_size"] // config["num_attention_heads"], **config}
    is_llama = config["model_type"] == "llama"
    architecture = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GEMMA4
    name = gguf.MODEL_ARCH_NAMES[architecture] + ("-assistant" if target else "")
    writer = gguf.GGUFWriter(file, name, **options)
    if target:
        writer.add_embedding_length_out(target)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    (_describe_llama if is_llama else _describe_gemma)(writer, config)
    if tokenizer is not None:
        _add_tokenizer(writer, tokenizer, is_llama)

    names, held = gguf.TensorNameMap(architecture, config["num_hidden_layers"]), {}
    for name, tensor in tensors.items():
        tensor, own = tensor.astype(np.float32), _renamed(name, names)
        if is_llama and re.search("[qk]_proj", name):
            halves = (-1, 2, config["head_dim"] // 2)
            tensor = tensor.reshape(*halves, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        plain = tensor.ndim == 1 or "ffn_gate_inp" in own
        kind = gguf.GGMLQuantizationType["F32" if plain else type_of(own)]
        writer.add_tensor(own, stored := gguf.quantize(tensor, kind), raw_dtype=kind)
        held[name] = gguf.dequantize(stored, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def _renamed(name: str, names: gguf.TensorNameMap) -> str:
    if (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and layer[2] in _SCALES:
        return f"blk.{layer[1]}.{_SCALES[layer[2]]}"
    if name.startswith(("pre_projection", "post_projection")):
        return f"nextn.{name}"
    return f"{names[name.removesuffix('.weight')]}.weight"


def _describe_llama(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])


def _describe_gemma(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    layers, shared = config["num_hidden_layers"], config["num_kv_shared_layers"]
    overrides = {int(layer): own for layer, own in config["per_layer_config"].items()}
    each = [config | overrides.get(layer, {}) for layer in range(layers)]
    widths = [1] * (layers - shared) + [1 + config["use_double_wide_mlp"]] * shared
    writer.add_feed_forward_length([n * config["intermediate_size"] for n in widths])
    writer.add_head_count_kv([layer["num_key_value_heads"] for layer in each])
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind[0] == "s" for kind in config["layer_types"]])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"] or 0.0)
    for what in ("key_length", "value_length", "rope_dimension_count"):
        getattr(writer, f"add_{what}")(each[-1]["head_dim"])
        getattr(writer, f"add_{what}_swa")(config["head_dim"])
    if config["enable_moe_block"]:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["top_k_experts"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    rope, pairs = config["rope_parameters"], each[-1]["head_dim"] // 2
    writer.add_rope_freq_base(rope["full_attention"]["rope_theta"])
    writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
    rotated = np.arange(pairs) < pairs * rope["full_attention"]["partial_rotary_factor"]
    writer.add_tensor("rope_freqs.weight", np.where(rotated, 1, 1e30).astype(np.float32))


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, is_llama: bool) -> None:
    text = (folder / "tokenizer.json").read_text(encoding="utf-8")
    spec = json.loads(text)
    vocabulary, added = spec["model"]["vocab"], {token["content"] for token in spec["added_tokens"]}
    tokens, kinds = sorted(vocabulary, key=vocabulary.get), gguf.TokenType

    def kind(token: str) -> int:
        special = kinds.USER_DEFINED if _VISIBLE.fullmatch(token) else kinds.CONTROL
        return special if token in added else kinds.NORMAL

    writer.add_tokenizer_model("gemma4" if spec["model"]["byte_fallback"] else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(kind, tokens)))
    if not spec["model"]["byte_fallback"]:
        writer.add_tokenizer_pre("smollm" if is_llama else "gpt-2")
        if not is_llama:  # the small Gemma 4's, which has no name in llama.cpp
            writer.add_string(gguf.Keys.Tokenizer.HF_JSON, text)
    special = gguf.SpecialVocab(folder, load_merges=True, special_token_types=("unk", "pad"))
    special.add_to_gguf(writer, quiet=True)


if __name__ == "__main__":
    source, target, name = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    fields = json.loads((source / "config.json").read_text())
    write(target, fields, load_file(source / "model.safetensors"), lambda _: name, source)
