"""Move weights from their files to the device, with one block at a time on the host."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Shaped

from gemma4_yoco.models.layers.lora import projections
from gemma4_yoco.models.weight_spec import Part, WeightFormat, WeightSpec
from pallas_kernels.quantized import leading_axes

# Gives an array on the default device, for a model that runs in this dtype.
type Read = Callable[[WeightSpec, np.dtype], Shaped[Array, "..."]]

# Room for any matrix of E4B's layers: only the embedding tables take several blocks.
_BLOCK_ELEMENTS = 2**26


def blocks(spec: WeightSpec) -> Iterator[tuple[int, WeightSpec]]:
    """Blocks of rows small enough for the host's memory, as (first row's index, block)."""
    # Counted in the file's rows: reading some of their columns maps the pages of the others too.
    row_elements = max(math.prod(part.tensor_shape[1:]) for part in spec.parts)
    rows = max(1, _BLOCK_ELEMENTS // row_elements)
    for start in range(0, _rows(spec), rows):
        yield start, spec.slice(start, start + rows)


def read_array(
    read_part: Callable[[Part], np.ndarray], spec: WeightSpec, dtype: np.dtype
) -> Shaped[Array, "..."]:
    dtype = spec.struct(dtype).dtype

    def read_block(block: WeightSpec) -> Array:
        pieces = [read_part(part).astype(dtype, copy=False) for part in block.parts]
        return jax.device_put(block.finish(np.concatenate(pieces) if pieces[1:] else pieces[0]))

    return _by_blocks(read_block, spec)


def read_quantized(read: Read, spec: WeightSpec) -> Any:
    """Quantises weights to their format as they are read, with at most one block in float32."""

    def read_block(block: WeightSpec) -> Any:
        rows, columns = replace(block, dtype="float32", format=None).with_all_inputs()
        return _quantize(read(rows, jnp.dtype("float32")), spec.format, columns)

    return _by_blocks(read_block, spec)


def read_repacked(
    read_rows: Callable[[list[Part]], Partial | np.ndarray], spec: WeightSpec, dtype: np.dtype
) -> Any:
    """Moves a file's quantised rows to the device as they are, and changes their layout there."""

    def read_block(block: WeightSpec) -> Any:
        rows, columns = block.with_all_inputs()
        stored = [read_rows(parts) for _, parts, _ in projections(rows)]
        return _repack(stored, spec.format, columns, spec.struct(dtype).dtype)

    return _by_blocks(read_block, spec)


def _by_blocks[T](read_block: Callable[[WeightSpec], T], spec: WeightSpec) -> T:
    """Reads a weight block by block, awaiting each: queued ones would keep their buffers alive."""
    (_, first), *others = blocks(spec)
    whole = jax.block_until_ready(read_block(first))
    if not others:
        return whole
    leaves, structure = jax.tree.flatten(whole)
    axes = [spec.device_axis(0)] if len(leaves) == 1 else jax.tree.leaves(leading_axes(whole))
    rest = _rows(spec) - _rows(first)
    leaves = [
        jnp.pad(x, [(0, rest * (i == axis)) for i in range(x.ndim)])
        for x, axis in zip(leaves, axes, strict=True)
    ]
    for start, block in others:
        arrays = jax.tree.leaves(read_block(block))
        leaves = jax.block_until_ready(_write_rows(leaves, arrays, start, tuple(axes)))
    return jax.tree.unflatten(structure, leaves)


def _rows(spec: WeightSpec) -> int:
    return sum(part.shape[0] for part in spec.parts)


@jax.jit(static_argnames=("format", "columns"))
def _quantize(rows: Array, format: WeightFormat, columns: range) -> Any:
    return format.quantize(rows, columns)


@jax.jit(static_argnames=("format", "columns", "dtype"))
def _repack(stored: list[Any], format: WeightFormat | None, columns: range, dtype: np.dtype) -> Any:
    if format is not None:
        return format.pack([levels() for levels in stored], columns)
    plain = [x().dequantize(dtype) if isinstance(x, Partial) else x.astype(dtype) for x in stored]
    return jnp.concatenate([rows[..., columns.start : columns.stop] for rows in plain])


@partial(jax.jit, donate_argnames="whole", static_argnames="axes")
def _write_rows(
    whole: list[Array], block: list[Array], start: int, axes: tuple[int, ...]
) -> list[Array]:
    each = zip(whole, block, axes, strict=True)
    return [jax.lax.dynamic_update_slice_in_dim(x, rows, start, axis) for x, rows, axis in each]
