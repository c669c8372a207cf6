"""The GEMV of one token with each of its experts. A thread block takes 64 outputs of one."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.matmul.sm90 import mxfp4, tuning
from pallas_kernels.matmul.sm90.stream import Buffers, Combine, Stream
from pallas_kernels.matmul.sm90.weights import TILE
from pallas_kernels.mosaic import common, hopper, internals
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, WGMMA, Ref


def mix(
    x: Float[Array, "1 hidden"],
    chosen: Int[Array, "1 k"],
    factors: Float[Array, "1 k"],
    matrices: tuple[tuple[tuning.Streamed, Combine], tuning.Streamed],
    count: int,
) -> Float[Array, "k 1 hidden"]:
    """Each choice's output times its factor, and zeros for one outside the `count` experts.

    The second kernel starts only once the first has its inputs, so it knows its experts at once.
    """
    (gate_up, glu), down = matrices
    inner = _matmul(x, chosen, None, gate_up, glu, count)
    return _matmul(inner.reshape(len(inner), -1), chosen, factors, down, None, count)


def _matmul(
    x: Float[Array, "_rows inputs"],  # one for all choices, or one for each
    chosen: Int[Array, "1 k"],
    factors: Float[Array, "1 k"] | None,
    weights: tuning.Streamed,
    glu: Combine | None,
    count: int,
) -> Float[Array, "k 1 outputs"]:
    k = chosen.shape[1]
    plan = tuning.plan(1, weights, split_k=False, row_tiles=k)

    def fill_row(source: Ref, row: Ref, ready: Ref) -> None:
        if weights.packed:
            mxfp4.copy_arranged(source, row)
            plgpu.barrier_arrive(ready)
        else:
            hopper.copy_run(source, row, ready)

    def expert_gemv(
        x: Ref,
        chosen: Ref,
        factors: Ref,
        weights: Ref,
        out: Ref,
        buffers: Buffers,
        row: Ref,
        ready: Ref,
    ) -> None:
        choice, tile, wg = map(lax.axis_index, ("choice", "tile", "wg"))
        target = out.at[choice, 0, pl.ds(tile * TILE, TILE)]
        if glu:
            internals.await_inputs(next_may_start=False)
        expert, factor = chosen[0, choice], 1 if factors is None else factors[0, choice]
        stream = Stream(plan, buffers, weights, (expert, tile))
        exists = (expert >= 0) & (expert < count)
        pl.when(exists)(stream.start)
        internals.await_inputs()

        @pl.when(exists)
        def _() -> None:
            pl.when(wg == 0)(lambda: fill_row(x.at[0 if glu else choice], row, ready))
            plgpu.barrier_wait(ready)
            stream.finish(
                glu, lambda sums: common.store_small(target, sums.max(1) * factor), (row, 0)
            )

        @pl.when(~exists & (wg == 0))
        def _() -> None:
            common.store_small(target, plgpu.layout_cast(jnp.zeros(TILE), WGMMA.reduce(1)))

    return common.kernel(
        expert_gemv,
        grid={"choice": k, "tile": weights.outputs // TILE, "split": 1},
        out_type=jax.ShapeDtypeStruct((k, 1, weights.outputs), x.dtype if glu else jnp.float32),
        scratch_types=[
            Buffers.of(plan, SWIZZLE_ROWS, weights, copies_x=False),
            plgpu.SMEM((weights.inputs,), x.dtype),
            plgpu.Barrier(),
        ],
        num_threads=plan.warpgroups,
        thread_name="wg",
    )(x, chosen, factors, weights)
