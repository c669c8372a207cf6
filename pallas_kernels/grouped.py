"""Weights with a scale for each group of inputs: every int4, int8, NVFP4 and block-FP8 format.

    weight = ((level - zero) * scale + offset) * row_scale

`Levels` holds that plainly, a byte for each weight. `Grouped` is the packed form on the device,
which is laid out for the tensor cores:

- A 16-bit word holds inputs that lie 8 apart: `j`, `j + 8`, `j + 16` and `j + 24` of a run of 32,
  or `j` and `j + 8` of a run of 16. A lane that loads words as a `wgmma` or `mma` operand then
  holds the weights that it must multiply, and one mask picks out two of them.
- The numbers of a group have the rows last, so that a tile's are contiguous.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8, UInt8, UInt16

type Element = Literal["int4", "int8", "e2m1", "e4m3"]

BITS: dict[Element, int] = {"int4": 4, "e2m1": 4, "int8": 8, "e4m3": 8}
RUN = 32  # inputs. A row has whole runs, and is cut only between them
BY_GROUP = ("scales", "zeros", "offsets")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Levels:
    """A level is an integer's value, or a float's bits."""

    levels: Int8[Array, "*rows inputs"]
    scales: Float[Array, "*rows groups"]
    zeros: Int8[Array, "*rows groups"] | None = None
    offsets: Float[Array, "*rows groups"] | None = None
    row_scales: Float32[Array, "*rows"] | None = None
    element: Element = field(default="int4", metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "*rows inputs"]:
        values = _values(self.levels, self.element).reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            values -= self.zeros[..., None].astype(jnp.float32)
        values *= self.scales[..., None].astype(jnp.float32)
        if self.offsets is not None:
            values += self.offsets[..., None].astype(jnp.float32)
        if self.row_scales is not None:
            values *= self.row_scales[..., None, None]
        return values.reshape(self.levels.shape).astype(dtype)

    def pack(self) -> "Grouped":
        bits = BITS[self.element]
        codes = (self.levels + 8 if self.element == "int4" else self.levels).view(jnp.uint8)
        runs = codes.reshape(*codes.shape[:-1], -1, 16 // bits, 8).astype(jnp.uint16)
        words: Any = sum(runs[..., i, :] << (i * bits) for i in range(16 // bits))
        words = words.reshape(*codes.shape[:-1], -1)
        return Grouped(words, *_transposed(self), self.row_scales, self.element)  # type: ignore[call-arg]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grouped:
    """An int4 code is its level plus 8. Groups have 16, 32, 64 or 128 inputs."""

    words: UInt16[Array, "*experts rows words"]
    scales: Float[Array, "*experts groups rows"]
    zeros: Int8[Array, "*experts groups rows"] | None
    offsets: Float[Array, "*experts groups rows"] | None
    row_scales: Float32[Array, "*experts rows"] | None
    element: Element = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * 16 // BITS[self.element])

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-2]

    def leading_axes(self) -> Self:
        """For each array, the axis along which the weight's first axis lies."""
        axes = jax.tree.map(lambda _: 0, self)
        flipped = [name for name in BY_GROUP if getattr(self, name) is not None]
        return axes if len(self.shape) > 2 else replace(axes, **dict.fromkeys(flipped, 1))

    def unpack(self) -> Levels:
        levels = _levels(self.words, self.element)
        return Levels(levels, *_transposed(self), self.row_scales, self.element)  # type: ignore[call-arg]

    def take(self, rows: Array) -> Levels:
        """These rows of a matrix."""

        def columns(array: Array) -> Array:
            # Indexed flat, since XLA may transpose a whole operand to gather from its last axis.
            return array.ravel()[rows[..., None] + array.shape[1] * jnp.arange(len(array))]

        by_group = jax.tree.map(columns, [getattr(self, name) for name in BY_GROUP])
        row_scales = None if self.row_scales is None else self.row_scales[rows]
        return Levels(_levels(self.words[rows], self.element), *by_group, row_scales, self.element)  # type: ignore[call-arg]


def _transposed(weight: Levels | Grouped) -> list[Any]:
    return jax.tree.map(lambda x: x.swapaxes(-1, -2), [getattr(weight, n) for n in BY_GROUP])


def _levels(words: UInt16[Array, "*rows words"], element: Element) -> Int8[Array, "*rows inputs"]:
    bits, rows = BITS[element], words.shape[:-1]
    shifts = jnp.arange(0, 16, bits, dtype=jnp.uint16)[:, None]
    codes: UInt8[Array, "..."] = (words.reshape(*rows, -1, 1, 8) >> shifts).astype(jnp.uint8)
    levels = (codes & (2**bits - 1)).view(jnp.int8).reshape(*rows, -1)
    return levels - 8 if element == "int4" else levels


def _values(levels: Int8[Array, "*shape"], element: Element) -> Float32[Array, "*shape"]:
    if element == "e4m3":
        return levels.view(jnp.float8_e4m3fn).astype(jnp.float32)
    if element == "e2m1":  # a float16's sign, and the three bits around its binary point
        wide = levels.astype(jnp.uint16)
        half = lax.bitcast_convert_type((wide & 8) << 12 | (wide & 7) << 9, jnp.float16)
        return half.astype(jnp.float32) * 2.0**14
    return levels.astype(jnp.float32)
