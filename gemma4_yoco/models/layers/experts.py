"""A mixture of experts: each token passes through a few of many gated MLPs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.layers.attention import LayerContext
from gemma4_yoco.models.layers.dense import Hidden, param
from gemma4_yoco.models.layers.lora import LoRA
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime import sharding
from pallas_kernels import Backend
from pallas_kernels.grouped_matmul import reference
from pallas_kernels.grouped_matmul.api import partial_sums
from pallas_kernels.matmul.api import PartialSums
from pallas_kernels.norm.types import Normed
from pallas_kernels.quantized import MXFP4, MXFP4_BLOCK
from pallas_kernels.router.api import route
from pallas_kernels.router.xla import Choices, Routing

_E2M1_RMS = 2.9  # over its sixteen values
_BIASES = "gate_up_bias", "down_bias"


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

    def __init__(
        self, weight: WeightSpec, k: int, bias: WeightSpec | None = None, scale: float = 1.0
    ) -> None:
        self.weight, self.k, self.scale = param(weight), k, scale
        self.bias = None if bias is None else param(bias)
        self.lora: LoRA | None = None

    def __call__(
        self, x: Normed, context: LayerContext, gains: Float[Array, " experts"] | None = None
    ) -> tuple[Hidden, Hidden, Choices]:
        """The residual's value, its norm, and the choices of the `context.occupied` rows."""

        def adapter(logits: Array, x: Hidden) -> Array:
            assert self.lora is not None
            return self.lora.add_to(logits[None], x, Backend.XLA)[0]

        bias = None if self.bias is None else self.bias[...]
        routing = Routing(self.weight[...], bias, gains, self.k, self.scale)  # type: ignore[call-arg]
        own = None if self.lora is None else adapter
        hidden, normed, choices = route(x, routing, own, backend=context.backend)
        return hidden, normed, jax.tree.map(context.occupied, choices)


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

    def __call__(self, x: Hidden, choices: Choices, context: LayerContext) -> PartialSums:
        """Runs the `context.occupied` rows, and returns a row for every token of the batch."""
        (chosen, weights), x, down = choices, context.occupied(x), self.down.get_value()
        chosen = sharding.own_ids(chosen, down.shape[0])
        if len(x) > 1:  # padding rows choose no expert, so that decode reads no weights for them
            real = jnp.arange(len(x)) < context.batch.query_starts[-1]
            chosen = jnp.where(real[:, None], chosen, -1)
        biases = {name: self.biases[name][...] if name in self.biases else None for name in _BIASES}
        fields: Any = biases | {"glu": self.glu, "interleaved": self.interleaved}
        stack = reference.Experts(self.gate_up.get_value(), down, **fields)  # type: ignore[call-arg]
        out = sharding.all_reduce(partial_sums(x, chosen, weights, stack, context.backend))
        return jnp.pad(out, ((0, 0), (0, context.batch.num_tokens - len(x)), (0, 0)))
