"""Llama. It shares no KV, so its cross-decoder is its last layer."""

import jax

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.layers.attention import Attention, LayerContext
from gemma4_yoco.models.layers.delta import GatedDeltaNet
from gemma4_yoco.models.layers.dense import GatedMLP, PreNorm
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from kv_layout import Pool
from pallas_kernels.norm.types import Residual


class LlamaLayer(nnx.Module):
    def __init__(
        self, config: ModelConfig, layer: int, attention: Attention | GatedDeltaNet
    ) -> None:
        name, width = f"layers.{layer}", config.layers[layer].mlp_size
        self.attention_in = PreNorm(config, f"{name}.input_layernorm")
        self.attention = attention
        self.mlp_in = PreNorm(config, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(f"{name}.mlp", config.hidden_size, width, jax.nn.silu)

    def __call__(
        self, residual: Residual, _: None, pool: Pool, context: LayerContext
    ) -> tuple[Residual, Pool]:
        residual, pool = self.attention(self.attention_in(residual), pool, context)
        return self.mlp(self.mlp_in(residual), context.backend), pool


class Llama(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        layers = [LlamaLayer(config, i, Attention(config, i)) for i in range(len(config.layers))]
        super().__init__(config, Vocabulary(config), layers)
