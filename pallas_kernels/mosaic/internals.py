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
from jaxlib.mlir.dialects import gpu, llvm, nvvm, vector
from jaxtyping import Array

from pallas_kernels.chains.link import WAIT
from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS, SWIZZLED, WGMMA, Ref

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


# Dependent launch


def await_inputs(*, next_may_start: bool = True) -> None:
    """In a chain, lets the next kernel start, and waits until all before this one have ended.

    Until then a kernel must write nothing, and may read only what no kernel that may still be
    running writes: weights, tables, and the keys of earlier steps. Every thread block must get
    here. If the next kernel may not start, it can later read what this one has waited for.

    Outside a chain it does nothing, whereas Pallas's own wait would start the kernel beside one of
    XLA's, which may be writing anything.
    """
    ptx = "griddepcontrol.launch_dependents; " * next_may_start + f"{WAIT};"

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        if utils.get_arch().major >= 9:
            void = ir.Type.parse("!llvm.void")
            llvm.inline_asm(void, [], ptx, "~{memory}", has_side_effects=True)

    wait()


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

CHUNK = 8  # the elements in one lane's copy
SCALAR = plgpu.Layout.WG_SPLAT(())
READ_ONLY: dict[str, Any] = (  # from JAX 0.12.1 on, a ref counts as written unless it says not
    {"write": False} if "write" in inspect.signature(plgpu.RefType).parameters else {}
)

_SOURCE, _TARGET = plgpu.RefType(**READ_ONLY), plgpu.RefType(SWIZZLED)
_STRIP_BYTES = SWIZZLE_ROWS * STRIP * 2  # from one strip of a swizzled row to the next


def cp_async_row(
    source: Ref, row: Array, column: Array, wanted: Array, target: Ref, place: Array
) -> None:
    """Copies a chunk of each strip of `target`'s width, from `column` in a row to `place`.

    Rows are counted through `source`. One that is not `wanted` is not read, and arrives as zeros.
    FP8 fills the first half of each chunk. It takes no L2 hint: before release 13.4, ptxas turns
    some hinted copies into illegal instructions.
    """
    itemsize = source.dtype.itemsize
    size = CHUNK * itemsize
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    lines = []
    for strip in range(target.shape[1] // STRIP):
        ends = f"[$0 + {strip * _STRIP_BYTES}], [$1 + {strip * STRIP * itemsize}]"
        lines.append(f"{copy} {ends}, {size}, $2")
    _cp_async(lines, source, row, column, jnp.where(wanted, size, 0), target, place)


def cp_async_scale(scales: Ref, row: Array, wanted: Array, target: Ref, place: Array) -> None:
    """Copies an FP8 row's scale to the free half of the chunk at `place`."""
    line = f"cp.async.ca.shared.global [$0 + {CHUNK}], [$1], 4, $2"
    _cp_async([line], scales, jnp.int32(0), row, jnp.where(wanted, 4, 0), target, place)


def cp_async_chunk(
    source: Ref, row: Array, column: Array, wanted: Array, target: Ref, place: Array
) -> None:
    """Copies 16 bytes to a buffer that is not swizzled."""
    line, size = "cp.async.cg.shared.global [$0], [$1], 16, $2", jnp.where(wanted, 16, 0)
    _cp_async([line], source, row, column, size, target, place, target_type=plgpu.RefType())


def _cp_async(lines: list[str], *operands: Any, target_type: Any = _TARGET) -> None:
    @plgpu.inline_mgpu(arg_types=(_SOURCE, SCALAR, SCALAR, SCALAR, target_type, SCALAR))
    def copy(
        _: Any, source: Any, row: Any, column: Any, size: Any, target: Any, place: Any
    ) -> None:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        row, column = (arith.extui(i64, x.registers.item()) for x in (row, column))
        offset = arith.addi(arith.muli(row, mgpu.c(source.type.shape[-1], i64)), column)
        origin = utils.getelementptr(utils.memref_ptr(source), [offset], _integer_like(source))
        origin = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), origin)
        home = llvm.ptrtoint(i32, _pointer(target, place))
        ptx = "{ " + "; ".join(lines) + "; }"
        arguments = [home, origin, size.registers.item()]
        llvm.inline_asm(ir.Type.parse("!llvm.void"), arguments, ptx, "r,l,r", has_side_effects=True)

    copy(*operands)


