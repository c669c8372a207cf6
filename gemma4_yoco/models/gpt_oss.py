"""gpt-oss: attention with sinks and biases, and experts in place of every MLP."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.layers.attention import Attention, LayerContext
from gemma4_yoco.models.layers.dense import PreNorm, bias, matrix
from gemma4_yoco.models.layers.experts import Experts, Router, packed_stack, stack
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from kv_layout import Pool
from pallas_kernels.norm.types import Residual

GLU_ALPHA, GLU_LIMIT = 1.702, 7.0


def clamped_swiglu(gate: Array, up: Array) -> Array:
    gate, up = jnp.minimum(gate, GLU_LIMIT), jnp.clip(up, -GLU_LIMIT, GLU_LIMIT)
    return gate * jax.nn.sigmoid(GLU_ALPHA * gate) * (up + 1)


class GptOssLayer(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        name, hidden, experts = f"layers.{layer}", config.hidden_size, config.experts
        assert experts is not None
        count, size, router = experts.count, experts.size, f"{name}.mlp.router"
        matrices = packed_stack if experts.packed else partial(stack, transposed=True)
        self.attention_in = PreNorm(config, f"{name}.input_layernorm")
        self.attention = Attention(config, layer)
        self.experts_in = PreNorm(config, f"{name}.post_attention_layernorm")
        self.router = Router(
            matrix(router, count, hidden), experts.chosen, bias(f"{router}.bias", count)
        )
        self.experts = Experts(
            matrices(f"{name}.mlp.experts.gate_up_proj", count, 2 * size, hidden),
            matrices(f"{name}.mlp.experts.down_proj", count, hidden, size),
            clamped_swiglu,
            interleaved=True,
            gate_up_bias=bias(f"{name}.mlp.experts.gate_up_proj_bias", count, 2 * size),
            down_bias=bias(f"{name}.mlp.experts.down_proj_bias", count, hidden),
        )

    def __call__(
        self, residual: Residual, _: None, pool: Pool, context: LayerContext
    ) -> tuple[Residual, Pool]:
        residual, pool = self.attention(self.attention_in(residual), pool, context)
        hidden, x, choices = self.router(self.experts_in(residual), context)
        return Residual(hidden, self.experts(x, choices, context)), pool


class GptOss(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        layers = [GptOssLayer(config, layer) for layer in range(len(config.layers))]
        super().__init__(config, Vocabulary(config), layers)
