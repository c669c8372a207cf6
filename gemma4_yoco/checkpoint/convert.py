"""Write any checkpoint in the format of `converted`: whole or not at all, a block at a time."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from gemma4_yoco.checkpoint.converted import (
    FORMAT,
    MANIFEST,
    WEIGHTS,
    cause_of,
    create_array,
    describe_formats,
)
from gemma4_yoco.checkpoint.fingerprint import digest
from gemma4_yoco.checkpoint.safetensors_files import DTYPES, PROCESSOR_CONFIG, TOKENIZER_FILES
from gemma4_yoco.checkpoint.source import Checkpoint
from gemma4_yoco.checkpoint.stream import Read, blocks
from gemma4_yoco.checkpoint.towers import Towers, open_towers
from gemma4_yoco.checkpoint.weights import Weights
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.weight_spec import WeightSpec

_CHUNK_BYTES = 8 * 2**20  # of a file. A device reads only the files that hold its rows.
_OWN = {MANIFEST, WEIGHTS, "config.json", "generation_config.json", PROCESSOR_CONFIG}
_OWN |= {name.partition("/")[0] for name in TOKENIZER_FILES}


@dataclass(frozen=True)
class _Lazy:
    """An array that is read only as it is written."""

    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Callable[[], Iterable[tuple[int, np.ndarray]]]  # (first row's index, rows)


class _StreamingHandler(ocp.type_handlers.NumpyHandler):
    """Writes arrays a block at a time. Orbax's own handler needs them all in memory at once."""

    def __init__(self, track: Callable[[Sequence[Any]], Iterable[Any]]) -> None:
        super().__init__()
        self._track = track

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for array, info in self._track(list(zip(values, infos, strict=True))):
            row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
            rows = min(max(_CHUNK_BYTES // row_bytes, 1), array.shape[0])
            rows = -(-array.shape[0] // -(-array.shape[0] // rows))  # Zarr pads the last chunk
            folder = Path(info.parent_dir) / info.name
            with _writing():
                store = create_array(folder, array.shape, array.dtype, rows)
            for start, block in array.blocks():
                with _writing():
                    store[start : start + len(block)].write(block).result()
        return []


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # how TensorStore reports a full disk, too
        raise OSError(cause_of(error)) from error


def convert(checkpoint: Checkpoint, target: Path, *, overwrite: bool = False) -> None:
    """Builds the folder under a hidden name beside `target`, and renames it when it is whole."""
    try:
        target = target.expanduser().resolve()
        str(target).encode()  # TensorStore takes only UTF-8 paths
    except (OSError, RuntimeError, UnicodeError) as error:  # also an unknown user, a loop of links
        raise SettingError(f"cannot write {target}: {error}") from error
    try:
        source = (checkpoint.merges[0] if checkpoint.merges else checkpoint).folder
        _check_target(target, source, overwrite)
        weights = checkpoint.weights()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
            _write(checkpoint, weights, Path(scratch, "new"))
            _check_target(target, source, overwrite)  # again: writing takes minutes
            _replace(target, Path(scratch, "new"), Path(scratch, "old"))
    except OSError as error:
        raise SettingError(f"cannot write {target}: {error.strerror or error}") from error


def _check_target(target: Path, source: Path | None, overwrite: bool) -> None:
    """Refuses a target whose replacement would lose anything but an earlier conversion."""
    if not target.exists():
        return
    if target.is_mount() or target.samefile(os.curdir):
        what = "a mount point" if target.is_mount() else "the current folder"
        raise SettingError(f"{target} is {what}, and cannot be replaced; give a new folder in it")
    if target.is_dir() and not any(target.iterdir()):
        return
    if not (target / MANIFEST).is_file():
        raise SettingError(f"{target} exists and is no converted checkpoint; give a new folder")
    if source is not None and source.resolve().is_relative_to(target):
        raise SettingError(f"{target} holds the model that is being converted; give a new folder")
    if others := {entry.name for entry in target.iterdir()} - _OWN:
        raise SettingError(
            f"{target} also holds {min(others)!r}, which would be lost; "
            "move that out, or give a new folder"
        )
    if not overwrite:
        raise SettingError(f"{target} exists; give --overwrite to replace it")


def _replace(target: Path, new: Path, aside: Path) -> None:
    try:
        if target.exists():
            target.rename(aside)
        new.rename(target)
    finally:
        if aside.exists() and not target.exists():  # it failed, or was interrupted, in between
            aside.rename(target)


def _write(checkpoint: Checkpoint, weights: Weights, folder: Path) -> None:
    arrays = {
        name: _Lazy(spec.parts[0].shape, weights.dtype(name), partial(_blocks, weights, name))
        for name, (spec, *_) in weights.arrays.items()
    }
    towers = open_towers(checkpoint)
    arrays |= _tower_arrays(towers)
    streaming = _StreamingHandler(partial(checkpoint.track, "Converting"))
    registry = ocp.type_handlers.create_type_handler_registry((_Lazy, streaming))
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=True, type_handler_registry=registry
    )
    folder.mkdir()
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder / WEIGHTS, arrays)
    # Orbax notes this machine's path there, and only ever checks that the file exists.
    (folder / WEIGHTS / "commit_success.txt").write_bytes(b"")

    checkpoint.copy_tokenizer(folder)
    if (source := towers.checkpoint.folder) and (source / PROCESSOR_CONFIG).is_file():
        shutil.copyfile(source / PROCESSOR_CONFIG, folder / PROCESSOR_CONFIG)
    codes = {dtype: code for code, dtype in DTYPES.items()}
    listed = {n: {"dtype": codes[x.dtype.name], "shape": x.shape} for n, x in arrays.items()}
    manifest = {
        "format": FORMAT,
        **describe_formats(weights.config),
        "fingerprint": checkpoint.fingerprinter()(),
        "config": digest(checkpoint.config_json),
        "tensors": listed,
    }
    # config.json comes last. Nothing opens without it, not even the hidden folder.
    for name, content in {
        MANIFEST: manifest,
        "generation_config.json": checkpoint.generation_json,
        "config.json": checkpoint.config_json,
    }.items():
        (folder / name).write_text(json.dumps(content) + "\n", encoding="utf-8")
    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def _tower_arrays(towers: Towers) -> dict[str, _Lazy]:
    """Each is one block. A scalar becomes a vector, as the towers hold it."""
    (tensors, read), arrays = towers.to_convert(), {}
    for name, tensor in tensors.items():
        shape, dtype = tensor.shape or (1,), np.dtype(DTYPES[tensor.dtype])
        spec = WeightSpec.tensor(name, *shape, std=0.0)
        arrays[name] = _Lazy(shape, dtype, partial(_whole, read, spec, dtype))
    return arrays


def _whole(read: Read, spec: WeightSpec, dtype: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
    yield 0, np.asarray(read(spec, dtype))


def _blocks(weights: Weights, name: str) -> Iterator[tuple[int, np.ndarray]]:
    for start, block in blocks(weights.arrays[name][1]):
        yield start, weights.rows(name, start, start + block.shape[0])
