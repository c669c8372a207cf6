"""`Grouped` weights to bfloat16 in registers, for any generation's tensor cores.

A lane's register of two words holds two weights in each of its fields, one in either half. A mask
moves a field into a pair of bfloat16, and a fused multiply-add makes that its levels. A second one
scales them, or two do if bfloat16 cannot hold the scale. Pallas has no operations on the halves of
a register, so this is inline code. It needs sm_80, and neither `wgmma` nor FP8 instructions.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, UInt16

from pallas_kernels.grouped import BITS, Element
from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import WGMMA, across
from pallas_kernels.mosaic.internals import twice

_TILE = 8  # columns of a register's tile. Four lanes have two each
_ONE, _MINUS_ZERO, _128, _MINUS_128 = map(twice, (0x3F80, 0x8000, 0x4300, 0xC300))
_MINUS_136, _TWO_TO_126 = map(twice, (0xC308, 0x7E80))


class Numbers(NamedTuple):
    """What one group's levels go through: `(level + shift) * (high + low) + offset`.

    Each is bfloat16 with a value for every row, or None to leave that step out.
    """

    shift: Any = None
    high: Any = None
    low: Any = None
    offset: Any = None

    @classmethod
    def of(
        cls, element: Element, scales: Array | None, zeros: Array | None, offsets: Array | None
    ) -> Self:
        """From a column of each of a `Grouped` weight's arrays, in `WGMMA.reduce(1)`'s layout."""
        shift = high = low = None
        if zeros is not None:  # int4's own shift of 136 is made at once
            shift = -(zeros.astype(jnp.int32) + 136 * (element == "int4")).astype(jnp.float32)
        if scales is not None:
            high = as_float32(scales).astype(jnp.bfloat16)
            if scales.dtype in (jnp.float16, jnp.float32):
                low = as_float32(scales) - high.astype(jnp.float32)
        columns = cls(shift, high, low, None if offsets is None else as_float32(offsets))
        return jax.tree.map(lambda x: across(x.astype(jnp.bfloat16), _TILE), columns)


def as_float32(scales: Array) -> Array:
    if scales.dtype != jnp.float8_e4m3fn:
        return scales.astype(jnp.float32)
    # NVFP4's scales have no sign. Their bits, moved, are a float16 of 2**-8 the value.
    bits = lax.bitcast_convert_type(scales, jnp.uint8).astype(jnp.uint16) << 7
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2.0**8


def convert(
    words: UInt16[Array, "64 words"], element: Element, groups: list[Numbers]
) -> Float[Array, "64 inputs"]:
    """Dequantises words in `WGMMA`'s layout, whose inputs are divided evenly among `groups`."""
    fields, (numbers, structure) = 16 // BITS[element], jax.tree.flatten(groups)
    shape = (len(words), words.shape[1] * fields)

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,) * (1 + len(numbers)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), WGMMA),
    )
    def in_registers(_: Any, words: Any, *numbers: Any) -> Any:
        out = np.empty((shape[1] // _TILE, 2), object)
        for row in range(2):  # a lane has two rows of each tile
            stored, *own = (
                list(map(internals.as_word, x.registers.reshape(-1, 2)[:, row]))
                for x in (words, *numbers)
            )
            by_group = jax.tree.unflatten(structure, [tiles[0] for tiles in own])
            for tile, pair in enumerate(convert_row(stored, element, by_group)):
                out[tile, row] = internals.as_bf16x2(pair)
        return internals.wgmma_operand(out, shape)

    return in_registers(words, *numbers)


def convert_row(stored: list[Any], element: Element, groups: list[Numbers]) -> list[Any]:
    """One lane's register of each tile of weights, from its register of each tile of words."""
    fields, fma, out = 16 // BITS[element], internals.fma_bf16x2, []
    for tile in range(tiles := len(stored) * fields):
        own = groups[tile * len(groups) // tiles]
        pair = _levels(stored[tile // fields], tile % fields, element, own.shift)
        rest = _MINUS_ZERO if own.offset is None else own.offset
        rest = rest if own.low is None else fma(pair, own.low, rest)
        out.append(pair if own.high is None else fma(pair, own.high, rest))
    return out


def _levels(word: Any, field: int, element: Element, shift: Any) -> Any:
    """The two levels in a field, exactly. A bfloat16 from 128 to 255 counts in its last 7 bits."""
    fma, and_or = internals.fma_bf16x2, internals.and_or
    codes = word >> field * BITS[element] if field else word
    if element == "int4":
        return fma(and_or(codes, twice(0xF), _128), _ONE, _MINUS_136 if shift is None else shift)
    if element == "int8":  # its sign bit makes -128 into -256
        low, sign = and_or(codes, twice(0x7F), _128), and_or(codes, twice(0x80), _MINUS_128)
        levels = fma(low, _ONE, sign)
        return levels if shift is None else fma(levels, _ONE, shift)
    # A multiplication copies a float's bits to two places: its sign to bfloat16's, and the rest to
    # the end of the exponent and the start of the mantissa. Subnormal numbers stay exact.
    if element == "e2m1":
        bits = (codes & twice(0xF)) * (2**12 + 2**6) & twice(0x81C0)
        return fma(bits, _TWO_TO_126, _MINUS_ZERO)
    bits = (codes & twice(0x7F)) * 2**4 | (codes & twice(0x80)) * 2**8
    return internals.from_e4m3(bits)
