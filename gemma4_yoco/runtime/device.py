"""The device that a model runs on: starting JAX, free memory, and the defaults that suit it."""

import ctypes
import itertools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import Mesh

from gemma4_yoco.compat import backends_are_initialized
from gemma4_yoco.errors import SettingError
from gemma4_yoco.runtime import sharding
from pallas_kernels.card import present_card

logger = logging.getLogger("gemma4_yoco")

GIB = 2**30
GPU_MEMORY_UTILIZATION = 0.9

_JAX_LIMITS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CUDA_REMEDY = (
    'install the extra "cuda" for driver 580 or newer, or "cuda12" for 525 or newer; '
    "set JAX_PLATFORMS=cpu to use the CPU on purpose"
)
_CU_MEMORY_CLOCK_RATE, _CU_MEMORY_BUS_WIDTH = 36, 37  # the driver's attributes, in kHz and bits


class Defaults(NamedTuple):
    batch_tokens: int  # in a step
    num_seqs: int
    workspace_bytes: int  # left free for a step's temporaries


# Each row needs so much memory beside the weights. A slower card takes a later row's tokens, since
# every decoding sequence waits for the whole of a step.
_GPU_DEFAULTS = (  # memory, bytes a second
    (8 * GIB, 1.5e12, Defaults(8192, 128, 3 * GIB)),
    (4 * GIB, 0.7e12, Defaults(4096, 64, 2 * GIB)),
    (0, 0, Defaults(2048, 32, 2 * GIB)),
)
_CPU_DEFAULTS = Defaults(512, 16, 0)


@dataclass(frozen=True)
class Device:
    """What the engine's settings depend on. On a mesh, it stands for the fullest device."""

    is_cpu: bool
    free_bytes: int  # that this process may still allocate. On a CPU, the machine's memory
    bandwidth: float = math.inf  # of its memory in bytes a second, where that is known
    lacks_bfloat16: bool = False  # as NVIDIA's cards before Ampere do

    @classmethod
    def present(cls, mesh: Mesh | None = None, utilization: float | None = None) -> Self:
        """The mesh's devices, or the default one. `utilization` caps the share of a GPU in use."""
        devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
        free = min(_free_bytes(device, utilization) for device in devices)
        free = free if mesh is None else sharding.least_of_all(mesh, free)
        if (card := present_card()) is None:
            return cls(is_cpu(), free)
        return cls(False, free, _gpu_bandwidth(devices[0].local_hardware_id), not card.has_bfloat16)

    @classmethod
    def gpu(cls, memory: int, utilization: float | None = None) -> Self:
        """An idle GPU with so much memory, to plan for."""
        return cls(False, int(memory * (utilization or GPU_MEMORY_UTILIZATION)))

    def defaults(self, weights: int = 0) -> Defaults:
        """The sizes that suit this device, once weights of so many bytes are on it too."""
        if self.is_cpu:
            return _CPU_DEFAULTS
        left = max(self.free_bytes - weights, 0)
        fitting = [row for row in _GPU_DEFAULTS if row[0] <= left]
        quick = next(sizes for _, bandwidth, sizes in fitting if bandwidth <= self.bandwidth)
        return fitting[0][2]._replace(batch_tokens=quick.batch_tokens)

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
        warn_once(f"JAX cannot use this machine's GPU, so the CPU runs instead: {_CUDA_REMEDY}")


def allocate[T](what: str, make: Callable[[], T]) -> T:
    """Waits for these arrays, since a lack of memory would else show only in a later program.

    Beside other processes, JAX may get less of a GPU than the limit that it reports.
    """
    try:
        return jax.block_until_ready(make())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise SettingError(
            f"the device has no room for {what}; if other processes use it too, stop them, or "
            "lower gpu_memory_utilization to the share that they leave"
        ) from error


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that JAX would use, as CUDA_VISIBLE_DEVICES names them. It starts no JAX."""
    if jax.config.values["jax_platforms"] == "cpu":
        return []
    if (listed := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in listed.split(",") if name.strip()]
    return list(map(str, itertools.takewhile(_gpu_bytes, itertools.count())))


def default_chunk() -> int:
    """Tokens in a step for the jitted functions, whose programs must not depend on free memory."""
    return (_CPU_DEFAULTS if is_cpu() else _GPU_DEFAULTS[0][2]).batch_tokens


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
            warn_once(
                f"gpu_memory_utilization is {utilization}, but JAX is limited to "
                f"{limit / total:.2f} of the GPU; before JAX starts, set "
                f"{_JAX_LIMITS[0]}={utilization}"
            )
        limit = min(limit, int(utilization * total))
    return max(limit - stats["bytes_in_use"], 0)


def _gpu_bytes(ordinal: int) -> int:
    """The memory of a visible NVIDIA GPU, or 0 without one. JAX reports only its own limit."""
    total, driver = ctypes.c_size_t(), _driver()
    failed = driver is None or driver.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal)
    return 0 if failed else total.value


def _gpu_bandwidth(ordinal: int) -> float:
    """The peak in bytes a second, or infinity if the driver does not say."""
    clock, width = ctypes.c_int(), ctypes.c_int()
    if driver := _driver():
        driver.cuDeviceGetAttribute(ctypes.byref(clock), _CU_MEMORY_CLOCK_RATE, ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(width), _CU_MEMORY_BUS_WIDTH, ordinal)
    return 2 * clock.value * 1000 * width.value / 8 or math.inf


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


warn_once = cache(logger.warning)
