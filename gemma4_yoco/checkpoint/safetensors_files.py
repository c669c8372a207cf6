"""The safetensors files of a folder, and the tensors that their headers list."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.weight_spec import Part

_SINGLE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F8_E4M3": "float8_e4m3fn",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
}


@dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    dtype: str  # as safetensors spells it: "BF16"
    shape: tuple[int, ...]


def weight_files(folder: Path) -> list[str]:
    """The files that should hold the weights. As in transformers, a single file beats an index."""
    if (folder / _SINGLE).exists() or not (folder / INDEX).exists():
        return [_SINGLE]
    index = Fields.read(folder / INDEX)
    shards = index.section("weight_map")
    if not shards.values:
        index.refuse("weight_map", "lists no tensors")
    for tensor in shards.values:
        # Judged by name, not by where it resolves: the hub's cache is made of links.
        shard = PurePath(shards.text(tensor) or "")
        if not shard.parts or shard.anchor or ".." in shard.parts:
            shards.refuse(tensor, "is not a file inside the checkpoint's folder")
    return sorted(set(shards.values.values()))


def read_headers(folder: Path, files: list[str]) -> list[Tensor]:
    tensors = []
    for file in (folder / name for name in files):
        if not file.is_file():
            raise CheckpointError(f"{file} is missing (weights are read from safetensors only)")
        with _open(file) as opened:
            for name in opened.offset_keys():
                entry = opened.get_slice(name)
                tensors.append(Tensor(file, name, entry.get_dtype(), tuple(entry.get_shape())))
    return tensors


def read_part(tensors: Mapping[str, Tensor], part: Part) -> np.ndarray:
    tensor = tensors[part.name]
    # Mapped pages count as this process's memory until the file is closed.
    with _open(tensor.file) as opened:
        return opened.get_slice(tensor.name)[part.index]


def read_tensors(file: Path, names: list[str]) -> dict[str, np.ndarray]:
    with _open(file) as opened:
        return {name: opened.get_tensor(name) for name in names}


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    """Map a file. The library checks that its tensors fill it exactly, without reading them."""
    try:
        with safe_open(file, framework="numpy") as opened:
            yield opened
    except SafetensorError as error:
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{file} is a Git LFS pointer; run `git lfs pull`") from error
        raise CheckpointError(f"{file} is truncated or damaged: {error}") from error
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}") from error
