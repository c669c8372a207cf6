"""Copies that do not flush the L2 cache.

A decode step reads hundreds of times as much as L2 holds. Left to itself, that pushes out the
kernels' code, the page tables and the norms' weights, and each kernel then starts by waiting for
DRAM several times over. Pallas has no argument for TMA's eviction hint, so it is added here.
"""

import re
import warnings
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.hopper import Ref

_EVICT_FIRST = 0x12F0 << 48  # what `createpolicy.fractional.L2::evict_first` returns
_COPY = re.compile(r"(.*cp\.async\.bulk\.tensor\S*::bytes)( .*);")


def copy(source: Ref, target: Ref, landed: Ref, *, once: bool) -> None:
    """`copy_gmem_to_smem` to a tiled buffer. What is read only `once` is the first to leave L2."""
    plgpu.copy_gmem_to_smem(source, target, landed)
    if once:
        hint_last_copy()


@plgpu.inline_mgpu()
def hint_last_copy(_: Any) -> None:
    """JAX 0.11.2 has emitted the copy as an NVVM operation, and 0.12.2 as a line of PTX."""
    for op in reversed(ir.InsertionPoint.current.block.operations):
        if isinstance(op, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):
            nvvm.cp_async_bulk_tensor_shared_cluster_global(
                *(op.dstMem, op.tmaDescriptor, list(op.coordinates), op.mbar, []),
                l2_cache_hint=mgpu.c(_EVICT_FIRST, ir.IntegerType.get_signless(64)),
                predicate=op.predicate,
            )
            return op.erase()
        if isinstance(op, llvm.InlineAsmOp) and (ptx := _COPY.fullmatch(op.asm_string.value)):
            op.asm_string = ir.StringAttr.get(f"{ptx[1]}.L2::cache_hint{ptx[2]}, {_EVICT_FIRST};")
            return None
    warnings.warn(f"decode will be slower: JAX {jax.__version__} takes no L2 hint", stacklevel=1)
    return None
