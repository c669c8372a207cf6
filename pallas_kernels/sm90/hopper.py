"""Hopper's sizes, and the Pallas helpers that every kernel for it uses."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

type Ref = Any  # Pallas has no public type for a reference that carries transforms

SMS = 132
LANES = 128  # of a warpgroup
MAX_COPY_WIDTH = 256  # TMA's limit on each side of a box
SWIZZLE_ROWS = 8
STRIP = 64  # bfloat16 columns of a swizzle tile


def tiled(rows: int, columns: int = STRIP) -> Any:
    return plgpu.TilingTransform((rows, columns))  # type: ignore[abstract]


def swizzled(dtype: DTypeLike, row_bytes: int = 128) -> tuple[Any, Any]:
    """Shared memory in tiles of 8 rows, as wgmma reads it without bank conflicts."""
    tiling = tiled(SWIZZLE_ROWS, row_bytes // jnp.dtype(dtype).itemsize)
    return tiling, plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


SWIZZLED = swizzled(jnp.bfloat16)


def kernel(body: Callable[..., None], *, grid: dict[str, int], **options: Any) -> Any:
    """`plgpu.kernel` over a named grid, with approximate exponentials and divisions.

    The body names its own layouts. Inferring them would double the time that lowering takes.
    """
    params = plgpu.CompilerParams(
        approx_math=True,
        reduction_scratch_bytes=1024,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    return plgpu.kernel(
        body, grid=tuple(grid.values()), grid_names=tuple(grid), compiler_params=params, **options
    )


def div(a: Array, b: int) -> Array:
    """`a // b` for non-negative `a`, without the correction for the sign. `rem` is its `%`."""
    return lax.div(a, jnp.int32(b))


def rem(a: Array, b: int) -> Array:
    return lax.rem(a, jnp.int32(b))


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def across(column: Array, columns: int) -> Array:
    """Broadcasts a value for each row into a wgmma operand or accumulator."""
    tile = lax.broadcast_in_dim(column, (len(column), columns), [0])
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)


def down(row: Array, rows: int) -> Array:
    """Broadcasts a value for each column into a wgmma operand or accumulator."""
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (rows, len(row)), [1]), plgpu.Layout.WGMMA)


def matmul(a: Ref | Array, b: Ref, plus: Array | None = None) -> Array:
    """`a @ b` on the tensor cores, in float32. It waits for the result."""
    if plus is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, a, b))(plgpu.ACC.init(plus))

    def from_zero(acc: Ref) -> Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(from_zero, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def store_transposed(ref: Ref, x: Array) -> None:
    """Stores an accumulator's transpose to shared memory, ready for a copy or another wgmma."""
    x = plgpu.layout_cast(x.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    ref.transpose((1, 0))[...] = x
    plgpu.commit_smem()


def copy_run(source: Ref, target: Ref, landed: Ref) -> None:
    """Copies contiguous bytes to shared memory, at any length and with no descriptor to fetch."""
    plgpu.copy_gmem_to_smem(source, target, landed, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def store_small(ref: Ref, x: Array) -> None:
    """Stores a few values a lane in any layout, which is quicker than staging them to coalesce."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x.astype(ref.dtype), optimized=False)
    else:  # an older JAX, whose assignment takes any layout
        ref[...] = x.astype(ref.dtype)


def load_vector(ref: Ref) -> Array:
    """Loads a multiple of 128 values from global memory, spread over the warpgroup, as float32."""
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.gcd(ref.shape[0] // LANES, 4))
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)
