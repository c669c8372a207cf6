"""A model's tensors in safetensors files: plain, or quantised by compressed-tensors or modelopt.

A quantised matrix is several tensors under its module's name. Those tools also store a stack of
experts as a module for each expert and projection. The files' headers say which modules are
quantised. Until they are downloaded, the config's lists stand in for them.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gemma4_yoco.checkpoint.inventory import (
    EMBEDDING,
    FLOATS,
    HEAD,
    Wanted,
    check_tied,
    is_tower,
    match_tensors,
    plain_specs,
    refuse_head,
    text_name,
)
from gemma4_yoco.checkpoint.safetensors_files import DTYPES, Tensor, read_box
from gemma4_yoco.checkpoint.schemes import Scheme, Schemes
from gemma4_yoco.checkpoint.stream import read_repacked
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.config import ModelConfig, StoredFormats
from gemma4_yoco.models.weight_spec import Part, WeightSpec
from pallas_kernels.grouped import BITS, Levels

_STACK = re.compile(r"(layers\.\d+\.experts)\.(gate_up|down)_proj")
_OUTSIDE_THE_MODEL = ("lm_head", "pre_projection", "post_projection", "masked_embedding")
# A shape that the config implies, and scales for activations and the KV cache. Where those are
# rounded, their scales are taken from the values at hand.
_UNUSED = re.compile(r".*\.(weight_shape|input_scale|input_global_scale|[qkv]_(scale|zero_point))")


class _Layout(NamedTuple):
    """The modules that hold one of the model's matrices or stacks."""

    modules: list[list[str]]  # for each expert, from its first rows to its last
    rows: int  # of each module
    inputs: int
    scheme: Scheme | None


