from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend, implementation
from pallas_kernels.grouped_matmul.reference import Experts
from pallas_kernels.norm.xla import sum_partials
from pallas_kernels.quantized import Quantized


def experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    gate_up: Float[Array, "experts 2*size hidden"] | Quantized,
    down: Float[Array, "experts hidden size"] | Quantized,
    glu: Callable[[Array, Array], Array],
    *,
    gate_up_bias: Float[Array, "experts 2*size"] | None = None,
    down_bias: Float[Array, "experts hidden"] | None = None,
    interleaved: bool = False,
    backend: Backend,
) -> Float[Array, "tokens hidden"]:
    """For each token, the weighted sum of `down(glu(gate(x), up(x)))` over its chosen experts.

    `gate_up` is the gate on top of `up`, or their rows in turn if `interleaved`. `glu` works
    element by element, in float32.

    A choice outside the experts adds nothing and reads nothing. Give padding tokens -1, or a decode
    step reads their experts too.

    The Mosaic backend has kernels where `hidden` and `size` are multiples of 64.
    """
    stack = Experts(gate_up, down, gate_up_bias, down_bias, glu, interleaved)  # type: ignore[call-arg]
    return sum_partials(partial_sums(x, chosen, weights, stack, backend)).astype(x.dtype)


def partial_sums(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    stack: Experts,
    backend: Backend,
) -> Float[Array, "splits tokens hidden"]:
    """As `experts`, but a lone token's choices may be left for the next kernel to add up."""
    (count, hidden, size), tokens = stack.down.shape, len(x)
    for name, array, shape in (
        ("x", x, (tokens, hidden)),
        ("chosen", chosen, (tokens, chosen.shape[-1])),
        ("weights", weights, chosen.shape),
        ("gate_up", stack.gate_up, (count, 2 * size, hidden)),
        ("gate_up_bias", stack.gate_up_bias, (count, 2 * size)),
        ("down_bias", stack.down_bias, (count, hidden)),
    ):
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} must be {shape}, not {array.shape}")
    module = implementation("grouped_matmul", backend)
    if Backend(backend).is_mosaic and not module.suits(stack):
        module = implementation("grouped_matmul", Backend.XLA)
    x, stack = jax.tree.map(jnp.asarray, (x, stack))
    out = module.mix(x, chosen, weights.astype(jnp.float32), stack)
    return out if out.ndim == 3 else out.astype(x.dtype)[None]  # most have added them up
