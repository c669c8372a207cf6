"""The main loop of the memory-bound matmuls, which streams weights through shared memory.

The weights are wgmma's left operand and the rows its columns, so nothing is padded to 64 rows. A
thread block takes 64 outputs over one split of the inputs. Each of its warpgroups loads and
multiplies a part of that split, and the first adds up their results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.grouped import Grouped
from pallas_kernels.matmul.sm90.grouped import GroupedWeights
from pallas_kernels.matmul.sm90.tuning import Plan, Streamed
from pallas_kernels.matmul.sm90.weights import TILE, Place, Weights
from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import WGMMA, Ref, across, div, rem, swizzled
from pallas_kernels.quantized import weights_only

type Combine = Callable[[Array, Array], Array]  # of a gate's result and an up's


def streamed(
    weight: Any, matrices: int, bias: Array | None = None, interleaved: bool = False
) -> Streamed:
    """A weight in any format, with the loader for it."""
    if not isinstance(weight, Grouped):
        return Weights.of(weights_only(weight), matrices, bias, interleaved)
    assert bias is None and not interleaved
    return GroupedWeights.of(weight, matrices)


class Buffers(NamedTuple):
    x: Ref  # [slots, rows, size]
    weights: Ref
    filled: Ref
    exponents: Ref  # of MXFP4, for the whole tile, and their barrier
    partials: Ref  # the other warpgroups' sums, and their barrier

    @classmethod
    def of(cls, plan: Plan, rows: int, weights: Any, *, copies_x: bool) -> Self:
        slots, partials = plan.warpgroups * plan.stages, None
        if others := plan.warpgroups - 1:
            shape = others, weights.matrices, TILE, rows
            sums = plgpu.SMEM(shape, jnp.float32, transforms=swizzled(jnp.float32, 4 * rows))
            partials = sums, plgpu.Barrier(num_arrivals=others)
        return cls(
            weights.x_buffers(slots, rows, plan.size),
            weights.buffers(slots, plan.size),
            plgpu.Barrier(num_arrivals=copies_x + weights.copies, num_barriers=slots),
            weights.exponent_buffers() if weights.packed else None,
            partials,
        )


class Stream:
    """One warpgroup's part of a matmul, in a kernel with the axes "split" and "wg".

    The rows are copied from `x` beside the weights. Or `finish` takes one row in shared memory.
    """

    def __init__(
        self,
        plan: Plan,
        buffers: Buffers,
        weights: Any,
        place: Place,
        x: Ref | None = None,
        *,
        once: bool = True,  # whether no other tile of rows is likely to want these weights
    ) -> None:
        self._plan, self._buffers, self._weights = plan, buffers, weights
        self._place, self._x, self._once = place, x, once
        self.wg = lax.axis_index("wg") if plan.warpgroups > 1 else jnp.int32(0)
        part = lax.axis_index("split") * plan.warpgroups + self.wg
        self._first, stop = (
            div(weights.inputs // plan.size * (part + end), plan.splits * plan.warpgroups)
            for end in (0, 1)
        )
        self._steps = stop - self._first
        self.origin = self._first * plan.size  # its first input

    def start(self) -> None:
        """Loads the first stages. Only their rows wait for the kernel before this one."""
        if exponents := self._buffers.exponents:
            pl.when(self.wg == 0)(lambda: self._weights.load_exponents(self._place, *exponents))
        first_stages = pl.loop(0, jnp.minimum(self._plan.stages, self._steps))
        first_stages(self._load_weights)
        if self._x is not None:
            internals.await_inputs()
            first_stages(self._load_rows)

    def finish(
        self,
        combine: Combine | None,
        store: Callable[[Float[Array, "tile rows"]], None],
        row: tuple[Ref, Array | int] | None = None,  # and the input that it starts at
    ) -> None:
        buffers, weights, stages = self._buffers, self._weights, self._plan.stages
        exponents, landed = buffers.exponents or (None, None)

        def spread(step: Array) -> None:
            """Writes a step's part of the one row where the tensor cores read it."""
            if row is not None:
                first = self.origin + step * self._plan.size - row[1]
                weights.spread(row[0], first, buffers.x.at[self._slot(step)])

        def take(step: Array) -> tuple[Array, Any, Ref]:
            slot = self._slot(step)
            plgpu.barrier_wait(buffers.filled.at[slot])
            return self._first + step, weights.stage(buffers.weights, slot), buffers.x.at[slot]

        def refill(step: Array) -> None:
            @pl.when(step + stages < self._steps)
            def _() -> None:
                if weights.converts:
                    plgpu.commit_smem()  # every warp has read the stage into its registers
                self._load_weights(step + stages)
                if self._x is not None:
                    self._load_rows(step + stages)

        def accumulate(*accs: Ref) -> list[Array]:
            spread(jnp.int32(0))

            @pl.loop(0, self._steps)
            def _(step: Array) -> None:
                block, stage, x = take(step)
                weights.multiply(accs, block, stage, exponents, x)
                if row is not None:
                    pl.when(step + 1 < self._steps)(lambda: spread(step + 1))
                plgpu.wgmma_wait(0)
                refill(step)

            return [acc[...] for acc in accs]

        def add_columns(step: Array, sums: list[Array]) -> list[Array]:
            spread(step)
            block, stage, x = take(step)
            of_matrix = partial(weights.sums_by_column, block, stage, exponents, x=x)
            sums = [own + of_matrix(matrix) for matrix, own in enumerate(sums)]
            refill(step)
            return sums

        def add_groups(step: Array, sums: list[Array]) -> list[Array]:
            _, stage, x = take(step)
            sums = [weights.add_by_group(own, stage, m, x) for m, own in enumerate(sums)]
            refill(step)
            return sums

        def finish(sums: list[Array]) -> None:
            finished = [finisher(own) for finisher, own in zip(finishers, sums, strict=True)]
            store(combine(*finished) if combine else finished[0])

        finishers = [weights.finisher(self._place, matrix) for matrix in range(weights.matrices)]
        if landed is not None:
            plgpu.barrier_wait(landed)
        shape = (TILE, buffers.x.shape[1])
        zeros = [plgpu.layout_cast(jnp.zeros(shape), WGMMA)] * weights.matrices
        if row is not None and weights.by_column:
            columns = lax.fori_loop(0, self._steps, add_columns, zeros)
            sums = [across(own.sum(axis=1), shape[1]) for own in columns]
        elif weights.scales_sums(shape[1]):
            sums = lax.fori_loop(0, self._steps, add_groups, zeros)
        else:
            sums = pl.run_scoped(accumulate, *[plgpu.ACC(shape, jnp.float32)] * weights.matrices)
        self._add_up(sums, then=finish)

    def _slot(self, step: Array) -> Array:
        return self.wg * self._plan.stages + rem(step, self._plan.stages)

    def _load_weights(self, step: Array) -> None:
        buffers, slot = self._buffers, self._slot(step)
        stage, filled = self._weights.stage(buffers.weights, slot), buffers.filled.at[slot]
        self._weights.load(self._place, self._first + step, stage, filled, once=self._once)

    def _load_rows(self, step: Array) -> None:
        buffers, slot, size = self._buffers, self._slot(step), self._plan.size
        rows: Ref = self._x
        inputs = rows.at[:, pl.ds((self._first + step) * size, size)]
        plgpu.copy_gmem_to_smem(inputs, buffers.x.at[slot], buffers.filled.at[slot])

    def _add_up(self, sums: list[Array], then: Callable[[list[Array]], None]) -> None:
        """Adds up every warpgroup's sums in the first one, which passes them to `then`."""
        if self._buffers.partials is None:
            return then(sums)
        buffer, written = self._buffers.partials

        @pl.when(self.wg > 0)
        def _() -> None:
            for matrix, own in enumerate(sums):
                buffer[self.wg - 1, matrix] = own
            plgpu.barrier_arrive(written)

        @pl.when(self.wg == 0)
        def _() -> None:
            plgpu.barrier_wait(written)
            load, others = partial(plgpu.load, layout=plgpu.Layout.WGMMA), range(buffer.shape[0])
            then([sum((load(buffer.at[i, m]) for i in others), own) for m, own in enumerate(sums)])
