"""Finds a model's GGUF file in a folder or a repository, and opens it by its header alone."""

import json
import math
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gemma4_yoco.checkpoint.gguf_config import config_of, generation_of
from gemma4_yoco.checkpoint.gguf_file import Header, parse_header, read_bytes, read_header
from gemma4_yoco.checkpoint.gguf_tokenizer import tokenizer_files
from gemma4_yoco.checkpoint.hub import Snapshot
from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.errors import CheckpointError, writing

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)  # towers, and statistics
_ASSISTANT = re.compile(r"\bmtp\b", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class GGUFModel:
    root: Path  # the folder or snapshot
    names: tuple[str, ...]  # of the model's file in it, or of the files that it is split into
    snapshot: Snapshot | None
    tensors: tuple[Tensor, ...]
    folder: Path  # temporary: the configs and tokenizer, as transformers' files

    @classmethod
    def open(cls, root: Path, name: str, snapshot: Snapshot | None) -> Self:
        def read_small(tensor: Tensor) -> bytes:
            if snapshot is None or tensor.file.exists():
                return read_bytes(tensor).tobytes()
            with snapshot.stream(tensor.file.relative_to(root).as_posix(), tensor.offset) as read:
                if len(data := read(size := 4 * math.prod(tensor.shape))) < size:
                    raise CheckpointError(f"{name} is truncated: it ends in tensor {tensor.name!r}")
                return data

        names = _splits(name)
        headers = [header_of(root, each, snapshot) for each in names]
        tensors = tuple(tensor for each in headers for tensor in each.tensors.values())
        header = Header(headers[0].metadata, {tensor.name: tensor for tensor in tensors})
        files = {
            "config.json": json.dumps(config_of(header, read_small)),
            "generation_config.json": json.dumps(generation_of(header)),
            **tokenizer_files(header.metadata),
        }
        with writing(tempfile.gettempdir()):
            model = cls(
                root, names, snapshot, tensors, Path(tempfile.mkdtemp(f".{Path(name).name}"))
            )
            weakref.finalize(model, shutil.rmtree, model.folder, ignore_errors=True)
            for file, text in files.items():
                (model.folder / file).parent.mkdir(exist_ok=True)
                (model.folder / file).write_text(text, encoding="utf-8")
        return model

    @property
    def files(self) -> list[Path]:
        return [self.root / name for name in self.names]

    def fetch(self, *, progress: bool) -> list[Tensor]:
        """Downloads the files if need be, and checks that they hold all their tensors."""
        if self.snapshot is not None:
            self.snapshot.fetch_weights(progress=progress, files=list(self.names))
        return [tensor for file in self.files for tensor in read_header(file).tensors.values()]


def header_of(root: Path, name: str, snapshot: Snapshot | None) -> Header:
    """A file's header, from the hub if the file is not downloaded."""
    if snapshot is None or (root / name).exists():
        return read_header(root / name)
    with snapshot.stream(name) as read:
        return parse_header(read, root / name)


def choose_file(
    source: str, names: Collection[str], quant: str | None, *, assistant: bool
) -> str | None:
    """The model's file whose name has `quant`, or the only one. None if there are no GGUF files.

    Where a model's and its assistant's files lie together, the assistant's have "mtp" in the name.
    """
    if quant in names:
        return quant
    files = {_splits(n)[0] for n in names if n.endswith(".gguf") and not _NO_MODEL.search(n)}
    models = sorted([n for n in files if bool(_ASSISTANT.search(n)) == assistant] or files)
    word = re.compile(rf"(^|[-_./]){re.escape(quant or '')}($|[-./])", re.IGNORECASE)
    chosen = [name for name in models if quant is None or word.search(name)]
    if len(chosen) == 1 or not (models or quant):
        return next(iter(chosen), None)
    if not models:
        raise CheckpointError(f"{source} has no GGUF model; leave out :{quant}")
    found = f"{len(chosen)} GGUF models" if chosen else "no GGUF model"
    raise CheckpointError(
        f"{source} has {found}{f' for {quant!r}' if quant else ''}; after a colon, give the "
        f"quantisation or the whole name of one of {', '.join(chosen or models)}"
    )


def _splits(name: str) -> tuple[str, ...]:
    if (split := _SPLIT.search(name)) is None:
        return (name,)
    numbers = range(1, max(int(split[2]), 1) + 1)
    return tuple(_SPLIT.sub(f"-{number:05}-of-{split[2]}", name) for number in numbers)
