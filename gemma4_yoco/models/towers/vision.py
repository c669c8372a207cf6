"""Images to soft tokens. Each token comes from one square block of pixels, in reading order.

Attention takes no notice of order, so the ViT keeps each block's patches together, and pooling is a
mean over neighbours.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int, UInt8

from gemma4_yoco.compat import nnx
from gemma4_yoco.media.config import PixelsConfig, ViTConfig
from gemma4_yoco.models.decoder import call_layer
from gemma4_yoco.models.gemma4 import geglu
from gemma4_yoco.models.layers.dense import bias, norm_scale, param
from gemma4_yoco.models.towers.layers import (
    ClippedDense,
    Dense,
    Embedder,
    LayerNorm,
    RMSNorm,
)
from gemma4_yoco.models.weight_spec import WeightSpec
from kv_layout import Batch, Group, Layout, Pool
from pallas_kernels import Backend, paged_attention
from pallas_kernels.backend import MOSAIC_HEAD_DIMS
from pallas_kernels.norm.xla import rms_norm

type Blocks = UInt8[Array, "images tokens pixels"]
type Ints = Int[Array, " images"]
type Patches = Float32[Array, "images patches hidden"]
type Heads = Float[Array, "images patches heads dim"]

_TYPICAL_QK_NORM = 0.35  # near 1, a random tower is chaotic
_PAGE = 64  # patches


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Context:
    cos: Float32[Array, "images patches 1 2 quarter"]  # by axis: x turns a head's first half
    sin: Float32[Array, "images patches 1 2 quarter"]
    lengths: Ints  # in patches
    backend: Backend = field(metadata={"static": True})


def _grid(tokens: int, widths: Ints, lengths: Ints) -> Int[Array, "images tokens 2"]:
    """Each block's column and row. Padding is at the origin."""
    index = jnp.where(jnp.arange(tokens) < lengths[:, None], jnp.arange(tokens), 0)
    return jnp.stack(jnp.divmod(index, widths[:, None])[::-1], axis=-1)


def _rotate(x: Heads, context: _Context) -> Heads:
    a, b = jnp.unstack(x.reshape(*x.shape[:-1], 2, 2, -1), axis=-2)
    turned = a * context.cos - b * context.sin, b * context.cos + a * context.sin
    return jnp.stack(turned, axis=-2).reshape(x.shape)


def _attend(q: Heads, k: Heads, v: Heads, context: _Context) -> Heads:
    """Every patch sees all of its image, whose keys and values are laid out as pages for that.

    Each image is a sequence within one window. Its padding comes last, past every patch's horizon.
    """
    images, patches, heads, dim = q.shape
    width = next(n for n in MOSAIC_HEAD_DIMS if n >= dim) if context.backend.is_mosaic else dim
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, width - dim))) for x in (q, k, v))
    kv = jnp.pad(jnp.stack([k, v], axis=2), ((0, 0), (0, -patches % _PAGE), *[(0, 0)] * 3))
    pages = jnp.moveaxis(kv.reshape(-1, 1, _PAGE, 2, heads, width), 2, 4)
    pool = Pool(pages, Group("patches", 1, heads, width, window=patches), Layout.PAGE_MAJOR)
    batch = Batch(
        tokens=jnp.zeros(images * patches, jnp.int32),
        query_starts=jnp.arange(images + 1) * patches,
        context_lens=jnp.full(images, patches),
        page_tables={"patches": jnp.arange(len(pages)).reshape(images, -1)},
        max_query_len=patches,
        horizons=jnp.maximum(context.lengths[:, None] - 1, jnp.arange(patches)).reshape(-1),
    )
    out = paged_attention(lax.collapse(q, 0, 2), pool, 0, batch, scale=1, backend=context.backend)
    return out.reshape(q.shape)[..., :dim]


