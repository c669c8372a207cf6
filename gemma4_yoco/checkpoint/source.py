"""A checkpoint, wherever it comes from: the hub, a folder or a preset."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from rich.console import Console
from rich.progress import track

from gemma4_yoco.checkpoint import converted, safetensors_files
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.fingerprint import fingerprinter
from gemma4_yoco.checkpoint.generation import parse_generation, warn_of_unapplied
from gemma4_yoco.checkpoint.hf_config import parse_config, text_fields
from gemma4_yoco.checkpoint.hf_config.assistant import parse as parse_assistant
from gemma4_yoco.checkpoint.hub import Snapshot
from gemma4_yoco.checkpoint.inventory import HEAD, check_tied, match_tensors
from gemma4_yoco.checkpoint.presets import ASSISTANTS, GENERATION, PRESETS
from gemma4_yoco.checkpoint.random_weights import random_array
from gemma4_yoco.checkpoint.stream import read_array
from gemma4_yoco.checkpoint.weights import Weights
from gemma4_yoco.errors import CheckpointError, SettingError
from gemma4_yoco.models import partition
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.registry import abstract_model
from gemma4_yoco.sampling.params import GenerationDefaults
from pallas_kernels.quantized import FP8

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")
_REVISION = re.compile(r"[^\s./][^\s/]*(/[^\s./][^\s/]*)*")  # as in Git, no part starts with a dot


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

    def load(self, dtype: DTypeLike, mesh: Mesh | None = None) -> Decoder:
        """The model, on the mesh or the default device. Checks all weights before reading one."""
        weights = self.weights()
        abstract, structure = jax.tree.flatten(
            abstract_model(self.config), is_leaf=lambda node: isinstance(node, FP8)
        )
        fill = partial(weights.fill, dtype=jnp.dtype(dtype))
        pending = self.track("Loading weights", abstract)
        return jax.tree.unflatten(
            structure, [partition.place(mesh, each, fill) for each in pending]
        )

    def weights(self) -> Weights:
        """Downloads the weights if need be, and checks every tensor's name, shape and dtype."""
        as_stored = replace(self.config, quantization=_stored_quantization(self.manifest))
        quantizes, leaves = as_stored != self.config, jax.tree.leaves(abstract_model(as_stored))
        if self.folder is None:
            dtypes = {
                part.name: "uint8" if leaf.dtype == "uint8" else "bfloat16"
                for leaf in leaves
                for part in leaf.parts
            }
            return Weights(self.config, random_array, dtypes, quantizes)

        if self.manifest is None:
            if self.snapshot is not None:
                self.snapshot.fetch_weights(progress=self.progress)
            names = safetensors_files.weight_files(self.folder)
            read_part = safetensors_files.read_part
            listed = safetensors_files.read_headers(self.folder, names)
        else:
            read_part = partial(converted.read_part, self.manifest)
            listed = converted.listed_tensors(self.folder, self.manifest)
        tensors = match_tensors(self.name, self.config, leaves, listed)
        if self.config.tied_head and HEAD in tensors:
            check_tied(tensors[HEAD], partial(read_part, tensors))
        dtypes = {name: safetensors_files.DTYPES[tensor.dtype] for name, tensor in tensors.items()}
        read = partial(read_array, partial(read_part, tensors))
        return Weights(self.config, read, dtypes, quantizes)

    def fingerprinter(self) -> Callable[[], str]:
        """A function that gives these weights' fingerprint. A conversion has its source's."""
        if self.manifest is not None:
            return partial(converted.fingerprint, self.manifest, self.config_json)
        if self.folder is not None:
            return fingerprinter(self.folder, self.config_json)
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


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantization: str | None = None,
    progress: bool = False,
    assistant: bool = False,
) -> Checkpoint:
    """Open a hub id, a folder, a config.json or "random:<preset>", reading small files only.

    `revision` is a branch, tag or commit of a hub id. With `progress`, `load` shows the download
    and the reading of weights on standard error.
    """
    if quantization not in (None, "fp8"):
        raise SettingError(f"quantization must be fp8 or unset, not {quantization!r}")
    name = os.fspath(model)
    folder, snapshot, manifest, tokenizer = None, None, None, Fields({}, name)
    if name.startswith("random:"):
        _refuse_revision(revision, f"{name} is a preset")
        config, generation = _preset(name.removeprefix("random:"))
    else:
        file, snapshot = _find_config(model, revision)
        _refuse_adapter(name, file.parent)
        folder, config = file.parent, Fields.read(file)
        generation = _optional(folder / "generation_config.json")
        tokenizer = _optional(folder / "tokenizer_config.json")
        manifest = converted.read_manifest(folder)

    text = config.section("text_config") if assistant else text_fields(config)
    shape = parse_assistant(config) if assistant else parse_config(config)
    # Without a generation_config.json, transformers takes those settings from config.json.
    warn_of_unapplied(generation if generation.values else text)
    quantization = quantization or _stored_quantization(manifest)
    return Checkpoint(
        name=name,
        config=replace(shape, quantization="fp8" if quantization else None),
        generation=parse_generation(generation, tokenizer, config, text),
        dtype=_stored_dtype(config, text),
        folder=folder,
        snapshot=snapshot,
        progress=progress,
        config_json=config.values,
        generation_json=generation.values,
        manifest=manifest,
    )


