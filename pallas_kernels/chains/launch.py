"""Compiles a chain's kernels, and launches them when XLA runs its custom call.

It uses the entry point that JAX's CUDA plugin exports for running Mosaic kernels in PyTorch.
"""

import ctypes
import json
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import POINTER, PYFUNCTYPE, byref, c_char_p, c_int, c_void_p
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import jax

from pallas_kernels.card import present_card
from pallas_kernels.chains import ffi
from pallas_kernels.chains.link import TARGET, Kernels

logger = logging.getLogger("pallas_kernels")

type Launcher = Callable[[int, Any], None]  # of a stream, and an array of buffers' addresses

_TESTED_JAX = (0, 11, 2)  # a launcher's arguments differ from release to release
# It keeps the interpreter lock, which other threads would be slow to give back after each kernel.
_Launcher = PYFUNCTYPE(None, c_void_p, c_void_p, POINTER(c_void_p))

_launchers: dict[str, Future[Launcher]] = {}
_adding, _compilers = threading.Lock(), ThreadPoolExecutor(thread_name_prefix="mosaic")


def is_available() -> bool:
    """Whether the default device runs chains."""
    card = present_card()
    with _adding:
        return card is not None and card.capability == (9, 0) and _prepare()


@cache
def _prepare() -> bool:
    try:
        is_known = jax.__version_info__ == _TESTED_JAX and _mosaic_compiler()
    except (StopIteration, AttributeError, OSError):
        is_known = False
    if not is_known:
        logger.warning("on JAX %s, kernels do not overlap, so decode is slower", jax.__version__)
        return False
    ffi.register(TARGET, _launch)
    return True


@contextmanager
def loading(kernels: Kernels) -> Iterator[None]:
    """Compiles those that are new, side by side. They are ready when the block ends."""
    with _adding:
        for name, module in kernels.items():
            if (old := _launchers.get(name)) is None or (old.done() and old.exception()):
                _launchers[name] = _compilers.submit(_compile, module)
    yield
    for name in kernels:
        _launchers[name].result()


def _launch(plan: bytes, addresses: list[int], stream: int) -> None:
    for launcher, buffers in _steps(plan):
        launcher(stream, (c_void_p * len(buffers))(*map(addresses.__getitem__, buffers)))


@cache
def _steps(plan: bytes) -> list[tuple[Launcher, list[int]]]:
    return [(_launchers[name].result(), buffers) for name, buffers in json.loads(plan)]


def _compile(module: bytes) -> Launcher:
    with _cuda_context():
        if not (compiled := _mosaic_compiler()(module, len(module))):
            raise RuntimeError("a Mosaic kernel did not compile, or the GPU had no memory for it")
    return partial(_Launcher(compiled[1]), compiled[0])


@cache
def _mosaic_compiler() -> Any:
    import_module("jax.experimental.mosaic.gpu")  # which tells the compiler where its runtime is
    plugin = next(p for p in entry_points(group="jax_plugins") if "xla_cuda" in p.name)
    function = ctypes.CDLL(str(import_module(plugin.value)._get_library_path())).MosaicGpuCompile
    function.argtypes, function.restype = (c_char_p, c_int), POINTER(c_void_p)
    return function


@contextmanager
def _cuda_context() -> Iterator[None]:
    """Gives this thread the context that XLA uses, in which kernels must be loaded."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), c_int(), c_void_p()
    ordinal = jax.local_devices()[0].local_hardware_id or 0
    if status := (
        driver.cuDeviceGet(byref(device), ordinal)
        or driver.cuDevicePrimaryCtxRetain(byref(context), device)
        or driver.cuCtxPushCurrent_v2(context)
    ):
        raise RuntimeError(f"CUDA gave no context for GPU {ordinal}: error {status}")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent_v2(byref(context))
