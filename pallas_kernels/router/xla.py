from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.matmul.xla import matmul

type Choices = tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]  # experts, and their weights
type Logits = Float[Array, "tokens experts"]
type Adapter = Callable[[Logits, Float[Array, "tokens hidden"]], Logits]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Routing:
    """The `k` best of `x @ weight.T * scale + bias`, and a softmax over those, times `gains`."""

    weight: Float[Array, "experts hidden"]
    bias: Float[Array, " experts"] | None
    gains: Float[Array, " experts"] | None
    k: int = field(metadata={"static": True})
    scale: float = field(metadata={"static": True})


def choose(x: Float[Array, "tokens hidden"], routing: Routing, adapter: Adapter | None) -> Choices:
    if len(x) == 1:  # one small kernel, where cuBLAS would take two
        logits = jnp.sum(x[:, None].astype(jnp.float32) * routing.weight, axis=-1)
    else:
        logits = matmul(x, routing.weight, jnp.float32)
    logits = (adapter(logits, x) if adapter else logits) * routing.scale
    logits = logits if routing.bias is None else logits + routing.bias
    best, chosen = jax.lax.top_k(logits, routing.k)
    weights = jax.nn.softmax(best)
    return chosen, weights if routing.gains is None else weights * routing.gains[chosen]