def _optional(file: Path) -> Fields:
    return Fields.read(file) if file.exists() else Fields({}, str(file))


def _stored_quantization(manifest: Fields | None) -> Literal["fp8"] | None:
    return None if manifest is None else manifest.get("quantization")


def _preset(name: str) -> tuple[Fields, Fields]:
    if name not in (known := PRESETS | ASSISTANTS):
        raise CheckpointError(f"there is no preset {name!r}; choose from {', '.join(known)}")
    return Fields(known[name], name), Fields(GENERATION.get(name, {}), name)


def _find_config(
    model: str | os.PathLike[str], revision: str | None
) -> tuple[Path, Snapshot | None]:
    """The path of the model's config, and its snapshot if it came from the hub."""
    name = os.fspath(model)
    # Unlike Path's methods, these never raise, and don't take "" for the current folder.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        _refuse_revision(revision, f"{name} is a folder")
        return Path(path).absolute() / "config.json", None
    if os.path.isfile(path):  # noqa: PTH113
        if not path.endswith(".json"):
            raise CheckpointError(f"{name} is not a config.json; give the folder that holds one")
        _refuse_revision(revision, f"{name} is a file")
        return Path(path).absolute(), None
    if isinstance(model, str) and _HUB_ID.fullmatch(model):
        if not (revision is None or (isinstance(revision, str) and _REVISION.fullmatch(revision))):
            raise SettingError(f"revision must name a branch, tag or commit, not be {revision!r}")
        snapshot = Snapshot.fetch(model, revision)
        return snapshot.folder / "config.json", snapshot
    raise CheckpointError(
        f"{name!r} does not exist; give a folder, a hub id (owner/name) or random:<preset>"
    )


def _refuse_revision(revision: str | None, reason: str) -> None:
    if revision is not None:
        raise SettingError(f"revision {revision!r} needs a hub id, but {reason}")


def _refuse_adapter(name: str, folder: Path) -> None:
    """transformers would apply the adapter, so the base weights alone would be another model."""
    if os.path.lexists(folder / safetensors_files.ADAPTER_CONFIG):
        raise CheckpointError(
            f"{name} has {safetensors_files.ADAPTER_CONFIG}, and adapters are not supported; merge "
            "it into its base model with PEFT's merge_and_unload(), and save that to a new folder"
        )


def _stored_dtype(*configs: Fields) -> str | None:
    names = (config.text(key) for config in configs for key in ("dtype", "torch_dtype"))
    return next(filter(None, names), None)
