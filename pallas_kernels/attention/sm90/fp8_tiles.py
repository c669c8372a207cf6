"""FP8 from shared memory to bfloat16 in registers, as wgmma's left operand.

Pallas would convert through float32, and neither it nor the tensor cores can transpose bytes. So
each lane loads its own, and moves their bits into a pair of bfloat16.
"""

from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import STRIP, SWIZZLE_ROWS, WGMMA, Ref

_MAX_ROW_BYTES = 128  # of a swizzle tile
_RUN = 16  # bytes that the swizzle keeps together
_TILE = 8  # rows and columns of a register's tile
_SIGN_AND_DIGITS = internals.twice(0x87F0)


def transforms(dim: int) -> tuple[Any, Any]:
    return common.swizzled(jnp.int8, min(dim, _MAX_ROW_BYTES))


def load(block: Ref, first: int, *, transposed: bool) -> Float[Array, "64 64"]:
    """A block's channels from the `first` on, exactly. NaN's bytes give 480."""
    dim, shape = block.shape[1], (STRIP, STRIP)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(transforms(dim), **internals.READ_ONLY), internals.SCALAR),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), WGMMA),
    )
    def in_registers(_: Any, block: Any, lane: Any) -> Any:
        def read(key: Any, channel: Any, offsets: tuple[int, int], count: int) -> Any:
            return internals.load_bytes(block, place(key, channel, offsets, dim), count)

        out = np.empty((STRIP // _TILE, 2), object)
        row, column = (lane >> 5) * 16 + (lane >> 2 & 7), (lane & 3) * 2  # of its first register
        for tile, half in product(*map(range, out.shape)):
            if transposed:
                offsets = tile * _TILE, first + half * _TILE
                a, b = (read(column + i, row, offsets, 1) for i in range(2))
            else:
                a = b = read(row, column, (half * _TILE, first + tile * _TILE), 2)
            pair = internals.sign_extended(a, b, byte=0 if transposed else 1)
            out[tile, half] = internals.as_bf16x2(widened(pair))
        return internals.wgmma_operand(out, shape)

    return in_registers(block, internals.lane_index())


def place(key: Any, channel: Any, offsets: tuple[int, int], dim: int) -> Any:
    """Where in a block the byte is that lies so many keys and channels beyond a lane's first.

    The swizzle exchanges runs of 16 bytes within a tile's row. The offsets, in multiples of 8, stay
    out of it as far as they can: they are then constants in the loads, and take no registers.
    """
    width, (keys, channels) = min(dim, _MAX_ROW_BYTES), offsets
    in_tile = (key & 7) * width + channel + channels % width // _RUN * _RUN
    own = (key >> 3) * (SWIZZLE_ROWS * dim) + (in_tile ^ (in_tile >> 7) * _RUN)
    return own + (keys * dim + channels // width * SWIZZLE_ROWS * width + channels % _RUN)


def widened(pair: Any) -> Any:
    """Two sign-extended bytes as bfloat16."""
    return internals.from_e4m3(pair * 16 & _SIGN_AND_DIGITS)
