"""Rewrites a lowered program, so that each run of Mosaic kernels is one custom call.

XLA's operations don't end a run unless a kernel needs their result and they need a kernel's. The
others go before the chain, or after it. The call's attribute is its plan: a list of each kernel's
name and buffers, which are counted through the call's operands and then its results.
"""

import hashlib
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.stages import Lowered

type Kernels = dict[str, bytes]  # Mosaic modules, by name
type Op = Any
type Value = Any

TARGET = "pallas_kernels_chain"
WAIT = "griddepcontrol.wait"  # a kernel with this instruction may start early

_TYPED_FFI = 4
_VIEWS = {
    f"stablehlo.{name}" for name in ("reshape", "broadcast_in_dim", "slice", "convert", "pad")
}
_CONTROL_FLOW = {f"stablehlo.{name}" for name in ("while", "case", "if")}


def link(lowered: Lowered) -> Kernels:
    """Changes the program in place, and returns the kernels to load before it runs.

    JAX keeps a function's lowerings for its other callers, so this one must have no other.
    """
    kernels: Kernels = {}
    module: Any = lowered.compiler_ir()
    symbols = ir.SymbolTable(module.operation)

    @cache
    def is_in_the_way(function: str) -> bool:
        """Whether a chain may pass through it: it has kernels, or returns a view, as `jnp.pad`."""
        ops = [op for block in _blocks(symbols[function]) for op in block]
        returns_view = any(isinstance(_source(x).owner, ir.Block) for x in ops[-1].operands)
        return returns_view or any(_may_start_early(op) or is_inlined(op) for op in ops)

    def is_inlined(op: Op) -> bool:
        return isinstance(op, func.CallOp) and is_in_the_way(op.callee.value)

    @cache
    def name_of(attribute: ir.StringAttr, early: bool) -> str:
        code = _dependent(attribute.value_bytes) if early else attribute.value_bytes
        kernels[name := hashlib.sha256(code).hexdigest()[:24]] = code
        return name

    with module.context, ir.Location.unknown():
        main: Op = symbols["main"]
        while calls := [op for block in _blocks(main) for op in block if is_inlined(op)]:
            for call in calls:
                _inline(call, symbols[call.callee.value])
        for block in list(_blocks(main)):
            for chain in _chains(block):
                if chain.kernels:  # even one, since XLA launches a chain faster than a Mosaic call
                    chain.fuse([name_of(_code(op), i > 0) for i, op in enumerate(chain.kernels)])
    return kernels


class _Chain:
    def __init__(self) -> None:
        self.kernels: list[Op] = []
        self._after: list[Op] = []  # XLA's operations that need a kernel's result
        self._pending: set[Value] = set()  # the results of both
        self._written: set[Value] = set()  # of the kernels alone
        self._moved = 0  # how many of `_after` stand before the last kernel

    def pass_over(self, op: Op) -> None:
        if not self._pending.isdisjoint(op.operands):
            self._after.append(op)
            self._pending.update(op.results)

    def takes(self, kernel: Op) -> bool:
        """Whether its inputs exist by its turn, and nothing later needs one that it overwrites."""
        inputs = [_source(operand) for operand in kernel.operands]
        overwritten = self._written.intersection(inputs[i] for i in _aliases(kernel).values())
        return all(x in self._written or x not in self._pending for x in inputs) and all(
            reader == kernel or reader in self.kernels
            for x in overwritten
            for reader in _readers(x)
        )

    def add(self, kernel: Op) -> None:
        self.kernels.append(kernel)
        self._pending.update(kernel.results)
        self._written.update(kernel.results)
        self._moved = len(self._after)

    def fuse(self, names: list[str]) -> None:
        """Puts one custom call in the last kernel's place."""
        buffers = _Buffers(self.kernels)
        with ir.InsertionPoint(last := self.kernels[-1]):
            call = buffers.custom_call(names)
            for value, result in buffers.results.items():
                value.replace_all_uses_with(stablehlo.reshape(value.type, call.results[result]))
        for op in self._after[: self._moved]:
            op.move_before(last)
        for kernel in self.kernels:
            kernel.erase()


