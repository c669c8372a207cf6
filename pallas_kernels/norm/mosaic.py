"""One warpgroup for each row, from global memory to registers and back.

A row is held in pieces whose widths are multiples of the 128 lanes. If its own width is not one,
the last 128 channels are a second piece, which overlaps the first.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.hopper import LANES, Ref, load_vector
from pallas_kernels.norm.reference import Residual, total

type Row = list[Array]


def suits(width: int) -> bool:
    return width >= LANES and width % 8 == 0  # rows start on 16 bytes, as vector loads need


@jax.jit(static_argnames="eps")
def add_norm(
    residual: Residual, weight: Float[Array, " width"] | None, eps: float
) -> tuple[Float[Array, "rows width"], Float[Array, "rows width"] | None]:
    dtype, width = residual.hidden.dtype, residual.hidden.shape[1]
    spare = width % LANES
    pieces = [pl.ds(0, width - spare), pl.ds(width - LANES, LANES)] if spare else [slice(None)]

    def load(ref: Ref, *index: Array | int) -> Row:
        row = ref.at[index] if index else ref
        return [load_vector(row.at[piece] if spare else row) for piece in pieces]

    def store(ref: Ref, row: Array, values: Row) -> None:
        for piece, x in zip(pieces, values, strict=True):
            ref[row, piece] = x.astype(dtype)

    def rms_norm(row: Row, weight: Row) -> Row:
        row = [x.astype(jnp.float32) for x in row]
        squares = jnp.sum(row[0] * row[0])
        if spare:
            layout = plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)
            lane = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=layout)
            squares += jnp.sum(jnp.where(lane >= LANES - spare, row[1] * row[1], 0))
        scale = lax.rsqrt(squares / width + eps)
        return [x * scale * w for x, w in zip(row, weight, strict=True)]

    def add_norm(refs: Ref, weight_ref: Ref, hidden_ref: Ref, normed_ref: Ref) -> None:
        row = lax.axis_index("row")
        # Weights come from DRAM, so they are asked for first.
        norm, weight = (None if ref is None else load(ref) for ref in (refs.norm, weight_ref))
        scalar = None if refs.scalar is None else refs.scalar[0].astype(jnp.float32)
        count = 0 if refs.terms is None else refs.terms.shape[0]
        terms = [load(refs.terms, term, row) for term in range(count)]
        hidden = load(refs.hidden, row)
        if terms:
            added = [total(piece) for piece in zip(*terms, strict=True)]
            added = added if norm is None else rms_norm(added, norm)
            hidden = [x + y for x, y in zip(hidden, added, strict=True)]
        hidden = [(x if scalar is None else x * scalar).astype(dtype) for x in hidden]
        store(hidden_ref, row, hidden)
        if weight is not None:
            store(normed_ref, row, rms_norm(hidden, weight))

    out = jax.ShapeDtypeStruct(residual.hidden.shape, dtype)
    return hopper.kernel(
        add_norm,
        grid={"row": len(residual.hidden)},
        out_type=(out, None if weight is None else out),
    )(residual, weight)