def _integer_like(ref: Any) -> Any:
    return ir.IntegerType.get_signless(utils.bitwidth(ref.type.element_type))


def _pointer(buffer: Any, place: Any) -> Any:
    offset = place.registers.item()
    return utils.getelementptr(utils.memref_ptr(buffer), [offset], _integer_like(buffer))


@plgpu.inline_mgpu(arg_types=(_TARGET, SCALAR))
def widen_fp8_row(_: Any, buffer: Any, place: Any) -> None:
    """Turns what `cp_async_row` and `cp_async_scale` left at `place` into bfloat16.

    Cards before Ada cannot convert FP8. But its bits, moved, are a float16 of 2**-8 the value.
    """
    i8, i16, f16, f32 = (
        *map(ir.IntegerType.get_signless, (8, 16)),
        ir.F16Type.get(),
        ir.F32Type.get(),
    )
    layout = mgpu.WGStridedFragLayout((LANES * CHUNK,), CHUNK)  # one register a lane
    first = _pointer(buffer, place)
    scale = llvm.load(f32, utils.getelementptr(first, [CHUNK], i8))
    scale = mgpu.FragmentedArray.splat(scale, ()) * 2.0**8
    scale = mgpu.FragmentedArray.splat(scale.registers.item(), layout.shape, layout)
    strips = range(buffer.type.shape[1])
    chunks = [utils.getelementptr(first, [strip * _STRIP_BYTES], i8) for strip in strips]
    loaded = [llvm.load(ir.VectorType.get((CHUNK,), i8), chunk) for chunk in chunks]
    for chunk, register in zip(chunks, loaded, strict=True):
        registers = np.full(layout.registers_shape(layout.shape), register, dtype=object)
        codes = mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=True)
        halves = (codes.astype(i16, is_signed=True) << 7) & ~0x4000
        values = halves.bitcast(f16).astype(f32) * scale
        llvm.store(values.astype(ir.BF16Type.get()).registers.item(), chunk)


@plgpu.inline_mgpu(arg_types=(_SOURCE, SCALAR, SCALAR, _TARGET, SCALAR))
def copy_chunk(_: Any, source: Any, first: Any, wanted: Any, target: Any, place: Any) -> None:
    """Copies a lane's 16 bytes within shared memory, or writes zeros if they are not `wanted`."""
    words = ir.VectorType.get((4,), ir.IntegerType.get_signless(32))
    chunk = llvm.load(words, _pointer(source, first))
    chunk = arith.select(wanted.registers.item(), chunk, mgpu.c(0, words))
    llvm.store(chunk, _pointer(target, place))


@plgpu.inline_mgpu(arg_types=(_TARGET, SCALAR, SCALAR))
def clear_row(_: Any, buffer: Any, place: Any, clears: Any) -> None:
    """In each lane that `clears`, zeroes the chunk at `place` in every strip."""
    home = llvm.ptrtoint(ir.IntegerType.get_signless(32), _pointer(buffer, place))
    offsets = range(0, buffer.type.shape[1] * _STRIP_BYTES, _STRIP_BYTES)
    ptx = " ".join(f"@$1 st.shared.v4.b32 [$0 + {n}], {{0, 0, 0, 0}};" for n in offsets)
    arguments = [home, clears.registers.item()]
    llvm.inline_asm(ir.Type.parse("!llvm.void"), arguments, ptx, "r,b", has_side_effects=True)


def copy_shuffled(source: Ref, first: Array, order: list[int], factor: float, target: Ref) -> None:
    """Copies a lane's run from global to shared memory, in another order and times `factor`."""

    @plgpu.inline_mgpu(arg_types=(_SOURCE, SCALAR, plgpu.RefType()))
    def copy(_: Any, source: Any, first: Any, target: Any) -> None:
        kind = ir.VectorType.get((len(order),), source.type.element_type)
        run = llvm.load(kind, _pointer(source, first), alignment=16)
        run = arith.mulf(run, mgpu.c(factor, kind))
        llvm.store(llvm.shufflevector(kind, run, run, order), _pointer(target, first), alignment=16)

    copy(source, first, target)


@plgpu.inline_mgpu()
def cp_async_commit(_: Any) -> None:
    nvvm.cp_async_commit_group()


def cp_async_wait(pending: int) -> None:
    """Waits for all but this lane's newest `pending` groups of copies."""

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        nvvm.cp_async_wait_group(pending)

    wait()


