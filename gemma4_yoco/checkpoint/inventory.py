"""Account for every tensor of a checkpoint: it is used, ignored for a reason, or refused.

A tensor that nothing reads is likely to be maths that the model lacks, such as a bias.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.checkpoint.stream import blocks
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.registry import weight_specs
from gemma4_yoco.models.weight_spec import Part, WeightSpec

type Wanted = Mapping[str, tuple[tuple[int, ...], tuple[str, ...]]]  # tensors' shapes and dtypes

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
FLOATS = ("BF16", "F16", "F32")
_OTHERS: dict[str | None, tuple[str, ...]] = {
    "uint8": ("U8",),
    "float8_e4m3fn": ("F8_E4M3",),
    "int8": ("I8",),
    "uint16": ("U16",),
    "int32": ("I64", "I32"),
}
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model\.)?")
_TOWER = re.compile(r"(vision_tower|vision_embedder|visual|audio_tower|embed_vision|embed_audio)\.")
_KV_WEIGHT = re.compile(r"layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.weight\w*")


def plain_specs(config: ModelConfig) -> tuple[WeightSpec, ...]:
    """The model's weights as an unquantised checkpoint has them."""
    asked = {"quantization": None, "embedding_quantization": None}
    return weight_specs(replace(config, **asked, stored_formats=()))  # type: ignore[arg-type]


def match_tensors(
    source: str,
    config: ModelConfig,
    leaves: Iterable[WeightSpec],
    tensors: Iterable[Tensor],
    stored_as: Mapping[str, Wanted] | None = None,
    gguf_names: Mapping[str, str] | None = None,
) -> dict[str, Tensor]:
    """The tensor behind each part of `leaves`, by the part's name.

    A tied head may be saved under either of its names. Where it is under both, both are returned.
    `stored_as` has the tensors that stand for a quantised one. `gguf_names` gives the model's name
    for each of a GGUF file's.
    """
    wanted: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {}
    for leaf in leaves:
        for part in leaf.parts:
            plain = {part.name: (part.tensor_shape, _OTHERS.get(leaf.dtype, FLOATS))}
            wanted |= (stored_as or {}).get(part.name, plain)
    may_repeat = config.tied_head and EMBEDDING in wanted
    known = wanted | ({HEAD: wanted[EMBEDDING]} if may_repeat else {})
    found: dict[str, Tensor] = {}
    for tensor in tensors:
        name = gguf_names.get(tensor.name, tensor.name) if gguf_names else text_name(tensor.name)
        if name not in known and is_unused(name, config):
            continue
        shape, dtypes = known.get(name, (None, FLOATS))
        if fault := _fault(tensor, shape, dtypes, found.get(name), in_gguf=bool(gguf_names)):
            raise CheckpointError(f"{tensor.file}: tensor {tensor.name!r} {fault}")
        found[name] = tensor

    if config.tied_head and HEAD in found and EMBEDDING not in found:
        found[EMBEDDING] = found.pop(HEAD)
    in_file = {ours: theirs for theirs, ours in (gguf_names or {}).items()}
    if missing := [in_file.get(name, name) for name in wanted if name not in found]:
        others = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        raise CheckpointError(f"{source}: tensor {missing[0]!r} is missing{others}")
    return found


def check_tied(head: Tensor, read_part: Callable[[Part], np.ndarray]) -> None:
    """Refuses a tied head that differs from the embedding, as a fine-tune's may."""
    for _, block in blocks(WeightSpec.tensor(HEAD, *head.shape, std=0.0)):
        (part,) = block.parts
        if not np.array_equal(read_part(part), read_part(replace(part, name=EMBEDDING))):
            refuse_head(head)


def refuse_head(head: Tensor) -> NoReturn:
    raise CheckpointError(
        f"{head.file}: tensor {head.name!r} differs from the embedding that it is tied to; "
        "to use it, set tie_word_embeddings to false at the top level of config.json"
    )


def text_name(name: str) -> str:
    """A tensor's or module's name within the text model."""
    return _TEXT_PREFIX.sub("", name)


def is_shared_kv(name: str, config: ModelConfig) -> bool:
    """Whether this is a shared layer's K or V tensor, which published files carry unused."""
    kv_weight = _KV_WEIGHT.fullmatch(name)
    return kv_weight is not None and config.kv_layers <= int(kv_weight[1]) < len(config.layers)


def is_tower(name: str) -> bool:
    return _TOWER.match(name) is not None


def is_unused(name: str, config: ModelConfig) -> bool:
    return (
        is_shared_kv(name, config)
        or is_tower(name)  # `towers.py` accounts for Gemma 4's
        or name.startswith("mtp.")  # Qwen's draft head, which the model's own logits don't use
        or name.endswith("rotary_emb.inv_freq")  # follows from the config
    )


def _fault(
    tensor: Tensor,
    shape: tuple[int, ...] | None,
    dtypes: tuple[str, ...],
    earlier: Tensor | None,
    *,
    in_gguf: bool,
) -> str | None:
    config = "the file's header" if in_gguf else "config.json"
    if shape is None and (in_gguf or tensor.dtype in FLOATS):
        return f"has no place in the model that {config} describes"
    if shape is None or tensor.dtype not in dtypes:
        why = "; quantised weights must be as the quantization_config in config.json describes them"
        return f"is {tensor.dtype}, not {' or '.join(dtypes)}{'' if in_gguf else why}"
    if tensor.shape != shape:
        return f"has shape {list(tensor.shape)}, but {config} implies {list(shape)}"
    if earlier:
        return f"is stored twice: {earlier.file.name} has it as {earlier.name!r}"
    return None
