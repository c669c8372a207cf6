"""Copies into shared memory by `cp.async`, which every card since Ampere has.

Unlike TMA, it gathers single rows. A lane's copies are waited for in groups, oldest first, and
only by that lane.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS, Ref, div, rem
from pallas_kernels.mosaic.internals import CHUNK

_CHUNKS = STRIP // CHUNK
_TABLE_CHUNK_BYTES = 16

ROWS_AT_ONCE = LANES // _CHUNKS  # for each warpgroup. A buffer has a multiple of them


def start_rows(
    source: Ref,
    locate: Callable[[Array], tuple[Array, Array]],
    target: Ref,
    *,
    column: Array | int = 0,
    scales: Ref | None = None,
    warpgroups: int = 1,
) -> None:
    """Starts to fill a swizzled buffer with rows of a matrix, from `column` on.

    `locate` gives the source of a row of `target`, and whether to read it or to write zeros. With
    `scales`, the source is FP8, and `widen_fp8` must follow. A target of one strip may overhang
    the source's rows, and gets zeros there.
    """
    for row, channel, place in _own_chunks(target, warpgroups):
        index, wanted = locate(row)
        if target.shape[1] == STRIP:
            wanted &= column + channel < source.shape[-1]
        internals.cp_async_row(source, index, column + channel, wanted, target, place)
        if scales is not None:
            internals.cp_async_scale(scales, index, wanted, target, place)


def table(rows: int, columns: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A buffer for `start_table` with so many rows at least. Every lane needs a place in it."""
    at_once = LANES * _TABLE_CHUNK_BYTES // (columns * jnp.dtype(dtype).itemsize)
    return jax.ShapeDtypeStruct((rows + -rows % at_once, columns), dtype)


def start_table(source: Ref, top: Array, count: Array, left: Array, target: Ref) -> None:
    """Starts to fill a plain buffer with `count` rows from `top` on, and then with zeros."""
    (rows, columns), chunk = target.shape, _TABLE_CHUNK_BYTES // target.dtype.itemsize
    for first in range(0, rows * columns, LANES * chunk):
        place = first + internals.lane_index() * chunk
        row, column = div(place, columns), rem(place, columns)
        origin = top + jnp.minimum(row, count - 1), left + column
        internals.cp_async_chunk(source, *origin, row < count, target, place)


def widen_fp8(buffer: Ref, warpgroups: int) -> None:
    """Converts this lane's own copies to bfloat16 where they landed, so it needs no barrier."""
    for _, _, place in _own_chunks(buffer, warpgroups):
        internals.widen_fp8_row(buffer, place)


def clear_rows(buffer: Ref, which: Callable[[Array], Array]) -> None:
    """Zeroes some rows of a swizzled buffer, and does not touch the others."""
    for row, _, place in _own_chunks(buffer, warpgroups=1):
        internals.clear_row(buffer, place, which(row))


def commit() -> None:
    internals.cp_async_commit()


def wait(pending: int) -> None:
    """Waits for all but this lane's newest `pending` groups of copies."""
    internals.cp_async_wait(pending)


def _own_chunks(buffer: Ref, warpgroups: int) -> Iterator[tuple[Array, Array, Array]]:
    """This lane's rows of a swizzled buffer, its channel in each strip, and its first place."""
    (rows, width), lane = buffer.shape, internals.lane_index()
    lane += lax.axis_index("wg") * LANES if warpgroups > 1 else 0
    chunk, at_once = rem(lane, _CHUNKS), warpgroups * ROWS_AT_ONCE
    assert rows % at_once == 0
    row = div(lane, _CHUNKS)
    line = rem(row, SWIZZLE_ROWS)
    place = (row - line) * width + line * STRIP + (chunk ^ line) * CHUNK
    for first in range(0, rows, at_once):
        yield row + first, chunk * CHUNK, place + first * width
