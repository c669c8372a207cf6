"""One token with each of its experts, on Hopper. A thread block takes 64 rows of one matrix."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.reference import Experts
from pallas_kernels.matmul.sm90 import mxfp4, tuning
from pallas_kernels.matmul.sm90.mxfp4_row import MXFP4Row
from pallas_kernels.matmul.sm90.stream import Buffers, Combine, Stream, streamed
from pallas_kernels.matmul.sm90.tuning import Streamed
from pallas_kernels.matmul.sm90.weights import TILE
from pallas_kernels.mosaic import common, hopper, internals
from pallas_kernels.mosaic.common import SWIZZLE_ROWS, WGMMA, Ref
from pallas_kernels.quantized import MXFP4, Quantized

# Of 32 values. With one in each lane, they can be loaded with a stride.
_ONE_A_LANE = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


def mix(
    x: Float[Array, "1 hidden"],
    chosen: Int[Array, "1 k"],
    factors: Float[Array, "1 k"],
    experts: Experts,
) -> Float[Array, "k 1 hidden"]:
    """Each choice's output times its factor, and zeros for one outside the experts.

    The second kernel starts only once the first has its inputs, so it knows its experts at once.
    """
    gate_up = _streamed(experts.gate_up, 2, experts.gate_up_bias, experts.interleaved)
    down = _streamed(experts.down, 1, experts.down_bias, interleaved=False)
    inner = _matmul(x, chosen, None, gate_up, experts.glu, experts.count)
    return _matmul(inner.reshape(len(inner), -1), chosen, factors, down, None, experts.count)


def _streamed(
    weight: Array | Quantized, matrices: int, bias: Array | None, interleaved: bool
) -> Streamed:
    """Interleaved MXFP4 goes as one matrix, whose rows are a gate's and an up's in turn.

    That makes twice as many thread blocks, which share the work of converting more evenly.
    """
    if isinstance(weight, MXFP4):
        return MXFP4Row.of(weight, 1 if interleaved else matrices, bias)
    return streamed(weight, matrices, bias, interleaved)


def _matmul(
    x: Float[Array, "_rows inputs"],  # one for all choices, or one for each
    chosen: Int[Array, "1 k"],
    factors: Float[Array, "1 k"] | None,
    weights: Streamed,
    glu: Combine | None,
    count: int,
) -> Float[Array, "k 1 outputs"]:
    k = chosen.shape[1]
    plan = tuning.plan(1, weights, split_k=False, row_tiles=k)
    alternates = glu is not None and weights.matrices == 1  # between a gate's row and an up's
    size, layout = (TILE // 2, _ONE_A_LANE) if alternates else (TILE, WGMMA.reduce(1))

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
        both: Ref,
    ) -> None:
        choice, tile, wg = map(lax.axis_index, ("choice", "tile", "wg"))
        target = out.at[choice, 0, pl.ds(tile * size, size)]
        if glu:
            internals.await_inputs(next_may_start=False)
        expert, factor = chosen[0, choice], 1 if factors is None else factors[0, choice]
        stream = Stream(plan, buffers, weights, (expert, tile))
        exists = (expert >= 0) & (expert < count)
        pl.when(exists)(stream.start)
        internals.await_inputs()

        def store(sums: Float[Array, "tile 8"]) -> None:
            own = sums.max(axis=1)  # the 8 columns are equal
            if glu and alternates:
                common.store_small(both, own)
                own = glu(*(common.load_columns(both, size, half, layout) for half in range(2)))
            common.store_small(target, own * factor)

        @pl.when(exists)
        def _() -> None:
            pl.when(wg == 0)(lambda: fill_row(x.at[0 if glu else choice], row, ready))
            plgpu.barrier_wait(ready)
            stream.finish(None if alternates else glu, store, (row, 0))

        @pl.when(~exists & (wg == 0))
        def _() -> None:
            common.store_small(target, plgpu.layout_cast(jnp.zeros(size), layout))

    return common.kernel(
        expert_gemv,
        grid={"choice": k, "tile": weights.outputs // TILE, "split": 1},
        out_type=jax.ShapeDtypeStruct(
            (k, 1, weights.outputs // TILE * size), x.dtype if glu else jnp.float32
        ),
        scratch_types=[
            Buffers.of(plan, SWIZZLE_ROWS, weights, copies_x=False),
            plgpu.SMEM((weights.inputs,), x.dtype),
            plgpu.Barrier(),
            plgpu.SMEM((TILE,), jnp.float32) if alternates else None,
        ],
        num_threads=plan.warpgroups,
        thread_name="wg",
    )(x, chosen, factors, weights)
