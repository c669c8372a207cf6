"""From token ids to hidden states, and back to logits."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.layers.dense import norm_weight, param
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime import sharding
from pallas_kernels import Backend
from pallas_kernels.grouped import Grouped
from pallas_kernels.matmul.api import float32_matmul
from pallas_kernels.norm.xla import rms_norm
from pallas_kernels.quantized import leading_axes

type Table = Float[Array, "vocab width"] | Grouped


def lookup(table: Table, ids: Int[Array, "*ids"], dtype: DTypeLike) -> Float[Array, "*ids width"]:
    """Rows of a table that is split by row, in the model's dtype."""
    if not isinstance(table, Grouped):
        return sharding.lookup(table, ids)
    own = sharding.own_ids(ids, share := table.shape[0])
    rows = table.take(own.clip(0, share - 1)).dequantize(dtype)
    return sharding.all_reduce(jnp.where(((own >= 0) & (own < share))[..., None], rows, 0)[None])[0]


def scaled_lookup(
    table: Table, tokens: Int[Array, " tokens"], scale: float, dtype: DTypeLike
) -> Float32[Array, "tokens width"]:
    """Embeddings times a scale that is first rounded to the model's dtype, as in transformers.

    In bfloat16, Gemma 4 31B's scale is therefore 73.5 and not 73.32.
    """
    rounded = float(np.float32(scale).astype(dtype))
    return lookup(table, tokens, dtype).astype(jnp.float32) * rounded


class Vocabulary(nnx.Module):
    """The embedding and the head, which are usually one matrix."""

    def __init__(self, config: ModelConfig, embedding_scale: float = 1.0) -> None:
        shape, std = (config.vocab_size, config.hidden_size), config.hidden_size**-0.5
        # Beside a packed table, the norm's weight tells the model's dtype, unless it has an offset.
        packs = not config.norm_offset
        table, head = (
            replace(WeightSpec.tensor(f"{name}.weight", *shape, std=std), table=packs).sharded()
            for name in ("embed_tokens", "lm_head")
        )
        self.table, self.untied = param(table), None if config.tied_head else param(head)
        self.norm = norm_weight("norm", config.hidden_size, config.norm_offset)
        self.eps = config.norm_eps
        self.embedding_scale, self.logit_cap = embedding_scale, config.logit_cap

    @property
    def dtype(self) -> np.dtype:
        return (self.norm if isinstance(self.table.get_value(), Grouped) else self.table).dtype

    @property
    def head(self) -> Any:
        return (self.table if self.untied is None else self.untied).get_value()

    def partition_specs(self) -> Self:
        specs = jax.tree.map(sharding.along, leading_axes(self))
        specs.norm.set_value(PartitionSpec())
        return specs

    def embed(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        rows = scaled_lookup(self.table.get_value(), tokens, self.embedding_scale, self.dtype)
        return rows.astype(self.dtype)

    def normed(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        return rms_norm(hidden, self.norm[...], self.eps).astype(self.dtype)

    def logits(
        self, hidden: Float[Array, "rows hidden"], backend: Backend = Backend.XLA
    ) -> Float[Array, "rows vocab"]:
        """`backend` matters only to a packed head."""
        logits = float32_matmul(self.normed(hidden), self.head, backend=backend)
        logits = sharding.all_gather(logits)
        capped = logits if (cap := self.logit_cap) is None else cap * jnp.tanh(logits / cap)
        # The cap, or the softmax, would hide an infinity. A NaN reaches every log-probability.
        return jnp.where(jnp.isinf(logits), jnp.nan, capped)
