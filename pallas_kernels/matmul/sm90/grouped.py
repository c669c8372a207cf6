"""`Grouped` weights on their way to the tensor cores, with the interface of `Weights`.

A stage holds 64 outputs' words for one block of inputs, and the numbers of that block's groups.
For many rows, each weight is scaled before wgmma. Few rows go to `mma`, and each group's sums are
scaled afterwards, which is less work. One row leaves seven columns to spare, so each group of a
stage takes one, and all are scaled at once.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.grouped import BITS, BY_GROUP, Element, Grouped
from pallas_kernels.matmul import conversion
from pallas_kernels.matmul.sm90.weights import TILE, Place, Weights, repeated
from pallas_kernels.mosaic import ampere, common, hopper, internals
from pallas_kernels.mosaic.ampere import BY_ROWS as MMA
from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS, WGMMA, Ref, div, rem
from pallas_kernels.mosaic.internals import CHUNK

type Stage = dict[str, Ref]  # "words", and those of `BY_GROUP` that the weight has

_MMA_ROWS = 16  # the most whose sums are fewer to scale than the weights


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
    def by_column(self) -> bool:
        return self.scales_sums(rows=1)

    def scales_sums(self, rows: int) -> bool:
        """Whether the sums are scaled in place of the weights."""
        return rows <= _MMA_ROWS and "offsets" not in self.by_group

    def takes(self, block: int, rows: int) -> bool:
        """Whether a stage can have so many inputs."""
        has_columns = rows > 1 or not self.by_column or block <= SWIZZLE_ROWS * self.group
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

    x_buffers = Weights.x_buffers

    def spread(self, row: Ref, first: Array, stage: Ref) -> None:
        """Writes a stage's part of one row, whose line `i` is zero outside group `i`."""
        if not self.by_column:
            return hopper.store_transposed(stage, repeated(row, first, stage))
        write_diagonal(row, first, self.group, stage)
        plgpu.commit_smem()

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
            for inputs, values in self._strips(stage, matrix, scaled=True):
                plgpu.wgmma(acc, values, x.at[:, inputs].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # or the strips in flight take too many registers

    def sums_by_column(
        self, block: Array, stage: Stage, exponents: None, matrix: int, x: Ref
    ) -> Float[Array, "tile 8"]:
        """Each group's scaled sum, of a row as `spread` wrote it."""
        across_groups = stage["scales"].at[matrix].transpose((1, 0))
        scales = plgpu.load(across_groups, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
        scales = plgpu.layout_cast(conversion.as_float32(scales), WGMMA)
        if (groups := self._groups(x.shape[1])) < SWIZZLE_ROWS:  # the others were never written
            scales = jnp.where(common.iota(scales.shape, 1) < groups, scales, 0)
        return multiply_diagonal(self._strips(stage, matrix, scaled=False), x) * scales

    def add_by_group(
        self, sums: Float[Array, "tile rows"], stage: Stage, matrix: int, x: Ref
    ) -> Float[Array, "tile rows"]:
        """Adds each group's products with a few rows, scaled."""
        size, zeros = min(self.group, STRIP), MMA.zeros(*sums.shape)
        for inputs, values in self._strips(stage, matrix, scaled=False):
            rows = plgpu.load(x.at[:, inputs].transpose((1, 0)), layout=MMA.rhs)
            for start in range(0, STRIP, size):
                own, group = slice(start, start + size), (inputs.start + start) // self.group
                scales = conversion.as_float32(_column(stage["scales"].at[matrix, group]))
                products = plgpu.mma(zeros, ampere.as_lhs(values[:, own]), rows[own])
                sums += products * common.across(scales, sums.shape[1])
        return sums

    def finisher(self, place: Place, matrix: int) -> Callable[[Array], Array]:
        """Reads the rows' scales now, to hide their latency, and returns what applies them."""
        if self.row_scales is None:
            return lambda out: out
        own = self.row_scales.at[place[0] * self.matrices + matrix, pl.ds(place[1] * TILE, TILE)]
        scales = _column(own)
        return lambda out: out * common.across(scales, out.shape[1])

    def _strips(self, stage: Stage, matrix: int, *, scaled: bool) -> Iterator[tuple[Any, Array]]:
        """Each 64 inputs, and their weights, or else only their levels less any zero point."""
        applied = [name for name in self.by_group if scaled or name == "zeros"]

        def numbers(group: int) -> conversion.Numbers:
            own = (_column(stage[n].at[matrix, group]) if n in applied else None for n in BY_GROUP)
            return conversion.Numbers.of(self.element, *own)

        stored = stage["words"].at[matrix]
        tile, strip = math.gcd(stored.shape[1], STRIP), STRIP // self._per_word
        for start in range(0, stored.shape[1], tile):  # a swizzle tile is loaded at a time
            words = plgpu.load(stored.at[:, pl.ds(start, tile)], layout=WGMMA)
            for word in range(0, tile, strip):
                first = (start + word) * self._per_word
                groups = [numbers(first // self.group + n) for n in range(self._groups(STRIP))]
                values = conversion.convert(words[:, word : word + strip], self.element, groups)
                yield pl.ds(first, STRIP), values

    @property
    def _per_word(self) -> int:
        return 16 // BITS[self.element]

    def _groups(self, inputs: int) -> int:
        return max(inputs // self.group, 1)

    def _room(self, block: int) -> int:
        """The groups that a stage has room for: a multiple of 8 columns, which aligns them too."""
        return self._groups(block) + -self._groups(block) % SWIZZLE_ROWS


def write_diagonal(row: Ref, first: Array, group: int, stage: Ref) -> None:
    """Each lane moves whole chunks. As an array, the lanes would have to trade registers."""
    size = stage.shape[1]  # which is also its number of chunks
    for start in range(0, size, LANES):
        own = rem(internals.lane_index() + start, size)
        line, chunk = rem(own, SWIZZLE_ROWS), div(own, SWIZZLE_ROWS)
        strip, within = div(own, STRIP), rem(chunk, STRIP // CHUNK)
        place = (strip * SWIZZLE_ROWS + line) * STRIP + (within ^ line) * CHUNK
        wanted = div(chunk * CHUNK, group) == line
        internals.copy_chunk(row, first + chunk * CHUNK, wanted, stage, place)


def multiply_diagonal(strips: Iterable[tuple[Any, Array]], x: Ref) -> Float[Array, "tile 8"]:
    """Each group's sum, of a row as `write_diagonal` left it. A strip is inputs and levels."""
    sums = other = MMA.zeros(TILE, SWIZZLE_ROWS)  # in turn, since an `mma` waits for its last
    for inputs, values in strips:
        lhs = ampere.as_lhs(values)
        sums, other = other, MMA.add(sums, lhs, x.at[:, inputs].transpose((1, 0)))
    return sums + other


def _column(ref: Ref) -> Array:
    return plgpu.load(ref, layout=WGMMA.reduce(1), optimized=False)
