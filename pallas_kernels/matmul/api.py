"""With few rows a matmul is bound by reading its weights, and the Mosaic backend has kernels
for it. With many it is bound by arithmetic, and goes to XLA (cuBLAS) unless it is gated. FP8
weights take a kernel at any number of rows, since cuBLAS would need them converted first.
Grouped weights do until converting them once for all rows is cheaper. W8A8 rounds its input only
where the FP8 tensor cores are of use.
"""

from functools import partial
from types import ModuleType

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend, implementation
from pallas_kernels.grouped import Grouped
from pallas_kernels.matmul import xla
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.matmul.types import Activation, Weight
from pallas_kernels.norm.api import add_norm
from pallas_kernels.norm.types import Normed
from pallas_kernels.norm.xla import sum_partials
from pallas_kernels.quantized import FP8, Quantized, dequantize, weights_only

type Rows = Float[Array, "rows inputs"]
# A split-K matmul's result. The kernel that reads it adds up the splits at no extra cost.
type PartialSums = Float[Array, "splits rows outputs"]

_CONVERT_ONCE_ROWS = 1024
_FLOAT32_ROWS = 32  # the most for which the kernels return float32


def padded_rows(rows: int, backend: Backend) -> int:
    """How many rows to pad to: Mosaic's matmuls take one row, or whole tiles of them."""
    return mosaic.padded_rows(rows) if (mosaic := _mosaic(backend)) else rows


def matmul(x: Rows | Gated, weight: Weight, *, backend: Backend) -> PartialSums:
    if isinstance(x, Gated):
        if (mosaic := _mosaic(backend)) and mosaic.fuses(x, weight, gated=False):
            return mosaic.row_matmul(x, weight, None)[0]
        x = kernels.gate(x) if (kernels := _epilogues(x.shape, backend)) else x.value()
    return _matmul(x, weight, None, backend)


def float32_matmul(x: Rows, weight: Weight, *, backend: Backend) -> Float[Array, "rows outputs"]:
    """A matmul whose sums are never rounded, for logits."""
    rows = len(x)
    if not isinstance(weight, Quantized):
        if rows == 1 and x.dtype != jnp.float32:
            # For one row and a float32 result, XLA would make a float32 copy of the matrix.
            x = jnp.pad(x, ((0, 7), (0, 0)))
        return xla.matmul(x, weight, jnp.float32)[:rows]
    size = padded_rows(min(rows, _FLOAT32_ROWS), backend)
    if not ((mosaic := _mosaic(backend)) and mosaic.suits(size, weight, gated=False)):
        return xla.matmul(x, weight, jnp.float32)
    slices = jnp.split(jnp.pad(x, ((0, -rows % size), (0, 0))), -(-rows // size))
    return jnp.concatenate([sum_partials(mosaic.matmul(own, weight, None)) for own in slices])[
        :rows
    ]


def gated_matmul(
    x: Rows,
    weight: Weight,
    activation: Activation,
    factors: tuple[Float[Array, "rows _columns"], Int[Array, ""]] | None = None,
    *,
    backend: Backend,
) -> Float[Array, "rows outputs"]:
    """`activation(x @ gate.T) * (x @ up.T)`, where `weight` is `gate` on top of `up`.

    With `factors = (values, i)`, `weight` is `gate` alone, and the second factor is the `i`th
    block of columns of `values`.
    """
    if factors is None:
        return _matmul(x, weight, activation, backend)[0]
    (values, i), outputs = factors, weight.shape[0]
    up = lax.dynamic_slice_in_dim(values, i * outputs, outputs, axis=1)
    return (activation(sum_partials(matmul(x, weight, backend=backend))) * up).astype(x.dtype)


def normed_matmul(
    x: Normed, weight: Weight, activation: Activation | None = None, *, backend: Backend
) -> tuple[Rows, Rows, PartialSums]:
    """The residual's value, its norm, and that norm's matmul: gated, if given an activation.

    For one row, the Mosaic backend does it all in one kernel.
    """
    if (mosaic := _mosaic(backend)) and mosaic.fuses(x, weight, gated=bool(activation)):
        partials, (hidden, normed) = mosaic.row_matmul(x, weight, activation)
        return hidden, hidden if normed is None else normed, partials
    hidden, normed = add_norm(x.residual, x.weight, x.eps, backend=backend)
    normed = hidden if normed is None else normed
    return hidden, normed, _matmul(normed, weight, activation, backend)


def defers_gate(rows: int, weight: Weight, backend: Backend) -> bool:
    """Whether a gate on top of an up is faster as a plain matmul, and a `Gated` for the next."""
    return bool((mosaic := _mosaic(backend)) and mosaic.defers_gate(rows, weight))


def add_bias(
    partials: PartialSums, bias: Float[Array, " outputs"], backend: Backend
) -> PartialSums:
    if kernels := _epilogues(partials.shape[1:], backend):
        return kernels.add_bias(partials, bias)[None]
    return (sum_partials(partials) + bias).astype(partials.dtype)[None]


def _epilogues(shape: tuple[int, ...], backend: Backend) -> ModuleType | None:
    return (
        mosaic.epilogues
        if (mosaic := _mosaic(backend)) and mosaic.epilogues.suits(*shape)
        else None
    )


def _mosaic(backend: Backend) -> ModuleType | None:
    return implementation("matmul", backend) if Backend(backend).is_mosaic else None


def _matmul(
    x: Rows, weight: Weight, activation: Activation | None, backend: Backend
) -> PartialSums:
    if mosaic := _mosaic(backend):
        suits = partial(mosaic.suits, len(x), gated=bool(activation))
        if len(x) < xla.W8A8_ROWS:
            weight = weights_only(weight)
        many = isinstance(weight, Grouped) and len(x) >= _CONVERT_ONCE_ROWS
        if many or (isinstance(weight, Grouped | FP8) and not suits(weight)):
            # Tied to `x`, or XLA could convert every layer's weights at the start of a step.
            x, packed = lax.optimization_barrier((x, weight))
            weight = dequantize(packed, x.dtype)
        if suits(weight):
            return mosaic.matmul(x, weight, activation)
    if activation is None:
        return xla.matmul(x, weight)[None]
    return Gated.of_halves(_matmul(x, weight, None, backend), activation, x.dtype).value()[None]
