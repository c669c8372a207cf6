"""Audio to soft tokens, one for each 40 ms.

The conformer is causal, so padding after a clip needs a mask only in the convolutions before it.
Those have few taps, and are written as shifts and matmuls.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.media.config import MEL_BINS, ConformerConfig, SamplesConfig
from gemma4_yoco.models.decoder import call_layer
from gemma4_yoco.models.layers.dense import param
from gemma4_yoco.models.towers.layers import (
    ClippedDense,
    Dense,
    Embedder,
    LayerNorm,
    RMSNorm,
    einsum,
    project,
)
from gemma4_yoco.models.weight_spec import WeightSpec
from pallas_kernels import Backend

type Ints = Int[Array, " clips"]
type Hidden = Float32[Array, "clips tokens hidden"]

_EPS = 1e-6  # of the norms to which transformers does not pass the config's


def _recent(x: Float[Array, "clips tokens *rest"], count: int) -> Array:
    """`[clips, tokens, count, ...]`: each token's predecessors, oldest first, and then itself."""
    padded = jnp.pad(x, [(0, 0), (count - 1, 0)] + [(0, 0)] * (x.ndim - 2))
    return jnp.stack([padded[:, i : i + x.shape[1]] for i in range(count)], axis=2)


class Subsample(nnx.Module):
    """A 3 x 3 convolution with a stride of 2, in time and in frequency."""

    def __init__(self, name: str, outputs: int, inputs: int, eps: float) -> None:
        shape = outputs, inputs, 3, 3
        self.weight = param(WeightSpec.tensor(f"{name}.conv.weight", *shape, std=inputs**-0.5 / 3))
        self.norm = LayerNorm(f"{name}.norm", outputs, eps, biased=False)

    def __call__(self, x: Float32[Array, "clips frames bins inputs"], lengths: Ints) -> Array:
        _, frames, bins, _ = x.shape
        x = jnp.where(jnp.arange(frames)[:, None, None] < lengths[:, None, None, None], x, 0)
        x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        taps = [x[:, i : i + frames : 2, j : j + bins : 2] for i in range(3) for j in range(3)]
        y = project(lax.collapse(jnp.stack(taps, -1), 3), lax.collapse(self.weight[...], 1))
        return jax.nn.relu(self.norm(y.astype(jnp.float32)))


class FeedForward(nnx.Module):
    def __init__(self, name: str, config: ConformerConfig) -> None:
        hidden, self.weight = config.hidden_size, config.residual_weight
        self.before = RMSNorm(f"{name}.pre_layer_norm", hidden, _EPS)
        self.up = ClippedDense(f"{name}.ffw_layer_1", 4 * hidden, hidden, config.clipped)
        self.down = ClippedDense(f"{name}.ffw_layer_2", hidden, 4 * hidden, config.clipped)
        self.after = RMSNorm(f"{name}.post_layer_norm", hidden, _EPS)

    def __call__(self, x: Hidden) -> Hidden:
        return self.weight * self.after(self.down(jax.nn.silu(self.up(self.before(x)))))


class LocalAttention(nnx.Module):
    """A query sees the last few keys, each with a learned function of its distance added."""

    def __init__(self, name: str, config: ConformerConfig) -> None:
        self.config, hidden = config, config.hidden_size
        self.q, self.k, self.v, self.out = (
            ClippedDense(f"{name}.{part}", hidden, hidden, config.clipped)
            for part in ("q_proj", "k_proj", "v_proj", "post")
        )
        self.distances = Dense(f"{name}.relative_k_proj", hidden, hidden)
        dim = hidden // config.heads
        self.q_scales = param(WeightSpec.tensor(f"{name}.per_dim_scale", dim, mean=-1, std=0.3))

    def __call__(self, x: Hidden) -> Hidden:
        config, window = self.config, self.config.window
        q, k, v = (f(x).reshape(*x.shape[:2], config.heads, -1) for f in (self.q, self.k, self.v))
        q *= jax.nn.softplus(self.q_scales[...].astype(q.dtype)) * q.shape[-1] ** -0.5 / math.log(2)
        distances = np.arange(window)[::-1]
        angles = distances[:, None] * np.logspace(0, -4, config.hidden_size // 2)
        sinusoids = jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]), jnp.float32)
        keys = _recent(k * math.log2(1 + math.e), window)
        keys += self.distances(sinusoids).reshape(window, config.heads, -1)

        scores = einsum("cthd,ctwhd->cthw", q, keys)
        scores = config.logit_cap * jnp.tanh(scores / config.logit_cap)
        exists = jnp.arange(x.shape[1])[:, None, None] >= distances
        weights = jax.nn.softmax(jnp.where(exists, scores, -jnp.inf))
        return self.out(lax.collapse(einsum("cthw,ctwhd->cthd", weights, _recent(v, window)), 2))


