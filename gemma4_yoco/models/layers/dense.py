"""Linear layers, norms and MLPs, which treat each token alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxtyping import Array, Float

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.layers.lora import LoRA
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime import sharding
from pallas_kernels import Backend
from pallas_kernels.matmul.api import PartialSums, add_bias, defers_gate, matmul, normed_matmul
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.norm.types import Normed, Residual
from pallas_kernels.quantized import Quantized

type Hidden = Float[Array, "tokens hidden"]


def param(spec: WeightSpec | Quantized) -> nnx.Param[Any]:
    """A parameter that holds its description until the checkpoint fills it."""
    return nnx.Param(spec)


def matrix(name: str, outputs: int, inputs: int) -> WeightSpec:
    """A projection's weight. It stays `[outputs, inputs]`, which decode reads fastest."""
    return WeightSpec.tensor(f"{name}.weight", outputs, inputs, std=inputs**-0.5)


def bias(name: str, *shape: int) -> WeightSpec:
    return WeightSpec.tensor(name, *shape, std=0.05)


def norm_scale(name: str, width: int, typical: float = 1.0, offset: float = 0.0) -> WeightSpec:
    spec = WeightSpec.tensor(f"{name}.weight", width, mean=typical - offset, std=typical / 10)
    # In bfloat16, adding the offset would round away most of what was stored.
    return replace(spec, offset=offset, dtype="float32") if offset else spec


def norm_weight(name: str, width: int, offset: float = 0.0) -> nnx.Param[Any]:
    return param(norm_scale(name, width, offset=offset))


class Linear(nnx.Module):
    """One matmul for one or more projections of the same input, their outputs side by side."""

    def __init__(
        self, *weights: WeightSpec, biases: Sequence[WeightSpec] = (), quantizable: bool = True
    ) -> None:
        weight = replace(WeightSpec.join(*weights), quantizable=quantizable)
        self.weight = param(weight)
        self.shares_inputs = weight.shard_spec is not None and weight.shard_spec.axis == 1
        self.bias = param(WeightSpec.join(*biases)) if biases else None
        self.lora: LoRA | None = None

    def __call__(self, x: Float[Array, "tokens inputs"] | Gated, backend: Backend) -> PartialSums:
        return self._finished(matmul(x, self.weight.get_value(), backend=backend), x, backend)

    def after(self, x: Normed, backend: Backend) -> tuple[Hidden, Hidden, PartialSums]:
        """The residual's value, its norm, and the matmul of that norm."""
        hidden, normed, partials = normed_matmul(x, self.weight.get_value(), backend=backend)
        return hidden, normed, self._finished(partials, normed, backend)

    def _finished(
        self, partials: PartialSums, x: Float[Array, "tokens inputs"] | Gated, backend: Backend
    ) -> PartialSums:
        if self.lora is not None:
            partials = self.lora.add_to(partials, x.value() if isinstance(x, Gated) else x, backend)
        if self.shares_inputs:
            partials = sharding.all_reduce(partials)
        return partials if self.bias is None else add_bias(partials, self.bias[...], backend)


class PreNorm(nnx.Module):
    """A block's input norm. The block's first matmul fuses it with the pending residual add."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        self.weight = norm_weight(name, config.hidden_size, config.norm_offset)
        self.eps = config.norm_eps

    def __call__(self, residual: Residual) -> Normed:
        return Normed(residual, self.weight[...], self.eps)


class GatedMLP(nnx.Module):
    def __init__(
        self, name: str, hidden: int, width: int, activation: Callable[[Array], Array]
    ) -> None:
        self.gate_up = Linear(
            *(matrix(f"{name}.{part}_proj", width, hidden).sharded() for part in ("gate", "up"))
        )
        self.down = Linear(matrix(f"{name}.down_proj", hidden, width).sharded(axis=1))
        self.activation = activation

    def __call__(self, x: Normed, backend: Backend) -> Residual:
        weight = self.gate_up.weight.get_value()
        inner: Array | Gated
        # Adapters add theirs before the activation, so the matmul cannot fuse it.
        if self.gate_up.lora is not None or defers_gate(x.shape[0], weight, backend):
            hidden, _, partials = self.gate_up.after(x, backend)
            inner = Gated.of_halves(partials, self.activation, hidden.dtype)
        else:
            hidden, _, (inner,) = normed_matmul(x, weight, self.activation, backend=backend)
        return Residual(hidden, self.down(inner, backend))
