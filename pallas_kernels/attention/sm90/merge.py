"""Merges the decode kernel's splits: each is a mean of values, with the log of its weight.

A few splits are added one by one. Many would take microseconds that way, so they are a matmul.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.spans import sink_weight
from pallas_kernels.mosaic import common, hopper
from pallas_kernels.mosaic.common import LANES, SWIZZLE_ROWS, SWIZZLED, Ref, div, load_vector

TILE = 64  # the matmul takes a multiple of this many splits
_CHANNELS = 64  # of one matmul

type Means = Float[Array, "seqs kv_heads splits columns dim"]
type Merged = Float[Array, "tokens heads dim"]


def merge(
    means: Means,
    log_weights: Float[Array, "seqs kv_heads splits columns"],
    sequences: Int[Array, " tokens"],  # -1 for padding
    columns: Int[Array, "tokens heads"],
    sinks: Float[Array, " heads"] | None,
) -> Merged:
    _, _, splits, _, dim = means.shape
    how = _as_matmul if splits % TILE == 0 else _in_xla if dim % LANES else _one_by_one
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
        mean = _mean(
            [log_weights[*ours, split, column] for split in range(splits)],
            [load_vector(means.at[*ours, split, column]) for split in range(splits)],
            None if sinks is None else sinks[head],
        )
        out[token, head] = jnp.where(jnp.full(dim, sequence) >= 0, mean, 0).astype(out.dtype)

    return common.kernel(
        merge_splits,
        grid={"token": tokens, "head": heads},
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), means.dtype),
    )(means, log_weights, sequences, columns, sinks)


def _in_xla(
    means: Means, log_weights: Array, sequences: Array, columns: Array, sinks: Array | None
) -> Merged:
    """Adds the splits in XLA, where there are too few channels to spread over a warpgroup."""
    heads, kv_heads = columns.shape[1], means.shape[1]
    ours = sequences[:, None], jnp.arange(heads) // (heads // kv_heads), slice(None), columns
    logs, vectors = (jnp.unstack(x[ours], axis=2) for x in (log_weights[..., None], means))
    mean = _mean(logs, vectors, None if sinks is None else sinks[:, None])
    return jnp.where(sequences[:, None, None] >= 0, mean, 0).astype(means.dtype)


def _as_matmul(
    means: Means, log_weights: Array, sequences: Array, columns: Array, sinks: Array | None
) -> Merged:
    """The channels are wgmma's rows. It takes at least 8 columns, which are all the same."""
    (tokens, heads), (_, kv_heads, splits, _, dim) = columns.shape, means.shape
    per_row = plgpu.Layout.WGMMA.reduce(1)

    def merge_splits(
        means: Ref,
        log_weights: Ref,
        sequences: Ref,
        columns: Ref,
        sinks: Ref,
        out: Ref,
        *,
        means_smem: Ref,
        landed: Ref,
        weights_smem: Ref,
    ) -> None:
        token, head, part = map(lax.axis_index, ("token", "head", "part"))
        sequence, column = sequences[token], columns[token, head]
        target = out.at[token, head, pl.ds(part * _CHANNELS, _CHANNELS)]

        @pl.when(sequence < 0)
        def _() -> None:
            zeros = plgpu.layout_cast(jnp.zeros(_CHANNELS, out.dtype), per_row)
            common.store_small(target, zeros)

        @pl.when(sequence >= 0)
        def _() -> None:
            ours = pl.ds((sequence * kv_heads + div(head, heads // kv_heads)) * splits, splits)
            channels = pl.ds(column * dim + part * _CHANNELS, _CHANNELS)
            plgpu.copy_gmem_to_smem(means.at[ours, channels], means_smem, landed)
            logs = plgpu.load(log_weights.at[ours, column], layout=per_row, optimized=False)
            logs = common.across(logs, SWIZZLE_ROWS)
            row_max = logs.max(axis=0)
            weights = jnp.exp2(logs - common.down(row_max, splits)).astype(out.dtype)
            hopper.store_transposed(weights_smem, weights)
            row_sum = weights.astype(jnp.float32).sum(axis=0)
            if sinks is not None:
                row_sum += sink_weight(sinks[head], row_max)

            plgpu.barrier_wait(landed)
            weighted = hopper.matmul(means_smem.transpose((1, 0)), weights_smem.transpose((1, 0)))
            mean = weighted / common.down(row_sum, _CHANNELS)
            common.store_small(target, mean.max(axis=1))

    return common.kernel(
        merge_splits,
        grid={"token": tokens, "head": heads, "part": dim // _CHANNELS},
        out_type=jax.ShapeDtypeStruct((tokens, heads, dim), means.dtype),
        scratch_types={
            "means_smem": plgpu.SMEM((splits, _CHANNELS), means.dtype, transforms=SWIZZLED),
            "landed": plgpu.Barrier(),
            "weights_smem": plgpu.SMEM((SWIZZLE_ROWS, splits), means.dtype, transforms=SWIZZLED),
        },
    )(
        means.reshape(-1, means.shape[3] * dim),
        lax.collapse(log_weights, 0, 3),
        sequences,
        columns,
        sinks,
    )


def _mean(logs: Sequence[Array], vectors: Sequence[Array], sink: Array | None) -> Array:
    row_max = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - row_max) for log in logs]
    row_sum = reduce(jnp.add, weights)
    row_sum += 0 if sink is None else sink_weight(sink, row_max)
    return reduce(jnp.add, map(jnp.multiply, weights, vectors)) / row_sum
