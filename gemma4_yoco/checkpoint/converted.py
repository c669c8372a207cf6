"""The folder that `convert` writes. Every release reads every earlier format.

    gemma4-yoco.json    the format's number, the quantisation that was asked for and the source's
                        own, the source's fingerprint, its config's digest (optional), and each
                        tensor's dtype and shape
    weights/            an Orbax checkpoint: a flat dictionary of arrays, each a Zarr folder
    config.json, ...    the source's small files, unchanged

Arrays are the source's own tensors, under their names within the text model, so the format does
not depend on how a release joins or shards them. A packed tensor is its format's arrays, such as
`<name>` and `<name>_scale` for FP8. Gemma 4's towers are optional, and have their own names.

Format 1 has Zarr 2 arrays. Format 2 has Zarr 3 arrays in which each chunk ends with its CRC-32C.
TensorStore checks that whenever it reads any of the chunk, for Orbax as for this package.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.checkpoint.fingerprint import digest
from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.weight_formats import (
    EMBEDDING_QUANTIZATIONS,
    QUANTIZATIONS,
    FP8Format,
    GroupedFormat,
)
from gemma4_yoco.models.weight_spec import Part, WeightFormat
from pallas_kernels.grouped import BITS

FORMAT = 2
MANIFEST = "gemma4-yoco.json"
WEIGHTS = "weights"


class _Zarr(NamedTuple):
    driver: str  # TensorStore's
    metadata_file: str


_ZARR = {1: _Zarr("zarr", ".zarray"), 2: _Zarr("zarr3", "zarr.json")}  # by format


def read_manifest(folder: Path) -> Fields | None:
    """The folder's checked manifest, or None if `convert` did not write the folder."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = Fields.read(folder / MANIFEST)
    if manifest.integer("format") > FORMAT:
        manifest.refuse("format", f"is newer than this release reads ({FORMAT}); upgrade it")
    manifest.require("quantization", *QUANTIZATIONS)
    manifest.require("embedding_quantization", *EMBEDDING_QUANTIZATIONS)
    if not manifest.text("fingerprint"):
        manifest.refuse("fingerprint", "must name the source")
    return manifest


def describe_formats(config: ModelConfig) -> dict[str, Any]:
    """The manifest's fields that `as_stored` reads."""
    stored = {name: asdict(own) for name, own in config.stored_formats}  # type: ignore[call-overload]
    optional = {"embedding_quantization": config.embedding_quantization, "source_formats": stored}
    return {"quantization": config.quantization} | {k: v for k, v in optional.items() if v}


def as_stored(config: ModelConfig, manifest: Fields) -> ModelConfig:
    """The config whose arrays the folder holds."""
    listed = manifest.section("source_formats")
    return replace(
        config,
        quantization=manifest.get("quantization"),
        embedding_quantization=manifest.get("embedding_quantization"),
        stored_formats=tuple((n, _format(listed.section(n))) for n in sorted(listed.values)),
    )


def _format(fields: Fields) -> WeightFormat:
    if not fields.has("element"):
        fields.require("activations", "none", "bfloat16")
        return FP8Format(fields.get("activations") or "none")
    fields.require("element", *BITS)
    fields.require("scale_dtype", "bfloat16", "float16", "float32", "float8_e4m3fn")
    numbers = (fields.flag(name) for name in ("zeros", "offsets", "row_scales"))
    dtype = fields.get("scale_dtype") or "float16"
    return GroupedFormat(fields.get("element"), fields.integer("group"), dtype, *numbers)


def fingerprint(manifest: Fields, config: Mapping[str, Any]) -> str:
    """The source's fingerprint, unless config.json has been edited since."""
    source: str = manifest.get("fingerprint")
    return source if manifest.get("config") in (None, digest(config)) else digest([config, source])


def listed_tensors(folder: Path, manifest: Fields) -> list[Tensor]:
    listed, tensors = manifest.section("tensors"), []
    zarr = _ZARR[manifest.integer("format")]
    for name in listed.values:
        entry = listed.section(name)
        if not isinstance(shape := entry.get("shape"), list):
            entry.refuse("shape", "must be a list")
        if not (folder / WEIGHTS / name / zarr.metadata_file).is_file():
            raise CheckpointError(f"{folder / WEIGHTS / name} is missing")
        tensors.append(Tensor(folder / WEIGHTS, name, entry.text("dtype") or "", tuple(shape)))
    return tensors


def read_part(manifest: Fields, tensors: Mapping[str, Tensor], part: Part) -> np.ndarray:
    return read_box(manifest, tensors[part.name], part.index)


def read_box(manifest: Fields, tensor: Tensor, index: Any = ...) -> np.ndarray:
    """Reads a box of a tensor through TensorStore, since Orbax reads no arbitrary box."""
    folder = tensor.file / tensor.name
    try:
        return _open(folder, manifest.integer("format"), {}, read=True)[index].read().result()
    except (ValueError, IndexError) as error:
        raise CheckpointError(f"{folder} is truncated or damaged: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """TensorStore's message, without the specification and source lines that follow it."""
    return re.split(r"\n| \[[\w ]+='", str(error))[0]


def create_array(folder: Path, shape: tuple[int, ...], dtype: np.dtype, chunk_rows: int) -> Any:
    """An empty TensorStore in the newest format."""
    grid = {"name": "regular", "configuration": {"chunk_shape": (chunk_rows, *shape[1:])}}
    metadata = {
        "shape": shape,
        "chunk_grid": grid,
        "chunk_key_encoding": {"name": "v2"},  # files such as 0.0, with no folder for each axis
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    return _open(folder, FORMAT, metadata, dtype=dtype, create=True)


def _open(folder: Path, version: int, metadata: Mapping[str, Any], **how: Any) -> Any:
    spec = {
        "driver": _ZARR[version].driver,
        "kvstore": {"driver": "file", "path": str(folder)},
        "metadata": metadata,
        # By default Zarr leaves out a chunk of zeros, and reads a missing chunk as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return tensorstore.open(spec, **how).result()  # type: ignore[arg-type]
