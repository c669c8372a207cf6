"""How programs are compiled."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.core import find_top_trace
from jax.sharding import Mesh, Sharding

from gemma4_yoco.compat import delete_unreadable_cache_entries
from pallas_kernels.chains import launch
from pallas_kernels.user_cache import cache_folder

logger = logging.getLogger("gemma4_yoco")

DISK_CACHE_BYTES = 8 * 2**30

delete_unreadable_cache_entries()

with jax.core.eval_context():
    _EAGER = find_top_trace(())


@cache
def use_persistent_cache() -> None:
    """Keeps compiled programs on disk, unless the user has told JAX where or whether to.

    Several processes need a folder that they all see, which only the user knows.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        folder = cache_folder("xla")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            logger.warning("compiled programs will not be kept in %s: %s", folder, error.strerror)
        else:
            jax.config.update("jax_compilation_cache_dir", str(folder))
            _evict(folder, DISK_CACHE_BYTES)


def _evict(folder: Path, limit: int) -> None:
    """Deletes the files that were used longest ago, until the rest fit in `limit` bytes.

    JAX's own bound takes a lock for each read, and does not see the `ExecutableCache`'s files.
    """
    files = []
    for file in filter(Path.is_file, folder.rglob("*")):
        with suppress(OSError):  # another process may be doing the same
            stat = file.stat()
            files.append((max(stat.st_atime, stat.st_mtime), stat.st_size, file))
    for _, size, file in sorted(files, reverse=True):
        if (limit := limit - size) < 0:
            with suppress(OSError):
                file.unlink()


def prepare_for_several_processes() -> None:
    """On CPUs, collectives hang if one process compiled a program and another read it from disk."""
    if jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` with `compiler_options`, except inside a caller's jit, where JAX allows none."""

    @cache
    def jitted(outermost: bool) -> Any:
        return jax.jit(
            function, compiler_options=compiler_options() if outermost else {}, **options
        )

    @wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        # The arguments would not tell: inside a caller's jit they may all be constants.
        return jitted(find_top_trace(()) is _EAGER)(*args, **static)

    return call


def can_chain(place: Mesh | Sharding) -> bool:
    """Whether programs here may have chains of kernels. `GEMMA4_YOCO_CHAINS=0` says no."""
    wanted = os.environ.get("GEMMA4_YOCO_CHAINS") != "0"
    return wanted and is_first_device(place) and launch.is_available()


def is_first_device(place: Mesh | Sharding) -> bool:
    return not isinstance(place, Mesh) and place.device_set == {jax.local_devices()[0]}


def compiler_options(concurrent: bool = False) -> dict[str, Any]:
    """With `concurrent`, kernels that share no buffer are parallel branches of the CUDA graph."""
    if jax.default_backend() != "gpu":
        return {}
    return {
        **({"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"} if concurrent else {}),
        # Tuning Triton's matmuls takes most of the compile time, and cuBLAS is as fast on ours.
        "xla_gpu_enable_triton_gemm": False,
        # To time a matmul, XLA copies its operands: 1.3 GiB for E4B's head, in each program that
        # is being compiled. Beside a pool of the default size, that runs out of memory.
        "xla_gpu_autotune_level": 0,
        # Loops and branches stay inside the CUDA graph, and never wait for the host.
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
        # A loop counts as one kernel, so a program that is little more than a loop would get none.
        "xla_gpu_graph_min_graph_size": 1,
        # A kernel that is fused with a slice of its operand would end the graph.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # This pass counts a pool again for each kernel that writes it in place. With a large pool
        # it would recompute values, to save memory that is not in use.
        "xla_disable_hlo_passes": "rematerialization",
    }
