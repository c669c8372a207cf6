"""The safetensors files of a folder, and the tensors that their headers list."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.errors import CheckpointError

_SINGLE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 10**8  # the format's own limit
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_CONFIG = "processor_config.json"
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
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "U16": "uint16",
    "U8": "uint8",
}


@dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    dtype: str  # as safetensors spells it: "BF16"
    shape: tuple[int, ...]
    offset: int = 0  # of its first byte in the file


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
            raise CheckpointError(
                f"{file} is missing (weights are read from safetensors only; "
                "a folder of GGUF files is given as folder:Q4_0)"
            )
        with _open(file):
            tensors += [tensor for tensor, _ in _listed(file)]
    return tensors


def read_box(tensor: Tensor, index: Any = ...) -> np.ndarray:
    """Reads by offset. The library has no FP8 for NumPy, and parses the header on each opening."""
    dtype = jnp.dtype(DTYPES[tensor.dtype])
    stored = map_bytes(tensor, (math.prod(tensor.shape) * dtype.itemsize,))
    return np.array(stored.view(dtype).reshape(tensor.shape)[index])


def map_bytes(tensor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Mapped pages count as this process's memory until the result is dropped, so copy from it."""
    try:
        return np.memmap(tensor.file, np.uint8, "r", tensor.offset, shape)
    except (OSError, ValueError) as error:  # it has changed since its header was read
        raise CheckpointError(
            f"{tensor.file}: tensor {tensor.name!r} cannot be read: {error}"
        ) from error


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
        cause = _first_cut(file) or error
        raise CheckpointError(f"{file} is truncated or damaged: {cause}") from error
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}") from error


def _listed(file: Path) -> list[tuple[Tensor, int]]:
    """Each tensor and the byte at which it ends, in the file's order."""
    with file.open("rb") as opened:
        length = min(int.from_bytes(opened.read(8), "little"), _MAX_HEADER_BYTES)
        entries, listed = json.loads(opened.read(length)), []
    for name, entry in entries.items():
        if name != "__metadata__":
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            listed.append((Tensor(file, name, entry["dtype"], tuple(entry["shape"]), start), end))
    return sorted(listed, key=lambda each: each[1])


def _first_cut(file: Path) -> str | None:
    """Names the first tensor that the file does not hold whole, if its header can be read."""
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        size = file.stat().st_size
        for tensor, end in _listed(file):
            if end > size:
                return f"tensor {tensor.name!r} ends at byte {end}, of {size}"
    return None
