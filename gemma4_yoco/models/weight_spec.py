"""Weights before they are read: where in a checkpoint each one comes from.

A model is first built with a `WeightSpec` in place of every array. That abstract model is its own
weight map: it can be sized, checked against a checkpoint's header, and then filled leaf by leaf.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from pallas_kernels.grouped import Levels


@dataclass(frozen=True)
class Part:
    """A box within a checkpoint tensor."""

    name: str  # under the text model, as in "layers.0.mlp.up_proj.weight"; or "lm_head.weight"
    tensor_shape: tuple[int, ...]
    box: tuple[range, ...]
    # Random weights are uniform, with this mean and standard deviation.
    mean: float
    std: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(side.start, side.stop) for side in self.box)

    def cut(self, start: int, stop: int, axis: int) -> Self:
        side = self.box[axis][max(start, 0) : max(stop, 0)]
        return replace(self, box=(*self.box[:axis], side, *self.box[axis + 1 :]))


class ShardSpec(NamedTuple):
    """How devices share an array. Each takes its share of every section along `axis`."""

    axis: int
    sections: tuple[tuple[int, int], ...]  # each one's length, and the units that stay whole in it


class WeightFormat(Protocol):
    """A way to hold a matrix in fewer bits, as a `pallas_kernels.quantized.Quantized`."""

    @property
    def name(self) -> str: ...

    @property
    def bits(self) -> int:
        """Of one weight, without its scales."""

    @property
    def alignment(self) -> int:
        """A row can be cut only at multiples of so many inputs."""

    def arrays(self, spec: "WeightSpec") -> Any:
        """The packed matrix, with a `WeightSpec` for each of its arrays."""

    def quantize(self, rows: Float32[Array, "*rows inputs"], columns: range) -> Any:
        """Some columns of whole rows, rounded to this format."""

    def pack(self, pieces: list[Levels], columns: range) -> Any:
        """Some columns of whole rows that a file holds quantised, with their values unchanged."""


@dataclass(frozen=True)
class WeightSpec:
    """One array of a model: its parts, joined along the first axis."""

    parts: tuple[Part, ...]
    dtype: str | None = None  # None: the model's
    offset: float = 0.0  # added to each element
    transposed: bool = False  # the last two axes change places
    quantizable: bool = False  # used only in matmuls whose kernels take packed weights
    table: bool = False  # an embedding or a head, which may be packed too
    format: WeightFormat | None = None  # if it is packed on the device
    shard_spec: ShardSpec | None = None  # None where every device has it all

    @classmethod
    def tensor(cls, name: str, *shape: int, mean: float = 0.0, std: float) -> Self:
        return cls((Part(name, shape, tuple(map(range, shape)), mean, std),))

    @classmethod
    def join(cls, *weights: "WeightSpec") -> "WeightSpec":
        (kind,) = {replace(weight, parts=(), shard_spec=None) for weight in weights}
        parts = tuple(part for weight in weights for part in weight.parts)
        shard_specs = [weight.shard_spec for weight in weights if weight.shard_spec]
        sections = tuple(section for shard_spec in shard_specs for section in shard_spec.sections)
        shard_spec = ShardSpec(shard_specs[0].axis, sections) if shard_specs else None
        return replace(kind, parts=parts, shard_spec=shard_spec)

    def slice(self, start: int, stop: int, axis: int = 0) -> Self:
        """`axis` counts as in the checkpoint, before any transposition."""
        parts, before = [], 0
        for part in self.parts:
            parts.append(part.cut(start - before, stop - before, axis))
            before += part.shape[0] if axis == 0 else 0
        return replace(self, parts=tuple(part for part in parts if part.shape[0]), shard_spec=None)

    def take(self, runs: Iterable[range]) -> "WeightSpec":
        """These runs of rows, one after another."""
        merged: list[range] = []
        for run in runs:
            follows = merged and merged[-1].stop == run.start
            merged.append(range(merged.pop().start, run.stop) if follows else run)
        return WeightSpec.join(*(self.slice(run.start, run.stop) for run in merged))

    def sharded(self, units: int | None = None, axis: int = 0) -> Self:
        """This array, split among devices along `axis` in `units` equal pieces that stay whole."""
        length = self.shape[axis]
        return replace(self, shard_spec=ShardSpec(axis, ((length, units or length),)))

    def shard(self, rank: int, devices: int) -> "WeightSpec":
        """One device's shard. Where units are fewer than devices, neighbours share one."""
        if self.shard_spec is None:
            return self
        shares, start = [], 0
        for length, units in self.shard_spec.sections:
            first = start + rank * units // devices * (length // units)
            shares.append(
                self.slice(first, first + length // min(units, devices), self.shard_spec.axis)
            )
            start += length
        return WeightSpec.join(*shares)

    def arrays(self) -> Any:
        """What the device holds for this weight: itself, or its format's arrays."""
        return self if self.format is None else self.format.arrays(self)

    def with_all_inputs(self) -> tuple[Self, range]:
        """These rows of a matrix at their full width, and which of their columns this array has."""

        def widened(part: Part) -> Part:
            box = list(part.box)
            box[self.inputs_axis] = range(part.tensor_shape[self.inputs_axis])
            return replace(part, box=tuple(box))

        columns = self.parts[0].box[self.inputs_axis]
        return replace(self, parts=tuple(map(widened, self.parts))), columns

    def tensors(self) -> dict[str, Self]:
        """The whole tensors that the parts are from, by name."""
        whole = (replace(p, box=tuple(map(range, p.tensor_shape))) for p in self.parts)
        return {
            part.name: replace(self, parts=(part,), offset=0.0, shard_spec=None) for part in whole
        }

    @property
    def inputs_axis(self) -> int:
        """The checkpoint's axis that a matmul sums over."""
        return -2 if self.transposed else -1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        return tuple(shape[self.device_axis(axis)] for axis in range(len(shape)))

    def device_axis(self, axis: int) -> int:
        """Where one of the checkpoint's axes lies on the device."""
        last = len(self.parts[0].shape) - 1
        return {last: last - 1, last - 1: last}.get(axis, axis) if self.transposed else axis

    def struct(self, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """What this array is in a model that runs in `dtype`."""
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype or dtype))

    def nbytes(self, dtype: DTypeLike) -> int:
        return math.prod(self.shape) * self.struct(dtype).dtype.itemsize

    def finish[Rows: (np.ndarray, jax.Array)](self, rows: Rows) -> Rows:
        """Applies the transposition and the offset to rows as the checkpoint holds them."""
        rows = rows.swapaxes(-1, -2) if self.transposed else rows
        return rows + self.offset if self.offset else rows
