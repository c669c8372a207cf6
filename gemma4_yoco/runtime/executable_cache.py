"""Compiled programs on disk, found without tracing them.

JAX's own cache is keyed by a lowered program, and lowering a step's Mosaic kernels takes seconds of
Python. Here the key is all that the lowering depends on, this project's source included. So code
that is patched in memory goes unnoticed.
"""

import hashlib
import logging
import os
import pickle
import uuid
import zlib
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled

import gemma4_yoco
import kv_layout
import pallas_kernels
from gemma4_yoco.runtime.compilation import compiler_options, is_first_device
from pallas_kernels.chains.launch import loading
from pallas_kernels.chains.link import Kernels

logger = logging.getLogger("gemma4_yoco")


class ExecutableCache:
    def __init__(self, folder: Path, owner: str) -> None:
        """`owner` describes what a program's arguments don't show of the model."""
        self._folder, self._owner = folder, owner

    @staticmethod
    def beside_jax_cache(place: Mesh | Sharding, owner: str) -> "ExecutableCache | None":
        """A cache inside JAX's, if that is a local folder and `place` is the first accelerator."""
        config = jax.config.values
        folder = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
        if not (folder and is_first_device(place)) or "://" in folder or _lowers_quickly():
            return None
        return ExecutableCache(Path(folder) / "gemma4-yoco", owner)

    def path_of(self, program: str) -> Path:
        settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
        key = repr((_SOURCE, _platform(), compiler_options(), settings, self._owner, program))
        return self._folder / hashlib.sha256(key.encode()).hexdigest()


def take(
    path: Path, args: tuple[Any, ...], otherwise: Callable[[], Compiled]
) -> tuple[Callable[[], Compiled], Any] | None:
    """A loader of the program at `path`, and its results' shapes. None if it is absent or damaged.

    The loader calls `otherwise` if JAX refuses the program.
    """
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    packed, shapes, results, kernels = pickle.loads(data[32:])

    def load() -> Compiled:
        try:
            with loading(kernels):
                return serialize_executable.deserialize_and_load(
                    zlib.decompress(packed),
                    jax.tree.structure((args, {})),
                    results,
                    execution_devices=jax.local_devices()[:1],
                )
        except Exception as error:
            logger.warning("%s does not load, and is compiled again: %r", path, error)
            return otherwise()

    return load, jax.tree.unflatten(results, [jax.ShapeDtypeStruct(*shape) for shape in shapes])


def put(path: Path, compiled: Compiled, kernels: Kernels) -> None:
    """The kernels of its chains are kept as source: Mosaic gives no way to store them compiled."""
    try:
        executable, _, results = serialize_executable.serialize(compiled)
        shapes = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(compiled.out_info)]
        data = pickle.dumps((zlib.compress(executable, 1), shapes, results, kernels))
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_atomically(path, hashlib.sha256(data).digest() + data)
    except Exception as error:
        logger.warning("a compiled program was not kept in %s: %r", path.parent, error)


def _write_atomically(path: Path, data: bytes) -> None:
    """Other processes see the old file or the new one, and a failed write leaves nothing behind."""
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _lowers_quickly() -> bool:
    return jax.default_backend() == "cpu"


@cache
def _platform() -> tuple[Any, ...]:
    device, versions = jax.local_devices()[0], map(version, ("jax", "jaxlib", "flax"))
    return *versions, device.id, device.device_kind, device.client.platform_version


def _source_digest() -> str:
    digest = hashlib.sha256()
    for package in (gemma4_yoco, kv_layout, pallas_kernels):
        for file in filter(Path.is_file, sorted(Path(package.__path__[0]).rglob("*.py"))):
            digest.update(file.read_bytes())
    return digest.hexdigest()


_SOURCE = _source_digest()  # as it is imported: the files may have changed by the first compilation