class _Buffers:
    """A chain's operands and results. What only its kernels read is a result too, and is reused."""

    def __init__(self, kernels: list[Op]) -> None:
        self.results: dict[Value, int] = {}  # where each kernel's result is
        self._operands: list[Value] = []
        self._types: list[Any] = []  # of the call's results
        self._aliases: dict[int, int] = {}  # the operand that each of those overwrites
        self._steps: list[list[int]] = []  # each kernel's buffers; results as ~i
        turns, places = {kernel: i for i, kernel in enumerate(kernels)}, dict[Value, int]()
        free: dict[Any, list[int]] = defaultdict(list)  # by type
        dying: dict[float, list[int]] = defaultdict(list)  # by the turn of their last reader
        for turn, kernel in enumerate(kernels):
            inputs, aliases = [_source(x) for x in kernel.operands], _aliases(kernel)
            for x in inputs:
                if x not in places:
                    places[x] = len(self._operands)
                    self._operands.append(x)
            step = [places[x] for x in inputs]
            for i, value in enumerate(kernel.results):
                last_turn = max((turns.get(r, math.inf) for r in _readers(value)), default=turn)
                if i in aliases:
                    place = places.pop(old := inputs[aliases[i]])
                    place = place if place < 0 else self._add(old.type, overwrites=place)
                    dying[turn] = [own for own in dying[turn] if own != place]
                else:
                    place = free[value.type].pop() if free[value.type] else self._add(value.type)
                    dying[last_turn].append(place)
                places[value], self.results[value] = place, ~place
                step.append(place)
            for place in dying.pop(turn, ()):
                free[self._types[~place]].append(place)
            self._steps.append(step)

    def _add(self, kind: Any, overwrites: int | None = None) -> int:
        if overwrites is not None:
            self._aliases[overwrites] = len(self._types)
        self._types.append(kind)
        return -len(self._types)

    def custom_call(self, names: list[str]) -> Op:
        count = len(self._operands)
        steps = ([i if i >= 0 else count + ~i for i in step] for step in self._steps)
        plan = json.dumps(list(zip(names, steps, strict=True)), separators=(",", ":"))
        aliases = [
            stablehlo.OutputOperandAlias.get([result] if len(self._types) > 1 else [], operand, [])
            for operand, result in self._aliases.items()
        ]
        return stablehlo.CustomCallOp(
            self._types,
            self._operands,
            TARGET,
            backend_config=ir.DictAttr.get({"plan": ir.StringAttr.get(plan)}),
            api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _TYPED_FFI),
            operand_layouts=_row_major([x.type for x in self._operands]),
            result_layouts=_row_major(self._types),
            output_operand_aliases=ir.ArrayAttr.get(aliases),
        )


def _row_major(kinds: list[Any]) -> ir.ArrayAttr:
    orders = (np.arange(kind.rank - 1, -1, -1) for kind in kinds)
    return ir.ArrayAttr.get([ir.DenseElementsAttr.get(x, type=ir.IndexType.get()) for x in orders])


def _chains(block: ir.Block) -> Iterator[_Chain]:
    """Each is given before the next is begun, so that it may be fused."""
    chain = _Chain()
    for op in list(block):
        if _may_start_early(op):
            if not chain.takes(op):
                yield chain
                chain = _Chain()
            chain.add(op)
        elif op.operation.name in _CONTROL_FLOW:  # its regions may read any value
            yield chain
            chain = _Chain()
        else:
            chain.pass_over(op)
    yield chain


def _blocks(op: Op) -> Iterator[Any]:
    """A function's block, and those of the loops and branches in it."""
    for block in (block for region in op.regions for block in region):
        yield block
        for inner in block:
            if inner.operation.name in _CONTROL_FLOW:
                yield from _blocks(inner)


def _inline(call: Op, function: Op) -> None:
    copy = function.operation.clone(ip=False)
    body = copy.regions[0].blocks[0]
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, end = body
    for op in ops:
        op.move_before(call)
    for result, value in zip(call.results, end.operands, strict=True):
        result.replace_all_uses_with(value)
    call.erase()
    copy.erase()


def _code(kernel: Op) -> ir.StringAttr:
    return kernel.attributes["mhlo.backend_config"]["module"]


def _may_start_early(op: Op) -> bool:
    is_mosaic = isinstance(op, stablehlo.CustomCallOp) and "mosaic_gpu" in op.call_target_name.value
    return is_mosaic and WAIT.encode() in _code(op).value_bytes


def _dependent(code: bytes) -> bytes:
    """The module of the same kernel, launched without waiting for the one before it."""
    context: Any = ir.Context.current
    context.allow_unregistered_dialects = True  # as a serialised module's are
    module, written = ir.Module.parse(code), io.BytesIO()
    module.operation.attributes["mosaic_gpu.uses_pdl"] = ir.UnitAttr.get()
    module.operation.write_bytecode(written, desired_version=0)
    return written.getvalue()


def _aliases(kernel: Op) -> dict[int, int]:
    """The operand that each result overwrites, where it does."""
    aliases = map(stablehlo.OutputOperandAlias, kernel.output_operand_aliases or ())
    return {sum(alias.output_tuple_indices): alias.operand_index for alias in aliases}


def _is_view(op: Op) -> bool:
    """Whether its result has the same bytes as its operand, in the same order."""
    if isinstance(op, ir.Block) or op.operation.name not in _VIEWS:
        return False
    old, new = op.operands[0].type, op.results[0].type
    axes = list(op.broadcast_dimensions) if isinstance(op, stablehlo.BroadcastInDimOp) else []
    alike = old.element_type == new.element_type and math.prod(old.shape) == math.prod(new.shape)
    shifts = isinstance(op, stablehlo.PadOp) and any(op.edge_padding_low)
    return alike and axes == sorted(axes) and not shifts


def _source(value: Value) -> Value:
    while _is_view(value.owner):
        value = value.owner.operands[0]
    return value


def _readers(value: Value) -> Iterator[Op]:
    for use in value.uses:
        is_viewed = use.operand_number == 0 and _is_view(use.owner)
        yield from _readers(use.owner.results[0]) if is_viewed else [use.owner]
