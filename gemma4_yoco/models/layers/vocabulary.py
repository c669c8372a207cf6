"""From token ids to hidden states, and back to logits."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.layers.dense import norm_weight, param
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime import sharding
from pallas_kernels.matmul.xla import matmul
from pallas_kernels.norm.xla import rms_norm


def scaled_lookup(
    table: Float[Array, "vocab width"], tokens: Int[Array, " tokens"], scale: float
) -> Float32[Array, "tokens width"]:
    """Embeddings times a scale that is first rounded to the table's dtype, as in transformers.

    In bfloat16, Gemma 4 31B's scale is therefore 73.5 and not 73.32.
    """
    rounded = float(np.float32(scale).astype(table.dtype))
    return sharding.lookup(table, tokens).astype(jnp.float32) * rounded


class Vocabulary(nnx.Module):
    """The embedding and the head, which are usually one matrix."""

    def __init__(self, config: ModelConfig, embedding_scale: float = 1.0) -> None:
        shape, std = (config.vocab_size, config.hidden_size), config.hidden_size**-0.5
        table, head = (
            WeightSpec.tensor(f"{name}.weight", *shape, std=std).sharded()
            for name in ("embed_tokens", "lm_head")
        )
        self.table, self.untied = param(table), None if config.tied_head else param(head)
        self.norm = norm_weight("norm", config.hidden_size, config.norm_offset)
        self.eps = config.norm_eps
        self.embedding_scale, self.logit_cap = embedding_scale, config.logit_cap

    def partition_specs(self) -> Self:
        return jax.tree.map(lambda x: sharding.along(0) if x.ndim == 2 else PartitionSpec(), self)

    def embed(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        rows = scaled_lookup(self.table[...], tokens, self.embedding_scale)
        return rows.astype(self.table.dtype)

    def normed(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        return rms_norm(hidden, self.norm[...], self.eps).astype(self.table.dtype)

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        weight = self.table if self.untied is None else self.untied
        x = self.normed(hidden)
        if len(x) == 1 and x.dtype != jnp.float32:
            # For one row and a float32 result, XLA would make a float32 copy of the matrix.
            x = jnp.pad(x, ((0, 7), (0, 0)))
        logits = sharding.all_gather(matmul(x, weight[...], jnp.float32)[: len(hidden)])
        capped = logits if (cap := self.logit_cap) is None else cap * jnp.tanh(logits / cap)
        # The cap, or the softmax, would hide an infinity. A NaN reaches every log-probability.
        return jnp.where(jnp.isinf(logits), jnp.nan, capped)
