"""Writes a loaded model as safetensors that transformers reads: whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from gemma4_yoco.checkpoint.inventory import HEAD
from gemma4_yoco.checkpoint.loader import checkpoint_of
from gemma4_yoco.checkpoint.safetensors_files import INDEX
from gemma4_yoco.checkpoint.source import Checkpoint
from gemma4_yoco.errors import SettingError, writing
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.named_weights import tensor_names, tensor_of

_SHARD_BYTES = 2**32  # a file ends with the tensor that takes it past this. The host holds one file
_OUTER_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")


def save(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes the text model, with its checkpoint's configs and tokenizer, to a new folder."""
    checkpoint, target = checkpoint_of(model), Path(folder).expanduser()
    if model.config.quantized or model.mesh is not None:
        raise SettingError("save needs a model loaded without quantization and tensor_parallel")
    with writing(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise SettingError(f"{target} exists; give a new folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
            (new := Path(scratch, "new")).mkdir()
            _write(model, checkpoint, new)
            new.rename(target)


def _write(model: Model, checkpoint: Checkpoint, folder: Path) -> None:
    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(model), start=1):
        file = f"model-{number:05}.safetensors"
        try:
            save_file(shard, folder / file, {"format": "pt"})
        except SafetensorError as error:  # a full disk, too
            raise OSError(str(error)) from error
        files |= dict.fromkeys(shard, file)
    checkpoint.copy_tokenizer(folder)
    for name, content in {
        INDEX: {"metadata": {"total_size": model.nbytes}, "weight_map": files},
        "generation_config.json": checkpoint.generation_json,
        "config.json": _text_config(checkpoint) | {"dtype": model.decoder.dtype.name},
    }.items():
        if content:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _shards(model: Model) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name in tensor_names(model.config):
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        tensor = np.ascontiguousarray(tensor_of(model, name))
        shard[name if name == HEAD else f"model.{name}"] = tensor
    yield shard


def _text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config of the text model alone, since no tower was loaded."""
    outer = checkpoint.config_json
    fields = dict(outer)
    if text := outer.get("text_config"):
        fields = {"model_type": f"{outer['model_type']}_text", **text}
        fields |= {name: outer[name] for name in _OUTER_FIELDS if outer.get(name) is not None}
        if names := outer.get("architectures"):
            causal = (name.replace("ForConditionalGeneration", "ForCausalLM") for name in names)
            fields["architectures"] = list(causal)
    fields.pop("torch_dtype", None)
    return fields | {"tie_word_embeddings": checkpoint.config.tied_head}
