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
from jaxtyping import Array, Float

from pallas_kernels.matmul.gated import Gated, glu
from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import LANES, STRIP, Ref, load_vector
from pallas_kernels.norm.xla import sum_partials

type Terms = Float[Array, "splits rows _columns"]
type Rows = Float[Array, "rows width"]

_FEW_ROWS = 128


def suits(rows: int, width: int) -> bool:
    return rows <= _FEW_ROWS and width % STRIP == 0


@jax.jit
def gate(x: Gated) -> Rows:
    """As `Gated.value`."""
    return _by_piece("gate", load_gated, x, jax.ShapeDtypeStruct(x.shape, x.dtype))


def load_gated(x: Any, row: Array | int, columns: Any) -> Float[Array, " columns"]:
    """A piece of a `Gated` whose arrays are references."""
    if x.factors is None:
        up = _load_sum(x.terms, row, pl.ds(x.shape[1] + columns.start, columns.size))
    else:
        up = load_vector(x.factors.at[row, x.block[0], columns])
    return glu(x.activation, _load_sum(x.terms, row, columns), up)


@jax.jit
def add_bias(terms: Terms, bias: Float[Array, " width"]) -> Rows:
    def add_bias(refs: Ref, row: Array, columns: Any) -> Array:
        return _load_sum(refs[0], row, columns) + load_vector(refs[1].at[columns])

    return _by_piece(
        "add_bias", add_bias, (terms, bias), jax.ShapeDtypeStruct(terms.shape[1:], terms.dtype)
    )


def _by_piece(
    name: str, piece: Callable[[Ref, Array, Any], Array], operands: Any, out_type: Any
) -> Rows:
    rows, width = out_type.shape
    size = math.gcd(width, 4 * LANES)

    def body(refs: Ref, out: Ref) -> None:
        row, index = map(lax.axis_index, ("row", "piece"))
        columns = pl.ds(index * size, size)
        internals.await_inputs()
        common.store_small(out.at[row, columns], piece(refs, row, columns))

    body.__name__ = name  # for profiles
    grid = {"row": rows, "piece": width // size}
    return common.kernel(body, grid=grid, out_type=out_type)(operands)


def _load_sum(terms: Ref, row: Array | int, columns: Any) -> Array:
    return sum_partials([load_vector(terms.at[n, row, columns]) for n in range(terms.shape[0])])
