"""`Grouped` weights on their way to the tensor cores, with the interface of `Weights`.

A stage holds 64 outputs' words for one block of inputs, and the numbers of that block's groups.
For several rows, each weight is scaled before wgmma. For one row, wgmma has seven columns to spare:
each group of a stage takes a column, and its sum is scaled afterwards. That halves the work.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.grouped import BITS, BY_GROUP, Element, Grouped
from pallas_kernels.matmul import conversion
from pallas_kernels.matmul.sm90.weights import TILE, Place
from pallas_kernels.mosaic import common, internals
from pallas_kernels.mosaic.common import STRIP, SWIZZLE_ROWS, WGMMA, Ref, div

type Stage = dict[str, Ref]  # "words", and those of `BY_GROUP` that the weight has


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedWeights:
    words: Ref  # [experts * matrices, outputs, words]
    by_group: dict[str, Ref]  # [experts, groups, matrices * outputs]
    row_scales: Ref | None  # [experts * matrices, outputs]
    matrices: int = field(metadata={"static": True})
    element: Element = field(metadata={"static": True})

    converts = True
    packed = False  # as MXFP4, whose exponents come apart from the stages
    exponent_bytes = 0

    @classmethod
    def of(cls, weight: Grouped, matrices: int) -> Self:
        outputs, arrays = weight.shape[-2] // matrices, vars(weight)
        by_group = {
            name: arrays[name].reshape(-1, *weight.scales.shape[-2:])
            for name in BY_GROUP
            if arrays[name] is not None
        }
        words = weight.words.reshape(-1, outputs, weight.words.shape[-1])
        row_scales = None if weight.row_scales is None else weight.row_scales.reshape(-1, outputs)
        return cls(words, by_group, row_scales, matrices, weight.element)  # type: ignore[call-arg]

    @property
    def outputs(self) -> int:
        return self.words.shape[1]

    @property
    def inputs(self) -> int:
        return self.words.shape[2] * self._per_word

    @property
    def group(self) -> int:
        return self.inputs // self.by_group["scales"].shape[1]

    @property
    def copies(self) -> int:
        return 1 + self.matrices * len(self.by_group)

    @property
    def scales_sums(self) -> bool:
        """Whether a single row's sums can be scaled in place of the weights."""
        return "offsets" not in self.by_group

    def takes(self, block: int, rows: int) -> bool:
        """Whether a stage can have so many inputs."""
        has_columns = rows > 1 or not self.scales_sums or block <= SWIZZLE_ROWS * self.group
        return block % self.group == 0 and has_columns

    def arrange(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
        return x

    def stage_bytes(self, block: int) -> int:
        each = sum(array.dtype.itemsize for array in self.by_group.values())
        return self.matrices * TILE * (2 * block // self._per_word + self._room(block) * each)

    def buffers(self, stages: int, block: int) -> dict[str, Any]:
        leading, width = (stages, self.matrices), block // self._per_word
        transforms = common.swizzled(jnp.uint16, 2 * math.gcd(width, STRIP))
        words = plgpu.SMEM((*leading, TILE, width), jnp.uint16, transforms=transforms)
        shape = (*leading, self._room(block), TILE)
        return {"words": words} | {n: plgpu.SMEM(shape, x.dtype) for n, x in self.by_group.items()}

    def stage(self, buffers: Stage, slot: Array) -> Stage:
        return {name: buffer.at[slot] for name, buffer in buffers.items()}

    def load(self, place: Place, block: Array, stage: Stage, filled: Ref, *, once: bool) -> None:
        (expert, tile), width = place, stage["words"].shape[2]
        own = pl.ds(expert * self.matrices, self.matrices), pl.ds(tile * TILE, TILE)
        source = self.words.at[(*own, pl.ds(block * width, width))]
        internals.tma_load(source, stage["words"], filled, once=once)
        size = width * self._per_word
        first, groups = div(block * size, self.group), self._groups(size)
        for name, array in self.by_group.items():
            count = groups + groups % 2 * (array.dtype.itemsize == 1)  # copies are of 128 bytes
            for matrix in range(self.matrices):
                rows = pl.ds(matrix * self.outputs + tile * TILE, TILE)
                source = array.at[expert, pl.ds(first, count), rows]
                plgpu.copy_gmem_to_smem(source, stage[name].at[matrix, pl.ds(0, count)], filled)

    def multiply(
        self, accs: Sequence[Ref], block: Array, stage: Stage, exponents: None, x: Ref
    ) -> None:
        """Starts to add each matrix's part of `stage @ x.T` to its accumulator."""
        for matrix, acc in enumerate(accs):
            self._multiply(acc, stage, matrix, x, list(self.by_group))

    def sums_by_group(self, stage: Stage, matrix: int, x: Ref) -> Float[Array, "tile 8"]:
        """Each group's scaled sum, where row `i` of `x` is zero outside the stage's group `i`."""

        def unscaled(acc: Ref) -> Array:
            self._multiply(acc, stage, matrix, x, ["zeros"] * ("zeros" in stage))
            return acc[...]

        across_groups = stage["scales"].at[matrix].transpose((1, 0))
        scales = plgpu.load(across_groups, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
        scales = plgpu.layout_cast(conversion.as_float32(scales), WGMMA)
        if (groups := self._groups(x.shape[1])) < SWIZZLE_ROWS:  # the others were never written
            scales = jnp.where(common.iota(scales.shape, 1) < groups, scales, 0)
        return pl.run_scoped(unscaled, plgpu.ACC((TILE, SWIZZLE_ROWS), jnp.float32)) * scales

    def finisher(self, place: Place, matrix: int) -> Callable[[Array], Array]:
        """Reads the rows' scales now, to hide their latency, and returns what applies them."""
        if self.row_scales is None:
            return lambda out: out
        own = self.row_scales.at[place[0] * self.matrices + matrix, pl.ds(place[1] * TILE, TILE)]
        scales = _column(own)
        return lambda out: out * common.across(scales, out.shape[1])

    def _multiply(self, acc: Ref, stage: Stage, matrix: int, x: Ref, applied: list[str]) -> None:
        def numbers(group: int) -> conversion.Numbers:
            own = (_column(stage[n].at[matrix, group]) if n in applied else None for n in BY_GROUP)
            return conversion.Numbers.of(self.element, *own)

        for strip, words in enumerate(self._strips(stage["words"].at[matrix])):
            first = strip * STRIP // self.group
            groups = [numbers(first + n) for n in range(self._groups(STRIP))]
            inputs = x.at[:, pl.ds(strip * STRIP, STRIP)].transpose((1, 0))
            plgpu.wgmma(acc, conversion.convert(words, self.element, groups), inputs)
            plgpu.wgmma_wait(1)  # or the strips in flight take too many registers

    def _strips(self, stored: Ref) -> Iterator[Array]:
        """The words of each 64 inputs. They are loaded a swizzle tile at a time."""
        tile, strip = math.gcd(stored.shape[1], STRIP), STRIP // self._per_word
        for start in range(0, stored.shape[1], tile):
            words = plgpu.load(stored.at[:, pl.ds(start, tile)], layout=WGMMA)
            yield from (words[:, first : first + strip] for first in range(0, tile, strip))

    @property
    def _per_word(self) -> int:
        return 16 // BITS[self.element]

    def _groups(self, inputs: int) -> int:
        return max(inputs // self.group, 1)

    def _room(self, block: int) -> int:
        """The groups that a stage has room for: whole columns of wgmma, which aligns them too."""
        return self._groups(block) + -self._groups(block) % SWIZZLE_ROWS


def _column(ref: Ref) -> Array:
    return plgpu.load(ref, layout=WGMMA.reduce(1), optimized=False)
