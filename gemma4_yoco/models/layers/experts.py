"""A mixture of experts: each token passes through a few of many gated MLPs."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.layers.attention import LayerContext
from gemma4_yoco.models.layers.dense import Hidden, param
from gemma4_yoco.models.layers.lora import LoRA
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime import sharding
from pallas_kernels import Backend
from pallas_kernels.grouped_matmul.api import experts
from pallas_kernels.matmul.xla import matmul
from pallas_kernels.quantized import MXFP4, MXFP4_BLOCK

_E2M1_RMS = 2.9  # over its sixteen values


def stack(
    name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
) -> WeightSpec:
    """A matrix for each expert. `transposed` says that the checkpoint has the inputs first."""
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    spec = WeightSpec.tensor(name, count, *shape, std=inputs**-0.5)
    return replace(spec, transposed=transposed, quantizable=True)


def packed_stack(name: str, count: int, outputs: int, inputs: int) -> MXFP4:
    shape = (count, outputs, inputs // MXFP4_BLOCK)
    exponent = 127 + math.log2(inputs**-0.5 / _E2M1_RMS)
    blocks = WeightSpec.tensor(f"{name}_blocks", *shape, MXFP4_BLOCK // 2, mean=127.5, std=73.5)
    scales = WeightSpec.tensor(f"{name}_scales", *shape, mean=exponent, std=0.5)
    return jax.tree.map(lambda spec: replace(spec, dtype="uint8"), MXFP4._make([blocks, scales]))


class Router(nnx.Module):
    """Gives each token's `k` best experts, and its softmax over those alone."""

    def __init__(self, weight: WeightSpec, k: int, bias: WeightSpec | None = None) -> None:
        self.weight, self.k = param(weight), k
        self.bias = None if bias is None else param(bias)
        self.lora: LoRA | None = None

    def __call__(self, x: Hidden) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        if len(x) == 1:  # one small kernel, where cuBLAS would take two
            logits = jnp.sum(x[:, None].astype(jnp.float32) * self.weight[...], axis=-1)
        else:
            logits = matmul(x, self.weight[...], jnp.float32)
        if self.lora is not None:
            (logits,) = self.lora.add_to(logits[None], x, Backend.XLA)
        logits = logits if self.bias is None else logits + self.bias[...]
        best, chosen = jax.lax.top_k(logits, self.k)
        return chosen, jax.nn.softmax(best)


class Experts(nnx.Module):
    """A stack of gated MLPs. With tensor parallelism, each device has some of them whole."""

    def __init__(
        self,
        gate_up: WeightSpec | MXFP4,
        down: WeightSpec | MXFP4,
        glu: Callable[[Array, Array], Array],
        *,
        interleaved: bool = False,
        **biases: WeightSpec,
    ) -> None:
        gate_up, down, biases = jax.tree.map(WeightSpec.sharded, (gate_up, down, biases))
        self.gate_up, self.down = param(gate_up), param(down)
        self.biases = nnx.Dict({name: param(bias) for name, bias in biases.items()})
        self.glu, self.interleaved = glu, interleaved

    def __call__(
        self,
        x: Hidden,
        chosen: Int[Array, "tokens k"],
        weights: Float[Array, "tokens k"],
        context: LayerContext,
    ) -> Hidden:
        """Takes the rows of `context.occupied`, and returns a row for every token of the batch."""
        # Padding rows choose no expert, so that decode reads no weights for them.
        real = jnp.arange(len(x)) < context.batch.query_starts[-1]
        own = sharding.own_ids(chosen, self.down.get_value().shape[0])
        out = experts(
            x,
            jnp.where(real[:, None], own, -1),
            weights,
            self.gate_up.get_value(),
            self.down.get_value(),
            self.glu,
            interleaved=self.interleaved,
            backend=context.backend,
            **{name: bias[...] for name, bias in self.biases.items()},
        )
        return jnp.pad(
            sharding.all_reduce(out[None])[0], ((0, context.batch.num_tokens - len(x)), (0, 0))
        )
