"""From the name of a model or an adapter to a `Checkpoint`, reading small files only."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gemma4_yoco.checkpoint import converted, safetensors_files
from gemma4_yoco.checkpoint.adapter import Adapter
from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.generation import parse_generation, warn_of_unapplied
from gemma4_yoco.checkpoint.gguf_model import GGUFModel, choose_file
from gemma4_yoco.checkpoint.gguf_source import GGUFSource
from gemma4_yoco.checkpoint.hf_config import parse_config, text_fields
from gemma4_yoco.checkpoint.hf_config.assistant import parse as parse_assistant
from gemma4_yoco.checkpoint.hub import Snapshot
from gemma4_yoco.checkpoint.presets import ASSISTANTS, GENERATION, PRESETS
from gemma4_yoco.checkpoint.quantization import Asked
from gemma4_yoco.checkpoint.safetensors_files import ADAPTER_CONFIG
from gemma4_yoco.checkpoint.safetensors_source import SafetensorsSource, expected_formats
from gemma4_yoco.checkpoint.schemes import MODELOPT_CONFIG, parse_schemes
from gemma4_yoco.checkpoint.source import Checkpoint
from gemma4_yoco.errors import CheckpointError, SettingError
from gemma4_yoco.models.config import ModelConfig, StoredFormats

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.gguf)")
_REVISION = re.compile(r"[^\s./][^\s/]*(/[^\s./][^\s/]*)*")  # as in Git, no part starts with a dot


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantization: str | None = None,
    embedding_quantization: str | None = None,
    progress: bool = False,
    assistant: bool = False,
) -> Checkpoint:
    """Open a hub id, a folder, a config.json or "random:<preset>", reading small files only.

    A GGUF model is a file, or a hub id or folder with its quantisation, as in "owner/name:Q4_0".

    An adapter opens as its base, with the adapter merged in. `revision` is a branch, tag or commit
    of a hub id. With `progress`, `load` shows the download and the reading of weights on standard
    error.
    """
    asked = Asked(quantization, embedding_quantization)
    open_model = partial(_open, asked=asked, progress=progress, assistant=assistant)
    name, (file, snapshot) = os.fspath(model), _find_config(model, revision, assistant=assistant)
    if not isinstance(file, Path) or (adapter := _adapter_in(name, file.parent, snapshot)) is None:
        return open_model(name, file, snapshot)

    # A folder may hold a whole model beside its adapter. transformers then takes that as the base.
    whole = snapshot is None and any(file.parent.glob("model*.safetensors"))
    if whole:
        return _with_adapter(open_model(name, file.parent / "config.json", None), adapter)
    return _with_adapter(_open_base(adapter, open_model), adapter)


def open_adapter(model: str | os.PathLike[str]) -> Adapter:
    """Open an adapter's folder or hub id, reading small files only."""
    name, (file, snapshot) = os.fspath(model), _find_config(model, None)
    if not isinstance(file, Path) or (adapter := _adapter_in(name, file.parent, snapshot)) is None:
        raise CheckpointError(f"{name} is not an adapter: it has no {ADAPTER_CONFIG}")
    return adapter


