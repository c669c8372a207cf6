"""The matmuls in plain JAX, which is also their reference."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.quantized import FP8, W8A8, Quantized, dequantize, quantize, slice_rows

_BLOCK_ELEMENTS = 2**20  # of a quantised weight that are converted at a time
W8A8_ROWS = 64  # from which a matmul gains by the FP8 tensor cores


def matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"] | Quantized,
    dtype: DTypeLike | None = None,
) -> Float[Array, "rows outputs"]:
    if isinstance(weight, W8A8):
        return _w8a8(x, weight, dtype or x.dtype)
    if isinstance(weight, Quantized):
        return _matmul_in_blocks(x, weight, dtype or x.dtype)
    # A GPU would otherwise round float32 operands to TF32.
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("ri,oi->ro", x, weight, precision=precision, preferred_element_type=dtype)


def _w8a8(
    x: Float[Array, "rows inputs"], w8a8: W8A8, dtype: DTypeLike
) -> Float[Array, "rows outputs"]:
    weight = w8a8.weight
    if x.dtype == jnp.float32 and not w8a8.in_float32:
        return _matmul_in_blocks(x, weight, dtype)
    return rounded_matmul(quantize(x), weight, x.dtype, dtype)


def rounded_matmul(
    x: FP8, weight: FP8, wide: DTypeLike, dtype: DTypeLike
) -> Float[Array, "rows outputs"]:
    """Of rows that are FP8 too. Without FP8 tensor cores, both sides are made `wide`."""
    values, scales = x

    def widened() -> Array:
        return _matmul_in_blocks(values.astype(wide), weight, jnp.float32)

    def in_fp8() -> Array:  # cuBLAS runs it on the FP8 tensor cores, where the card has them
        sums = jnp.einsum("ri,oi->ro", values, weight.values, preferred_element_type=dtype)
        return sums * weight.scales

    many = len(values) >= W8A8_ROWS
    out = lax.platform_dependent(cuda=in_fp8, default=widened) if many else widened()
    return (out * scales[:, None]).astype(dtype)


def _matmul_in_blocks(
    x: Float[Array, "rows inputs"], weight: Quantized, dtype: DTypeLike
) -> Float[Array, "rows outputs"]:
    """XLA would convert a whole operand before a matmul, so it gets a few outputs at a time."""
    outputs, inputs = weight.shape
    size = min(max(_BLOCK_ELEMENTS // inputs, 1), outputs)

    def write_block(i: Array, out: Array) -> Array:
        # The last block is moved back until it fits, both here and in `out`.
        block = slice_rows(weight, i * size, size)
        if isinstance(block, FP8):  # scaled afterwards, so that the weights are not rounded again
            part = matmul(x, block.values.astype(x.dtype), jnp.float32) * block.scales
        else:
            part = matmul(x, dequantize(block, x.dtype), jnp.float32)
        return lax.dynamic_update_slice_in_dim(out, part.astype(dtype), i * size, axis=1)

    return lax.fori_loop(0, -(-outputs // size), write_block, jnp.zeros((len(x), outputs), dtype))
