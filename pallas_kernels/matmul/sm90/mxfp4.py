"""MXFP4 to bfloat16 in registers, at under three instructions a weight.

Each lane takes a word of eight codes, and converts two at a time, one in each half of a register.
Pallas cannot treat a register so, and the conversion is written out here.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxtyping import Array, Float

from pallas_kernels.hopper import Ref
from pallas_kernels.quantized import MXFP4_BLOCK

_STORED = plgpu.Layout.WGMMA_8BIT  # each lane has four bytes in a row
_PER_ROW = plgpu.Layout.WGMMA.reduce(1)

# `pairs` gives each code times 2**-126, and a scale has room to undo only some of that. So
# weights are exact for scales from 2**-63 to 2**63, and the finished product makes up the rest.
_HEADROOM = 64
REMAINDER = 2.0 ** (126 - _HEADROOM)


def arrange(x: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
    """Into the order that `convert` gives: of a block's codes, every fourth from each start."""
    return x.reshape(len(x), -1, MXFP4_BLOCK // 4, 4).swapaxes(2, 3).reshape(x.shape)


def pairs(word: Any) -> list[Any]:
    """Codes `n` and `n + 4` of a word, as the bits of two bfloat16.

    One multiplication copies a code to two places: its sign to bfloat16's, and its other bits to
    the last two of the exponent and the first of the mantissa.
    """
    nibbles = (0x000F000F, 2**12 + 2**6), (0x00F000F0, 2**8 + 2**2)
    return [(w & mask) * copy & ~0x7E3F7E3F for w in (word, word >> 8) for mask, copy in nibbles]


def scale_pair(raised: Any) -> Any:
    """A power of two, as the bits of two bfloat16."""
    return raised * 0x00800080


def raised(exponents: Array) -> Array:
    return jnp.minimum(exponents.astype(jnp.int32) + _HEADROOM, 255)


def convert(stored: Ref, exponents: Ref, strip: Array) -> Float[Array, "64 64"]:
    """Two blocks of each of 64 rows. `exponents` has all of those rows', one row after another."""
    table = exponents.reshape(64, exponents.shape[0] // 64)
    columns = (table.at[:, 2 * strip + block] for block in range(2))
    own = (plgpu.load(column, layout=_PER_ROW, optimized=False) for column in columns)
    return _convert(plgpu.load(stored, layout=_STORED), *map(raised, own))


@plgpu.inline_mgpu(
    arg_types=(_STORED, _PER_ROW, _PER_ROW),
    return_type=plgpu.ShapeDtypeStruct(
        (64, 2 * MXFP4_BLOCK), jnp.dtype(jnp.bfloat16), plgpu.Layout.WGMMA
    ),
)
def _convert(_: Any, stored: Any, *exponents: Any) -> Any:
    """A lane has a word of each block, in two of the rows."""
    halves = ir.VectorType.get((2,), ir.BF16Type.get())

    def as_word(register: Any) -> Any:
        bits = utils.bitcast(register, ir.IntegerType.get_signless(32))
        return mgpu.FragmentedArray.splat(bits, (), is_signed=True)

    def as_halves(word: Any) -> Any:
        return utils.bitcast(word.registers.item(), halves)

    words, out = stored.registers.reshape(2, 2), np.empty((2, 4, 2), object)
    for block, row in np.ndindex(words.shape):
        scale = as_halves(scale_pair(as_word(exponents[block].registers.flat[row])))
        for n, pair in enumerate(pairs(as_word(words[block, row]))):
            out[block, n, row] = arith.mulf(as_halves(pair), scale)
    registers = out.reshape(mgpu.WGMMA_LAYOUT.registers_shape((64, 2 * MXFP4_BLOCK)))
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
