"""Merges the decode kernel's splits: each is a mean of values, with the log of its weight."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.hopper import LANES, Ref, div, load_vector

TILE = 64  # splits. A multiple of this merges fastest

type Sums = tuple[Array, Array, Array]  # of the weighted means and of the weights, and their scale


def merge(
    means: Float[Array, "seqs kv_heads splits columns dim"],
    log_weights: Float[Array, "seqs kv_heads splits columns"],
    sequences: Int[Array, " tokens"],  # -1 for padding
    columns: Int[Array, "tokens heads"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads dim"]:
    (tokens, heads), (_, kv_heads, splits, _, dim) = columns.shape, means.shape
    group = heads // kv_heads
    if dim % LANES:  # too few channels to spread over a warpgroup
        ours = (sequences[:, None], jnp.arange(heads) // group, slice(None), columns)
        # Split by split, so that XLA makes one kernel of it.
        logs, vectors = (jnp.unstack(x[ours], axis=2) for x in (log_weights[..., None], means))
        weighted, total, peak = _sums(logs, vectors)
        if sinks is not None:
            total += jnp.exp2(sinks[:, None] * math.log2(math.e) - peak)
        out = (weighted / total).astype(means.dtype)
        return jnp.where(sequences[:, None, None] >= 0, out, 0)

    def merge_splits(
        means: Ref, log_weights: Ref, sequences: Ref, columns: Ref, sinks: Ref, out: Ref, stage: Ref
    ) -> None:
        token, head, part = map(lax.axis_index, ("token", "head", "part"))
        sequence, column = sequences[token], columns[token, head]
        ours, channels = (jnp.maximum(sequence, 0), div(head, group)), pl.ds(part * width, width)
        weighted, total, peak = add_up(means.at[ours], log_weights.at[ours], column, channels)
        if sinks is not None:
            total += jnp.exp2(sinks[head] * math.log2(math.e) - peak)
        mean = weighted / total
        real = jnp.full(width, sequence) >= 0
        mean = jnp.where(real, mean, 0).astype(out.dtype)
        if stage is None:
            out[token, head, channels] = mean
        else:
            hopper.store_vector(out.at[token, head, channels], mean, stage)

    add_up, width = (_one_by_one, dim) if splits % TILE else (_as_a_tile, 32)
    return hopper.kernel(
        merge_splits,
        grid={"token": tokens, "head": heads, "part": dim // width},
        infer_layouts=False,
        scratch_types=[None if splits % TILE else plgpu.SMEM((width,), means.dtype)],
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), means.dtype),
    )(means, log_weights, sequences, columns, sinks)


def _one_by_one(means: Ref, log_weights: Ref, column: Array, channels: Any) -> Sums:
    splits = range(means.shape[0])
    logs = [log_weights[split, column] for split in splits]
    vectors = [load_vector(means.at[split, column, channels]) for split in splits]
    return _sums(logs, vectors)


def _sums(logs: Sequence[Array], vectors: Sequence[Array]) -> Sums:
    peak = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    return reduce(jnp.add, map(jnp.multiply, weights, vectors)), reduce(jnp.add, weights), peak


def _as_a_tile(means: Ref, log_weights: Ref, column: Array, channels: Any) -> Sums:
    """Many splits are spread over the lanes, which would each take microseconds over them all."""
    layout = plgpu.Layout.WGMMA
    tile = plgpu.load(means.at[:, column, channels], layout=layout, optimized=False)
    logs = plgpu.load(log_weights.at[:, column], layout=layout.reduce(1), optimized=False)
    logs = lax.broadcast_in_dim(logs, tile.shape, [0])
    peak = logs.max(axis=0)
    weights = jnp.exp2(logs - lax.broadcast_in_dim(peak, tile.shape, [1]))
    return (weights * tile.astype(jnp.float32)).sum(axis=0), weights.sum(axis=0), peak
