"""The weights of a product, on their way from global memory to the tensor cores.

A stage is 64 outputs by one block of inputs, of each matrix. Every format lands in shared memory
as it is stored. wgmma reads bfloat16 from there, and the others are converted in registers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.hopper import Ref, iota
from pallas_kernels.quantized import Quantized, from_e2m1, from_e8m0

TILE = 64  # outputs
STRIP = 64  # inputs that are converted at a time

type Place = tuple[Array | int, Array]  # an expert, and a tile of its outputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """The `matrices` of each expert that share an input: one, or a gate and an up.

    Each array is a reshaping of what is stored: `[experts * matrices, outputs, width]`, or
    `[experts, outputs, matrices * width]` if the matrices' rows are interleaved.
    """

    values: Ref
    scales: Ref | None
    bias: Ref | None
    matrices: int = field(metadata={"static": True})
    interleaved: bool = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        weight: Float[Array, "*experts rows inputs"] | Quantized,
        matrices: int = 1,
        bias: Float[Array, "*experts rows"] | None = None,
        interleaved: bool = False,
    ) -> Self:
        *experts, rows, _ = weight.shape
        shape = ((experts or [1])[0] * (1 if interleaved else matrices), rows // matrices, -1)
        values, scales = weight if isinstance(weight, Quantized) else (weight, None)
        views = jax.tree.map(lambda array: array.reshape(shape), (values, scales, bias))
        return cls(*views, matrices, interleaved)  # type: ignore[call-arg]

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def copies(self) -> int:
        """In one stage."""
        return self.matrices if self.interleaved else 1

    @property
    def packed(self) -> bool:
        """Whether a byte of `values` holds two inputs."""
        return self.values.dtype == jnp.uint8

    def arrange(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
        """The low halves of packed bytes are multiplied together, and so are the high ones."""
        if not self.packed:
            return x
        return x.reshape(len(x), -1, STRIP // 2, 2).swapaxes(2, 3).reshape(x.shape)

    def input_transforms(self) -> tuple[Any, Any]:
        return hopper.swizzled(jnp.bfloat16, 64 if self.packed else 128)

    def stage_bytes(self, block: int) -> int:
        return self.matrices * TILE * self._width(block) * self.values.dtype.itemsize

    def buffers(self, stages: int, block: int) -> Any:
        dtype, width = self.values.dtype, self._width(block)
        transforms = hopper.swizzled(dtype, min(self._width(STRIP) * dtype.itemsize, 128))
        return plgpu.SMEM((stages, self.matrices, TILE, width), dtype, transforms=transforms)

    def load(self, place: Place, block: Array, stage: Ref, filled: Ref) -> None:
        width = stage.shape[2]
        if not self.interleaved:
            expert, tile = place
            own = pl.ds(expert * self.matrices, self.matrices), pl.ds(tile * TILE, TILE)
            source = self.values.at[(*own, pl.ds(block * width, width))]
            plgpu.copy_gmem_to_smem(source, stage, filled)
            return
        for matrix in range(self.matrices):
            rows, first = self._locate(self.values, place, matrix)
            source = self.values.at[(*rows, pl.ds(first + block * width, width))]
            plgpu.copy_gmem_to_smem(source, stage.at[matrix], filled)

    def multiply(self, acc: Ref, place: Place, matrix: int, block: Array, own: Ref, x: Ref) -> None:
        """Starts to add `own @ x.T`, where `own` is this matrix's part of a stage."""
        if self.scales is None:
            plgpu.wgmma(acc, own, x.transpose((1, 0)))
            return
        strips, width = x.shape[1] // STRIP, self._width(STRIP)
        for strip in range(strips):
            stored = plgpu.load(own.at[:, pl.ds(strip * width, width)], layout=plgpu.Layout.WGMMA)
            parts = (
                [stored.astype(jnp.float32)]
                if not self.packed
                else self._unpack(stored, place, matrix, block * strips + strip)
            )
            for i, part in enumerate(parts):
                inputs = x.at[:, pl.ds(strip * STRIP + i * width, width)]
                plgpu.wgmma(acc, part.astype(x.dtype), inputs.transpose((1, 0)))

    def finisher(self, place: Place, matrix: int) -> Callable[[Array], Array]:
        """Reads the scales and biases now, so that they are there when the product is."""
        scales, bias = (
            None if ref is None else self._column(ref, place, matrix)
            for ref in (None if self.packed else self.scales, self.bias)
        )

        def finish(product: Float[Array, "tile rows"]) -> Float[Array, "tile rows"]:
            def spread(column: Array) -> Array:
                return lax.broadcast_in_dim(column.astype(jnp.float32), product.shape, [0])

            product = product if scales is None else product * spread(scales)
            return product if bias is None else product + spread(bias)

        return finish

    def _unpack(self, stored: Array, place: Place, matrix: int, strip: Array) -> list[Array]:
        """A strip is two MXFP4 blocks, of 16 bytes each."""

        def scale(block: Array) -> Array:
            own = from_e8m0(self._column(self.scales, place, matrix, block))
            return lax.broadcast_in_dim(own, stored.shape, [0])

        scales = jnp.where(iota(stored.shape, 1) < 16, scale(2 * strip), scale(2 * strip + 1))
        return [half * scales for half in from_e2m1(stored)]

    def _width(self, inputs: int) -> int:
        return inputs // 2 if self.packed else inputs

    def _locate(self, ref: Ref, place: Place, matrix: int) -> tuple[tuple[Any, Any], int]:
        """The index of a matrix's tile in one of the arrays, and its first column there."""
        expert, rows = place[0], pl.ds(place[1] * TILE, TILE)
        if self.interleaved:
            return (expert, rows), matrix * ref.shape[2] // self.matrices
        return (expert * self.matrices + matrix, rows), 0

    def _column(self, ref: Ref, place: Place, matrix: int, column: Array | int = 0) -> Array:
        rows, first = self._locate(ref, place, matrix)
        layout = plgpu.Layout.WGMMA.reduce(1)
        return plgpu.load(ref.at[(*rows, first + column)], layout=layout, optimized=False)