@plgpu.inline_mgpu()
def synchronize(_: Any) -> None:
    gpu.barrier()


@plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), SCALAR))
def lane_index(_: Any) -> Any:
    """A scalar that differs among a warpgroup's lanes. It must not decide a branch."""
    thread = utils.thread_idx()
    lane = arith.remui(thread, mgpu.c(LANES, thread.type))
    return mgpu.FragmentedArray.splat(lane, (), is_signed=True)


def relabel(x: Array, old: Any, new: Any) -> Array:
    """`x` in a layout whose registers are in the same order as its own. Pallas has no such cast."""

    @plgpu.inline_mgpu(
        arg_types=(old,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=new)
    )
    def cast(_: Any, x: Any) -> Any:
        layout = new.to_mgpu()
        registers = x.registers.reshape(layout.registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return cast(x)


def multiply_singly(a: Array, b: Array) -> Array:
    """`a * b` for accumulators. A B200 would multiply pairs, for which ptxas spills them."""

    def multiply(*pairs: Any) -> Any:
        f32, ptx = ir.F32Type.get(), "mul.f32 $0, $1, $2;"
        halves = ([vector.extract(pair, [], [i]) for pair in pairs] for i in range(2))
        products = [llvm.inline_asm(f32, factors, ptx, "=f,f,f") for factors in halves]
        return vector.from_elements(pairs[0].type, products)

    result = plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA, WGMMA), return_type=result)
    def product(_: Any, a: Any, b: Any) -> Any:
        return a._pointwise(multiply, b)

    return product(a, b)


# Single registers, for use inside `plgpu.inline_mgpu`


def twice(half: int) -> int:
    """A signed word with these bits in each half."""
    return int(np.uint32(half * 0x10001).view(np.int32))


def as_word(register: Any) -> Any:
    """A register's bits as an int32 scalar, which takes Python's operators."""
    bits = utils.bitcast(register, ir.IntegerType.get_signless(32))
    return mgpu.FragmentedArray.splat(bits, (), is_signed=True)


def as_bf16x2(word: Any) -> Any:
    """A word's bits as a register of two bfloat16."""
    return utils.bitcast(word.registers.item(), ir.VectorType.get((2,), ir.BF16Type.get()))


def multiply_bf16x2(a: Any, b: Any) -> Any:
    return arith.mulf(a, b)


def fma_bf16x2(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` on words that each hold two bfloat16, rounded once."""
    return _on_words("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)


def from_e4m3(bits: Any) -> Any:
    """Two FP8 numbers as bfloat16, exactly, subnormals included.

    Each half of `bits` has a sign in bfloat16's place, and the other 7 bits from bit 4 up. That is
    2**-120 of the number, so it is multiplied by 2**120, and -0 is added.
    """
    return fma_bf16x2(bits, twice(0x7B80), twice(0x8000))


def and_or(word: Any, mask: int, bits: int) -> Any:
    """`word & mask | bits`. With two constants, the compiler would make it two instructions."""
    return _on_words("lop3.b32 $0, $1, $2, $3, 0xEA;", word, mask, bits)


def sign_extended(a: Any, b: Any, byte: int) -> Any:
    """A word of two halves, with `a`'s first byte and this one of `b`'s. Each keeps its sign."""
    return _on_words("prmt.b32 $0, $1, $2, $3;", a, b, 0xC480 + 0x1100 * byte)


def load_bytes(buffer: Any, place: Any, count: int) -> Any:
    """A word that starts with one or two bytes of a buffer in shared memory."""
    i32, kind = map(ir.IntegerType.get_signless, (32, 8 * count))
    word = arith.extui(i32, llvm.load(kind, _pointer(buffer, place)))
    return mgpu.FragmentedArray.splat(word, (), is_signed=True)


def _on_words(ptx: str, *words: Any) -> Any:
    i32 = ir.IntegerType.get_signless(32)
    operands = [mgpu.c(x, i32) if isinstance(x, int) else x.registers.item() for x in words]
    return as_word(llvm.inline_asm(i32, operands, ptx, "=r" + ",r" * len(words)))


def wgmma_operand(registers: np.ndarray, shape: tuple[int, int]) -> Any:
    """The array of this shape that each lane's registers make up, in wgmma's layout."""
    registers = registers.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
