"""The Pallas helpers that the kernels of every GPU generation use.

`Layout.WGMMA` needs no Hopper: it only says which lane holds what, and `mma` accumulates in it too.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

type Ref = Any  # Pallas has no public type for a reference that carries transforms

LANES = 128  # of a warpgroup
WGMMA = plgpu.Layout.WGMMA
SWIZZLE_ROWS = 8
STRIP = 64  # bfloat16 columns of a swizzle tile


def tiled(rows: int, columns: int = STRIP) -> Any:
    return plgpu.TilingTransform((rows, columns))  # type: ignore[abstract]


def swizzled(dtype: DTypeLike, row_bytes: int = 128) -> tuple[Any, Any]:
    """Shared memory in tiles of 8 rows, as the tensor cores read it without bank conflicts."""
    tiling = tiled(SWIZZLE_ROWS, row_bytes // jnp.dtype(dtype).itemsize)
    return tiling, plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


SWIZZLED = swizzled(jnp.bfloat16)


def kernel(
    body: Callable[..., None], *, grid: dict[str, int], reduction_bytes: int = 1024, **options: Any
) -> Any:
    """`plgpu.kernel` over a named grid, with approximate exponentials and divisions.

    The body names its own layouts. Inferring them would double the time that lowering takes.
    `reduction_bytes` of shared memory serve the reductions that cross warps.
    """
    params = plgpu.CompilerParams(
        approx_math=True,
        reduction_scratch_bytes=reduction_bytes,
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
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def across(column: Array, columns: int, layout: Any = WGMMA) -> Array:
    """Broadcasts a value for each row into an accumulator's layout."""
    tile = lax.broadcast_in_dim(column, (len(column), columns), [0])
    return plgpu.layout_cast(tile, layout)


def down(row: Array, rows: int) -> Array:
    """Broadcasts a value for each column into an accumulator's layout."""
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (rows, len(row)), [1]), WGMMA)


def store_small(ref: Ref, x: Array) -> None:
    """Stores a few values a lane in any layout, which is quicker than staging them to coalesce."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x.astype(ref.dtype), optimized=False)
    else:  # an older JAX, whose assignment takes any layout
        ref[...] = x.astype(ref.dtype)


def load_columns(flat: Ref, rows: int, columns: Any, layout: Any) -> Array:
    """Loads a column, or a slice of them, from a table that is stored row after row."""
    table = flat.reshape(rows, flat.shape[0] // rows)
    return plgpu.load(table.at[:, columns], layout=layout, optimized=False)


def load_vector(ref: Ref) -> Array:
    """Loads values from global memory as float32, spread over the warpgroup.

    Unless they are a multiple of 128, they are spread over every four lanes.
    """
    layout: Any = WGMMA.reduce(0)
    if ref.shape[0] % LANES == 0:
        layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.gcd(ref.shape[0] // LANES, 4))
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)
