"""Helpers for what only Hopper's kernels use: wgmma and TMA."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.mosaic.common import Ref, div, store_small

MAX_COPY_WIDTH = 256  # TMA's limit on each side of a box


def matmul(a: Ref | Array, b: Ref, plus: Array | None = None) -> Array:
    """`a @ b` on the tensor cores, in float32. It waits for the result."""
    if plus is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, a, b))(plgpu.ACC.init(plus))

    def from_zero(acc: Ref) -> Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(from_zero, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def cap_registers(count: int) -> None:
    """Holds a kernel to so many registers a lane: ptxas gives all the most that any asks for."""
    plgpu.set_max_registers(count, action="increase")


def unhoisted(index: Array | int, step: Array) -> Array:
    """A buffer's index in a loop, plus a zero that ptxas cannot see through.

    It would otherwise compute wgmma's descriptors ahead of the loop, and at head 512 spill them.
    """
    return index + div(step, 2**30)


def store_transposed(ref: Ref, x: Array) -> None:
    """Stores an accumulator's transpose to shared memory, ready for a copy or another wgmma."""
    if ref.dtype.itemsize == 1:  # the lanes trade registers of 16 bits or more
        x = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
        store_small(ref.transpose((1, 0)), x.astype(jnp.float32))
    else:
        x = plgpu.layout_cast(x.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        ref.transpose((1, 0))[...] = x
    plgpu.commit_smem()


def copy_run(source: Ref, target: Ref, landed: Ref) -> None:
    """Copies contiguous bytes to shared memory, at any length and with no descriptor to fetch."""
    plgpu.copy_gmem_to_smem(source, target, landed, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
