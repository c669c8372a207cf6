"""The least FLOPs and bytes of a model's steps, to compare with the device's peak rates."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import AttentionConfig, DeltaConfig, ModelConfig
from gemma4_yoco.models.layers.dense import Linear
from gemma4_yoco.models.layers.experts import Experts, Router
from gemma4_yoco.models.registry import abstract_model
from kv_layout import Geometry


def prefill_flops(config: ModelConfig, tokens: int, fast: bool) -> int:
    """The FLOPs from a prompt to its next token's logits."""
    model: Any = abstract_model(config)
    early = [model.last_writer, getattr(model, "self_inputs", None)]
    early += [model.layers[layer] for layer in config.self_layers]
    whole = _matmul_weights(config, model)
    on_all = sum(_matmul_weights(config, module) for module in early) if fast else whole
    flops = 2 * (on_all * tokens + whole - on_all + config.vocab_size * config.hidden_size)
    for layer, own in enumerate(config.layers):
        first = tokens if fast and layer in config.cross_layers else 1
        flops += sum(_mixing_flops(own.attention, context) for context in range(first, tokens + 1))
    return flops


def decode_bytes(config: ModelConfig, geometry: Geometry, batch: int, context: int) -> int:
    """The weights, and the keys, values or state of every layer, that one decode step reads.

    Of the experts, it counts as many as the batch would choose if each token chose at random.
    """
    model, read = abstract_model(config), 0.0
    for share, weight in [(1, model.vocabulary.head), *_matrices(config, model, batch)]:
        read += share * sum(leaf.nbytes(geometry.dtype) for leaf in jax.tree.leaves(weight))
    groups = {group.name: group for group in geometry.groups}
    for kind in (layer.attention for layer in config.layers):
        group = groups[kind.group]
        pages = 1 if isinstance(kind, DeltaConfig) else _keys(kind, context) / geometry.page_size
        read += batch * pages * geometry.page_bytes(group) / group.layers
    return round(read)


def _keys(kind: AttentionConfig, context: int) -> int:
    return min(context, kind.window or context)


def _mixing_flops(kind: AttentionConfig | DeltaConfig, context: int) -> int:
    """One token's attention FLOPs. A recurrent state is read, updated and read again."""
    if isinstance(kind, DeltaConfig):
        return 6 * kind.heads * kind.key_dim * kind.value_dim
    return 4 * kind.heads * kind.head_dim * _keys(kind, context)


def _matmul_weights(config: ModelConfig, module: nnx.Module | None) -> int:
    """How many weights a token is multiplied by."""
    return round(sum(share * math.prod(w.shape) for share, w in _matrices(config, module, 1)))


def _matrices(
    config: ModelConfig, module: nnx.Module | None, tokens: int
) -> Iterator[tuple[float, Any]]:
    """Each matmul weight, as (the share of it that `tokens` tokens use, the weight)."""
    for node in jax.tree.leaves(module, is_leaf=lambda n: isinstance(n, Linear | Router | Experts)):
        if isinstance(node, Linear | Router):
            yield 1, node.weight.get_value()
        elif isinstance(node, Experts) and config.experts:
            share = 1 - (1 - config.experts.chosen / config.experts.count) ** tokens
            yield from ((share, weight.get_value()) for weight in (node.gate_up, node.down))
