"""How the prefill kernels tile the packed token axis.

A thread block takes one query head and one tile of tokens. Tiles ignore where sequences start: the
block visits each sequence that has tokens in its tile and masks the others' rows, so queries and
outputs always move as whole, aligned tiles.

Two warpgroups compute. Up to head size 256, each has 64 of the tile's 128 tokens. At head size 512
an accumulator would not fit in one warpgroup's registers, so the tile is 64 tokens, and each takes
256 channels of the output.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.spans import Spans, oldest_key
from pallas_kernels.mosaic.common import Ref, across, div, iota, rem

ROWS = 64  # of one warpgroup


class Tiling(NamedTuple):
    tokens: int
    heads: int
    dim: int

    @property
    def by_channel(self) -> bool:
        return self.dim > 256

    @property
    def width(self) -> int:
        """The channels of one warpgroup."""
        return self.dim // 2 if self.by_channel else self.dim

    @property
    def size(self) -> int:
        return ROWS if self.by_channel else 2 * ROWS

    @property
    def tiles(self) -> int:
        return -(-self.tokens // self.size)

    def members(self, spans: Spans) -> Int[Array, "2 tiles"]:
        """Each tile's range of sequences."""
        edges = jnp.arange(self.tiles + 1)[:, None] * self.size
        first, stop = spans.starts[1:] <= edges[:-1], spans.starts[:-1] < edges[1:]
        return jnp.stack([first.sum(1), stop.sum(1)])

    def padded(self, spans: Spans) -> Spans:
        """The spans, with a `lookahead` for every row of every tile."""
        if spans.lookahead is None:
            return spans
        return spans._replace(lookahead=jnp.pad(spans.lookahead, (0, -self.tokens % self.size)))

    def locate(self, block: Array) -> tuple[Array, Array]:
        """A thread block's tile and head. Later tiles see more keys, so they start first."""
        return self.tiles - 1 - div(block, self.heads), rem(block, self.heads)

    def corner(self, tile: Array, wg: Array) -> tuple[Array, Array | int]:
        """A warpgroup's first token and channel."""
        top = tile * self.size
        return (top, wg * self.width) if self.by_channel else (top + wg * ROWS, 0)


class Queries(NamedTuple):
    """One sequence's tokens `start:stop` of the packed axis."""

    start: Array
    stop: Array
    shift: Array  # from a token's index to its position
    scale: Array  # of the scores, in units of log 2
    window: int | None
    lookahead: Ref | None

    @classmethod
    def of(cls, spans: Spans, i: Array, window: int | None) -> Self:
        start, stop, scale = spans.starts[i], spans.starts[i + 1], spans.scales[i]
        shift = spans.ends[i] - stop
        return cls(start, stop, shift, scale * math.log2(math.e), window, spans.lookahead)

    @property
    def keys(self) -> tuple[Array, Array]:
        """The range of positions that the sequence may read."""
        return oldest_key(self.start + self.shift, self.window), self.stop + self.shift

    def blocks_seen(self, top: Array, rows: int, block: int) -> tuple[Array, Array]:
        """The range of blocks of keys that these tokens see, among `rows` from `top` on."""
        low, high = jnp.maximum(self.start, top), jnp.minimum(self.stop, top + rows)
        end = high + self.shift
        if self.lookahead is not None:
            end += self.lookahead[jnp.maximum(high - 1, 0)]
        first = div(oldest_key(low + self.shift, self.window), block)
        return first, jnp.where(low < high, div(end + block - 1, block), first)

    def mask(
        self, scores: Float[Array, "rows keys"], top: Array, key: Array
    ) -> Float[Array, "rows keys"]:
        """Masks the scores of the tokens from `top` on against the keys from `key` on."""
        (rows, keys), window = scores.shape, self.window
        lead = top + self.shift - key  # of the first query over the first key
        reach = lead if self.lookahead is None else lead + self.lookahead[top]  # no row's is less
        interior = (top >= self.start) & (top + rows <= self.stop) & (reach >= keys - 1)
        if window is not None:
            interior &= lead + rows <= window

        def masked() -> Array:
            row, column = iota(scores.shape, 0), iota(scores.shape, 1)
            own = row + lead  # the column of its own key
            last = own if self.lookahead is None else own + self._ahead(top, scores.shape)
            is_ours = (row >= self.start - top) & (row < self.stop - top)
            visible = column <= jnp.where(is_ours, last, -1)
            if window is not None:
                visible &= column > own - window
            return jnp.where(visible, scores, -jnp.inf)

        return lax.cond(interior, lambda: scores, masked)

    def _ahead(self, top: Array, shape: tuple[int, ...]) -> Int[Array, "rows keys"]:
        own = self.lookahead.at[pl.ds(top, shape[0])]  # type: ignore[union-attr]
        column = plgpu.load(own, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        return across(column, shape[1])
