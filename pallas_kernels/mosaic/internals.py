"""All that the kernels use beneath Pallas: Mosaic's private parts, and raw MLIR.

Shared kernels and the L2 hint only save time, so a JAX that lacks them goes without, and a warning
says so once. `cp.async` and the arithmetic on registers have no counterpart in Pallas.
"""

import inspect
import logging
import os
import re
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import core, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS, SWIZZLED, Ref

logger = logging.getLogger("pallas_kernels")


@cache
def _warn_once(consequence: str) -> None:
    logger.warning("on JAX %s, %s", jax.__version__, consequence)


# Shared kernels


def share_compiled_kernels() -> None:
    """Lets programs share their compiled kernels on JAX 0.11.2, as later releases do unaided.

    Mosaic compiles one kernel at a time, and keeps each under the hash of its module. JAX 0.11.2
    writes a serial number into every module, for naming dumps, so no hash would ever match.
    """
    if jax.__version_info__ != (0, 11, 2) or "MOSAIC_GPU_DUMP_TO" in os.environ:
        return
    if (serialize := getattr(core, "_run_serde_pass", None)) is None:
        _warn_once("programs cannot share their kernels, so compiling will be slower")
        return

    def without_serial_number(module: Any, **options: Any) -> Any:
        attributes = module.operation.attributes
        if "sym_name" in attributes:
            attributes["mosaic_gpu.dump_basename"] = attributes["sym_name"]
        return serialize(module, **options)

    core._run_serde_pass = without_serial_number


# The L2 hint

_EVICT_FIRST = 0x12F0 << 48  # what `createpolicy.fractional.L2::evict_first` returns
_TMA_COPY = re.compile(r"(.*cp\.async\.bulk\.tensor\S*::bytes)( .*);")


def tma_load(source: Ref, target: Ref, landed: Ref, *, once: bool) -> None:
    """`copy_gmem_to_smem` to a tiled buffer. What is read only `once` is the first to leave L2.

    A decode step reads hundreds of times as much as L2 holds. Without the hint, that evicts the
    kernels' code, the page tables and the norms' weights, and each kernel starts by waiting for
    DRAM several times over. Pallas has no argument for the hint.
    """
    plgpu.copy_gmem_to_smem(source, target, landed)
    if once:
        hint_last_copy()


@plgpu.inline_mgpu()
def hint_last_copy(_: Any) -> None:
    try:
        hinted = any(map(_add_hint, reversed(ir.InsertionPoint.current.block.operations)))
    except (AttributeError, TypeError):
        hinted = False
    if not hinted:
        _warn_once("copies take no L2 hint, so decode will be slower")


def _add_hint(op: Any) -> bool:
    """Whether `op` is a TMA copy: an NVVM operation on JAX 0.11.2, a line of PTX on 0.12.2."""
    if isinstance(op, llvm.InlineAsmOp) and (ptx := _TMA_COPY.fullmatch(op.asm_string.value)):
        op.asm_string = ir.StringAttr.get(f"{ptx[1]}.L2::cache_hint{ptx[2]}, {_EVICT_FIRST};")
        return True
    if isinstance(op, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            *(op.dstMem, op.tmaDescriptor, list(op.coordinates), op.mbar, []),
            l2_cache_hint=mgpu.c(_EVICT_FIRST, ir.IntegerType.get_signless(64)),
            predicate=op.predicate,
        )
        op.erase()
        return True
    return False


# `cp.async`, which Pallas offers only before Hopper

CP_ASYNC_BYTES = 16
_SCALAR = plgpu.Layout.WG_SPLAT(())
_READ_ONLY: dict[str, Any] = (  # from JAX 0.12.1 on, a ref counts as written unless it says not
    {"write": False} if "write" in inspect.signature(plgpu.RefType).parameters else {}
)


@plgpu.inline_mgpu(
    arg_types=(plgpu.RefType(**_READ_ONLY), _SCALAR, _SCALAR, plgpu.RefType(SWIZZLED), _SCALAR)
)
def cp_async_row(_: Any, source: Any, row: Any, channel: Any, target: Any, place: Any) -> None:
    """Copies 16 bytes of each strip of a row, from `channel` in it to `place` in its tile."""
    element, dim = source.type.element_type, source.type.shape[-1]

    def advanced(pointer: Any, offset: Any, unit: int = 1) -> Any:
        offset = offset if isinstance(offset, int) else offset.registers.item()
        return utils.getelementptr(pointer, [offset], ir.VectorType.get((unit,), element))

    origin = advanced(advanced(utils.memref_ptr(source), row, dim), channel)
    origin = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), origin)
    home = advanced(utils.memref_ptr(target), place)
    for strip in range(dim // STRIP):
        ends = advanced(home, strip * SWIZZLE_ROWS * STRIP), advanced(origin, strip * STRIP)
        nvvm.cp_async_shared_global(*ends, CP_ASYNC_BYTES, nvvm.LoadCacheModifierKind.CG)


@plgpu.inline_mgpu()
def cp_async_commit(_: Any) -> None:
    nvvm.cp_async_commit_group()


def cp_async_wait(pending: int) -> None:
    """Waits for all but this lane's newest `pending` groups of copies."""

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        nvvm.cp_async_wait_group(pending)

    wait()


@plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), _SCALAR))
def lane_index(_: Any) -> Any:
    """A scalar that differs among a warpgroup's lanes. It must not decide a branch."""
    thread = utils.thread_idx()
    lane = arith.remui(thread, mgpu.c(LANES, thread.type))
    return mgpu.FragmentedArray.splat(lane, (), is_signed=True)


# Single registers, for use inside `plgpu.inline_mgpu`


def as_word(register: Any) -> Any:
    """A register's bits as an int32 scalar, which takes Python's operators."""
    bits = utils.bitcast(register, ir.IntegerType.get_signless(32))
    return mgpu.FragmentedArray.splat(bits, (), is_signed=True)


def as_bf16x2(word: Any) -> Any:
    """A word's bits as a register of two bfloat16."""
    return utils.bitcast(word.registers.item(), ir.VectorType.get((2,), ir.BF16Type.get()))


def multiply_bf16x2(a: Any, b: Any) -> Any:
    return arith.mulf(a, b)


def wgmma_operand(registers: np.ndarray, shape: tuple[int, int]) -> Any:
    """The array of this shape that each lane's registers make up, in wgmma's layout."""
    registers = registers.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