def _open(
    name: str,
    file: Path | GGUFModel | None,
    snapshot: Snapshot | None,
    *,
    asked: Asked,
    progress: bool,
    assistant: bool,
) -> Checkpoint:
    folder, manifest, tokenizer, gguf = None, None, Fields({}, name), None
    if isinstance(file, GGUFModel):
        gguf, file = file, file.folder / "config.json"
    if file is None:
        config, generation = _preset(name.removeprefix("random:"))
    else:
        folder, config = file.parent, Fields.read(file)
        generation = _optional(folder / "generation_config.json")
        if gguf is not None:  # errors name its file, and not the ones that were made from it
            config, generation = (replace(x, file=str(gguf.files[0])) for x in (config, generation))
        elif not config.has("quantization_config") and (folder / MODELOPT_CONFIG).exists():
            modelopt = {"quant_method": "modelopt", **Fields.read(folder / MODELOPT_CONFIG).values}
            config = config.with_overrides({"quantization_config": modelopt})
        tokenizer = _optional(folder / "tokenizer_config.json")
        manifest = converted.read_manifest(folder)

    text = config.section("text_config") if assistant else text_fields(config)
    shape = parse_assistant(config) if assistant else parse_config(config)
    # Without a generation_config.json, transformers takes those settings from config.json.
    warn_of_unapplied(generation if generation.values else text)
    if manifest is not None:
        shape = converted.as_stored(shape, manifest)
    elif gguf is not None:
        shape = replace(shape, stored_formats=GGUFSource.match(name, shape, gguf.tensors).formats)
    elif folder is not None:
        shape = replace(shape, stored_formats=_stored_formats(folder, shape, config, text))
    return Checkpoint(
        name=name,
        config=asked.of(name, shape),
        generation=parse_generation(generation, tokenizer, config, text),
        dtype=_stored_dtype(config, text),
        folder=folder,
        snapshot=snapshot,
        progress=progress,
        config_json=config.values,
        generation_json=generation.values,
        manifest=manifest,
        gguf=gguf,
    )


def _stored_formats(
    folder: Path, shape: ModelConfig, config: Fields, text: Fields
) -> StoredFormats:
    """By the files' headers or, until those are there and sound, by the config."""
    if (schemes := parse_schemes(config)) is None:
        return ()
    with suppress(CheckpointError):  # which loading raises
        listed = safetensors_files.read_headers(folder, safetensors_files.weight_files(folder))
        return SafetensorsSource.match(str(folder), shape, schemes, listed).formats
    dtype = _stored_dtype(config, text)
    multimodal = config.has("text_config") and not shape.assistant
    scale_dtype = dtype if dtype in ("float16", "float32") else "bfloat16"
    return expected_formats(shape, schemes, scale_dtype, multimodal=multimodal)


def _adapter_in(name: str, folder: Path, snapshot: Snapshot | None) -> Adapter | None:
    if os.path.lexists(file := folder / ADAPTER_CONFIG):
        return Adapter(name, folder, snapshot, Fields.read(file))
    if weights := next(folder.glob("adapter_model.*"), None):
        raise CheckpointError(f"{name} has {weights.name}, but no {ADAPTER_CONFIG} to go with it")
    return None


def _open_base(adapter: Adapter, open_model: Callable[..., Checkpoint]) -> Checkpoint:
    fields, key = adapter.fields, "base_model_name_or_path"
    if (name := adapter.base) is None:
        fields.refuse(key, "must name the model that the adapter was trained on")
    try:
        file, snapshot = _find_config(name, fields.text("revision"))
        if isinstance(file, Path) and os.path.lexists(file.parent / ADAPTER_CONFIG):
            raise CheckpointError(f"{name} is an adapter itself")
        return open_model(name, file, snapshot)
    except (CheckpointError, SettingError) as error:
        raise CheckpointError(
            f"{fields.file}: its base cannot be opened: {error}. Set {key} to an unquantised copy "
            "of it, or give that as the model and the adapter in lora_modules"
        ) from error


def _with_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """An adapter may bring its own tokenizer, chat template and generation settings."""
    stored = converted.as_stored(base.config, base.manifest).quantized if base.manifest else False
    if stored or base.config.stored_formats or base.gguf:
        raise CheckpointError(
            f"{adapter.name} cannot be merged into {base.name}, which is stored quantised; "
            "serve it with lora_modules"
        )
    folder = adapter.folder if (adapter.folder / "tokenizer.json").exists() else base.folder
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        if folder != adapter.folder and (adapter.folder / name).exists():
            raise CheckpointError(f"{adapter.name} has {name}, but no tokenizer.json to go with it")
    own, config = _optional(adapter.folder / "generation_config.json"), Fields(base.config_json, "")
    warn_of_unapplied(own)
    generation = own if own.values else Fields(base.generation_json, base.name)
    tokenizer = _optional((folder or adapter.folder) / "tokenizer_config.json")
    return replace(
        base,
        name=adapter.name,
        generation=parse_generation(generation, tokenizer, config, text_fields(config)),
        generation_json=generation.values,
        folder=folder,
        snapshot=adapter.snapshot,
        merges=(base, adapter),
    )