class Convolution(nnx.Module):
    """A gate, then a causal convolution of each channel alone."""

    def __init__(self, name: str, config: ConformerConfig) -> None:
        hidden, taps, eps = config.hidden_size, config.conv_taps, config.norm_eps
        self.before = RMSNorm(f"{name}.pre_layer_norm", hidden, eps)
        self.start = ClippedDense(f"{name}.linear_start", 2 * hidden, hidden, config.clipped)
        self.taps = param(
            WeightSpec.tensor(f"{name}.depthwise_conv1d.weight", hidden, 1, taps, std=taps**-0.5)
        )
        self.norm = RMSNorm(f"{name}.conv_norm", hidden, eps)
        self.end = ClippedDense(f"{name}.linear_end", hidden, hidden, config.clipped)

    def __call__(self, x: Hidden) -> Hidden:
        x, taps = jax.nn.glu(self.start(self.before(x))), self.taps[...][:, 0].T
        return self.end(jax.nn.silu(self.norm((_recent(x, len(taps)) * taps).sum(axis=2))))


class ConformerLayer(nnx.Module):
    def __init__(self, config: ConformerConfig, layer: int) -> None:
        name, hidden = f"audio_tower.layers.{layer}", config.hidden_size
        self.first = FeedForward(f"{name}.feed_forward1", config)
        self.attention_in = RMSNorm(f"{name}.norm_pre_attn", hidden, _EPS)
        self.attention = LocalAttention(f"{name}.self_attn", config)
        self.attention_out = RMSNorm(f"{name}.norm_post_attn", hidden, _EPS)
        self.convolution = Convolution(f"{name}.lconv1d", config)
        self.second = FeedForward(f"{name}.feed_forward2", config)
        self.norm = RMSNorm(f"{name}.norm_out", hidden, _EPS)

    def __call__(self, x: Hidden) -> Hidden:
        x += self.first(x)
        x += self.attention_out(self.attention(self.attention_in(x)))
        x += self.convolution(x)
        return self.norm(x + self.second(x))


class Conformer(nnx.Module):
    def __init__(self, config: ConformerConfig) -> None:
        name, hidden, eps = (
            "audio_tower.subsample_conv_projection",
            config.hidden_size,
            config.norm_eps,
        )
        self.first = Subsample(f"{name}.layer0", MEL_BINS, 1, eps)
        self.second = Subsample(f"{name}.layer1", config.channels, MEL_BINS, eps)
        self.start = Dense(f"{name}.input_proj_linear", hidden, MEL_BINS // 4 * config.channels)
        self.layers = nnx.List([ConformerLayer(config, layer) for layer in range(config.layers)])
        self.end = Dense("audio_tower.output_proj", config.output_size, hidden, biased=True)
        self.embedder = Embedder("embed_audio", config, config.output_size)

    def __call__(
        self,
        mels: Float32[Array, "clips tokens 4*bins"],
        lengths: Ints,
        frames: Ints,
        backend: Backend,
    ) -> Float[Array, "clips tokens text"]:
        x = self.first(mels.reshape(len(mels), -1, MEL_BINS, 1), frames)
        x = self.start(lax.collapse(self.second(x, (frames + 1) // 2), 2))
        for layer in self.layers:
            x = call_layer(layer, x)
        return self.embedder(self.end(x))


class SampleEmbedder(nnx.Module):
    def __init__(self, config: SamplesConfig) -> None:
        self.embedder = Embedder("embed_audio", config, config.samples)

    def __call__(
        self,
        samples: Float32[Array, "clips tokens n"],
        lengths: Ints,
        counts: Ints,
        backend: Backend,
    ) -> Float[Array, "clips tokens text"]:
        return self.embedder(samples)
