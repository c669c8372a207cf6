"""A `quantization_config`, as compressed-tensors or NVIDIA's modelopt writes it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NoReturn

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.models.weight_formats import FP8Format, GroupedFormat
from gemma4_yoco.models.weight_spec import WeightFormat
from pallas_kernels.grouped import Element

MODELOPT_CONFIG = "hf_quant_config.json"
_LARGEST_GROUP = 128  # on the device. A longer one is held as several
_WHAT_WORKS = (
    "compressed-tensors' int4, int8 and FP8 weights, NVFP4 and GGUF load as published, and an "
    'unquantised checkpoint takes quantization="int4" or "fp8"'
)
# By a weight's type and bits: its element, and the formats and strategies that it may have.
_KINDS: dict[tuple[str, int], tuple[Element, tuple[str, ...], tuple[str, ...]]] = {
    ("int", 4): ("int4", ("pack-quantized",), ("group", "channel")),
    ("int", 8): ("int8", ("pack-quantized",), ("group", "channel")),
    ("float", 4): ("e2m1", ("nvfp4-pack-quantized",), ("tensor_group",)),
    ("float", 8): ("e4m3", ("float-quantized", "naive-quantized"), ("channel", "block", "tensor")),
}


@dataclass(frozen=True)
class Scheme:
    """How a module's weight is stored."""

    element: Element
    rows: int | None  # that share a scale; None for all of them
    inputs: int | None  # likewise
    asymmetric: bool = False
    activations: bool = False  # it was made for FP8 activations
    modelopt: bool = False  # which has names of its own for the tensors

    def group(self, inputs: int) -> int:
        """How many of a row's inputs share a scale on the device."""
        if self.element == "e4m3" and self.inputs is None:
            return inputs
        return math.gcd(self.inputs or inputs, inputs, _LARGEST_GROUP)

    def format(self, inputs: int, scale_dtype: str) -> WeightFormat:
        if self.element == "e2m1":
            return GroupedFormat("e2m1", self.group(inputs), "float8_e4m3fn", row_scales=True)
        if self.element == "e4m3" and self.inputs is None:
            return FP8Format("bfloat16" if self.activations else "none")
        return GroupedFormat(self.element, self.group(inputs), scale_dtype, zeros=self.asymmetric)


@dataclass(frozen=True)
class Schemes:
    """Which module has which scheme. A pattern is a name, a class, a glob or `re:` and a regex."""

    targets: Mapping[str, Scheme]
    ignore: tuple[str, ...]

    def of(self, module: str) -> Scheme | None:
        """The scheme that a module has, unless it is ignored.

        As in compressed-tensors, a name comes first, then regexes alphabetically, then a class.
        """
        ordered = sorted(self.targets, key=lambda target: (target.startswith("re:"), target))
        kind = "Embedding" if "embed_tokens" in module else "Linear"
        return self.targets.get(next((t for t in ordered if _matches(module, t)), kind))

    def ignores(self, module: str) -> bool:
        return any(_matches(module, pattern) for pattern in self.ignore)


def parse_schemes(config: Fields) -> Schemes | None:
    """None for an unquantised checkpoint, and for gpt-oss, whose own config has its experts."""
    inner = config.section("text_config")
    holder = config if config.has("quantization_config") else inner
    if not holder.has("quantization_config"):
        if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
            _refuse(config, "quantization", "MLX's")
        return None
    fields = holder.section("quantization_config")
    is_gpt_oss = config.get("model_type") == "gpt_oss"
    method = fields.get("quant_method")
    if is_gpt_oss and method == "mxfp4":
        return None
    if is_gpt_oss or method not in ("compressed-tensors", "modelopt"):
        works = "gpt-oss loads unquantised or in mxfp4" if is_gpt_oss else _WHAT_WORKS
        name = method or ("MLX's or AutoGPTQ's" if fields.has("bits") else "unnamed")
        holder.refuse("quantization_config", f"is not supported ({name}); {works}")
    return _modelopt(fields) if method == "modelopt" else _compressed_tensors(fields)


