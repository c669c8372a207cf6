"""A checkpoint that is open, and the way to its weights: from the hub, a folder or a preset."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from rich.console import Console
from rich.progress import track

from gemma4_yoco.checkpoint import converted, safetensors_files
from gemma4_yoco.checkpoint.adapter import Adapter, merged
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.fingerprint import digest, fingerprinter
from gemma4_yoco.checkpoint.gguf_model import GGUFModel
from gemma4_yoco.checkpoint.gguf_source import GGUFSource
from gemma4_yoco.checkpoint.hub import Snapshot
from gemma4_yoco.checkpoint.inventory import match_tensors, plain_specs
from gemma4_yoco.checkpoint.random_weights import random_array
from gemma4_yoco.checkpoint.safetensors_source import SafetensorsSource
from gemma4_yoco.checkpoint.schemes import parse_schemes
from gemma4_yoco.checkpoint.stream import read_array
from gemma4_yoco.checkpoint.weights import Weights
from gemma4_yoco.models import partition
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.registry import packed_specs, unpacked_model, weight_specs
from gemma4_yoco.models.weight_spec import WeightSpec
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.device import allocate
from gemma4_yoco.sampling.params import GenerationDefaults


@dataclass(frozen=True)
class Checkpoint:
    """What is known of a model before any weight is read."""

    name: str
    config: ModelConfig
    generation: GenerationDefaults
    dtype: str | None  # of the stored weights, as config.json names it
    folder: Path | None  # holds the tokenizer and chat template, if any; None for a preset
    snapshot: Snapshot | None  # if `folder` is in the hub's cache, and may lack the weights so far
    progress: bool
    config_json: Mapping[str, Any] = field(compare=False, repr=False)
    generation_json: Mapping[str, Any] = field(compare=False, repr=False)
    manifest: Fields | None = field(compare=False, repr=False)  # if `convert` wrote the folder
    # Of an adapter: its factors are added to the base's weights as those are read.
    merges: "tuple[Checkpoint, Adapter] | None" = None
    gguf: GGUFModel | None = field(default=None, compare=False)  # `folder` is then made from it

    @property
    def on_hub(self) -> bool:
        return self.snapshot is not None

    @property
    def commit(self) -> str | None:
        """The hub commit that every file comes from. None for a folder or a preset."""
        return None if self.snapshot is None else self.snapshot.commit

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit that was asked for."""
        return None if self.snapshot is None else self.snapshot.revision

    def load(
        self, dtype: DTypeLike, mesh: Mesh | None = None, part: ModelConfig | None = None
    ) -> Decoder:
        """The model or a part, on the mesh or the default device. Checks all weights first."""
        weights = self.weights()
        config = replace(part or self.config, stored_formats=weights.config.stored_formats)
        # Checked again, since the files may hold other formats than their config implied.
        partition.check_divides(config, sharding.size_of(mesh))
        abstract, structure = jax.tree.flatten(unpacked_model(config))
        fill = partial(weights.fill, dtype=jnp.dtype(dtype))
        pending = self.track("Loading weights", abstract)
        placed = allocate("the weights", lambda: [partition.place(mesh, w, fill) for w in pending])
        return jax.tree.unflatten(structure, placed)

    def weights(self) -> Weights:
        """Downloads the weights if need be, and checks every tensor's name, shape and dtype."""
        if self.merges:
            base, adapter = self.merges
            factors, weights = adapter.read(self.config), base.weights()
            return replace(weights, read=merged(weights.read, factors))

        if self.folder is None:
            leaves = plain_specs(self.config)
            dtypes = {
                part.name: "uint8" if leaf.dtype == "uint8" else "bfloat16"
                for leaf in leaves
                for part in leaf.parts
            }
            return Weights(self.config, random_array, dtypes)
        if self.manifest is not None:
            return self._converted_weights(self.folder, self.manifest)
        if self.gguf is not None:
            listed = self.gguf.fetch(progress=self.progress)
            return Weights.of(self.config, GGUFSource.match(self.name, self.config, listed))
        if self.snapshot is not None:
            self.snapshot.fetch_weights(progress=self.progress)
        listed = safetensors_files.read_headers(
            self.folder, safetensors_files.weight_files(self.folder)
        )
        schemes = parse_schemes(Fields(self.config_json, self.name))
        source = SafetensorsSource.match(self.name, self.config, schemes, listed)
        source.check_head(self.config)
        return Weights.of(self.config, source)

    def _converted_weights(self, folder: Path, manifest: Fields) -> Weights:
        stored = converted.as_stored(self.config, manifest)
        listed = converted.listed_tensors(folder, manifest)
        tensors = match_tensors(self.name, stored, weight_specs(stored), listed)
        dtypes = {name: safetensors_files.DTYPES[tensor.dtype] for name, tensor in tensors.items()}
        read = partial(read_array, partial(converted.read_part, manifest, tensors))

        def read_packed(spec: WeightSpec, dtype: np.dtype) -> Any:
            return jax.tree.map(lambda array: read(array, dtype), spec.arrays())

        packed = {part.name for spec in packed_specs(stored) for part in spec.parts}
        return Weights(self.config, read, dtypes, packed, read_packed)

    def fingerprinter(self) -> Callable[[], str]:
        """A function that gives these weights' fingerprint. A conversion has its source's."""
        if self.merges:
            each = [source.fingerprinter() for source in self.merges]
            return lambda: digest([fingerprint() for fingerprint in each])
        if self.manifest is not None:
            return partial(converted.fingerprint, self.manifest, self.config_json)
        if self.gguf is not None:
            return fingerprinter(self.gguf.files, self.config_json)
        if self.folder is not None:
            files = [self.folder / name for name in safetensors_files.weight_files(self.folder)]
            return fingerprinter(files, self.config_json)
        name = self.name
        return lambda: name

    def tokenizer_files(self) -> dict[str, Path]:
        """Those that it has, by their names within its folder."""
        if self.folder is None:
            return {}
        files = {name: self.folder / name for name in safetensors_files.TOKENIZER_FILES}
        return {name: file for name, file in files.items() if file.exists()}

    def copy_tokenizer(self, target: Path) -> None:
        for name, file in self.tokenizer_files().items():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target / name)

    def track[T](self, description: str, items: Sequence[T]) -> Iterable[T]:
        console = Console(stderr=True, quiet=not self.progress)
        return track(items, description, console=console, disable=not self.progress)
