"""A hash of a model's config and weight files. Saved prefixes carry it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from gemma4_yoco.checkpoint.safetensors_files import weight_files
from gemma4_yoco.errors import CheckpointError


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprinter(folder: Path, config: Mapping[str, Any]) -> Callable[[], str]:
    """A function that hashes the checkpoint on its first call, since that takes seconds."""
    files = [folder / name for name in weight_files(folder)]
    loaded = list(map(_version, files))

    @cache
    def fingerprint() -> str:
        digests = []
        for file, version in zip(files, loaded, strict=True):
            if version is None or _version(file) != version:
                raise CheckpointError(f"{file} has changed since its weights were read")
            with file.open("rb") as opened:
                digests.append(hashlib.file_digest(opened, "sha256").hexdigest())
        return digest([config, digests])

    return fingerprint


def _version(file: Path) -> tuple[int, int] | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns
