"""What the towers share. Matmuls run in the model's dtype, and all between them in float32."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from gemma4_yoco.compat import nnx
from gemma4_yoco.models.layers.dense import bias, matrix, norm_weight, param
from gemma4_yoco.models.weight_spec import WeightSpec
from pallas_kernels.matmul.xla import matmul
from pallas_kernels.norm.xla import rms_norm

_TYPICAL_BOUNDS = {"input_min": -8, "input_max": 8, "output_min": -8, "output_max": 8}


def project(x: Float[Array, "*rows inputs"], weight: Array) -> Float[Array, "*rows outputs"]:
    rows = matmul(x.reshape(-1, x.shape[-1]).astype(weight.dtype), weight)
    return rows.reshape(*x.shape[:-1], -1)


def einsum(spec: str, a: Array, b: Array) -> Float32[Array, "..."]:
    precision = "highest" if a.dtype == jnp.float32 else None  # a GPU would round to TF32
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


class Dense(nnx.Module):
    def __init__(self, name: str, outputs: int, inputs: int, *, biased: bool = False) -> None:
        self.weight = param(matrix(name, outputs, inputs))
        self.bias = param(bias(f"{name}.bias", outputs)) if biased else None

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float32[Array, "*rows outputs"]:
        y = project(x, self.weight[...]).astype(jnp.float32)
        return y if self.bias is None else y + self.bias[...]


class ClippedDense(nnx.Module):
    """A matmul whose input and output may be clipped, to bounds that were learned."""

    def __init__(self, name: str, outputs: int, inputs: int, clipped: bool) -> None:
        self.dense = Dense(f"{name}.linear", outputs, inputs)
        bounds = (
            WeightSpec.tensor(f"{name}.{bound}", 1, mean=typical, std=0.5)
            for bound, typical in _TYPICAL_BOUNDS.items()
        )
        self.bounds = param(WeightSpec.join(*bounds)) if clipped else None

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float32[Array, "*rows outputs"]:
        if self.bounds is None:
            return self.dense(x)
        bounds = self.bounds[...]
        return jnp.clip(self.dense(jnp.clip(x, bounds[0], bounds[1])), bounds[2], bounds[3])


class RMSNorm(nnx.Module):
    def __init__(self, name: str, width: int, eps: float) -> None:
        self.weight, self.eps = norm_weight(name, width), eps

    def __call__(self, x: Float[Array, "*rows width"]) -> Float32[Array, "*rows width"]:
        return rms_norm(x, self.weight[...], self.eps)


class LayerNorm(nnx.Module):
    def __init__(self, name: str, width: int, eps: float = 1e-5, *, biased: bool = True) -> None:
        self.weight, self.eps = norm_weight(name, width), eps
        self.bias = param(bias(f"{name}.bias", width)) if biased else None

    def __call__(self, x: Float32[Array, "*rows width"]) -> Float32[Array, "*rows width"]:
        x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * self.weight[...]
        return x if self.bias is None else x + self.bias[...]


class Embedder(nnx.Module):
    """A tower's last step, into the space of the text model's embeddings."""

    def __init__(self, name: str, config: Any, inputs: int) -> None:
        self.weight = param(matrix(f"{name}.embedding_projection", config.text_size, inputs))
        self.eps = config.norm_eps

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows text"]:
        return project(rms_norm(x, None, self.eps), self.weight[...])
