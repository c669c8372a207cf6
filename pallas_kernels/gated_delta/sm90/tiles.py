"""The prefill kernels' loads and stores of tiles, in the layout of a wgmma accumulator."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.mosaic.common import SWIZZLED, Ref

# The dtype of every wgmma's operands. Most are at most 1, and need precision more than range.
OPERAND = jnp.float16


def operand_buffer(*shape: int) -> Any:
    return plgpu.SMEM(shape, OPERAND, transforms=SWIZZLED)


def spread(ref: Ref, shape: tuple[int, int], axis: int) -> Float[Array, "rows columns"]:
    """Loads a vector that runs along this axis, and repeats it along the other."""
    vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(vector, shape, [axis])


def publish(ref: Ref, x: Array) -> None:
    """Stores registers to shared memory, ready for a copy or a wgmma."""
    ref[...] = x.astype(ref.dtype)
    plgpu.commit_smem()
