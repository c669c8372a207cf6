"""What follows a matmul's partial sums, element by element, where the next matmul cannot fuse it.

For few rows these are Mosaic kernels, since one of XLA's would end a chain. A warpgroup takes one
piece of one row.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul.gated import Gated, glu_of_sums
from pallas_kernels.matmul.types import Activation
from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import LANES, Ref, load_vector
from pallas_kernels.norm.xla import sum_partials

type Terms = Float[Array, "splits rows _columns"]
type Rows = Float[Array, "rows width"]

_FEW_ROWS = 128


def suits(rows: int, width: int) -> bool:
    return rows <= _FEW_ROWS and width >= LANES and width % 8 == 0


@jax.jit
def gate(x: Gated) -> Rows:
    """As `Gated.value`."""

    def gate(x: Any, row: Array, columns: Any) -> Array:
        factors = load_vector(x.factors.at[row, x.block[0], columns])
        return x.activation(_load_sum(x.terms, row, columns)) * factors

    return _by_piece(gate, x, jax.ShapeDtypeStruct(x.shape, x.dtype))


@jax.jit(static_argnames=("activation", "dtype"))
def glu(activation: Activation, terms: Terms, dtype: DTypeLike) -> Rows:
    """As `glu_of_sums`, at any size."""
    rows, width = terms.shape[1], terms.shape[2] // 2
    if not suits(rows, width):
        return glu_of_sums(activation, terms).astype(dtype)

    def glu(terms: Ref, row: Array, columns: Any) -> Array:
        up = _load_sum(terms, row, pl.ds(width + columns.start, columns.size))
        return activation(_load_sum(terms, row, columns)) * up

    return _by_piece(glu, terms, jax.ShapeDtypeStruct((rows, width), dtype))


@jax.jit
def add_bias(terms: Terms, bias: Float[Array, " width"]) -> Rows:
    def add_bias(refs: Ref, row: Array, columns: Any) -> Array:
        return _load_sum(refs[0], row, columns) + load_vector(refs[1].at[columns])

    return _by_piece(add_bias, (terms, bias), jax.ShapeDtypeStruct(terms.shape[1:], terms.dtype))


def _by_piece(piece: Callable[[Ref, Array, Any], Array], operands: Any, out_type: Any) -> Rows:
    rows, width = out_type.shape
    size = LANES * math.gcd(width // LANES, 4)

    def body(refs: Ref, out: Ref) -> None:
        row, index = map(lax.axis_index, ("row", "piece"))
        columns = pl.ds(lax.min(index * size, width - size), size)  # the last two may overlap
        internals.await_inputs()
        out[row, columns] = piece(refs, row, columns).astype(out.dtype)

    body.__name__ = piece.__name__  # for profiles
    grid = {"row": rows, "piece": -(-width // size)}
    return common.kernel(body, grid=grid, out_type=out_type)(operands)


def _load_sum(terms: Ref, row: Array, columns: Any) -> Array:
    return sum_partials([load_vector(terms.at[n, row, columns]) for n in range(terms.shape[0])])
