"""Arrays held in fewer bits. They stay packed on the device, and kernels convert as they load."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from pallas_kernels.grouped import Grouped

E4M3 = jnp.float8_e4m3fn
MXFP4_BLOCK = 32  # codes that share an exponent
_FP8_MAX = 448.0
_MIN_SCALE = 2.0**-100  # of a row of zeros


class FP8(NamedTuple):
    """`values * scales[..., None]`, in float8_e4m3fn and float32."""

    values: Float[Array, "*rows inputs"]
    scales: Float[Array, "*rows"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class MXFP4(NamedTuple):
    """Blocks of 32 E2M1 numbers, two to a byte, low half first, times `2**(scale - 127)`."""

    blocks: UInt8[Array, "*rows blocks 16"]
    scales: UInt8[Array, "*rows blocks"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.blocks.shape[:-2], self.blocks.shape[-2] * MXFP4_BLOCK)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class W8A8:
    """An FP8 weight whose matmul rounds each row of its input to FP8 too."""

    weight: FP8
    in_float32: bool = field(metadata={"static": True})  # if not, a float32 input stays as it is

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape


Quantized = FP8 | W8A8 | MXFP4 | Grouped


def weights_only(weight: Any) -> Any:
    """The weight for a kernel that leaves its input unrounded."""
    return weight.weight if isinstance(weight, W8A8) else weight


def quantize(weight: Float[Array, "*rows inputs"]) -> FP8:
    """Scales each row so that its largest magnitude is FP8's, and rounds to nearest."""
    weight = jnp.asarray(weight, jnp.float32)
    scales = scale_for(jnp.abs(weight).max(axis=-1))
    return FP8((weight / scales[..., None]).astype(E4M3), scales)


def scale_for(largest: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    return jnp.maximum(largest * (1 / _FP8_MAX), _MIN_SCALE)


def dequantize(weight: Quantized, dtype: DTypeLike) -> Float[Array, "*rows inputs"]:
    if isinstance(weight, Grouped):
        return weight.unpack().dequantize(dtype)
    if isinstance(weight, W8A8):
        return dequantize(weight.weight, dtype)
    if isinstance(weight, FP8):
        return (weight.values.astype(jnp.float32) * weight.scales[..., None]).astype(dtype)
    scales = from_e8m0(weight.scales)[..., None, None]
    values = jnp.stack(from_e2m1(weight.blocks), axis=-1) * scales
    return values.reshape(weight.shape).astype(dtype)


def leading_axes(weights: Any) -> Any:
    """For each array in a tree of weights, the axis along which its weight's first axis lies."""
    return jax.tree.map(
        lambda node: node.leading_axes() if isinstance(node, Grouped) else 0,
        weights,
        is_leaf=lambda node: isinstance(node, Grouped),
    )


def slice_rows[Weights](weights: Weights, start: Array, size: int) -> Weights:
    """A dynamic slice of each array, for use in a loop.

    XLA would widen a whole FP8 array to slice it, so bytes are sliced. The barrier keeps it from
    making those bytes as a copy, before the loop.
    """

    def one(array: Array, axis: int) -> Array:
        if array.dtype != E4M3:
            return lax.dynamic_slice_in_dim(array, start, size, axis)
        array, first = lax.optimization_barrier((array, start))
        return lax.dynamic_slice_in_dim(array.view(jnp.uint8), first, size, axis).view(E4M3)

    return jax.tree.map(one, weights, leading_axes(weights))


def from_e2m1(pairs: UInt8[Array, "*shape"]) -> list[Float[Array, "*shape"]]:
    """The low and the high half of each byte, in float32 and times 2**-14.

    A code is a float16's sign, the last two bits of its exponent, and the first of its mantissa.
    """
    wide = pairs.astype(jnp.int32)
    halves = ((wide << 28 >> 19) & ~0x71FF, (wide << 24 >> 19) & ~0x71FF)
    return [
        lax.bitcast_convert_type(half.astype(jnp.int16), jnp.float16).astype(jnp.float32)
        for half in halves
    ]


def from_e8m0(exponents: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The scales for `from_e2m1`, so times 2**14. The smallest, 2**-127, becomes 0."""
    return lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32) * 2.0**14
