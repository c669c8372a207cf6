"""Merges the decode kernel's splits: each is a mean of values, with the log of its weight.

A few splits are added one by one. Many would take microseconds that way, so they are the rows
of a tile.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.spans import sink_weight
from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import Ref, div, load_vector

_TILE = 64  # splits, and channels

type Means = Float[Array, "seqs kv_heads splits columns dim"]
type Merged = Float[Array, "tokens heads dim"]


def rounded(splits: int) -> int:
    """The most splits up to this many that `merge` takes well, and one at least."""
    return splits // _TILE * _TILE or max(splits, 1)


def merge(
    means: Means,
    log_weights: Float[Array, "seqs kv_heads splits columns"],
    sequences: Int[Array, " tokens"],  # -1 for padding
    columns: Int[Array, "tokens heads"],
    sinks: Float[Array, " heads"] | None,
    many: Callable[..., Merged] | None = None,  # a faster way to merge whole tiles of splits
) -> Merged:
    how = _one_by_one if means.shape[2] % _TILE else many or _as_tiles
    return how(means, log_weights, sequences, columns, sinks)


def _one_by_one(
    means: Means, log_weights: Array, sequences: Array, columns: Array, sinks: Array | None
) -> Merged:
    (tokens, heads), (_, kv_heads, splits, _, dim) = columns.shape, means.shape

    def merge_splits(
        means: Ref, log_weights: Ref, sequences: Ref, columns: Ref, sinks: Ref, out: Ref
    ) -> None:
        token, head = map(lax.axis_index, ("token", "head"))
        sequence, column = sequences[token], columns[token, head]
        ours = jnp.maximum(sequence, 0), div(head, heads // kv_heads)
        internals.await_inputs()
        mean = _mean(
            [log_weights[*ours, split, column] for split in range(splits)],
            [load_vector(means.at[*ours, split, column]) for split in range(splits)],
            None if sinks is None else sinks[head],
        )
        common.store_small(out.at[token, head], jnp.where(jnp.full(dim, sequence) >= 0, mean, 0))

    return common.kernel(
        merge_splits,
        grid={"token": tokens, "head": heads},
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), means.dtype),
    )(means, log_weights, sequences, columns, sinks)


def _as_tiles(
    means: Means, log_weights: Array, sequences: Array, columns: Array, sinks: Array | None
) -> Merged:
    (tokens, heads), (_, kv_heads, splits, _, dim) = columns.shape, means.shape
    layout = plgpu.Layout.WGMMA

    def merge_splits(
        means: Ref, log_weights: Ref, sequences: Ref, columns: Ref, sinks: Ref, out: Ref
    ) -> None:
        token, head, part = map(lax.axis_index, ("token", "head", "part"))
        sequence, channels = sequences[token], pl.ds(part * _TILE, _TILE)
        kv_head, column = div(head, heads // kv_heads), columns[token, head]
        ours = jnp.maximum(sequence, 0), kv_head, slice(None), column
        internals.await_inputs()
        tile = plgpu.load(means.at[*ours, channels], layout=layout, optimized=False)
        logs = plgpu.load(log_weights.at[ours], layout=layout.reduce(1), optimized=False)
        logs = common.across(logs, _TILE)
        row_max = logs.max(axis=0)
        weights = jnp.exp2(logs - common.down(row_max, splits))
        row_sum = weights.sum(axis=0)
        if sinks is not None:
            row_sum += sink_weight(sinks[head], row_max)
        mean = (weights * tile.astype(jnp.float32)).sum(axis=0) / row_sum
        mean = jnp.where(jnp.full(_TILE, sequence) >= 0, mean, 0)
        common.store_small(out.at[token, head, channels], mean)

    return common.kernel(
        merge_splits,
        grid={"token": tokens, "head": heads, "part": dim // _TILE},
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), means.dtype),
    )(means, log_weights, sequences, columns, sinks)


def _mean(logs: Sequence[Array], vectors: Sequence[Array], sink: Array | None) -> Array:
    row_max = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - row_max) for log in logs]
    row_sum = reduce(jnp.add, weights)
    row_sum += 0 if sink is None else sink_weight(sink, row_max)
    return reduce(jnp.add, map(jnp.multiply, weights, vectors)) / row_sum
