"""The default device: its memory, and the settings that suit it."""

import os
from typing import Any

import jax
from jax.sharding import Mesh

from gemma4_yoco.errors import SettingError
from gemma4_yoco.runtime import sharding

GIB = 2**30


GPU_BATCH_TOKENS = 8192


_SMALLER_WEIGHTS = 'dtype="bfloat16", quantization="fp8" and tensor_parallel each make them smaller'


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} bytes"


def default_batch_tokens() -> int:
    return 512 if jax.default_backend() == "cpu" else GPU_BATCH_TOKENS


def default_num_seqs() -> int:
    return 16 if jax.default_backend() == "cpu" else 128


def has_launch_overhead() -> bool:
    """On a CPU they are not, and decode is better off sharing the prompts' cross-decoder."""
    return jax.default_backend() != "cpu"


def free_device_bytes(mesh: Mesh | None = None) -> int:
    """What JAX may still allocate, on the fullest device. On a CPU, the machine's memory."""
    if mesh is None:
        return _free_bytes(jax.local_devices()[0])
    return sharding.least_of_all(mesh, min(map(_free_bytes, mesh.local_devices)))


def _free_bytes(device: Any) -> int:
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return host_bytes()


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def bytes_left(weights: int, pools: int = 0, mesh: Mesh | None = None) -> int:
    """What the device will have free once these, which are not on it yet, are."""
    free = free_device_bytes(mesh)
    for what, size in (("the weights", weights), ("the weights and the KV cache", weights + pools)):
        if size >= free:
            raise SettingError(
                f"{what} take {format_bytes(size)}, but the device has {format_bytes(free)} free; "
                + ("lower kv_cache_bytes" if weights < free else _SMALLER_WEIGHTS)
            )
    return free - weights - pools