class ViTLayer(nnx.Module):
    def __init__(self, config: ViTConfig, layer: int) -> None:
        name, hidden, eps = (
            f"vision_tower.encoder.layers.{layer}",
            config.hidden_size,
            config.norm_eps,
        )
        width, self.heads, self.eps = config.heads * config.head_dim, config.heads, eps

        def dense(part: str, outputs: int, inputs: int) -> ClippedDense:
            return ClippedDense(f"{name}.{part}_proj", outputs, inputs, config.clipped)

        self.attention_in = RMSNorm(f"{name}.input_layernorm", hidden, eps)
        self.q, self.k, self.v = (dense(f"self_attn.{part}", width, hidden) for part in "qkv")
        self.q_norm, self.k_norm = (
            param(norm_scale(f"{name}.self_attn.{part}_norm", config.head_dim, _TYPICAL_QK_NORM))
            for part in "qk"
        )
        self.out = dense("self_attn.o", hidden, width)
        self.attention_out = RMSNorm(f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp_in = RMSNorm(f"{name}.pre_feedforward_layernorm", hidden, eps)
        self.gate = dense("mlp.gate", config.mlp_size, hidden)
        self.up = dense("mlp.up", config.mlp_size, hidden)
        self.down = dense("mlp.down", hidden, config.mlp_size)
        self.mlp_out = RMSNorm(f"{name}.post_feedforward_layernorm", hidden, eps)

    def __call__(self, hidden: Patches, context: _Context) -> Patches:
        dtype = self.q_norm[...].dtype
        # Stored once, or XLA would compute a norm again for each matmul that clips it.
        x = lax.optimization_barrier(self.attention_in(hidden).astype(dtype))
        q, k, v = (f(x).reshape(*x.shape[:2], self.heads, -1) for f in (self.q, self.k, self.v))
        q = _rotate(rms_norm(q, self.q_norm[...], self.eps), context).astype(dtype)
        k = _rotate(rms_norm(k, self.k_norm[...], self.eps), context).astype(dtype)
        attended = _attend(q, k, rms_norm(v, None, self.eps).astype(dtype), context)
        hidden += self.attention_out(self.out(lax.collapse(attended, 2)))
        x = lax.optimization_barrier(self.mlp_in(hidden).astype(dtype))
        return hidden + self.mlp_out(self.down(geglu(self.gate(x), self.up(x))))


class ViT(nnx.Module):
    def __init__(self, config: ViTConfig) -> None:
        self.config, hidden, name = config, config.hidden_size, "vision_tower.patch_embedder"
        self.patches = Dense(f"{name}.input_proj", hidden, 3 * config.patch_size**2)
        shape = 2, config.positions, hidden
        self.places = param(WeightSpec.tensor(f"{name}.position_embedding_table", *shape, std=0.2))
        self.layers = nnx.List([ViTLayer(config, layer) for layer in range(config.layers)])
        scale = WeightSpec.tensor("vision_tower.std_scale", hidden, mean=1, std=0.1)
        self.mean = param(bias("vision_tower.std_bias", hidden)) if config.standardized else None
        self.scale = param(scale) if config.standardized else None
        self.embedder = Embedder("embed_vision", config, hidden)

    def __call__(
        self, blocks: Blocks, lengths: Ints, widths: Ints, backend: Backend
    ) -> Float[Array, "images tokens text"]:
        config, (images, tokens, _) = self.config, blocks.shape
        pool, size = config.pool, config.patch_size
        patches = blocks.reshape(images, tokens, pool, size, pool, 3 * size).swapaxes(3, 4)
        patches = patches.reshape(images, tokens * pool**2, -1)
        within = np.stack(np.divmod(np.arange(pool**2), pool)[::-1], axis=-1)
        places = lax.collapse(pool * _grid(tokens, widths, lengths)[:, :, None] + within, 1, 3)

        hidden = self.patches(patches.astype(jnp.float32) / 127.5 - 1)
        hidden += self.places[...][jnp.arange(2), places].astype(jnp.float32).sum(axis=2)
        exponents = np.arange(config.head_dim // 4) / (config.head_dim // 4)
        angles = places[:, :, None, :, None] * np.float32(config.rope_theta**-exponents)
        context = _Context(jnp.cos(angles), jnp.sin(angles), lengths * pool**2, backend)
        for layer in self.layers:
            hidden = call_layer(layer, hidden, context)

        pooled = hidden.reshape(images, tokens, pool**2, -1).mean(2) * config.hidden_size**0.5
        if self.mean is not None and self.scale is not None:
            pooled = (pooled - self.mean[...]) * self.scale[...]
        return self.embedder(pooled)


class PixelEmbedder(nnx.Module):
    def __init__(self, config: PixelsConfig) -> None:
        name, hidden, pixels = "vision_embedder", config.hidden_size, 3 * config.block_size**2
        self.pixels_in = LayerNorm(f"{name}.patch_ln1", pixels)
        self.dense = Dense(f"{name}.patch_dense", hidden, pixels, biased=True)
        self.dense_out = LayerNorm(f"{name}.patch_ln2", hidden)
        shape = config.max_blocks, 2, hidden
        self.places = param(WeightSpec.tensor(f"{name}.pos_embedding", *shape, std=0.2))
        self.placed_out = LayerNorm(f"{name}.pos_norm", hidden)
        self.embedder = Embedder("embed_vision", config, hidden)

    def __call__(
        self, blocks: Blocks, lengths: Ints, widths: Ints, backend: Backend
    ) -> Float[Array, "images tokens text"]:
        hidden = self.dense_out(self.dense(self.pixels_in(blocks.astype(jnp.float32) / 255)))
        places = self.places[...][_grid(blocks.shape[1], widths, lengths), jnp.arange(2)]
        return self.embedder(self.placed_out(hidden + places.astype(jnp.float32).sum(axis=2)))
