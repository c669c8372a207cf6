"""MXFP4 to bfloat16 in registers, at under three instructions a weight.

Each lane takes a word of eight codes, and converts two at a time, one in each half of a register.
Pallas has no operations on the halves of a register, so the conversion is inline code.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import LANES, Ref
from pallas_kernels.mosaic.internals import as_bf16x2, as_word, multiply_bf16x2, wgmma_operand
from pallas_kernels.quantized import MXFP4_BLOCK

_STORED = plgpu.Layout.WGMMA_8BIT  # each lane has four bytes in a row
_PER_ROW = plgpu.Layout.WGMMA.reduce(1)

# `pairs` gives each code times 2**-126, and a scale has room to undo only some of that. So
# weights are exact for scales from 2**-63 to 2**63, and the finished matmul makes up the rest.
HEADROOM = 64
REMAINDER = 2.0 ** (126 - HEADROOM)


def arrange(x: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
    """Permutes the inputs as `convert` does the codes: 0, 4, 8, ..., 1, 5, 9, ... in each block."""
    return x.reshape(len(x), -1, MXFP4_BLOCK // 4, 4).swapaxes(2, 3).reshape(x.shape)


def copy_arranged(source: Ref, target: Ref) -> None:
    """As `arrange`, for one row on its way to shared memory. Each lane takes whole blocks.

    The row is given the headroom, since `unscaled` codes have no scale to carry it.
    """
    blocks, order = source.shape[0] // MXFP4_BLOCK, arrange(np.arange(MXFP4_BLOCK)[None])[0]  # type: ignore[arg-type]
    for start in range(0, blocks, LANES):
        block = jnp.minimum(internals.lane_index() + start, blocks - 1)
        internals.copy_shuffled(source, block * MXFP4_BLOCK, order.tolist(), 2.0**HEADROOM, target)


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
    return jnp.minimum(exponents.astype(jnp.int32) + HEADROOM, 255)


def convert(stored: Ref, exponents: Ref, strip: Array) -> Float[Array, "64 64"]:
    """Dequantises two blocks of each of 64 rows. `exponents` holds all their scales, row by row."""
    own = (common.load_columns(exponents, 64, 2 * strip + block, _PER_ROW) for block in range(2))
    return _convert(plgpu.load(stored, layout=_STORED), *map(raised, own))


def unscaled(stored: Ref) -> Float[Array, "64 64"]:
    """The same codes as `pairs` gives them. The tensor cores take subnormal numbers exactly."""
    return _convert(plgpu.load(stored, layout=_STORED))


def _convert(stored: Array, *exponents: Array) -> Float[Array, "64 64"]:
    shape = 64, 2 * MXFP4_BLOCK

    @plgpu.inline_mgpu(
        arg_types=(_STORED, *(_PER_ROW for _ in exponents)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), plgpu.Layout.WGMMA),
    )
    def in_registers(_: Any, stored: Any, *exponents: Any) -> Any:
        """One lane has a word of each block, in two of the rows."""
        words, out = stored.registers.reshape(2, 2), np.empty((2, 4, 2), object)
        for block, row in np.ndindex(words.shape):
            own = list(map(as_bf16x2, pairs(as_word(words[block, row]))))
            if exponents:
                scale = as_bf16x2(scale_pair(as_word(exponents[block].registers.flat[row])))
                own = [multiply_bf16x2(pair, scale) for pair in own]
            for n, pair in enumerate(own):
                out[block, n, row] = pair
        return wgmma_operand(out, shape)

    return in_registers(stored, *exponents)
