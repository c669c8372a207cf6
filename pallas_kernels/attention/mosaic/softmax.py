"""The online softmax of rows of queries, over one block of keys at a time."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.spans import sink_weight
from pallas_kernels.mosaic.common import WGMMA, across

MASKED = -1e30  # the running maximum of a row that has seen no key; finite, so that it cancels


class Softmax(NamedTuple):
    row_max: Float[Array, " rows"]  # the largest score so far, in units of log 2
    row_sum: Float[Array, " rows"]

    @classmethod
    def empty(cls, rows: int, layout: Any = WGMMA) -> Self:
        """`layout` is that of the scores."""
        full = (jnp.full(rows, value, jnp.float32) for value in (MASKED, 0))
        return cls(*(plgpu.layout_cast(column, layout.reduce(1)) for column in full))

    def add(
        self, scores: Float[Array, "rows keys"], layout: Any = WGMMA
    ) -> tuple["Softmax", Float[Array, "rows keys"], Float[Array, " rows"]]:
        """The new state, the keys' weights, and the factor by which the output so far decays."""
        row_max = jnp.maximum(self.row_max, scores.max(axis=1))
        decay = jnp.exp2(self.row_max - row_max)
        weights = jnp.exp2(scores - across(row_max, scores.shape[1], layout))
        return Softmax(row_max, self.row_sum * decay + weights.sum(axis=1)), weights, decay

    def divisor(self, sink: Array | None = None) -> Float[Array, " rows"]:
        """The sum of each row's weights, or 1 for a row that has none."""
        row_sum = self.row_sum if sink is None else self.row_sum + sink_weight(sink, self.row_max)
        return jnp.where(row_sum == 0, 1.0, row_sum)


def scale_rows(
    x: Float[Array, "rows columns"], factors: Float[Array, " rows"], layout: Any = WGMMA
) -> Float[Array, "rows columns"]:
    return x * across(factors, x.shape[1], layout)
