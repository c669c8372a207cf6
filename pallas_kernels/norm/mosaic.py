"""One warpgroup for each row, from global memory to registers and back.

A row is held in pieces whose widths are multiples of the 128 lanes. If its own width is not one,
the last 128 channels are a second piece, which overlaps the first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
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


@jax.jit(static_argnames=("eps", "dtype"))
def sum_of_norms(
    parts: list[tuple[Array, Array]], eps: float, dtype: DTypeLike
) -> Float[Array, "rows width"]:
    _, rows, width = parts[0][0].shape

    def sum_of_norms(parts: Ref, out: Ref) -> None:
        row, weights = lax.axis_index("row"), [load(weight) for _, weight in parts]
        internals.await_inputs()
        sums = [_load_sum(terms, row) for terms, _ in parts]
        norms = map(partial(_rms_norm, width, eps), sums, weights)
        store(out.at[row], list(map(sum_partials, zip(*norms, strict=True))))

    out_type = jax.ShapeDtypeStruct((rows, width), dtype)
    return common.kernel(sum_of_norms, grid={"row": rows}, out_type=out_type)(parts)


def results(x: Normed) -> tuple[Any, Any]:
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return out, None if x.weight is None else out


def settle(
    refs: Normed, row: Array | int, meanwhile: Callable[[], None] = lambda: None
) -> tuple[Row, Row]:
    """A row of the residual's value, and of its norm. `meanwhile` overlaps the wait for it."""
    residual, rms_norm = refs.residual, partial(_rms_norm, refs.shape[1], refs.eps)
    # Weights come from DRAM, so they are asked for first.
    norm, weight = (None if ref is None else load(ref) for ref in (residual.norm, refs.weight))
    scalar = None if residual.scalar is None else residual.scalar[0].astype(jnp.float32)
    meanwhile()
    internals.await_inputs()
    hidden = load(residual.hidden.at[row])
    if residual.terms is not None:
        added = _load_sum(residual.terms, row)
        added = added if norm is None else rms_norm(added, norm)
        hidden = [x + y for x, y in zip(hidden, added, strict=True)]
    hidden = [(x if scalar is None else x * scalar).astype(refs.dtype) for x in hidden]
    return hidden, hidden if weight is None else rms_norm(hidden, weight)


def _load_sum(terms: Ref, row: Array | int) -> Row:
    partials = [load(terms.at[split, row]) for split in range(terms.shape[0])]
    return list(map(sum_partials, zip(*partials, strict=True)))


def _rms_norm(width: int, eps: float, row: Row, weight: Row) -> Row:
    row = [x.astype(jnp.float32) for x in row]
    scale = lax.rsqrt(dot(row, row, width) / width + eps)
    return [x * scale * w for x, w in zip(row, weight, strict=True)]


def dot(a: Row, b: Row, width: int) -> Array:
    total = jnp.sum(a[0] * b[0])
    if spare := width % LANES:
        layout = plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)
        lane = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=layout)
        total += jnp.sum(jnp.where(lane >= LANES - spare, a[1] * b[1], 0))
    return total


def load(ref: Ref) -> Row:
    return [load_vector(ref.at[piece]) for piece in pieces(ref.shape[0])]


def store(ref: Ref, row: Row) -> None:
    for piece, x in zip(pieces(ref.shape[0]), row, strict=True):
        ref[piece] = x.astype(ref.dtype)


def store_once(first: Array, refs: tuple[Ref, Ref], rows: tuple[Row, Row]) -> None:
    """Where every thread block has settled the same row, the `first` stores the `results`."""

    @pl.when(first)
    def _() -> None:
        for ref, row in zip(refs, rows, strict=True):
            if ref is not None:
                store(ref.at[0], row)


def pieces(width: int) -> list[Any]:
    if spare := width % LANES:
        return [pl.ds(0, width - spare), pl.ds(width - LANES, LANES)]
    return [pl.ds(0, width)]
