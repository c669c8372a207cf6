"""One warpgroup for each row, from global memory to registers and back.

A row is held in pieces whose widths are multiples of the 128 lanes. If its own width is not one,
the last 128 channels are a second piece, which overlaps the first.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import LANES, Ref, load_vector
from pallas_kernels.norm.types import Normed
from pallas_kernels.norm.xla import sum_partials

type Row = list[Array]


def suits(width: int) -> bool:
    return width >= LANES and width % 8 == 0  # rows start on 16 bytes, as vector loads need


@jax.jit
def add_norm(x: Normed) -> tuple[Float[Array, "rows width"], Float[Array, "rows width"] | None]:
    def add_norm(refs: Normed, hidden_ref: Ref, normed_ref: Ref) -> None:
        row = lax.axis_index("row")
        hidden, normed = settle(refs, row)
        store(hidden_ref.at[row], hidden)
        if normed_ref is not None:
            store(normed_ref.at[row], normed)

    return common.kernel(add_norm, grid={"row": x.shape[0]}, out_type=results(x))(x)


def results(x: Normed) -> tuple[Any, Any]:
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return out, None if x.weight is None else out


def settle(
    refs: Normed, row: Array | int, meanwhile: Callable[[], None] = lambda: None
) -> tuple[Row, Row]:
    """A row of the residual's value, and of its norm. `meanwhile` overlaps the wait for it."""
    residual, width = refs.residual, refs.shape[1]

    def rms_norm(row: Row, weight: Row) -> Row:
        row = [x.astype(jnp.float32) for x in row]
        squares = jnp.sum(row[0] * row[0])
        if spare := width % LANES:
            layout = plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)
            lane = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=layout)
            squares += jnp.sum(jnp.where(lane >= LANES - spare, row[1] * row[1], 0))
        scale = lax.rsqrt(squares / width + refs.eps)
        return [x * scale * w for x, w in zip(row, weight, strict=True)]

    # Weights come from DRAM, so they are asked for first.
    norm, weight = (None if ref is None else load(ref) for ref in (residual.norm, refs.weight))
    scalar = None if residual.scalar is None else residual.scalar[0].astype(jnp.float32)
    meanwhile()
    internals.await_inputs()
    stacked: Ref = residual.terms
    partials = [load(stacked.at[i, row]) for i in range(0 if stacked is None else stacked.shape[0])]
    hidden = load(residual.hidden.at[row])
    if partials:
        added = [sum_partials(piece) for piece in zip(*partials, strict=True)]
        added = added if norm is None else rms_norm(added, norm)
        hidden = [x + y for x, y in zip(hidden, added, strict=True)]
    hidden = [(x if scalar is None else x * scalar).astype(refs.dtype) for x in hidden]
    return hidden, hidden if weight is None else rms_norm(hidden, weight)


def load(ref: Ref) -> Row:
    return [load_vector(piece) for piece in _pieces(ref)]


def store(ref: Ref, row: Row) -> None:
    for piece, x in zip(_pieces(ref), row, strict=True):
        piece[...] = x.astype(ref.dtype)


def _pieces(ref: Ref) -> list[Ref]:
    width = ref.shape[0]
    if spare := width % LANES:
        return [ref.at[pl.ds(0, width - spare)], ref.at[pl.ds(width - LANES, LANES)]]
    return [ref]
