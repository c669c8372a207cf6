"""Builds the model of a config's family, without its weights."""

from collections.abc import Callable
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
from gemma4_yoco.models.weight_spec import WeightSpec

_FAMILIES: dict[str, Callable[[ModelConfig], Decoder]] = {
    "gemma4": Gemma4,
    "gpt_oss": GptOss,
    "llama": Llama,
    "qwen3_5": Qwen,
}


def abstract_model(config: ModelConfig) -> Decoder:
    """The model with a `WeightSpec` in place of each array."""
    model: Any = Assistant(config) if config.assistant else _FAMILIES[config.family](config)
    if config.self_decoder_only:
        model.drop_cross_decoder()
    if config.quantization is None:
        return model
    return jax.tree.map(lambda leaf: leaf.quantized() if leaf.quantizable else leaf, model)


@cache
def weight_specs(config: ModelConfig) -> tuple[WeightSpec, ...]:
    """One for each of a model's arrays, in their order."""
    return tuple(jax.tree.leaves(abstract_model(config)))


def weight_bytes(config: ModelConfig, dtype: DTypeLike, devices: int = 1) -> int:
    """The memory that the weights take on each device when the model runs in `dtype`."""
    return sum(spec.shard(0, devices).nbytes(dtype) for spec in weight_specs(config))
