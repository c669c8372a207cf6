"""Several adapters on one base: their factors stacked for each matmul, and put into its modules."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

import jax
import numpy as np

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.layers.dense import Linear
from gemma4_yoco.models.layers.experts import Router
from gemma4_yoco.models.layers.lora import Factors, LoRA, projections
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.registry import unpacked_model
from gemma4_yoco.models.weight_spec import WeightSpec

type Stacks = tuple[LoRA | None, ...]  # for each of a model's matmuls

_RANK_TILE = 64  # the Mosaic matmuls take whole tiles of outputs


def adaptable(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shapes of the matrices that an adapter may change, by name."""
    return {part.name: part.tensor_shape for spec in _specs(config) for part in spec.parts}


def stack_bytes(config: ModelConfig, ranks: Sequence[Mapping[str, int]], dtype: np.dtype) -> int:
    """The memory that holds adapters with these ranks, by matrix."""
    specs = _specs(config) if ranks else []
    return sum(_joined_rank(spec, ranks) * sum(spec.shape) for spec in specs) * dtype.itemsize


def stack(
    config: ModelConfig, adapters: Sequence[Mapping[str, Factors]], dtype: np.dtype
) -> Stacks:
    """The adapters' factors on the host. An adapter's id is its place among them."""
    ranks = [{name: len(factors.a) for name, factors in own.items()} for own in adapters]

    def of(spec: WeightSpec) -> LoRA | None:
        if not (rank := _joined_rank(spec, ranks)):
            return None
        (outputs, inputs), stop = spec.shape, 0
        shapes = {"a": (rank, inputs), "b": (outputs, rank)}
        arrays: Any = {name: np.zeros(shape, dtype) for name, shape in shapes.items()}
        arrays["owners"] = np.zeros(rank, np.int32)
        for (name, parts, first), (owner, own) in product(projections(spec), enumerate(adapters)):
            if name in own:
                a, b = own[name].cut(parts)
                at = slice(stop, stop := stop + len(a))
                arrays["a"][at], arrays["owners"][at] = a, owner
                arrays["b"][first : first + len(b), at] = b
        return LoRA(**arrays)

    return tuple(map(of, _specs(config))) if adapters else ()


def with_adapters(model: Model, stacks: Stacks) -> Model:
    """A model with the same arrays and these too. It runs batches that have `lora_ids`."""
    if not stacks:
        return model
    decoder = model.decoder
    for module, lora in zip(_matmuls(decoder), stacks, strict=True):
        module.lora = nnx.data(lora)
    return Model.of(decoder, model.generation)


def _joined_rank(spec: WeightSpec, ranks: Sequence[Mapping[str, int]]) -> int:
    total = sum(own.get(name, 0) for name, *_ in projections(spec) for own in ranks)
    return total + -total % _RANK_TILE


@cache
def _specs(config: ModelConfig) -> list[WeightSpec]:
    model = unpacked_model(config)
    return [module.weight.get_value() for module in _matmuls(model)]


def _matmuls(model: nnx.Module) -> list[Any]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Linear | Router))
    return [node for node in nodes if isinstance(node, Linear | Router)]
