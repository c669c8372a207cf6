"""A LoRA adapter as PEFT saves it. Whatever is more than `W + scale * B @ A` is refused by name."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.fingerprint import fingerprinter
from gemma4_yoco.checkpoint.hub import Snapshot
from gemma4_yoco.checkpoint.inventory import FLOATS, is_shared_kv, is_tower, is_unused, text_name
from gemma4_yoco.checkpoint.safetensors_files import Tensor, read_headers, read_tensors
from gemma4_yoco.checkpoint.stream import Read
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.adapters import adaptable
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.layers.lora import Factors, projections
from gemma4_yoco.models.weight_spec import WeightSpec
from pallas_kernels.matmul.xla import matmul

logger = logging.getLogger("gemma4_yoco")

WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?\.weight")
_WRAPPER = "base_model.model."
_MERGE = "merge it with PEFT's merge_and_unload(), and save that as a model"
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trained or added tokens",
    "target_parameters": "adapters on experts",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "fan_in_fan_out": "transposed weights",
}
# PEFT's other variants are switched on by `use_*` or `*_config`. These few change training alone.
_PLAIN = {"use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config"}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # most others change the base


@dataclass(frozen=True)
class _Target:
    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    snapshot: Snapshot | None  # if `folder` is in the hub's cache, and may lack the weights so far
    fields: Fields = field(compare=False, repr=False)

    def __post_init__(self) -> None:
        fields = self.fields
        if fields.get("peft_type") != "LORA":
            fields.refuse("peft_type", f'is not supported (only "LORA"); {_MERGE}')
        for key, value in fields.values.items():
            is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in _PLAIN
            if value and (key in _UNSUPPORTED or is_variant):
                what = _UNSUPPORTED.get(key, "that variant of LoRA")
                fields.refuse(key, f"is not supported ({what}); {_MERGE}")
        fields.require("bias", "none")
        fields.require("init_lora_weights", *_PLAIN_INITS)

    @property
    def base(self) -> str | None:
        """The model that it was trained on: a hub id, or a path on that machine."""
        return self.fields.text("base_model_name_or_path") or None

    def ranks(self, config: ModelConfig) -> dict[str, int]:
        """By the name of each matrix that it changes. It checks every tensor, and reads none."""
        return {name: target.a.shape[0] for name, target in self._targets(config).items()}

    def read(self, config: ModelConfig) -> dict[str, Factors]:
        targets, file = self._targets(config), self.folder / WEIGHTS
        arrays = read_tensors(file, [x.name for t in targets.values() for x in (t.a, t.b)])
        factors = {}
        for name, target in targets.items():
            a, b = (arrays.pop(tensor.name).astype(np.float32) for tensor in (target.a, target.b))
            factors[name] = Factors(a, b * np.float32(target.scale))
            # Served beside others, it would spoil their rows too.
            if not all(np.isfinite(factor).all() for factor in factors[name]):
                raise CheckpointError(f"{file}: the factors of {name} hold NaN or infinity")
        return factors

    def tower_factors(self) -> dict[str, Factors]:
        """Those that change a tower. Training on text alone leaves them at zero."""
        file, factors = self._fetched(), {}
        found = (_FACTOR.fullmatch(t.name) for t in read_headers(self.folder, [file.name]))
        for factor in (f for f in found if f and f["side"] == "B"):
            if not is_tower(text_name(module := factor["module"].removeprefix(_WRAPPER))):
                continue
            names = [factor[0].replace(".lora_B", ".lora_A"), factor[0]]
            a, b = (x.astype(np.float32) for x in read_tensors(file, names).values())
            if b.any():
                scale = np.float32(self._scale(module, len(a)))
                factors[f"{module}.weight"] = Factors(a, b * scale)
        return factors

    def fingerprinter(self) -> Callable[[], str]:
        return fingerprinter([self._fetched()], self.fields.values)

    def _fetched(self) -> Path:
        if self.snapshot is not None:
            self.snapshot.fetch_weights(progress=False, files=[WEIGHTS])
        return self.folder / WEIGHTS

    def _targets(self, config: ModelConfig) -> dict[str, _Target]:
        shapes, targets = adaptable(config), dict[str, _Target]()
        for module, (a, b) in self._pairs(config).items():
            if (name := f"{text_name(module)}.weight") not in shapes:
                self._refuse(a, "is on no projection of this model's layers", other_base=True)
            if name in targets:
                self._refuse(a, f"is stored twice, the other as {targets[name].a.name!r}")
            rank, (outputs, inputs) = self._setting("rank_pattern", "r", module), shapes[name]
            for tensor, shape in ((a, (rank, inputs)), (b, (outputs, rank))):
                if tensor.shape != shape:
                    why = f"has shape {list(tensor.shape)}, but the model and its rank imply"
                    self._refuse(tensor, f"{why} {list(map(int, shape))}", other_base=True)
            targets[name] = _Target(a, b, self._scale(module, rank))
        if not targets:
            raise CheckpointError(f"{self.name} changes no weight that the text model uses")
        return targets

    def _scale(self, module: str, rank: float) -> float:
        divisor = math.sqrt(rank) if self.fields.flag("use_rslora") else rank
        return self._setting("alpha_pattern", "lora_alpha", module) / divisor

    def _pairs(self, config: ModelConfig) -> dict[str, tuple[Tensor, Tensor]]:
        """A and B by module, without those that the text model has no use for."""
        found: dict[str, dict[str, Tensor]] = {}
        for tensor in read_headers(self.folder, [self._fetched().name]):
            factor = _FACTOR.fullmatch(key := tensor.name.removeprefix(_WRAPPER))
            name = text_name(f"{factor['module']}.weight" if factor else key)
            if is_shared_kv(name, config):
                _warn_once(
                    f"{self.name} has K or V factors on layers that read a donor's keys and "
                    "values; they are unused, as in transformers"
                )
            if is_unused(name, config):
                continue
            if name.startswith(("embed_tokens", "lm_head")):
                self._refuse(tensor, f"is not supported (added tokens, or a tuned head); {_MERGE}")
            if factor is None:
                self._refuse(tensor, f"is no factor of a projection; {_MERGE}")
            if tensor.dtype not in FLOATS:
                self._refuse(tensor, f"is {tensor.dtype}, not {' or '.join(FLOATS)}")
            found.setdefault(factor["module"], {})[factor["side"]] = tensor
        for sides in found.values():
            if len(sides) < 2:
                self._refuse(sides.popitem()[1], "lacks its other factor")
        return {module: (sides["A"], sides["B"]) for module, sides in found.items()}

    def _setting(self, patterns: str, default: str, module: str) -> float:
        """As in PEFT, the first pattern that matches the end of a module's name overrides it."""
        section = self.fields.section(patterns)
        for pattern in section.values:
            try:
                matches = re.match(rf"(.*\.)?({pattern})$", module)
            except re.error as error:
                section.refuse(pattern, f"is not a regular expression: {error}")
            if matches:
                return section.number(pattern)
        return self.fields.with_defaults({default: 8}).number(default)

    def _refuse(self, tensor: Tensor, why: str, *, other_base: bool = False) -> NoReturn:
        hint = f"; its base is {self.base}" if other_base and self.base else ""
        raise CheckpointError(f"{tensor.file}: tensor {tensor.name!r} {why}{hint}")


def merged(read: Read, adapter: Mapping[str, Factors]) -> Read:
    """Reads the base's weights with the adapter's changes added."""

    def read_merged(spec: WeightSpec, dtype: np.dtype) -> Array:
        weight = read(spec, dtype)
        for name, parts, start in projections(spec):
            if name in adapter:
                weight = _add_factors(weight, adapter[name].cut(parts), start)
        return weight

    return read_merged


@jax.jit(donate_argnames="weight")
def _add_factors(
    weight: Float[Array, "outputs inputs"], factors: Factors, start: int
) -> Float[Array, "outputs inputs"]:
    delta = matmul(jnp.asarray(factors.b), jnp.asarray(factors.a).T)
    rows = jax.lax.dynamic_slice_in_dim(weight, start, len(delta)) + delta
    return jax.lax.dynamic_update_slice_in_dim(weight, rows.astype(weight.dtype), start, axis=0)


_warn_once = cache(logger.warning)
