"""Writes tests/goldens/quantized: tiny Gemma 4s, as compressed-tensors and gguf write them.

    python -m scripts.tools.make_quantized_goldens
    python -m scripts.tools.make_quantized_goldens SOURCE FOLDER

golden.safetensors has transformers' float32 log-probabilities on the weights that those packages
dequantise. It needs torch, transformers, compressed-tensors and gguf. Given a text model's folder,
it writes a copy of that in each of compressed-tensors' schemes instead.
"""

import json
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from scripts.tools import write_gguf

type Tensors = dict[str, torch.Tensor]

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "goldens" / "quantized"
_BOTH = {
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 8,
    "max_position_embeddings": 256,
    "final_logit_softcapping": 30.0,
}
DENSE = _BOTH | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 32,
}
MIXTURE = _BOTH | {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def scheme(preset: str, form: str, **changes: Any) -> QuantizationScheme:
    own = preset_name_to_scheme(preset, ["Linear"])
    own.weights, own.format = QuantizationArgs(**own.weights.model_dump() | changes), form
    return own


# A model, its dtype, a scheme, and the modules that stay unquantised.
COMPRESSED = {
    "int4": (DENSE, "bfloat16", scheme("W4A16", "pack-quantized", group_size=32), []),
    "int4-asymmetric": (
        MIXTURE,
        "float16",
        scheme("W4A16_ASYM", "pack-quantized", group_size=32),
        [],
    ),
    "int8-channel": (
        MIXTURE,
        "bfloat16",
        scheme("W8A16", "pack-quantized", strategy="channel", group_size=None),
        ["re:.*experts.*", "re:.*up_proj"],
    ),
    "fp8-dynamic": (
        MIXTURE,
        "bfloat16",
        scheme("FP8_DYNAMIC", "float-quantized"),
        ["re:.*router.*"],
    ),
    "fp8-block": (
        MIXTURE,
        "bfloat16",
        scheme("FP8_BLOCK", "float-quantized", block_structure=[48, 64]),
        ["re:.*router.*"],
    ),
    "nvfp4": (
        MIXTURE,
        "bfloat16",
        scheme("NVFP4", "nvfp4-pack-quantized"),
        ["re:.*(self_attn|router).*"],
    ),
}
# A model, and the first type whose pattern is in a matrix's name.
GGUF = {
    "q4_0": (DENSE, {"token_embd|attn_v": "Q8_0", "model_proj": "BF16", "": "Q4_0"}),
    "q8_0": (MIXTURE, {"attn_q": "Q5_0", "": "Q8_0"}),
}


def random_model(fields: Mapping[str, Any], dtype: str) -> tuple[Any, Tensors]:
    torch.manual_seed(0)
    model, tensors = Gemma4ForCausalLM(Gemma4TextConfig(**fields)).eval(), {}
    for name, tensor in model.state_dict().items():
        typical = 0.25 if re.search("[qk]_norm", name) else 1
        noise = torch.randn(tensor.shape)
        values = noise * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else typical * (1 + noise / 10)
        tensors[name] = values.to(getattr(torch, dtype))
    del tensors["lm_head.weight"]
    return model, tensors


def compress(weight: torch.Tensor, own: QuantizationScheme) -> tuple[Tensors, torch.Tensor]:
    """A module's tensors, and the float32 weight that they stand for."""
    args, (rows, inputs) = own.weights, weight.shape
    high, wide = args.block_structure or (1, args.group_size or inputs)
    padded = torch.nn.functional.pad(weight, (0, -inputs % wide, 0, -rows % high))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, high))
    state, whole = {"weight": weight}, None
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = whole = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    compressor = BaseCompressor.get_value_from_registry(own.format)
    stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, own)
    wide_scale = {"weight_scale": stored["weight_scale"].float()}
    if whole is None:
        return stored, compressor.decompress(stored | wide_scale, own)["weight"].float()
    # Its NVFP4 comes out in bfloat16, which holds a level times its group's scale exactly.
    unscaled = compressor.decompress(stored | {"weight_global_scale": torch.ones(1)}, own)
    return stored, unscaled["weight"].float() / whole


def write_compressed(
    folder: Path, config: Any, tensors: Tensors, own: QuantizationScheme, ignore: list[str]
) -> Tensors:
    stored, held = {}, {}

    def add(module: str, weight: torch.Tensor) -> torch.Tensor:
        plain = any(re.match(pattern[3:], module) for pattern in ignore)
        parts, values = ({"weight": weight}, weight) if plain else compress(weight, own)
        stored.update({f"{module}.{name}": part.clone() for name, part in parts.items()})
        return values

    for name, tensor in tensors.items():
        if tensor.ndim == 3:  # llm-compressor makes a module of each expert's projections
            stack, _, sides = name.removesuffix("_proj").rpartition(".")
            modules = [
                f"{stack}.{e}.{s}_proj" for e in range(len(tensor)) for s in sides.split("_")
            ]
            matrices = tensor.reshape(len(modules), -1, tensor.shape[2])
            held[name] = torch.cat(list(map(add, modules, matrices))).reshape(tensor.shape)
        elif tensor.ndim == 2 and "embed" not in name:
            held[name] = add(name.removesuffix(".weight"), tensor)
        else:
            held[name] = stored[name] = tensor
    described = QuantizationConfig(
        config_groups={"group_0": own},
        format=own.format,
        ignore=["lm_head", *ignore],
        quantization_status="compressed",
    )
    folder.mkdir(parents=True, exist_ok=True)
    fields = config | {"quantization_config": described.model_dump(mode="json")}
    (folder / "config.json").write_text(json.dumps(fields) + "\n")
    save_file(stored, folder / "model.safetensors")
    return held


def write_copies(source: Path, folder: Path) -> None:
    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    for name, (_, _, own, _) in COMPRESSED.items():
        own = scheme("FP8_BLOCK", own.format) if name == "fp8-block" else own
        write_compressed(folder / name, config, tensors, own, [])
        for file in source.glob("tokenizer*.json"):
            shutil.copyfile(file, folder / name / file.name)


def main() -> None:
    prompt = torch.randint(3, 64, (16,), generator=torch.Generator().manual_seed(0))
    golden = {"prompt": prompt}

    def record(name: str, model: Any, held: Tensors) -> None:
        model.load_state_dict(held | {"lm_head.weight": held["model.embed_tokens.weight"]})
        with torch.no_grad():
            golden[name] = model(prompt[None]).logits[0].log_softmax(-1)

    for name, (fields, dtype, own, ignore) in COMPRESSED.items():
        model, tensors = random_model(fields, dtype)
        config = json.loads(model.config.to_json_string()) | {"dtype": dtype}
        record(name, model, write_compressed(FOLDER / name, config, tensors, own, ignore))
    for name, (fields, types) in GGUF.items():
        model, tensors = random_model(fields, "bfloat16")
        held = write_gguf.write(
            FOLDER / f"tiny-{name}.gguf",
            json.loads(model.config.to_json_string()),
            {key: tensor.float().numpy() for key, tensor in tensors.items()},
            lambda own, types=types: next(types[key] for key in types if re.search(key, own)),
        )
        record(name, model, {key: torch.tensor(tensor) for key, tensor in held.items()})
    save_file(golden, FOLDER / "golden.safetensors")


if __name__ == "__main__":
    write_copies(*map(Path, sys.argv[1:])) if sys.argv[1:] else main()
