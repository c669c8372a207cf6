"""A checkpoint's towers, which are read apart from its text model and only when they are needed."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from gemma4_yoco.checkpoint import converted, safetensors_files
from gemma4_yoco.checkpoint.adapter import Adapter, merged
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.hf_config import text_fields
from gemma4_yoco.checkpoint.hf_config.media import parse_media
from gemma4_yoco.checkpoint.inventory import FLOATS, is_tower
from gemma4_yoco.checkpoint.mmproj import Mmproj
from gemma4_yoco.checkpoint.presets import TOWERS
from gemma4_yoco.checkpoint.random_weights import random_array
from gemma4_yoco.checkpoint.safetensors_files import PROCESSOR_CONFIG, Tensor
from gemma4_yoco.checkpoint.safetensors_source import plain_towers
from gemma4_yoco.checkpoint.schemes import parse_schemes
from gemma4_yoco.checkpoint.source import Checkpoint
from gemma4_yoco.checkpoint.stream import Read
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.media.config import MediaConfig, PixelsConfig, TowerConfig, ViTConfig
from gemma4_yoco.models import partition
from gemma4_yoco.models.towers.tower import Tower, tower_specs
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime.device import allocate

_VISION = ("vision_tower.", "vision_embedder.", "embed_vision.")
_AUDIO = ("audio_tower.", "embed_audio.")
# transformers holds 12B's under other names than it saves them with, but loads either.
_RENAMED = {r"embed_vision\.(patch|pos)_": r"vision_embedder.\1_", r"\.multimodal_embedder": ""}


@dataclass(frozen=True)
class Towers:
    checkpoint: Checkpoint
    config: MediaConfig | None
    why_not: str = "this model is text-only"  # if there is no config
    adapter: Adapter | None = None  # to merge in
    mmproj: Mmproj | None = None
    config_json: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as transformers'

    def load(self, config: TowerConfig, dtype: np.dtype, mesh: Mesh | None = None) -> Tower:
        """Every device of the mesh gets all of it. Checks all tensors before reading one."""
        read = self._merged(self._reader(config))
        weights = (partition.place(mesh, s, lambda s: read(s, dtype)) for s in tower_specs(config))
        return Tower(allocate("a tower's weights", lambda: tuple(weights)), config)

    def to_convert(self) -> tuple[dict[str, Tensor], Read]:
        """A folder's tensors by their usual names, and their reader. `load` will check them."""
        if self.config is None or self.checkpoint.folder is None or self.mmproj:
            return {}, random_array
        listed, read = self._stored(self.checkpoint.folder)
        floats = {usual_name(tensor.name): tensor for tensor in listed if tensor.dtype in FLOATS}
        tensors = {name: tensor for name, tensor in floats.items() if is_tower(name)}
        return tensors, self._merged(partial(_read_array, tensors, read))

    def _merged(self, read: Read) -> Read:
        factors = self.adapter.tower_factors() if self.adapter else {}
        return merged(read, {usual_name(name): own for name, own in factors.items()})

    def _reader(self, config: TowerConfig) -> Read:
        if self.checkpoint.folder is None:
            return random_array
        listed, read = self._stored(self.checkpoint.folder)
        return partial(_read_array, match_tower(self.checkpoint.name, config, listed), read)

    def _stored(self, folder: Path) -> tuple[Iterable[Tensor], Callable[[Tensor], np.ndarray]]:
        """The tensors of the files that hold the towers, and a function that reads one."""
        if mmproj := self.mmproj:
            stored = dict(mmproj.tensors(progress=self.checkpoint.progress))
            return stored, lambda tensor: mmproj.read(stored[tensor])
        if (manifest := self.checkpoint.manifest) is not None:
            return converted.listed_tensors(folder, manifest), partial(converted.read_box, manifest)
        if snapshot := self.checkpoint.snapshot:
            snapshot.fetch_weights(progress=self.checkpoint.progress)
        listed = safetensors_files.read_headers(folder, safetensors_files.weight_files(folder))
        name, config = self.checkpoint.name, self.checkpoint.config
        if schemes := parse_schemes(Fields(self.checkpoint.config_json, name)):
            return plain_towers(name, config, schemes, listed)
        return listed, safetensors_files.read_box


def open_towers(checkpoint: Checkpoint) -> Towers:
    """Reads small files only. A fault in the towers' config refuses media, and leaves text be."""
    base, adapter = checkpoint.merges or (checkpoint, None)
    config, processor = Fields(base.config_json, f"{base.name}/config.json"), Fields({}, "")
    mmproj = None
    try:
        text = text_fields(config)
        if base.folder is None:
            config = Fields(TOWERS.get(base.name.removeprefix("random:"), {}), base.name)
            text = text.with_overrides(config.section("text_config").values)
        elif base.gguf and base.config.family == "gemma4":
            mmproj = Mmproj.beside(base.gguf)
            config = config.with_overrides(mmproj.config(base.config.hidden_size))
        elif (file := base.folder / PROCESSOR_CONFIG).exists():
            processor = Fields.read(file)
        media = parse_media(config, text, processor)
    except CheckpointError as error:
        return Towers(base, None, f"this model runs text-only here: {error}")
    if media and base.manifest and not any(map(is_tower, base.manifest.section("tensors").values)):
        return Towers(base, None, "this folder holds no towers; convert its source again")
    return Towers(base, media, adapter=adapter, mmproj=mmproj, config_json=config.values)


def match_tower(source: str, config: TowerConfig, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The tensor behind each part of a tower's weights. It may have no other."""
    wanted = {part.name: part.tensor_shape for spec in tower_specs(config) for part in spec.parts}
    prefixes = _VISION if isinstance(config, ViTConfig | PixelsConfig) else _AUDIO
    found = {name: t for t in tensors if (name := usual_name(t.name)).startswith(prefixes)}
    for name, tensor in found.items():
        if tensor.dtype not in FLOATS:
            fault = f"is {tensor.dtype}, but a tower's weights must be {' or '.join(FLOATS)}"
        elif name not in wanted:
            fault = "has no place in the tower that the config describes"
        elif (tensor.shape or (1,)) != wanted[name]:
            fault = f"has shape {list(tensor.shape)}, but the config implies {list(wanted[name])}"
        else:
            continue
        raise CheckpointError(f"{tensor.file}: tensor {tensor.name!r} {fault}")
    if missing := [name for name in wanted if name not in found]:
        others = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        raise CheckpointError(f"{source}: the tower's tensor {missing[0]!r} is missing{others}")
    return found


def usual_name(name: str) -> str:
    for pattern, usual in _RENAMED.items():
        name = re.sub(pattern, usual, name)
    return name.removeprefix("model.")


def _read_array(
    tensors: Mapping[str, Tensor],
    read: Callable[[Tensor], np.ndarray],
    spec: WeightSpec,
    dtype: np.dtype,
) -> Array:
    parts = [read(tensors[p.name]).astype(dtype).reshape(p.tensor_shape) for p in spec.parts]
    return jax.device_put(np.concatenate(parts))
