"""Gemma 4's text models: sandwich norms, per-layer inputs, shared KV and experts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.layers.attention import Attention, LayerContext
from gemma4_yoco.models.layers.dense import (
    GatedMLP,
    Hidden,
    Linear,
    PreNorm,
    matrix,
    norm_weight,
    param,
)
from gemma4_yoco.models.layers.experts import Experts, Router, stack
from gemma4_yoco.models.layers.vocabulary import Vocabulary, scaled_lookup
from gemma4_yoco.models.weight_spec import WeightSpec
from kv_layout import Pool
from pallas_kernels import Backend
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.norm.api import add_norm, sum_of_norms
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.norm.xla import rms_norm, sum_partials

gelu = partial(jax.nn.gelu, approximate=True)

# The per-layer inputs of a run of layers, and which is this layer's. A slice would be a copy.
type LayerInput = tuple[Float[Array, "tokens layers*size"], Int[Array, ""]]


class PerLayerInputs(nnx.Module):
    """The per-layer inputs of a run of layers: a lookup plus a projection of the embedding."""

    def __init__(self, config: ModelConfig, layers: range) -> None:
        size = self.size = config.per_layer_size
        width, ours = len(config.layers) * size, (layers.start * size, layers.stop * size)
        table = WeightSpec.tensor(
            "embed_tokens_per_layer.weight", config.vocab_size, width, std=size**-0.5
        )
        self.table = param(replace(table, table=True).slice(*ours, axis=1).sharded())
        self.projection = Linear(
            matrix("per_layer_model_projection", width, config.hidden_size).slice(*ours)
        )
        self.eps = config.norm_eps

    def __call__(
        self,
        tokens: Int[Array, " tokens"],
        embedded: Hidden,
        norm: Float[Array, " size"],
        backend: Backend,
    ) -> Float[Array, "tokens layers*size"]:
        shape = (len(tokens), -1, self.size)
        table = self.table.get_value()
        looked_up = scaled_lookup(table, tokens, self.size**0.5, embedded.dtype).reshape(shape)
        projected = sum_partials(self.projection(embedded, backend)).reshape(shape)
        projected = rms_norm(projected * embedded.shape[-1] ** -0.5, norm, self.eps)
        return ((looked_up + projected) * 0.5**0.5).astype(embedded.dtype).reshape(len(tokens), -1)


class PerLayerGate(nnx.Module):
    """Mixes a layer's per-layer input into the hidden state."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        hidden, size = config.hidden_size, config.per_layer_size
        self.gate = Linear(matrix(f"{name}.per_layer_input_gate", size, hidden))
        self.out = Linear(matrix(f"{name}.per_layer_projection", hidden, size))
        self.norm = norm_weight(f"{name}.post_per_layer_input_norm", hidden)
        self.eps = config.norm_eps

    def __call__(self, residual: Residual, own: LayerInput, backend: Backend) -> Residual:
        hidden, _, gate = self.gate.after(Normed(residual, None, self.eps), backend)
        return Residual(hidden, self.out(Gated.of(gate, *own, gelu), backend), self.norm[...])


def geglu(gate: Array, up: Array) -> Array:
    return gelu(gate) * up


class Mixture(nnx.Module):
    """Experts beside the dense MLP. Each of the two has its own norms, before and after."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        assert config.experts is not None
        hidden, count, size = config.hidden_size, config.experts.count, config.experts.size
        self.eps = config.norm_eps
        self.router_in = param(
            WeightSpec.tensor(f"{name}.router.scale", hidden, mean=30.0, std=3.0)
        )
        projection = matrix(f"{name}.router.proj", count, hidden)
        self.router = Router(projection, config.experts.chosen, scale=hidden**-0.5)
        self.gains = param(
            WeightSpec.tensor(f"{name}.router.per_expert_scale", count, mean=1, std=0.1)
        )
        self.experts_in = norm_weight(f"{name}.pre_feedforward_layernorm_2", hidden)
        self.experts = Experts(
            stack(f"{name}.experts.gate_up_proj", count, 2 * size, hidden),
            stack(f"{name}.experts.down_proj", count, hidden, size),
            geglu,
        )
        self.experts_out = norm_weight(f"{name}.post_feedforward_layernorm_2", hidden)
        self.dense_out = norm_weight(f"{name}.post_feedforward_layernorm_1", hidden)

    def __call__(self, dense: Residual, context: LayerContext) -> Residual:
        own, backend = Residual(dense.hidden), context.backend
        _, x = add_norm(own, self.experts_in[...], self.eps, backend=backend)
        assert x is not None
        *_, choices = self.router(
            Normed(own, self.router_in[...], self.eps), context, self.gains[...]
        )
        sparse = self.experts(x, choices, context)
        parts: Any = [(dense.terms, self.dense_out[...]), (sparse, self.experts_out[...])]
        return Residual(dense.hidden, sum_of_norms(parts, self.eps, x.dtype, backend=backend)[None])


class Gemma4Layer(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        name, hidden = f"layers.{layer}", config.hidden_size
        self.attention_in = PreNorm(config, f"{name}.input_layernorm")
        self.attention = Attention(config, layer, scale=1.0)
        self.attention_out = norm_weight(f"{name}.post_attention_layernorm", hidden)
        self.mlp_in = PreNorm(config, f"{name}.pre_feedforward_layernorm")
        self.mlp = GatedMLP(f"{name}.mlp", hidden, config.layers[layer].mlp_size, gelu)
        self.mixture = Mixture(config, name) if config.experts else None
        self.mlp_out = norm_weight(f"{name}.post_feedforward_layernorm", hidden)
        self.per_layer = PerLayerGate(config, name) if config.per_layer_size else None
        self.scalar = param(WeightSpec.tensor(f"{name}.layer_scalar", 1, mean=0.92, std=0.03))

    def __call__(
        self, residual: Residual, own: LayerInput, pool: Pool, context: LayerContext
    ) -> tuple[Residual, Pool]:
        residual, pool = self.attention(self.attention_in(residual), pool, context)
        x = self.mlp_in(residual._replace(norm=self.attention_out[...]))
        residual = self.mlp(x, context.backend)
        if self.mixture is not None:
            residual = self.mixture(residual, context)
        residual = residual._replace(norm=self.mlp_out[...])
        if self.per_layer is not None:
            residual = self.per_layer(residual, own, context.backend)
        return residual._replace(scalar=self.scalar[...]), pool


class Gemma4(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(
            config,
            Vocabulary(config, embedding_scale=config.hidden_size**0.5),
            [Gemma4Layer(config, layer) for layer in range(len(config.layers))],
        )

        def inputs(layers: range) -> PerLayerInputs | None:
            return PerLayerInputs(config, layers) if config.per_layer_size and layers else None

        # Held apart, so that the cross-decoder's share is computed for the rows alone.
        self.self_inputs = inputs(config.self_layers)
        self.cross_inputs = inputs(config.cross_layers)
        size = config.per_layer_size
        self.inputs_norm = norm_weight("per_layer_projection_norm", size) if size else None

    def drop_cross_decoder(self) -> None:
        super().drop_cross_decoder()
        self.cross_inputs = nnx.data(None)

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], embedded: Hidden, layers: range, backend: Backend
    ) -> Sequence[LayerInput | None]:
        inputs = self.self_inputs if layers == self.config.self_layers else self.cross_inputs
        if inputs is None or self.inputs_norm is None:
            return super().layer_inputs(tokens, embedded, layers, backend)
        values = inputs(tokens, embedded, self.inputs_norm[...], backend)
        return [(values, jnp.int32(layer)) for layer in range(len(layers))]