@dataclass(frozen=True)
class SafetensorsSource:
    tensors: Mapping[str, Tensor]  # by their names within the text model
    layouts: Mapping[str, _Layout]  # of what is not stored as the model names it

    @classmethod
    def match(
        cls, name: str, config: ModelConfig, schemes: Schemes | None, listed: list[Tensor]
    ) -> Self:
        """Checks every tensor's name, shape and dtype, and reads none."""
        listed = listed if schemes is None else _used(listed)
        by_name = {text_name(tensor.name): tensor for tensor in listed}
        layouts = dict(_found_layouts(config, schemes, by_name))
        if schemes and config.tied_head:  # a head that was quantised apart from its embedding
            head = by_name.get(HEAD) if EMBEDDING in layouts else None
            if head := by_name.get(f"{HEAD}_scale", head):
                refuse_head(head)
        stored_as = {name: _wanted(layout) for name, layout in layouts.items()}
        return cls(match_tensors(name, config, plain_specs(config), listed, stored_as), layouts)

    @property
    def formats(self) -> StoredFormats:
        def scale_dtype(layout: _Layout) -> str:
            modules = (module for expert in layout.modules for module in expert)
            dtypes = {DTYPES[self.tensors[f"{module}.weight_scale"].dtype] for module in modules}
            return "float32" if len(dtypes) > 1 else dtypes.pop()

        return tuple(
            (name, layout.scheme.format(layout.inputs, scale_dtype(layout)))
            for name, layout in sorted(self.layouts.items())
            if layout.scheme
        )

    @property
    def dtypes(self) -> dict[str, str]:
        firsts = {n: f"{x.modules[0][0]}.weight" for n, x in self.layouts.items() if not x.scheme}
        plain = {name: name for name in self.tensors if name not in self.layouts} | firsts
        return {name: DTYPES[self.tensors[own].dtype] for name, own in plain.items()}

    def check_head(self, config: ModelConfig) -> None:
        if config.tied_head and HEAD in self.tensors:
            check_tied(self.tensors[HEAD], self.read_part)

    def read_part(self, part: Part) -> np.ndarray:
        if part.name not in self.layouts:
            return read_box(self.tensors[part.name], part.index)
        experts = self.layouts[part.name].modules[part.index[0]]
        stack = [[read_box(self.tensors[f"{module}.weight"]) for module in own] for own in experts]
        return np.stack(list(map(np.concatenate, stack)))[:, *part.index[1:]]

    def read_levels(self, parts: list[Part]) -> Partial:
        layout = self.layouts[parts[0].name]
        if len(parts[0].shape) == 2:
            pieces = [self._stored(layout.modules[0][0], layout, part.box[0]) for part in parts]
            return Partial(_unpack, _joined(np.concatenate, pieces))
        experts = [
            _joined(np.concatenate, [self._stored(m, layout, range(layout.rows)) for m in modules])
            for part in parts
            for modules in layout.modules[part.index[0]]
        ]
        return Partial(_unpack, _joined(np.stack, experts))

    def _stored(self, module: str, layout: _Layout, rows: range) -> Levels:
        """These rows, with their codes still as bytes, and scales for every row and group."""
        scheme, inputs, each = layout.scheme, layout.inputs, np.arange(rows.start, rows.stop)
        assert scheme is not None

        def read(suffix: str, index: Any = ...) -> np.ndarray:
            return read_box(self.tensors[f"{module}.{suffix}"], index)

        blocks = np.arange(0, inputs, scheme.group(inputs)) // (scheme.inputs or inputs)
        scales = read("weight_scale", each // (scheme.rows or layout.rows)).reshape(len(rows), -1)
        zeros = row_scales = None
        if scheme.asymmetric:  # packed along the outputs
            bits = BITS[scheme.element]
            words = read("weight_zero_point", each * bits // 32)[:, blocks]
            zeros = ((words >> each[:, None] * bits % 32) % 2**bits - 2 ** (bits - 1)).astype("i1")
        if scheme.element == "e2m1":
            whole = read(_whole_scale(scheme))
            row_scales = np.repeat(whole if scheme.modelopt else 1 / whole, len(rows))
        codes = read(_codes(scheme), slice(rows.start, rows.stop)).view(np.uint8)
        codes = codes[:, : -(-inputs * BITS[scheme.element] // 8)]
        return Levels(codes, scales[:, blocks], zeros, None, row_scales, scheme.element)  # type: ignore


def plain_towers(
    name: str, config: ModelConfig, schemes: Schemes, listed: list[Tensor]
) -> tuple[list[Tensor], Callable[[Tensor], np.ndarray]]:
    """The towers' tensors, with one of floats for each quantised matrix, and their reader."""
    tensors = {own: x for x in _used(listed) if is_tower(own := text_name(x.name))}
    layouts = dict(_tower_layouts(schemes, tensors))
    specs = [WeightSpec.tensor(n, x.rows, x.inputs, std=0.0) for n, x in layouts.items()]
    stored_as = {own: _wanted(layout) for own, layout in layouts.items()}
    found = match_tensors(name, config, specs, tensors.values(), stored_as)
    source, packed = SafetensorsSource(found, layouts), {}
    for own, spec in zip(layouts, specs, strict=True):
        scale = tensors[f"{own}_scale"]
        packed[Tensor(scale.file, scale.name.removesuffix("_scale"), "F32", spec.shape)] = spec

    def read(tensor: Tensor) -> np.ndarray:
        if tensor not in packed:
            return read_box(tensor)
        return np.asarray(read_repacked(source.read_levels, packed[tensor], np.dtype("float32")))

    return [*packed, *(x for own, x in tensors.items() if own not in found)], read


def expected_formats(
    config: ModelConfig, schemes: Schemes, scale_dtype: str, *, multimodal: bool
) -> StoredFormats:
    """The formats by the config alone."""
    prefix, formats = "model.language_model." if multimodal else "model.", []
    for name, layout in sorted(_layouts(config)):
        module = ("" if name.startswith(_OUTSIDE_THE_MODEL) else prefix) + layout.modules[0][0]
        if (scheme := schemes.of(module)) and not schemes.ignores(module):
            formats.append((name, scheme.format(layout.inputs, scale_dtype)))
    return tuple(formats)


def _layouts(config: ModelConfig) -> Iterator[tuple[str, _Layout]]:
    """Every matrix and stack, as modules that have no scheme yet."""
    shapes = {part.name: part.tensor_shape for spec in plain_specs(config) for part in spec.parts}
    for name, shape in shapes.items():
        if stack := _STACK.fullmatch(name):
            sides = stack[2].split("_")
            modules = [[f"{stack[1]}.{e}.{side}_proj" for side in sides] for e in range(shape[0])]
            yield name, _Layout(modules, shape[1] // len(sides), shape[2], None)
        elif len(shape) == 2 and name.endswith(".weight"):
            yield name, _Layout([[name.removesuffix(".weight")]], shape[0], shape[1], None)


def _found_layouts(
    config: ModelConfig, schemes: Schemes | None, tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, _Layout]]:
    for name, layout in _layouts(config):
        module = layout.modules[0][0]
        mark = tensors.get(f"{module}.weight_packed") or tensors.get(f"{module}.weight_scale")
        scheme = _scheme_of(mark, schemes) if schemes and mark else None
        if scheme or (_STACK.fullmatch(name) and f"{module}.weight" in tensors):
            yield name, layout._replace(scheme=scheme)


def _tower_layouts(
    schemes: Schemes, tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, _Layout]]:
    """The quantised matrices, at the shapes of their codes. Loading a tower checks those."""
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix == "weight_scale":
            scheme = _scheme_of(tensor, schemes)
            if (codes := tensors.get(f"{module}.{_codes(scheme)}")) and len(codes.shape) == 2:
                rows, words = codes.shape
                inputs = words * (32 if codes.dtype == "I32" else 8) // BITS[scheme.element]
                yield f"{module}.weight", _Layout([[module]], rows, inputs, scheme)


def _scheme_of(tensor: Tensor, schemes: Schemes) -> Scheme:
    if (scheme := schemes.of(tensor.name.rpartition(".")[0])) is None:
        raise CheckpointError(
            f"{tensor.file}: tensor {tensor.name!r} is among no targets of the quantization_config"
        )
    return scheme


def _used(listed: list[Tensor]) -> list[Tensor]:
    """A number for a whole tensor is stored with one axis or none, and is given one."""
    return [replace(x, shape=x.shape or (1,)) for x in listed if not _UNUSED.fullmatch(x.name)]


def _wanted(layout: _Layout) -> Wanted:
    own = _module_tensors(layout.scheme, layout.rows, layout.inputs)
    modules = (module for expert in layout.modules for module in expert)
    return {f"{module}.{suffix}": own[suffix] for module in modules for suffix in own}


def _module_tensors(scheme: Scheme | None, rows: int, inputs: int) -> Wanted:
    if scheme is None:
        return {"weight": ((rows, inputs), FLOATS)}
    bits, groups = BITS[scheme.element], -(-inputs // (scheme.inputs or inputs))
    scales = (1,) if scheme.rows is None else (-(-rows // scheme.rows), groups)
    if scheme.element == "e4m3":
        return {"weight": ((rows, inputs), ("F8_E4M3",)), "weight_scale": (scales, FLOATS)}
    if scheme.element == "e2m1":
        return {
            _codes(scheme): ((rows, inputs // 2), ("U8",)),
            "weight_scale": (scales, ("F8_E4M3",)),
            _whole_scale(scheme): ((1,), ("F32",)),
        }
    zeros = {"weight_zero_point": ((-(-rows * bits // 32), groups), ("I32",))}
    return {
        "weight_packed": ((rows, -(-inputs * bits // 32)), ("I32",)),
        "weight_scale": (scales, FLOATS),
        **(zeros if scheme.asymmetric else {}),
    }


def _codes(scheme: Scheme) -> str:
    return "weight" if scheme.modelopt or scheme.element == "e4m3" else "weight_packed"


def _whole_scale(scheme: Scheme) -> str:
    """NVFP4's scale for the tensor. modelopt's multiplies, and compressed-tensors' divides."""
    return "weight_scale_2" if scheme.modelopt else "weight_global_scale"


def _joined(join: Any, pieces: list[Levels]) -> Levels:
    return jax.tree.map(lambda *arrays: join(arrays), *pieces)


def _unpack(stored: Levels) -> Levels:
    """The low half of a byte comes first, and an integer's code counts from its lowest level."""
    codes, bits = stored.levels, BITS[stored.element]
    if bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
    if stored.element.startswith("int"):
        codes -= np.uint8(2 ** (bits - 1))
    return replace(stored, levels=codes.view(jnp.int8))
