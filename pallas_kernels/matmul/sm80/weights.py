"""The weights of a matmul, on their way from global memory to `mma`, in each format.

A stage is 64 outputs of one matrix, by one block of inputs. Rows are counted through all experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.grouped import BITS, BY_GROUP, Element, Grouped
from pallas_kernels.matmul import conversion
from pallas_kernels.mosaic import ampere, copies
from pallas_kernels.mosaic.ampere import BY_ROWS as MMA
from pallas_kernels.mosaic.common import STRIP, SWIZZLED, WGMMA, Ref, across, div
from pallas_kernels.quantized import FP8

TILE = 64  # outputs

type Stage = dict[str, Ref]
type Strips = Iterator[Float[Array, "tile strip"]]


class Place(NamedTuple):
    expert: Array | int
    row: Array  # the tile's first, among its expert's


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plain:
    """bfloat16, or FP8 that each lane widens where it landed."""

    values: Ref  # [experts, rows, inputs]
    scales: Ref | None  # [experts * rows]

    def block_size(self, room_for_two_strips: bool) -> int:
        whole = self.values.shape[2] % (2 * STRIP) == 0
        return 2 * STRIP if room_for_two_strips and whole else STRIP

    def stage(self, size: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {"values": jax.ShapeDtypeStruct((TILE, size), jnp.bfloat16)}

    def load(self, place: Place, column: Array, stage: Stage) -> None:
        top, target = place.expert * self.values.shape[1] + place.row, stage["values"]
        copies.start_rows(self.values, _from(top), target, column=column, scales=self.scales)

    def landed(self, stage: Stage) -> None:
        if self.scales is not None:
            copies.widen_fp8(stage["values"], warpgroups=1)

    def strips(self, stage: Stage) -> Strips:
        for column in range(0, stage["values"].shape[1], STRIP):
            yield plgpu.load(stage["values"].at[:, pl.ds(column, STRIP)], layout=MMA.lhs)

    def finish(self, place: Place, sums: Float[Array, "tile rows"]) -> Float[Array, "tile rows"]:
        return sums


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A `Grouped` weight, converted in registers. A last block that is not whole ends in zeros."""

    values: Ref  # [experts, rows, words]
    by_group: dict[str, Ref]  # [experts, groups, rows]
    row_scales: Ref | None  # [experts, rows]
    element: Element = field(metadata={"static": True})

    @property
    def _per_word(self) -> int:
        return 16 // BITS[self.element]

    @property
    def _group(self) -> int:
        return self.values.shape[2] * self._per_word // self.by_group["scales"].shape[1]

    def block_size(self, room_for_two_strips: bool) -> int:
        return STRIP * self._per_word

    def stage(self, size: int) -> dict[str, jax.ShapeDtypeStruct]:
        tables = {
            name: copies.table(size // self._group, TILE, array.dtype)
            for name, array in self.by_group.items()
        }
        return {"values": jax.ShapeDtypeStruct((TILE, STRIP), jnp.uint16), **tables}

    def load(self, place: Place, column: Array, stage: Stage) -> None:
        top, words = place.expert * self.values.shape[1] + place.row, div(column, self._per_word)
        copies.start_rows(self.values, _from(top), stage["values"], column=words)
        first, groups = div(column, self._group), self.by_group["scales"].shape[1]
        count = jnp.minimum(STRIP * self._per_word // self._group, groups - first)
        for name, array in self.by_group.items():
            copies.start_table(array, place.expert * groups + first, count, place.row, stage[name])

    def landed(self, stage: Stage) -> None:
        pass

    def strips(self, stage: Stage) -> Strips:
        def numbers(group: int) -> conversion.Numbers:
            own = (_column(stage[name].at[group]) if name in stage else None for name in BY_GROUP)
            return conversion.Numbers.of(self.element, *own)

        words, width = plgpu.load(stage["values"], layout=WGMMA), STRIP // self._per_word
        for strip in range(self._per_word):
            first = strip * STRIP // self._group
            groups = [numbers(first + n) for n in range(max(STRIP // self._group, 1))]
            own = words[:, strip * width : (strip + 1) * width]
            yield ampere.as_lhs(conversion.convert(own, self.element, groups))

    def finish(self, place: Place, sums: Float[Array, "tile rows"]) -> Float[Array, "tile rows"]:
        if self.row_scales is None:
            return sums
        scales = _column(self.row_scales.at[place.expert, pl.ds(place.row, TILE)])
        return sums * across(scales, sums.shape[1])


type Weights = Plain | Packed


def streamed(weight: Float[Array, "*experts rows inputs"] | FP8 | Grouped) -> Weights:
    def by_expert(array: Array) -> Array:
        return array.reshape(-1, *array.shape[-2:])

    if isinstance(weight, Grouped):
        arrays = {name: x for name in BY_GROUP if (x := getattr(weight, name)) is not None}
        scales = weight.row_scales
        scales = None if scales is None else scales.reshape(-1, weight.shape[-2])
        return Packed(*jax.tree.map(by_expert, (weight.words, arrays)), scales, weight.element)  # type: ignore[call-arg]
    if isinstance(weight, FP8):
        return Plain(by_expert(weight.values), weight.scales.reshape(-1))  # type: ignore[call-arg]
    return Plain(by_expert(weight), None)  # type: ignore[call-arg]


def buffers(stage: dict[str, jax.ShapeDtypeStruct], *leading: int) -> dict[str, Any]:
    return {
        name: plgpu.SMEM((*leading, *x.shape), x.dtype, transforms=SWIZZLED * (name == "values"))
        for name, x in stage.items()
    }


def _from(top: Array) -> Any:
    return lambda row: (top + row, True)


def _column(ref: Ref) -> Array:
    return plgpu.load(ref, layout=WGMMA.reduce(1), optimized=False)
