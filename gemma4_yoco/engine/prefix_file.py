"""A prefix's pages as a file. docs/engine.md gives the format."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32, UInt8
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from gemma4_yoco.errors import PrefixFileError
from kv_layout.prefix import Span

FORMAT, VERSION = "gemma4-yoco prefix", "1"
MEDIA_VERSION = "1+media"  # so that a release which knows no media refuses such a file

type Identity = Mapping[str, Any]  # all that decides what a page holds, as JSON values


class Prefix(NamedTuple):
    tokens: Int32[np.ndarray, " tokens"]
    pages: dict[str, UInt8[np.ndarray, "_pages _bytes"]]  # each group's last ones, oldest first
    spans: tuple[Span, ...] = ()


def write_prefix(path: Path, prefix: Prefix, identity: Identity) -> None:
    """The file appears whole, or not at all."""
    tensors = {"tokens": prefix.tokens} | {f"pages.{g}": data for g, data in prefix.pages.items()}
    header = {"format": FORMAT, "version": VERSION, "identity": json.dumps(identity)}
    if spans := prefix.spans:
        header["version"] = MEDIA_VERSION
        tensors["spans"] = np.array([(s.start, s.stop, s.two_way) for s in spans], np.int32)
        tensors["digests"] = np.array([list(s.digest) for s in spans], np.uint8)
    header["sha256"] = _checksum(header["identity"], tensors)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        save_file(tensors, partial, header)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise PrefixFileError(f"{path} cannot be written: {error}") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def read_prefix(path: Path, identity: Identity) -> Prefix:
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise PrefixFileError(f"{path} is not a saved prefix")
            if (version := header.get("version")) not in (VERSION, MEDIA_VERSION):
                raise PrefixFileError(f"{path} has format {version}; this release reads {VERSION}")
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise PrefixFileError(f"{path} is damaged, or not a saved prefix: {error}") from error
    except OSError as error:
        raise PrefixFileError(f"{path} cannot be read: {error}") from error
    if header.get("sha256") != _checksum(header.get("identity", ""), tensors):
        raise PrefixFileError(f"{path} is damaged: its checksum does not match")

    theirs = json.loads(header["identity"])
    if theirs["model"] != identity["model"]:
        raise PrefixFileError(f"{path} was saved from another model or adapter")
    for key, ours in identity.items():
        if theirs.get(key) != ours:
            raise PrefixFileError(f"{path} was saved with {key} {theirs.get(key)}, not {ours}")
    tokens = tensors.pop("tokens")
    media = zip(tensors.pop("spans", ()), tensors.pop("digests", ()), strict=True)
    spans = tuple(Span(int(a), int(b), own.tobytes(), bool(both)) for (a, b, both), own in media)
    pages = {name.removeprefix("pages."): data for name, data in tensors.items()}
    return Prefix(tokens, pages, spans)


def _checksum(identity: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(identity.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(np.ascontiguousarray(tensor).data)
    return digest.hexdigest()
