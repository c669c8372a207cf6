"""A GGUF file's metadata and tensors.

The `gguf` package knows the types, and dequantises them. The header is parsed here, because the
package's reader needs the whole file, and a header is checked before its file is downloaded.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Float32, UInt8

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.safetensors_files import Tensor, map_bytes
from gemma4_yoco.errors import CheckpointError

WHAT_WORKS = "a Q4_0, Q4_K_M or Q8_0 file works"
_MAX_HEADER_BYTES = 2**28
_MAX_AXES = 4
_STRING, _ARRAY = 8, 9
# `struct`'s letter for each of the other types of value.
_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))


@cache
def package() -> Any:
    """`gguf`, which takes half a second to import."""
    return import_module("gguf")


@dataclass(frozen=True)
class Header:
    metadata: Fields
    # In the file's order. Shapes are in NumPy's order, and dtypes read "F16" or "Q4_0".
    tensors: dict[str, Tensor]


def read_header(file: Path) -> Header:
    """The header of a file that holds all of every tensor that it lists."""
    try:
        with file.open("rb") as opened:
            header = parse_header(opened.read, file)
        size = file.stat().st_size
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror}") from error
    for tensor in header.tensors.values():
        if (end := _end(tensor)) > size:
            raise CheckpointError(
                f"{file} is truncated: tensor {tensor.name!r} ends at byte {end}, of {size}"
            )
    if last := next(reversed(header.tensors.values()), None):
        _check_fills(last, size, _alignment(header.metadata))
    return header


def parse_header(read: Callable[[int], bytes], file: Path) -> Header:
    """Parses the start of a stream, which is or will be `file`."""
    parser = _Parser(read, file)
    if (magic := parser.take(4)) == b"vers":
        raise CheckpointError(f"{file} is a Git LFS pointer; run `git lfs pull`")
    if magic != b"GGUF":
        raise CheckpointError(f"{file} is not a GGUF file")
    if (version := parser.scalar("I")) not in (2, 3):
        raise CheckpointError(f"{file} has GGUF version {version}; little-endian 2 and 3 are read")
    count, pairs = parser.scalar("Q"), parser.scalar("Q")
    values = {parser.text(): parser.value(parser.scalar("I")) for _ in range(pairs)}
    metadata, listed = Fields(values, str(file)), [parser.tensor() for _ in range(count)]
    alignment = _alignment(metadata)
    start, tensors = parser.position + -parser.position % alignment, dict[str, Tensor]()
    for tensor in sorted(listed, key=lambda tensor: tensor.offset):
        if tensor.name in tensors or tensor.offset % alignment:
            parser.refuse(f"tensor {tensor.name!r} is listed twice, or is not aligned")
        tensors[tensor.name] = replace(tensor, offset=start + tensor.offset)
    for tensor, following in pairwise(tensors.values()):
        _check_fills(tensor, following.offset, alignment)
    return Header(metadata, tensors)


def read_bytes(tensor: Tensor, rows: Any = ...) -> UInt8[np.ndarray, "*rows bytes"]:
    """These rows of a tensor, as they are stored. `rows` indexes its leading axes."""
    return np.array(map_bytes(tensor, _byte_shape(tensor))[rows])


def read_floats(tensor: Tensor, rows: Any = ...) -> Float32[np.ndarray, "*rows columns"]:
    """These rows of a tensor of any type, dequantised."""
    kind = package().GGMLQuantizationType[tensor.dtype]
    try:
        return package().dequantize(read_bytes(tensor, rows), kind)
    except NotImplementedError:
        raise CheckpointError(
            f"{tensor.file}: tensor {tensor.name!r} is {tensor.dtype}, which cannot be dequantised"
        ) from None


def block_of(dtype: str) -> tuple[int, int]:
    """The elements and the bytes in a block of this type."""
    return package().GGML_QUANT_SIZES[package().GGMLQuantizationType[dtype]]


def _byte_shape(tensor: Tensor) -> tuple[int, ...]:
    elements, size = block_of(tensor.dtype)
    return (*tensor.shape[:-1], tensor.shape[-1] // elements * size)


def _end(tensor: Tensor) -> int:
    return tensor.offset + math.prod(_byte_shape(tensor))


def _alignment(metadata: Fields) -> int:
    return metadata.with_defaults({"general.alignment": 32}).integer("general.alignment")


def _check_fills(tensor: Tensor, stop: int, alignment: int) -> None:
    """Only padding follows a tensor. A header has no sizes, so nothing else shows a wrong type."""
    if not 0 <= stop - _end(tensor) < alignment:
        raise CheckpointError(
            f"{tensor.file} is damaged: tensor {tensor.name!r} has {stop - tensor.offset} bytes, "
            f"but takes {_end(tensor) - tensor.offset} as {tensor.dtype}"
        )


class _Parser:
    def __init__(self, read: Callable[[int], bytes], file: Path) -> None:
        self._read, self._file, self.position = read, file, 0

    def refuse(self, why: str) -> NoReturn:
        raise CheckpointError(f"{self._file} is truncated or damaged: {why}")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > _MAX_HEADER_BYTES:
            self.refuse(f"its header claims more than {_MAX_HEADER_BYTES >> 20} MiB")
        if len(data := self._read(size)) < size:
            self.refuse("it ends within its header")
        return data

    def scalar(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(letter)))[0]

    def text(self) -> str:
        try:
            return self.take(int.from_bytes(self.take(8), "little")).decode()
        except UnicodeDecodeError:
            self.refuse(f"the text before byte {self.position} is not UTF-8")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.scalar(self._letter(kind))
        kind, count = self.scalar("I"), self.scalar("Q")
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        data = self.take(count * struct.calcsize(letter := self._letter(kind)))
        return list(struct.unpack(f"<{count}{letter}", data))

    def tensor(self) -> Tensor:
        name, axes = self.text(), self.scalar("I")
        if not 1 <= axes <= _MAX_AXES:
            self.refuse(f"tensor {name!r} has {axes} axes")
        shape = tuple(self.scalar("Q") for _ in range(axes))[::-1]
        kind, offset = self.scalar("I"), self.scalar("Q")
        if kind not in package().GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{self._file}: tensor {name!r} has the unknown GGUF type {kind}; {WHAT_WORKS}"
            )
        dtype = package().GGMLQuantizationType(kind).name
        if 0 in shape or shape[-1] % block_of(dtype)[0]:
            self.refuse(f"tensor {name!r} has shape {list(shape)}, not whole blocks of {dtype}")
        return Tensor(self._file, name, dtype, shape, offset)

    def _letter(self, kind: int) -> str:
        if kind not in _SCALARS:
            self.refuse(f"the value at byte {self.position} is of no type, or a nested array")
        return _SCALARS[kind]