def _modelopt(fields: Fields) -> Schemes:
    fields = fields.section("quantization") if fields.has("quantization") else fields
    if fields.get("quant_algo") not in ("NVFP4", "W4A16_NVFP4"):
        _refuse(fields, "quant_algo")
    if fields.get("group_size") not in (None, 16):
        _refuse(fields, "group_size")
    ignore = _patterns(fields, "ignore") + _patterns(fields, "exclude_modules")
    return Schemes({"Linear": Scheme("e2m1", 1, 16, modelopt=True)}, ignore)


def _compressed_tensors(fields: Fields) -> Schemes:
    if fields.section("sparsity_config").get("format") not in (None, "dense"):
        _refuse(fields.section("sparsity_config"), "format", "compressed sparsity")
    if fields.get("transform_config"):
        _refuse(fields, "transform_config", "rotated weights")
    groups, targets = fields.section("config_groups"), dict[str, Scheme]()
    for name in groups.values:
        group = groups.section(name).with_fallbacks(format=fields.get("format"))
        if group.has("weights"):  # one without has only scales for activations, such as attention's
            targets |= dict.fromkeys(_patterns(group, "targets"), _scheme(group))
    if not (targets or fields.has("kv_cache_scheme")):
        fields.refuse("config_groups", "must list some weights")
    return Schemes(targets, _patterns(fields, "ignore"))


def _scheme(group: Fields) -> Scheme:
    weights = group.section("weights").with_fallbacks(type="int", symmetric=True)
    if weights.get("actorder") not in (None, False, "weight", "static"):
        _refuse(weights, "actorder", "activation reordering")
    if (kind := _KINDS.get((weights.text("type") or "", weights.integer("num_bits")))) is None:
        _refuse(weights, "num_bits", f"{weights.get('type')}{weights.get('num_bits')}")
    element, formats, strategies = kind
    if group.get("format") not in formats:
        _refuse(group, "format")
    if (strategy := weights.get("strategy")) not in strategies:
        _refuse(weights, "strategy")
    is_integer, activations = element.startswith("int"), group.section("input_activations")
    if not (is_integer or weights.flag("symmetric")):
        _refuse(weights, "symmetric", "floats with zero points")
    if activations.values and (is_integer or activations.get("type") != "float"):
        _refuse(group, "input_activations", "quantised activations with integers")
    if group.has("output_activations"):
        _refuse(group, "output_activations")
    rows, inputs = _block(weights, strategy)
    rounds = element == "e4m3" and bool(activations.values)
    return Scheme(element, rows, inputs, not weights.flag("symmetric"), rounds)


def _block(weights: Fields, strategy: str) -> tuple[int | None, int | None]:
    if strategy in ("tensor", "channel"):
        return (1 if strategy == "channel" else None), None
    key = "block_structure" if strategy == "block" else "group_size"
    block = weights.get(key) if strategy == "block" else [1, weights.get(key)]
    valid = isinstance(block, list) and [type(side) for side in block] == [int, int]
    if not valid or min(block) < 1 or block[1] % 16:
        _refuse(weights, key, "groups must be multiples of 16 inputs")
    return block[0], block[1]


def _patterns(fields: Fields, key: str) -> tuple[str, ...]:
    patterns = fields.get(key) or []
    if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        fields.refuse(key, "must be a list of names")
    try:
        for pattern in patterns:
            _matches("", pattern)
    except re.error as error:
        fields.refuse(key, f"has a bad regular expression: {error}")
    return tuple(patterns)


def _matches(module: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern[3:], module) is not None
    return fnmatchcase(module, pattern) if "*" in pattern else module == pattern


def _refuse(fields: Fields, key: str, what: str = "") -> NoReturn:
    fields.refuse(key, f"is not supported{f' ({what})' if what else ''}; {_WHAT_WORKS}")
