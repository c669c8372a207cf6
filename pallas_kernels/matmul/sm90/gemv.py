"""A matrix-vector multiplication, in which each thread block computes the input row for itself.

A thread block takes 64 outputs over one split of the inputs. It asks for its first weights, and
while they arrive it computes the norm or the activation before the matmul. For a norm, every block
reads all the row's operands, which would cost too much for more than one row.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul.epilogues import load_gated
from pallas_kernels.matmul.gated import Gated
from pallas_kernels.matmul.sm90 import tuning
from pallas_kernels.matmul.sm90.stream import Buffers, Combine, Stream
from pallas_kernels.matmul.sm90.weights import TILE
from pallas_kernels.mosaic import common, hopper, internals
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, Ref
from pallas_kernels.norm import mosaic as norm
from pallas_kernels.norm.types import Normed

type Row = Float[Array, "1 inputs"] | Normed | Gated

MAX_INPUTS = 32768  # the row shares a block's memory with the stages


def matmul(
    x: Row, weights: tuning.Streamed, combine: Combine | None = None
) -> tuple[Float[Array, "splits 1 outputs"], tuple[Array, Array | None] | None]:
    """Returns float32 partial sums, or `combine` of a gate and an up as one split.

    For a `Normed` row, it also returns what `add_norm` would.
    """
    dtype: DTypeLike = x.dtype if combine else jnp.float32
    plan = tuning.plan(1, weights, split_k=combine is None, fused=isinstance(x, Normed))
    inputs = weights.inputs
    span = inputs if isinstance(x, Normed) else plan.span(inputs)

    def gemv(
        x: Ref,
        weights: tuning.Streamed,
        out_ref: Ref,
        settled: Ref,
        buffers: Buffers,
        rows: Ref,
        barriers: Ref,
    ) -> None:
        tile, split = map(lax.axis_index, ("tile", "split"))
        stream = Stream(plan, buffers, weights, (0, tile))
        row, ready = rows.at[stream.wg], barriers.at[stream.wg]
        origin = lax.min(stream.origin, inputs - span)
        if isinstance(x, Normed):
            hidden, normed = norm.settle(x, 0, meanwhile=stream.start)
            norm.store(row, normed)
            plgpu.barrier_arrive(ready)
            norm.store_once((tile == 0) & (split == 0), settled, (hidden, normed))
        else:
            stream.start()
            internals.await_inputs()
            if isinstance(x, Gated):
                pieces = (pl.ds(origin + own.start, own.size) for own in norm.pieces(span))
                norm.store(row, [load_gated(x, 0, columns) for columns in pieces])
                plgpu.barrier_arrive(ready)
            else:
                hopper.copy_run(x.at[0, pl.ds(origin, span)], row, ready)

        def store(out: Float[Array, "tile rows"]) -> None:
            target = out_ref.at[split, 0, pl.ds(tile * TILE, TILE)]
            common.store_small(target, out.max(axis=1))  # the 8 rows are equal

        plgpu.barrier_wait(ready)
        stream.finish(combine, store, (row, origin))

    threads: dict[str, Any] = {"num_threads": plan.warpgroups, "thread_name": "wg"}
    return common.kernel(
        gemv,
        grid={"tile": weights.outputs // TILE, "split": plan.splits},
        out_type=(
            jax.ShapeDtypeStruct((plan.splits, 1, weights.outputs), dtype),
            norm.results(x) if isinstance(x, Normed) else None,
        ),
        scratch_types=[
            Buffers.of(plan, SWIZZLE_ROWS, weights, copies_x=False),
            plgpu.SMEM((plan.warpgroups, span), x.dtype),
            plgpu.Barrier(num_barriers=plan.warpgroups),
        ],
        **(threads if plan.warpgroups > 1 else {}),  # a norm's sums need there to be no such axis
    )(x, weights)
