"""The device that a model runs on: starting JAX, free memory, and the defaults that suit it."""

import ctypes
import logging
import os
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import jax
from jax.sharding import Mesh

from gemma4_yoco.compat import backends_are_initialized
from gemma4_yoco.errors import SettingError
from gemma4_yoco.runtime import sharding

logger = logging.getLogger("gemma4_yoco")

GIB = 2**30
GPU_MEMORY_UTILIZATION = 0.9

_JAX_LIMITS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CUDA_REMEDY = (
    'install the extra "cuda" for driver 580 or newer, or "cuda12" for 525 or newer; '
    "set JAX_PLATFORMS=cpu to use the CPU on purpose"
)


@dataclass(frozen=True)
class Device:
    """What the engine's settings depend on. On a mesh, it stands for the fullest device."""

    is_cpu: bool
    free_bytes: int  # that this process may still allocate. On a CPU, the machine's memory

    @classmethod
    def present(cls, mesh: Mesh | None = None, utilization: float | None = None) -> Self:
        """The mesh's devices, or the default one. `utilization` caps the share of a GPU in use."""
        devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
        free = min(_free_bytes(device, utilization) for device in devices)
        return cls(is_cpu(), free if mesh is None else sharding.least_of_all(mesh, free))

    @classmethod
    def gpu(cls, memory: int, utilization: float | None = None) -> Self:
        """An idle GPU with so much memory, to plan for."""
        return cls(False, int(memory * (utilization or GPU_MEMORY_UTILIZATION)))

    def check_fits(self, weights: int, pools: int = 0) -> None:
        """Refuses weights and KV pools of these sizes, which are not on the device yet."""
        if weights >= self.free_bytes:
            what, size = "the weights", weights
            remedy = 'dtype="bfloat16", quantization="fp8" or "int4", embedding_quantization '
            remedy += "and tensor_parallel each shrink them"
            remedy += "" if self.is_cpu else ", and gpu_memory_utilization sets what is free"
        elif weights + pools >= self.free_bytes:
            what, size, remedy = (
                "the weights and the KV cache",
                weights + pools,
                "lower kv_cache_bytes",
            )
        else:
            return
        free = format_bytes(self.free_bytes)
        raise SettingError(
            f"{what} take {format_bytes(size)}, but the device has {free} free; {remedy}"
        )


def start(utilization: float | None) -> None:
    """Starts JAX with this share of each GPU's memory, or with JAX's own for None.

    A JAX that has started already keeps its limit, and so does one that the user has given a limit.
    """
    is_ours = (
        utilization and not backends_are_initialized() and not any(map(os.getenv, _JAX_LIMITS))
    )
    if is_ours:
        os.environ[_JAX_LIMITS[0]] = str(utilization)
    try:
        on_cpu = is_cpu()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise SettingError(f"JAX cannot start ({cause}); {_CUDA_REMEDY}") from error
    finally:
        if is_ours:
            del os.environ[_JAX_LIMITS[0]]  # so that child processes don't inherit it
    if on_cpu and not jax.config.values["jax_platforms"] and _gpu_bytes(0):
        _warn_once(f"JAX cannot use this machine's GPU, so the CPU runs instead: {_CUDA_REMEDY}")


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def default_batch_tokens(on_cpu: bool) -> int:
    return 512 if on_cpu else 8192


def default_num_seqs(on_cpu: bool) -> int:
    return 16 if on_cpu else 128


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} bytes"


def _free_bytes(device: Any, utilization: float | None) -> int:
    if not (stats := device.memory_stats()):
        return host_bytes()
    limit = stats["bytes_limit"]
    if utilization and (total := _gpu_bytes(device.local_hardware_id)):
        if utilization > limit / total + 0.01:  # JAX rounds its limit
            _warn_once(
                f"gpu_memory_utilization is {utilization}, but JAX is limited to "
                f"{limit / total:.2f} of the GPU; before JAX starts, set "
                f"{_JAX_LIMITS[0]}={utilization}"
            )
        limit = min(limit, int(utilization * total))
    return max(limit - stats["bytes_in_use"], 0)


def _gpu_bytes(ordinal: int) -> int:
    """The memory of a visible NVIDIA GPU, or 0 without one. JAX reports only its own limit."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    total = ctypes.c_size_t()
    failed = driver.cuInit(0) or driver.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal)
    return 0 if failed else total.value


_warn_once = cache(logger.warning)
