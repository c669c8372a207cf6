"""Attention over the paged cache, in two halves: writing keys and values, and reading them."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import AttentionConfig, ModelConfig
from gemma4_yoco.models.layers.dense import Hidden, Linear, bias, matrix, norm_scale, param
from gemma4_yoco.models.weight_spec import WeightSpec
from kv_layout import Batch, Group, Pool
from pallas_kernels import Backend, paged_attention
from pallas_kernels.attention import contiguous
from pallas_kernels.matmul.api import PartialSums
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.norm.xla import sum_partials
from pallas_kernels.rope.api import rotate_and_write
from pallas_kernels.rope.types import Rotation
from pallas_kernels.rope.xla import rotate, with_keys_as_values

# With a softmax scale of 1, random Q/K norm weights near 1 make a deep model chaotic: its own
# rounding error would hide any fault.
_TYPICAL_QK_NORM = 0.25


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerContext:
    """Where a layer runs: for which tokens, on which layer of its pool, with which kernels."""

    batch: Batch
    rotation: Rotation | None  # None for a recurrent layer
    slot: Int[Array, ""]  # traced, so that layers of one kind share one lowering
    backend: Backend = field(metadata={"static": True})

    def occupied(self, x: Hidden) -> Hidden:
        """`x` without the trailing rows that the batch's shape shows to be padding."""
        return x[: self.batch.num_seqs * self.batch.max_query_len]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ContiguousKV:
    """Stands in for a pool in training: one sequence's K and V, from the last layer that wrote.

    That layer is the donor of the shared layers after it.
    """

    k: Float[Array, "tokens kv_heads dim"]
    v: Float[Array, "tokens kv_heads dim"]
    group: Group = field(metadata={"static": True})

    @classmethod
    def zeros(cls, group: Group, tokens: int, dtype: DTypeLike) -> Self:
        zeros = jnp.zeros((tokens, group.kv_heads, group.head_dim), dtype)
        return cls(zeros, zeros, group)


def rotation_at(positions: Int[Array, " tokens"], config: AttentionConfig) -> Rotation:
    angles = positions[:, None].astype(jnp.float32) * config.rope.frequencies(config.head_dim)
    magnitude = config.rope.magnitudes(config.head_dim)
    return Rotation(magnitude * jnp.cos(angles), magnitude * jnp.sin(angles))


def _projection(model: ModelConfig, layer: int, part: str) -> tuple[WeightSpec, WeightSpec]:
    """The weight and bias that give "q", "k", "v" or "gate", in the kernels' order of channels."""
    config = model.layers[layer].attention
    assert isinstance(config, AttentionConfig)
    dim, tensor = config.head_dim, "q" if part == "gate" else part
    heads = config.heads if tensor == "q" else config.kv_heads
    stride = 2 * dim if tensor == "q" and config.gated else dim  # a head's gate follows its query
    runs = {"v": [range(dim)], "gate": [range(dim, 2 * dim)]}.get(
        part, config.rope.channel_order(dim)
    )
    starts = range(0, heads * stride, stride)
    rows = [range(start + run.start, start + run.stop) for start in starts for run in runs]
    name = f"layers.{layer}.self_attn.{tensor}_proj"
    return (
        matrix(name, heads * stride, model.hidden_size).take(rows).sharded(heads),
        bias(f"{name}.bias", heads * stride).take(rows).sharded(heads),
    )


