"""Helpers for the kernels that run on every card since Ampere: `mma`, and `cp.async`.

Newer cards have TMA too, but one form of copy serves them all, and it is the form that gathers
single rows. A lane's copies are waited for in groups, oldest first, and only by that lane.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.card import current_card
from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS, Ref, div, rem
from pallas_kernels.mosaic.internals import CHUNK

# For a kernel's ring. RTX cards and the L4 give a block 99 KiB, which leaves 3 for the rest.
SMEM_BYTES = 96 * 1024

_CHUNKS = STRIP // CHUNK
_TABLE_CHUNK_BYTES = 16


def resident_blocks() -> int:
    """How many thread blocks with a full ring the card runs at once."""
    card = current_card()
    return card.sms * max(card.shared_memory // (99 * 1024), 1)


class Mma(NamedTuple):
    """The layouts of a matmul's operands and its sums, for one division of it among four warps."""

    lhs: Any
    rhs: Any
    acc: Any

    @classmethod
    def of(cls, m_warps: int) -> Self:
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        return cls(*(kind(jnp.bfloat16, m_warps=m_warps) for kind in kinds))

    def zeros(self, rows: int, columns: int) -> Float[Array, "rows columns"]:
        return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), self.acc)

    def add(self, acc: Float[Array, "m n"], a: Float[Array, "m k"], b: Ref) -> Float[Array, "m n"]:
        """`acc + a @ b`, with `b` in shared memory."""
        return plgpu.mma(acc, a, plgpu.load(b, layout=self.rhs))


BY_ROWS, BY_COLUMNS = Mma.of(m_warps=4), Mma.of(m_warps=1)


def as_lhs(x: Float[Array, "m k"]) -> Float[Array, "m k"]:
    """Sums in `BY_ROWS`'s layout as its left operand. No register moves."""
    return internals.relabel(x, BY_ROWS.acc, BY_ROWS.lhs)


def copy_rows(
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
    """A buffer for `copy_table` with so many rows at least. Every lane needs a place in it."""
    at_once = LANES * _TABLE_CHUNK_BYTES // (columns * jnp.dtype(dtype).itemsize)
    return jax.ShapeDtypeStruct((rows + -rows % at_once, columns), dtype)


def copy_table(source: Ref, top: Array, count: Array, left: Array, target: Ref) -> None:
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


def commit_copies() -> None:
    internals.cp_async_commit()


def wait_for_copies(pending: int) -> None:
    """Waits for all but this lane's newest `pending` groups of copies."""
    internals.cp_async_wait(pending)


def synchronize() -> None:
    """A barrier for the whole thread block."""
    internals.synchronize()


def _own_chunks(buffer: Ref, warpgroups: int) -> Iterator[tuple[Array, Array, Array]]:
    """This lane's rows of a swizzled buffer, its channel in each strip, and its first place."""
    (rows, width), lane = buffer.shape, internals.lane_index()
    lane += lax.axis_index("wg") * LANES if warpgroups > 1 else 0
    chunk, at_once = rem(lane, _CHUNKS), warpgroups * LANES // _CHUNKS
    assert rows % at_once == 0
    row = div(lane, _CHUNKS)
    line = rem(row, SWIZZLE_ROWS)
    place = (row - line) * width + line * STRIP + (chunk ^ line) * CHUNK
    for first in range(0, rows, at_once):
        yield row + first, chunk * CHUNK, place + first * width
