"""Gated DeltaNet: linear attention, whose recurrent state has one size at any length."""

from dataclasses import replace
from itertools import pairwise

import jax
import jax.numpy as jnp

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import DeltaConfig, ModelConfig
from gemma4_yoco.models.layers.attention import LayerContext
from gemma4_yoco.models.layers.dense import Linear, matrix, norm_weight, param
from gemma4_yoco.models.weight_spec import WeightSpec
from kv_layout import Pool, StateGroup
from pallas_kernels.gated_delta.api import gated_delta
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.norm.xla import rms_norm, sum_partials


class GatedDeltaNet(nnx.Module):
    def __init__(self, model: ModelConfig, layer: int) -> None:
        name, config = f"layers.{layer}.linear_attn", model.layers[layer].attention
        assert isinstance(config, DeltaConfig)
        hidden, heads, values = model.hidden_size, config.heads, config.heads * config.value_dim

        def by_head(tensor: str, mean: float) -> nnx.Param:
            spec = WeightSpec.tensor(f"{name}.{tensor}", heads, mean=mean, std=1.0)
            return param(replace(spec, dtype="float32").sharded())

        def by_channel(spec: WeightSpec) -> WeightSpec:
            """Each device has its own queries, then keys, then values."""
            keys = config.key_heads * config.key_dim
            ends = pairwise((0, keys, 2 * keys, config.channels))
            return WeightSpec.join(*(spec.slice(*end).sharded(config.key_heads) for end in ends))

        self.qkv_gate = Linear(
            by_channel(matrix(f"{name}.in_proj_qkv", config.channels, hidden)),
            matrix(f"{name}.in_proj_z", values, hidden).sharded(heads),
        )
        conv = WeightSpec.tensor(
            f"{name}.conv1d.weight", config.channels, 1, config.conv_taps, std=0.5
        )
        self.conv = param(by_channel(conv))
        rates = (matrix(f"{name}.in_proj_{p}", heads, hidden).sharded() for p in "ba")
        self.rates = Linear(*rates, quantizable=False)  # few, and their error would compound
        self.log_rate, self.step_bias = by_head("A_log", -3.0), by_head("dt_bias", 0.0)
        self.norm, self.eps = norm_weight(f"{name}.norm", config.value_dim), model.norm_eps
        self.out = Linear(matrix(f"{name}.out_proj", hidden, values).sharded(heads, axis=1))

    def __call__(
        self, normed: Normed, pool: Pool[StateGroup], context: LayerContext
    ) -> tuple[Residual, Pool[StateGroup]]:
        hidden, x, features = self.qkv_gate.after(normed, context.backend)
        qkv, gate = jnp.split(sum_partials(features), [pool.group.channels], axis=1)
        strength, step = jnp.split(sum_partials(self.rates(x, context.backend)), 2, axis=1)
        out, pool = gated_delta(
            qkv.astype(x.dtype),
            self.conv[...],
            -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step + self.step_bias[...]),
            jax.nn.sigmoid(strength),
            pool,
            context.slot,
            context.batch,
            backend=context.backend,
        )
        out = rms_norm(out, self.norm[...], self.eps).reshape(gate.shape) * jax.nn.silu(gate)
        return Residual(hidden, self.out(out.astype(x.dtype), context.backend)), pool
