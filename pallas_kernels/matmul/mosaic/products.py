"""The kernel behind every Mosaic product. It streams the weights through shared memory.

The weights are wgmma's left operand and the rows its columns, so nothing is padded to 64 rows. A
thread block takes 64 outputs of one tile of rows over one split of the inputs. Each of its
warpgroups loads and multiplies a part of that split, and the first adds up their results.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.hopper import Ref, div, rem
from pallas_kernels.matmul.mosaic import tuning
from pallas_kernels.matmul.mosaic.weights import STRIP, TILE, Weights


def suits(outputs: int, inputs: int) -> bool:
    return not (outputs % TILE or inputs % STRIP)


def products(
    x: Float[Array, "tiles rows inputs"],
    weights: Weights,
    combine: Callable[[Array, Array], Array] | None = None,
    experts: Int[Array, " tiles"] | None = None,
) -> Float[Array, "terms tiles*rows outputs"]:
    """The product with one matrix, or `combine` of those with two.

    A tile whose expert is negative is neither read nor written. A plain product of few rows comes
    as float32 terms, so that it has a thread block for each SM. Any other is one term.
    """
    row_tiles, rows, inputs = x.shape
    as_terms = combine is None and experts is None and rows <= tuning.FEW_ROWS
    dtype: DTypeLike = jnp.float32 if as_terms else x.dtype
    splits, warpgroups, size, stages = tuning.plan(rows, inputs, weights, as_terms=as_terms)

    def few_row_matmul(
        x_ref: Ref,
        weights: Weights,
        experts: Ref,
        out_ref: Ref,
        *,
        x_smem: Ref,
        w_smem: Ref,
        filled: Ref,
        partials: tuple[Ref, Ref] | None,
        out_smem: Ref,
    ) -> None:
        tile, split, wg = map(lax.axis_index, ("tile", "split", "wg"))
        row_tile = lax.axis_index("rows") if row_tiles > 1 else 0
        own_rows, ours = pl.ds(row_tile * rows, rows), pl.ds(tile * TILE, TILE)
        first, stop = (
            div(inputs // size * (split * warpgroups + wg + end), splits * warpgroups)
            for end in (0, 1)
        )
        steps = stop - first
        place = (0 if experts is None else experts[row_tile]), tile

        def slot_of(step: Array) -> Array:
            return wg * stages + rem(step, stages)

        def load(step: Array) -> None:
            slot, block = slot_of(step), pl.ds((first + step) * size, size)
            weights.load(place, first + step, w_smem.at[slot], filled.at[slot])
            plgpu.copy_gmem_to_smem(x_ref.at[own_rows, block], x_smem.at[slot], filled.at[slot])

        def accumulate(*accs: Ref) -> list[Array]:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                slot = slot_of(step)
                plgpu.barrier_wait(filled.at[slot])
                for matrix, acc in enumerate(accs):
                    own = w_smem.at[slot, matrix]
                    weights.multiply(acc, place, matrix, first + step, own, x_smem.at[slot])
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < steps)
                def _() -> None:
                    if weights.scales is not None:
                        plgpu.commit_smem()  # every warp has read the stage into its registers
                    load(step + stages)

            return [acc[...] for acc in accs]

        @pl.when(place[0] >= 0)
        def _() -> None:
            pl.loop(0, jnp.minimum(stages, steps))(load)
            finishers = [weights.finisher(place, matrix) for matrix in range(weights.matrices)]
            accs = [plgpu.ACC((TILE, rows), jnp.float32)] * weights.matrices
            sums = pl.run_scoped(accumulate, *accs)

            def store(sums: list[Array]) -> None:
                finished = [finish(own) for finish, own in zip(finishers, sums, strict=True)]
                hopper.store_transposed(out_smem, combine(*finished) if combine else finished[0])
                plgpu.copy_smem_to_gmem(out_smem, out_ref.at[split, own_rows, ours])
                plgpu.wait_smem_to_gmem(0)

            if partials is None:
                store(sums)
            else:
                _add_up(sums, wg, *partials, then=store)

    grid, slots = {"tile": weights.outputs // TILE, "split": splits}, warpgroups * stages
    partials = None
    if others := warpgroups - 1:
        buffer = plgpu.SMEM((others, weights.matrices, TILE, rows), jnp.float32)
        partials = buffer, plgpu.Barrier(num_arrivals=others)
    return hopper.kernel(
        few_row_matmul,
        grid={"rows": row_tiles, **grid} if row_tiles > 1 else grid,
        out_type=jax.ShapeDtypeStruct((splits, row_tiles * rows, weights.outputs), dtype),
        scratch_types={
            "x_smem": plgpu.SMEM(
                (slots, rows, size), x.dtype, transforms=weights.input_transforms()
            ),
            "w_smem": weights.buffers(slots, size),
            "filled": plgpu.Barrier(num_arrivals=1 + weights.copies, num_barriers=slots),
            "partials": partials,
            "out_smem": plgpu.SMEM((rows, TILE), dtype, transforms=hopper.swizzled(dtype)),
        },
        num_threads=warpgroups,
        thread_name="wg",
    )(weights.arrange(x.reshape(-1, inputs)), weights, experts)


def _add_up(
    sums: list[Array], wg: Array, buffer: Ref, written: Ref, then: Callable[[list[Array]], None]
) -> None:
    """The first warpgroup goes on with every warpgroup's sums."""

    @pl.when(wg > 0)
    def _() -> None:
        for matrix, own in enumerate(sums):
            buffer[wg - 1, matrix] = own
        plgpu.barrier_arrive(written)

    @pl.when(wg == 0)
    def _() -> None:
        plgpu.barrier_wait(written)
        others = range(buffer.shape[0])
        then([sum((buffer[i, matrix] for i in others), own) for matrix, own in enumerate(sums)])
