"""Merges many splits as one wgmma."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention.mosaic.merge import Means, Merged
from pallas_kernels.attention.spans import sink_weight
from pallas_kernels.mosaic import common, hopper, internals
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, SWIZZLED, Ref, div

_CHANNELS = 64  # of one matmul


def as_matmul(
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
        internals.await_inputs()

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
