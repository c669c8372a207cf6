"""The weights of a matmul, on their way from global memory to the tensor cores.

A stage is 64 outputs by one block of inputs, of each matrix. Every format lands in shared memory
as it is stored. wgmma reads bfloat16 from there, and others are converted in registers, except by
`FP8Row`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.matmul.sm90 import mxfp4
from pallas_kernels.mosaic import common, hopper, internals
from pallas_kernels.mosaic.common import STRIP, Ref
from pallas_kernels.quantized import FP8, MXFP4, MXFP4_BLOCK

TILE = 64  # outputs

type Place = tuple[Array | int, Array]  # an expert, and a tile of its outputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """The `matrices` of each expert that share an input: one, or a gate and an up.

    Each array is a reshaping of what is stored: `[experts * matrices, outputs, width]`, or
    `[experts, outputs, matrices * width]` if the matrices' rows are interleaved. MXFP4's
    exponents have one row for each tile of outputs.
    """

    values: Ref
    scales: Ref | None
    bias: Ref | None
    matrices: int = field(metadata={"static": True})
    interleaved: bool = field(metadata={"static": True})

    by_column = False  # whether one row's columns differ, so that `sums_by_column` must take them

    @classmethod
    def of(
        cls,
        weight: Float[Array, "*experts rows inputs"] | FP8 | MXFP4,
        matrices: int = 1,
        bias: Float[Array, "*experts rows"] | None = None,
        interleaved: bool = False,
    ) -> Self:
        *experts, rows, _ = weight.shape
        shape = ((experts or [1])[0] * (1 if interleaved else matrices), rows // matrices, -1)
        values, scales = weight if isinstance(weight, FP8 | MXFP4) else (weight, None)
        values, scales, bias = jax.tree.map(lambda x: x.reshape(shape), (values, scales, bias))
        if isinstance(weight, MXFP4):
            scales = scales.reshape(shape[0], shape[1] // TILE, -1)
        return cls(values, scales, bias, matrices, interleaved)  # type: ignore[call-arg]

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def copies(self) -> int:
        """How many copies fill one stage."""
        return self.matrices if self.interleaved else 1

    @property
    def packed(self) -> bool:
        """Whether a byte of `values` holds two inputs."""
        return self.values.dtype == jnp.uint8

    @property
    def converts(self) -> bool:
        return self.scales is not None

    @property
    def inputs(self) -> int:
        return self.values.shape[2] // self.copies * (2 if self.packed else 1)

    @property
    def exponent_bytes(self) -> int:
        """The size of one tile's MXFP4 exponents."""
        return self.matrices * TILE * self.inputs // MXFP4_BLOCK if self.packed else 0

    def scales_sums(self, rows: int) -> bool:
        """Whether so many rows go to `GroupedWeights.add_by_group`."""
        return False

    def takes(self, block: int, rows: int) -> bool:
        """Whether a stage can have so many inputs."""
        return True

    def arrange(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
        return mxfp4.arrange(x) if self.packed else x

    def stage_bytes(self, block: int) -> int:
        return self.matrices * TILE * self._width(block) * self.values.dtype.itemsize

    def buffers(self, stages: int, block: int) -> Any:
        dtype, width = self.values.dtype, self._width(block)
        transforms = common.swizzled(dtype, min(self._width(STRIP) * dtype.itemsize, 128))
        return plgpu.SMEM((stages, self.matrices, TILE, width), dtype, transforms=transforms)

    def x_buffers(self, stages: int, rows: int, block: int) -> Any:
        return plgpu.SMEM((stages, rows, block), jnp.bfloat16, transforms=common.SWIZZLED)

    def spread(self, row: Ref, first: Array, stage: Ref) -> None:
        """Writes a stage's part of one row 8 times, the fewest rows that wgmma takes."""
        hopper.store_transposed(stage, repeated(row, first, stage))

    def stage(self, buffers: Ref, slot: Array) -> Ref:
        return buffers.at[slot]

    def load(self, place: Place, block: Array, stage: Ref, filled: Ref, *, once: bool) -> None:
        width = stage.shape[2]
        if not self.interleaved:
            expert, tile = place
            own = pl.ds(expert * self.matrices, self.matrices), pl.ds(tile * TILE, TILE)
            source = self.values.at[(*own, pl.ds(block * width, width))]
            internals.tma_load(source, stage, filled, once=once)
            return
        for matrix in range(self.matrices):
            rows, first = self._locate(self.values, place, matrix)
            source = self.values.at[(*rows, pl.ds(first + block * width, width))]
            internals.tma_load(source, stage.at[matrix], filled, once=once)

    def exponent_buffers(self) -> tuple[Any, Any]:
        """Room for a tile's exponents: a run of bytes for each matrix, or one if interleaved."""
        runs = self.matrices // self.copies
        shape = runs, self.exponent_bytes // runs
        return plgpu.SMEM(shape, jnp.uint8), plgpu.Barrier(num_arrivals=runs)

    def load_exponents(self, place: Place, buffer: Ref, landed: Ref) -> None:
        assert self.scales is not None
        (expert, tile), runs = place, buffer.shape[0]
        for run in range(runs):
            hopper.copy_run(self.scales.at[expert * runs + run, tile], buffer.at[run], landed)

    def multiply(
        self, accs: Sequence[Ref], block: Array, stage: Ref, exponents: Ref, x: Ref
    ) -> None:
        """Starts to add each matrix's part of `stage @ x.T` to its accumulator."""
        strips, width = x.shape[1] // STRIP, self._width(STRIP)
        for matrix, acc in enumerate(accs):
            if self.scales is None:
                plgpu.wgmma(acc, stage.at[matrix], x.transpose((1, 0)))
                continue
            for strip in range(strips):
                stored = stage.at[matrix, :, pl.ds(strip * width, width)]
                if self.packed:
                    values = self._unpack(stored, exponents, matrix, block * strips + strip)
                else:
                    values = plgpu.load(stored, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
                inputs = x.at[:, pl.ds(strip * STRIP, STRIP)]
                plgpu.wgmma(acc, values.astype(x.dtype), inputs.transpose((1, 0)))
                if self.packed:
                    plgpu.wgmma_wait(1)  # or the strips in flight take too many registers

    def finisher(self, place: Place, matrix: int) -> Callable[[Array], Array]:
        """Reads the scales and biases now, to hide their latency, and returns what applies them."""
        scales, bias = (
            None if ref is None else self._column(ref, place, matrix)
            for ref in (None if self.packed else self.scales, self.bias)
        )

        def finish(out: Float[Array, "tile rows"]) -> Float[Array, "tile rows"]:
            def spread(column: Array) -> Array:
                return common.across(column.astype(jnp.float32), out.shape[1])

            out = out * mxfp4.REMAINDER if self.packed else out
            out = out if scales is None else out * spread(scales)
            return out if bias is None else out + spread(bias)

        return finish

    def _unpack(self, stored: Ref, exponents: Ref, matrix: int, strip: Array) -> Array:
        run, first = (0, matrix * self.inputs // STRIP) if self.interleaved else (matrix, 0)
        return mxfp4.convert(stored, exponents.at[run], first + strip)

    def _width(self, inputs: int) -> int:
        return inputs // 2 if self.packed else inputs

    def _locate(self, ref: Ref, place: Place, matrix: int) -> tuple[tuple[Any, Any], int]:
        """The index of a matrix's tile in one of the arrays, and its first column there."""
        expert, rows = place[0], pl.ds(place[1] * TILE, TILE)
        if self.interleaved:
            return (expert, rows), matrix * ref.shape[2] // self.matrices
        return (expert * self.matrices + matrix, rows), 0

    def _column(self, ref: Ref, place: Place, matrix: int) -> Array:
        rows, first = self._locate(ref, place, matrix)
        layout = plgpu.Layout.WGMMA.reduce(1)
        return plgpu.load(ref.at[(*rows, first)], layout=layout, optimized=False)


def repeated(row: Ref, first: Array, stage: Ref) -> Float[Array, "inputs 8"]:
    """A stage's part of one row, in every column."""
    own = row.at[pl.ds(first, stage.shape[1])]
    values = plgpu.load(own, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    return common.across(values, stage.shape[0])
