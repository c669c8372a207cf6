"""The GGUF reader, against the `gguf` package's writer and reader."""

import struct

import gguf
import numpy as np
import pytest

from gemma4_yoco.checkpoint.gguf_file import read_floats, read_header
from gemma4_yoco.errors import CheckpointError


@pytest.fixture
def file(tmp_path):
    writer, rng = gguf.GGUFWriter(tmp_path / "some.gguf", "clip"), np.random.default_rng(0)
    writer.add_array("words", ["▁a", "", "b"])
    writer.add_array("flags", [True, False])
    writer.add_float32("eps", 0.25)
    for name in ("F32", "F16", "BF16", "Q4_0", "Q8_0"):
        kind = gguf.GGMLQuantizationType[name]
        stored = gguf.quantize(rng.standard_normal((2, 3, 64), "f4"), kind)
        writer.add_tensor(f"as_{name}", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "some.gguf"


def test_metadata_and_tensors_are_the_packages(file):
    header, theirs = read_header(file), gguf.GGUFReader(file)
    fields = {name: field.contents() for name, field in theirs.fields.items() if name[:4] != "GGUF"}
    assert header.metadata.values == fields and len(header.tensors) == 5
    for tensor in theirs.tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(read_floats(header.tensors[tensor.name]), expected)
        np.testing.assert_array_equal(read_floats(header.tensors[tensor.name], 1), expected[1])


def retyped(data, kind, name=b"as_Q4_0"):
    at = data.index(name) + len(name) + 4 + 3 * 8
    return data[:at] + struct.pack("<I", kind) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated: tensor 'as_Q8_0' ends at byte"),
        (lambda data: data[:100], "ends within its header"),
        (lambda data: b"PK" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "claims more than 256 MiB"),
        (lambda data: retyped(data, 99), "'as_Q4_0' has the unknown GGUF type 99; a Q4_0"),
        (lambda data: retyped(data, 8), "'as_Q4_0' has 224 bytes, but takes 408 as Q8_0"),
        (lambda data: retyped(data, 1, b"as_F32"), "'as_F32' has 1536 bytes, but takes 768 as F16"),
        (lambda data: retyped(data, 2, b"as_Q8_0"), "'as_Q8_0' has 416 bytes, but takes 216 as Q4"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        read_header(file)
