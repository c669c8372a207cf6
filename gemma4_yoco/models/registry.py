"""Builds the model of a config's family, without its weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
from jax.typing import DTypeLike

from gemma4_yoco.models.assistant import Assistant
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.gemma4 import Gemma4
from gemma4_yoco.models.gpt_oss import GptOss
from gemma4_yoco.models.llama import Llama
from gemma4_yoco.models.qwen3_5 import Qwen
from gemma4_yoco.models.weight_formats import (
    EMBEDDING_QUANTIZATIONS,
    QUANTIZATIONS,
    FP8Format,
    common,
)
from gemma4_yoco.models.weight_spec import WeightFormat, WeightSpec

_FAMILIES: dict[str, Callable[[ModelConfig], Decoder]] = {
    "gemma4": Gemma4,
    "gpt_oss": GptOss,
    "llama": Llama,
    "qwen3_5": Qwen,
}


def abstract_model(config: ModelConfig) -> Decoder:
    """The model with a `WeightSpec` in place of each array."""
    model = unpacked_model(config)
    return jax.tree.map(WeightSpec.arrays, model) if config.quantized else model


def unpacked_model(config: ModelConfig) -> Decoder:
    """The model with one `WeightSpec` for each weight, which names its format if it is packed."""
    model: Any = Assistant(config) if config.assistant else _FAMILIES[config.family](config)
    if config.self_decoder_only:
        model.drop_cross_decoder()
    if not config.quantized:
        return model
    stored = dict(config.stored_formats)
    return jax.tree.map(lambda spec: replace(spec, format=_format(spec, config, stored)), model)


def _format(
    spec: WeightSpec, config: ModelConfig, stored: dict[str, WeightFormat]
) -> WeightFormat | None:
    """The checkpoint's format for a weight, or else the one that was asked for.

    It is None for a weight that no kernel takes packed, or whose rows are not whole groups.
    """
    if spec.quantizable:
        asked = QUANTIZATIONS.get(config.quantization or "")
    elif spec.table:
        asked = EMBEDDING_QUANTIZATIONS.get(config.embedding_quantization or "")
    else:
        return None
    found = {stored.get(part.name) for part in spec.parts}
    chosen = asked if found == {None} else common(found)
    if isinstance(chosen, FP8Format) and isinstance(asked, FP8Format):
        return asked  # the same arrays, with or without rounded activations
    if chosen is None or (spec.table and isinstance(chosen, FP8Format)):
        return None
    part = spec.parts[0]
    edges = (part.box[-1].start, part.box[-1].stop, part.tensor_shape[-1])
    return None if any(edge % chosen.alignment for edge in edges) else chosen


@cache
def packed_specs(config: ModelConfig) -> tuple[WeightSpec, ...]:
    """The weights that are packed on the device."""
    specs = jax.tree.leaves(unpacked_model(config)) if config.quantized else ()
    return tuple(spec for spec in specs if spec.format)


def format_names(config: ModelConfig) -> str | None:
    """The formats on the device, as in "int4+int8"."""
    return "+".join(sorted({s.format.name for s in packed_specs(config) if s.format})) or None


@cache
def weight_specs(config: ModelConfig) -> tuple[WeightSpec, ...]:
    """One for each of a model's arrays, in their order."""
    return tuple(jax.tree.leaves(abstract_model(config)))


def weight_bytes(config: ModelConfig, dtype: DTypeLike, devices: int = 1) -> int:
    """The memory that the weights take on each device when the model runs in `dtype`."""
    return sum(spec.shard(0, devices).nbytes(dtype) for spec in weight_specs(config))
