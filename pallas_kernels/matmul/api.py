"""With few rows a product is bound by reading its weights, and the Mosaic backend has a kernel
for it. With many it is bound by arithmetic, and goes to XLA (cuBLAS) on every backend. FP8
weights take the kernel at any number of rows, since cuBLAS would need them converted first.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import mosaic, xla
from pallas_kernels.norm.reference import total
from pallas_kernels.quantized import FP8

# A product as partial sums, which the kernel that reads it adds up at no extra cost.
type Terms = Float[Array, "terms rows outputs"]


def matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"] | FP8,
    *,
    backend: Backend,
) -> Terms:
    if backend is Backend.MOSAIC and mosaic.suits(len(x), weight):
        return mosaic.matmul(x, weight)
    return xla.matmul(x, weight)[None]


def gated_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "_outputs inputs"] | FP8,
    activation: Callable[[Array], Array],
    factors: tuple[Float[Array, "rows _columns"], Int[Array, ""]] | None = None,
    *,
    backend: Backend,
) -> Float[Array, "rows outputs"]:
    """`activation(x @ gate.T) * (x @ up.T)`, where `weight` is `gate` on top of `up`.

    With `factors = (values, i)`, `weight` is `gate` alone, and the second factor is the `i`th
    block of columns of `values`.
    """
    if factors is None and backend is Backend.MOSAIC and mosaic.suits(len(x), weight, matrices=2):
        return mosaic.gated_matmul(x, weight, activation)
    # A gate alone has too few outputs to fill the GPU, unless it is split into terms.
    gate = total(matmul(x, weight, backend=backend))
    if factors is None:
        gate, up = jnp.split(gate, 2, axis=1)
    else:
        outputs = weight.shape[0]
        up = lax.dynamic_slice_in_dim(factors[0], factors[1] * outputs, outputs, axis=1)
    return (activation(gate) * up).astype(x.dtype)
