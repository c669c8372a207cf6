"""The maths, in float32: every expert on every token."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.matmul.xla import matmul
from pallas_kernels.quantized import Quantized, slice_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    gate_up: Float[Array, "experts 2*size hidden"] | Quantized
    down: Float[Array, "experts hidden size"] | Quantized
    gate_up_bias: Float[Array, "experts 2*size"] | None
    down_bias: Float[Array, "experts hidden"] | None
    glu: Callable[[Array, Array], Array] = field(metadata={"static": True})
    interleaved: bool = field(metadata={"static": True})

    @property
    def count(self) -> int:
        return self.down.shape[0]

    def run(
        self, expert: Int[Array, ""], x: Float[Array, "rows hidden"]
    ) -> Float[Array, "rows hidden"]:
        """One expert's float32 output. Its inner activations are rounded to the dtype of `x`."""
        own = jax.tree.map(lambda leaf: leaf[0], slice_rows(self, expert, 1))

        def linear(x: Array, weight: Array | Quantized, bias: Array | None) -> Array:
            out = matmul(x, weight, jnp.float32)
            return out if bias is None else out + bias

        both = linear(x, own.gate_up, own.gate_up_bias)
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else jnp.split(both, 2, axis=1)
        return linear(self.glu(gate, up).astype(x.dtype), own.down, own.down_bias)


def mix(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
) -> Float[Array, "tokens hidden"]:
    def add_expert(expert: Array, out: Array) -> Array:
        weighted = weights[..., None] * experts.run(expert, x.astype(jnp.float32))[:, None]
        return out + jnp.sum(weighted, axis=1, where=(chosen == expert)[..., None])

    return lax.fori_loop(0, experts.count, add_expert, jnp.zeros_like(x, jnp.float32))