def _optional(file: Path) -> Fields:
    return Fields.read(file) if file.exists() else Fields({}, str(file))


def _preset(name: str) -> tuple[Fields, Fields]:
    if name not in (known := PRESETS | ASSISTANTS):
        raise CheckpointError(f"there is no preset {name!r}; choose from {', '.join(known)}")
    return Fields(known[name], name), Fields(GENERATION.get(name, {}), name)


def _find_config(
    model: str | os.PathLike[str], revision: str | None, *, assistant: bool = False
) -> tuple[Path | GGUFModel | None, Snapshot | None]:
    """The model's config or GGUF file, unless it is a preset, and its snapshot from the hub."""
    if (name := os.fspath(model)).startswith("random:"):
        _refuse_revision(revision, f"{name} is a preset")
        return None, None
    # Unlike Path's methods, these never raise, and don't take "" for the current folder.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        if not path.endswith((".json", ".gguf")):
            raise CheckpointError(
                f"{name} is not a config.json or a .gguf file; give the folder that holds one"
            )
        _refuse_revision(revision, f"{name} is a file")
        file = Path(path).absolute()
        return (
            file if path.endswith(".json") else GGUFModel.open(file.parent, file.name, None)
        ), None
    place, colon, quant = path.rpartition(":")
    if os.path.isdir(path) or not (colon and quant):  # noqa: PTH112
        place, quant = path, ""
    if os.path.isdir(place):  # noqa: PTH112
        _refuse_revision(revision, f"{name} is a folder")
        return _in_folder(place, Path(place).absolute(), quant, None, assistant), None
    if isinstance(model, str) and _HUB_ID.fullmatch(place):
        if not (revision is None or (isinstance(revision, str) and _REVISION.fullmatch(revision))):
            raise SettingError(f"revision must name a branch, tag or commit, not be {revision!r}")
        snapshot = Snapshot.fetch(place, revision)
        return _in_folder(place, snapshot.folder, quant, snapshot, assistant), snapshot
    gguf = ". A GGUF file on the hub is owner/name:file.gguf" if name.endswith(".gguf") else ""
    raise CheckpointError(
        f"{name!r} does not exist; give a folder, a hub id (owner/name) or random:<preset>{gguf}"
    )


def _in_folder(
    name: str, folder: Path, quant: str, snapshot: Snapshot | None, assistant: bool
) -> Path | GGUFModel:
    """A GGUF file if one is asked for, or if there is no config."""
    config = folder / "config.json"
    if not quant and (os.path.lexists(config) or os.path.lexists(folder / ADAPTER_CONFIG)):
        return config
    # As on the hub, a quantisation may have a folder of its own.
    files = [*folder.glob("*.gguf"), *(folder.glob("*/*.gguf") if quant else ())]
    names = snapshot.names() if snapshot else [x.relative_to(folder).as_posix() for x in files]
    chosen = choose_file(name, names, quant or None, assistant=assistant)
    return config if chosen is None else GGUFModel.open(folder, chosen, snapshot)


def _refuse_revision(revision: str | None, reason: str) -> None:
    if revision is not None:
        raise SettingError(f"revision {revision!r} needs a hub id, but {reason}")


def _stored_dtype(*configs: Fields) -> str | None:
    names = (config.text(key) for config in configs for key in ("dtype", "torch_dtype"))
    return next(filter(None, names), None)
