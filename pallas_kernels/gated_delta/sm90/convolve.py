"""Prefill's convolution, SiLU and L2 norm, with a thread block for each chunk and head.

A window in shared memory holds the chunk's inputs, below the ones that came before them. Each tap
reads it from one row further down, so it cannot be swizzled.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kv_layout import StateGroup
from pallas_kernels.backend import BackendError
from pallas_kernels.gated_delta.reference import NORM_EPS
from pallas_kernels.gated_delta.slots import History
from pallas_kernels.gated_delta.sm90.chunks import CHUNK, Chunks
from pallas_kernels.gated_delta.sm90.tiles import OPERAND, operand_buffer, publish, spread
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import Ref, iota

_SKEW = 8  # unused channels in each row of the window, which put eight rows in different banks

type Heads = Float[Array, "chunks heads size dim"]


def convolve(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    history: History,
    chunks: Chunks,
    group: StateGroup,
) -> tuple[Heads, Heads, Heads]:
    """Returns the queries, keys and values, in chunks."""
    taps, past, count = group.conv_taps, group.conv_taps - 1, len(chunks.sizes)
    if taps > CHUNK:
        raise BackendError(f"the mosaic kernels need {CHUNK} taps at most, not {taps}")
    lead = pl.cdiv(taps, 8) * 8  # rows above the chunk's, whose copy must land on 128 bytes
    history = jnp.pad(history, ((0, 0), (lead - past, 0), (0, 0)))
    # Beyond the last token or channel TMA reads zeros, but a box may not be larger than its array.
    x = jnp.pad(x, ((0, max(CHUNK - len(x), 0)), (0, 0)))

    def part(first_channel: int, heads: int, dim: int, length: float | None) -> Heads:
        """Each head is normed to this length, if one is given."""
        shape = (CHUNK, dim)

        def gated_delta_convolve(
            x_ref: Ref,
            weight_ref: Ref,
            history_ref: Ref,
            chunks: Chunks,
            out_ref: Ref,
            *,
            window: Ref,
            out_smem: Ref,
            landed: Ref,
        ) -> None:
            chunk, head = lax.axis_index("chunk"), lax.axis_index("head")
            owner, start, size = chunks.owners[chunk], chunks.starts[chunk], chunks.sizes[chunk]
            left = first_channel + head * dim

            def load(source: Ref, row: Array | int, rows: pl.Slice) -> None:
                box = pl.ds(row, rows.size), pl.ds(left, dim + _SKEW)
                plgpu.copy_gmem_to_smem(source.at[box], window.at[rows], landed)

            def weighted(tap: int) -> Array:
                own = window.at[pl.ds(lead - past + tap, CHUNK), pl.ds(0, dim)]
                inputs = plgpu.load(own, layout=plgpu.Layout.WGMMA, optimized=False)
                weights = spread(weight_ref.at[tap, pl.ds(left, dim)], shape, 1)
                return inputs.astype(jnp.float32) * weights

            @pl.when(size > 0)
            def _() -> None:
                load(x_ref, start, pl.ds(lead, CHUNK))
                lax.cond(
                    chunk == chunks.firsts[owner],
                    lambda: load(history_ref.at[owner], 0, pl.ds(0, lead)),
                    lambda: load(x_ref, start - lead, pl.ds(0, lead)),
                )
                plgpu.barrier_wait(landed)

                out = jax.nn.silu(sum(map(weighted, range(past)), weighted(past)))
                if length is not None:
                    scale = length * lax.rsqrt((out * out).sum(axis=1) + NORM_EPS)
                    out *= lax.broadcast_in_dim(scale, shape, [0])
                publish(out_smem, jnp.where(iota(shape, 0) < size, out, 0))
                plgpu.copy_smem_to_gmem(out_smem, out_ref.at[chunk, head])
                plgpu.wait_smem_to_gmem(0)

        return common.kernel(
            gated_delta_convolve,
            grid={"chunk": count, "head": heads},
            out_type=jax.ShapeDtypeStruct((count, heads, *shape), OPERAND),
            scratch_types={
                "window": plgpu.SMEM((lead + CHUNK, dim + _SKEW), x.dtype),
                "out_smem": operand_buffer(*shape),
                "landed": plgpu.Barrier(num_arrivals=2),
            },
        )(x, weight.T, history, chunks)

    keys = group.key_heads * group.key_dim
    return (
        part(0, group.key_heads, group.key_dim, group.key_dim**-0.5),
        part(keys, group.key_heads, group.key_dim, 1.0),
        part(2 * keys, group.heads, group.value_dim, None),
    )
