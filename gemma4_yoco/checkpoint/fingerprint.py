"""A hash of a model's config and weight files. Saved prefixes carry it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from gemma4_yoco.errors import CheckpointError


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_of_files(files: Iterable[Path]) -> str:
    return digest({file.name: _file_digest(file) for file in files})


def fingerprinter(files: list[Path], config: Mapping[str, Any]) -> Callable[[], str]:
    """A function that hashes the checkpoint on its first call, since that takes seconds."""
    loaded = list(map(_version, files))

    @cache
    def fingerprint() -> str:
        digests = []
        for file, version in zip(files, loaded, strict=True):
            if version is None or _version(file) != version:
                raise CheckpointError(f"{file} has changed since its weights were read")
            digests.append(_file_digest(file))
        return digest([config, digests])

    return fingerprint


def fingerprint_of_arrays(arrays: Iterable[Array], config: Mapping[str, Any]) -> str:
    """For weights that no file holds. It copies them to the host, one at a time."""
    # A slice is a new array, so its copy on the host is not kept with the weight.
    copies = (np.ascontiguousarray(array[None]).view(np.uint8) for array in arrays)
    return digest([config, [hashlib.sha256(copy.data).hexdigest() for copy in copies]])


def _file_digest(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror}") from error


def _version(file: Path) -> tuple[int, int] | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns
