"""The formats in which a matrix stays packed on the device. Every file's format maps to one."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from gemma4_yoco.models.rounding import to_int4, to_int8
from gemma4_yoco.models.weight_spec import Part, ShardSpec, WeightFormat, WeightSpec
from pallas_kernels.grouped import BITS, BY_GROUP, RUN, Element, Grouped, Levels
from pallas_kernels.quantized import FP8, W8A8, quantize


@dataclass(frozen=True)
class FP8Format:
    """E4M3 with a scale for each output."""

    # The dtypes of a model in which its activations are rounded to FP8 too.
    activations: Literal["none", "bfloat16", "all"] = "none"
    bits = 8
    alignment = 1

    @property
    def name(self) -> str:
        return "fp8" if self.activations == "none" else "fp8-w8a8"

    def arrays(self, spec: WeightSpec) -> Any:
        values = replace(spec, dtype="float8_e4m3fn", format=None)
        return self._of(values, _by_row(spec, "_scale"))

    def quantize(self, rows: Float32[Array, "*rows inputs"], columns: range) -> Any:
        values, scales = quantize(rows)  # a scale is of a whole row, even for some of its columns
        return self._of(values[..., columns.start : columns.stop], scales)

    def pack(self, pieces: list[Levels], columns: range) -> Any:
        bits = jnp.concatenate([own.levels[..., columns.start : columns.stop] for own in pieces])
        scales = jnp.concatenate([own.scales[..., 0].astype(jnp.float32) for own in pieces])
        return self._of(bits.view(jnp.float8_e4m3fn), scales)

    def _of(self, values: Any, scales: Any) -> FP8 | W8A8:
        weight = FP8(values, scales)
        return weight if self.activations == "none" else W8A8(weight, self.activations == "all")  # type: ignore[call-arg]


@dataclass(frozen=True)
class GroupedFormat:
    """Which numbers a `Grouped` weight has."""

    element: Element
    group: int
    scale_dtype: str = "float16"
    zeros: bool = False
    offsets: bool = False
    row_scales: bool = False

    @property
    def name(self) -> str:
        return {"e2m1": "nvfp4", "e4m3": "fp8-block"}.get(self.element, self.element)

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def alignment(self) -> int:
        return max(self.group, RUN)

    def arrays(self, spec: WeightSpec) -> Any:
        def by_group(suffix: str, dtype: str) -> WeightSpec:
            return replace(_narrowed(spec, suffix, self.group, dtype), transposed=True)

        arrays: Any = (
            _narrowed(spec, "_words", 16 // self.bits, "uint16"),
            by_group("_scale", self.scale_dtype),
            by_group("_zero", "int8") if self.zeros else None,
            by_group("_offset", "float16") if self.offsets else None,
            _by_row(spec, "_row_scale") if self.row_scales else None,
        )
        return Grouped(*arrays, self.element)  # type: ignore[call-arg]

    def quantize(self, rows: Float32[Array, "*rows inputs"], columns: range) -> Grouped:
        rounded = {"int4": to_int4, "int8": to_int8}[self.element]
        return rounded(rows[..., columns.start : columns.stop], self.group).pack()

    def pack(self, pieces: list[Levels], columns: range) -> Grouped:
        widened = [self._widened(piece, columns) for piece in pieces]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *widened).pack()

    def _widened(self, piece: Levels, columns: range) -> Levels:
        """The same weights in this format, which has at least the piece's bits and numbers."""
        repeats = piece.levels.shape[-1] // piece.scales.shape[-1] // self.group
        groups = slice(columns.start // self.group, columns.stop // self.group)
        dtypes = (self.scale_dtype, self.zeros and "int8", self.offsets and "float16")
        by_group: dict[str, Any] = {}
        for name, dtype in zip(BY_GROUP, dtypes, strict=True):
            if dtype:
                own = jnp.zeros(piece.scales.shape) if (x := getattr(piece, name)) is None else x
                by_group[name] = own.repeat(repeats, axis=-1)[..., groups].astype(dtype)
        levels = piece.levels[..., columns.start : columns.stop]
        return replace(piece, levels=levels, element=self.element, **by_group)


# What `quantization` and `embedding_quantization` may ask for.
QUANTIZATIONS: dict[str, WeightFormat] = {
    "fp8": FP8Format(),
    "fp8-w8a8": FP8Format("all"),
    "int4": GroupedFormat("int4", 32),
}
EMBEDDING_QUANTIZATIONS: dict[str, WeightFormat] = {
    "int4": GroupedFormat("int4", 32),
    "int8": GroupedFormat("int8", 32),
}


def common(formats: Collection[WeightFormat | None]) -> WeightFormat | None:
    """A format that holds all of these exactly, for one matmul. None stands for plain floats."""
    if len(distinct := set(formats)) == 1:
        return distinct.pop()
    if all(isinstance(each, FP8Format) for each in distinct):
        return FP8Format()
    grouped = [each for each in distinct if isinstance(each, GroupedFormat)]
    if len(grouped) < len(distinct) or any(each.element[:3] != "int" for each in grouped):
        return None
    dtypes = {each.scale_dtype for each in grouped}
    return GroupedFormat(
        max(grouped, key=lambda each: each.bits).element,
        math.gcd(*(each.group for each in grouped)),
        "float32" if len(dtypes) > 1 else dtypes.pop(),
        zeros=any(each.zeros for each in grouped),
        offsets=any(each.offsets for each in grouped),
    )


def _narrowed(spec: WeightSpec, suffix: str, factor: int, dtype: str) -> WeightSpec:
    """An array with one column for every `factor` of the matrix's."""

    def narrowed(part: Part) -> Part:
        shape = (*part.tensor_shape[:-1], part.tensor_shape[-1] // factor)
        columns = range(part.box[-1].start // factor, part.box[-1].stop // factor)
        return Part(part.name + suffix, shape, (*part.box[:-1], columns), 0.0, 0.0)

    parts, shard_spec = tuple(map(narrowed, spec.parts)), spec.shard_spec
    if shard_spec and shard_spec.axis:
        shard_spec = ShardSpec(shard_spec.axis, ((parts[0].shape[-1],) * 2,))
    return WeightSpec(parts, dtype, shard_spec=shard_spec)


def _by_row(spec: WeightSpec, suffix: str) -> WeightSpec:
    """A float32 array with a number for each output."""

    def without_inputs(part: Part) -> Part:
        shape, box = list(part.tensor_shape), list(part.box)
        del shape[spec.inputs_axis], box[spec.inputs_axis]
        return Part(part.name + suffix, tuple(shape), tuple(box), 0.0, 0.0)

    shard_spec = spec.shard_spec if spec.shard_spec and spec.shard_spec.axis == 0 else None
    return WeightSpec(tuple(map(without_inputs, spec.parts)), "float32", shard_spec=shard_spec)
