"""From a model's name to its weights on the device."""

import os

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from gemma4_yoco.checkpoint.fingerprint import digest_of_files
from gemma4_yoco.checkpoint.opening import open_checkpoint
from gemma4_yoco.checkpoint.source import Checkpoint
from gemma4_yoco.errors import SettingError
from gemma4_yoco.models import partition
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.model import Model, Origin, check_loaded
from gemma4_yoco.models.registry import weight_bytes
from gemma4_yoco.runtime import sharding
from gemma4_yoco.runtime.device import Device, start, warn_once


def resolve_dtype(dtype: DTypeLike, checkpoint: Checkpoint, device: Device) -> np.dtype:
    """`"auto"` is bfloat16 where the device computes in it, and float32 on CPUs and older GPUs."""
    if device.lacks_bfloat16:
        warn_once(
            "this GPU has no bfloat16, so it gets no Mosaic kernels, and dtype auto is float32: "
            "twice the memory. bfloat16 would be converted in every matmul"
        )
    if isinstance(dtype, str) and dtype == "auto":
        return jnp.dtype("float32" if device.is_cpu or device.lacks_bfloat16 else "bfloat16")
    try:
        name = jnp.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a name with commas as a record
        name = str(dtype)
    if name not in ("bfloat16", "float32"):
        overflows = name == "float16" and checkpoint.config.family == "gemma4"
        reason = ": Gemma 4 overflows in float16" if overflows else ""
        raise SettingError(f"dtype must be auto, bfloat16 or float32, not {name}{reason}")
    return jnp.dtype(name)


def load(
    model: str | os.PathLike[str],
    dtype: DTypeLike = "auto",
    *,
    revision: str | None = None,
    quantization: str | None = None,
    embedding_quantization: str | None = None,
    tensor_parallel: int | Mesh = 1,
) -> Model:
    """Puts a hub id's, a folder's or a `random:<preset>`'s weights on the device, or devices.

    `revision` is a branch, tag or commit of a hub id.
    """
    checkpoint = open_checkpoint(
        model,
        revision=revision,
        quantization=quantization,
        embedding_quantization=embedding_quantization,
    )
    start(utilization=None)
    mesh = partition.mesh_for(checkpoint.config, tensor_parallel)
    dtype = resolve_dtype(dtype, checkpoint, device := Device.present(mesh))
    device.check_fits(weight_bytes(checkpoint.config, dtype, sharding.size_of(mesh)))
    return model_of(checkpoint, dtype, mesh)


def model_of(
    checkpoint: Checkpoint, dtype: np.dtype, mesh: Mesh | None, part: ModelConfig | None = None
) -> Model:
    origin = Origin(digest_of_files(checkpoint.tokenizer_files().values()), checkpoint)
    return Model.of(checkpoint.load(dtype, mesh, part), checkpoint.generation, mesh, origin)


def checkpoint_of(model: Model) -> Checkpoint:
    check_loaded(model)
    if model.origin is None:
        raise SettingError("the model must come from load; an assistant cannot stand alone")
    return model.origin.checkpoint