class Projections(nnx.Module):
    """One matmul for some of Q, K and V (`parts`). A call writes K and V, and returns Q."""

    def __init__(self, model: ModelConfig, layer: int, parts: str) -> None:
        config = model.layers[layer].attention
        assert isinstance(config, AttentionConfig)
        self.repeats_k = config.k_is_v and "v" in parts
        projected = parts.removesuffix("v") if self.repeats_k else parts
        weights, biases = zip(*(_projection(model, layer, p) for p in projected), strict=True)
        self.joined = Linear(*weights, biases=biases if config.biased else ())

        def head_norm(part: str) -> nnx.Param[Any]:
            name, dim = f"layers.{layer}.self_attn.{part}_norm", config.head_dim
            weight = norm_scale(name, dim, _TYPICAL_QK_NORM, model.norm_offset)
            return param(weight.take(config.rope.channel_order(dim)))

        normed = [p for p in "qk" if p in parts and p in config.head_norms]
        self.norms = nnx.Dict({f"{p}_norm": head_norm(p) for p in normed})
        self.eps = model.norm_eps if config.head_norms else None
        self.norm_values, self.writes = "v" in config.head_norms, "k" in parts

    def __call__[KV: (Pool, ContiguousKV)](
        self, features: PartialSums, pool: KV, context: LayerContext
    ) -> tuple[Float[Array, "tokens heads dim"] | None, KV]:
        assert context.rotation is not None
        dim = pool.group.head_dim
        kv_heads = pool.group.kv_heads if self.writes else 0
        heads = features.shape[-1] // dim - (1 if self.repeats_k else 2) * kv_heads
        norms = {name: weight[...] for name, weight in self.norms.items()}
        if isinstance(pool, ContiguousKV):
            qkv = features.reshape(*features.shape[:2], -1, dim)
            qkv = with_keys_as_values(qkv, heads) if self.repeats_k else qkv
            v_eps = self.eps if self.norm_values else None
            q, kv = rotate(qkv, context.rotation, pool.k.dtype, heads, self.eps, v_eps, **norms)
            written: Any = pool if kv is None else ContiguousKV(*kv, pool.group)
            return q, written
        return rotate_and_write(
            features,
            context.rotation,
            pool,
            context.slot,
            context.batch,
            heads=heads,
            eps=self.eps,
            norm_values=self.norm_values,
            k_is_v=self.repeats_k,
            backend=context.backend,
            **norms,
        )


class Attention(nnx.Module):
    """Paged attention. In the cross-decoder it has queries only, and writes no KV."""

    def __init__(self, model: ModelConfig, layer: int, *, scale: float | None = None) -> None:
        name, config = f"layers.{layer}.self_attn", model.layers[layer].attention
        assert isinstance(config, AttentionConfig)
        self.qkv = Projections(model, layer, "qkv" if layer in model.self_layers else "q")
        self.gate = Linear(_projection(model, layer, "gate")[0]) if config.gated else None
        width = config.heads * config.head_dim
        self.out = Linear(
            matrix(f"{name}.o_proj", model.hidden_size, width).sharded(config.heads, axis=1),
            biases=[bias(f"{name}.o_proj.bias", model.hidden_size)] if config.biased else (),
        )
        sinks = WeightSpec.tensor(f"{name}.sinks", config.heads, mean=1.0, std=1.0)
        self.sinks = param(sinks.sharded()) if config.sinks else None
        self.scale = scale or config.head_dim**-0.5

    def __call__(self, normed: Normed, pool: Pool, context: LayerContext) -> tuple[Residual, Pool]:
        hidden, x, features = self.qkv.joined.after(normed, context.backend)
        q, pool = self.qkv(features, pool, context)
        assert q is not None
        out = self._attend(q, pool, context).reshape(len(x), -1)
        if self.gate is not None:
            out = (out * jax.nn.sigmoid(sum_partials(self.gate(x, context.backend)))).astype(
                out.dtype
            )
        return Residual(hidden, self.out(out, context.backend)), pool

    def _attend(
        self, q: Float[Array, "tokens heads dim"], pool: Pool | ContiguousKV, context: LayerContext
    ) -> Float[Array, "tokens heads dim"]:
        scale, sinks = self.scale, None if self.sinks is None else self.sinks[...]
        if isinstance(pool, ContiguousKV):
            window = pool.group.window
            return contiguous.attend(q, pool.k, pool.v, window=window, scale=scale, sinks=sinks)
        return paged_attention(
            q, pool, context.slot, context.batch, scale=scale, sinks=sinks, backend=context.backend
        )


class KVWriter(nnx.Module):
    """Writes a layer's K and V, and returns its input with the pending residual added."""

    def __init__(self, model: ModelConfig, layer: int) -> None:
        self.kv = Projections(model, layer, "kv")

    def __call__(self, normed: Normed, pool: Pool, context: LayerContext) -> tuple[Hidden, Pool]:
        hidden, _, features = self.kv.joined.after(normed, context.backend)
        return hidden, self.kv(features, pool, context)[1]
