"""Move weights from their files to the device, with one block at a time on the host."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from gemma4_yoco.models.weight_spec import Part, WeightSpec
from pallas_kernels.quantized import FP8, quantize

# Gives an array on the default device, for a model that runs in this dtype.
type Read = Callable[[WeightSpec, np.dtype], Shaped[Array, "..."]]

# Room for any matrix of E4B's layers: only the embedding tables take several blocks.
_BLOCK_ELEMENTS = 2**26


def blocks(spec: WeightSpec) -> Iterator[tuple[int, WeightSpec]]:
    """Blocks of rows small enough for the host's memory, as (first row's index, block)."""
    # Counted in the file's rows: reading some of their columns maps the pages of the others too.
    row_elements = max(math.prod(part.tensor_shape[1:]) for part in spec.parts)
    rows = max(1, _BLOCK_ELEMENTS // row_elements)
    for start in range(0, spec.shape[0], rows):
        yield start, spec.slice(start, start + rows)


def read_array(
    read_part: Callable[[Part], np.ndarray], spec: WeightSpec, dtype: np.dtype
) -> Shaped[Array, "..."]:
    dtype = spec.struct(dtype).dtype

    def read_block(block: WeightSpec) -> Array:
        pieces = [read_part(part).astype(dtype, copy=False) for part in block.parts]
        return jax.device_put(block.finish(np.concatenate(pieces) if pieces[1:] else pieces[0]))

    return _by_blocks(read_block, spec)


def read_quantized(read: Read, values: WeightSpec) -> FP8:
    """Quantises weights to FP8 as they are read, with at most one block in float32."""

    def read_block(block: WeightSpec) -> FP8:
        # A scale is of a whole row, even where this device keeps only some of its columns.
        rows, columns = replace(block, dtype="float32").with_all_inputs()
        return _quantize(read(rows, jnp.dtype("float32")), columns.start, columns.stop)

    return _by_blocks(read_block, values)


def _by_blocks[T](read_block: Callable[[WeightSpec], T], spec: WeightSpec) -> T:
    """Reads an array block by block, awaiting each: queued ones would keep their buffers alive."""
    (_, first), *others = blocks(spec)
    whole = jax.block_until_ready(read_block(first))
    if others:
        rest = spec.shape[0] - first.shape[0]
        whole = jax.tree.map(lambda x: jnp.pad(x, [(0, rest)] + [(0, 0)] * (x.ndim - 1)), whole)
    for start, block in others:
        whole = jax.block_until_ready(_write_rows(whole, read_block(block), start))
    return whole


@partial(jax.jit, static_argnames=("start", "stop"))
def _quantize(rows: Array, start: int, stop: int) -> FP8:
    values, scales = quantize(rows)
    return FP8(values[..., start:stop], scales)


@partial(jax.jit, donate_argnames="whole")
def _write_rows(whole: Any, block: Any, start: int) -> Any:
    write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
    return jax.tree.map(write, whole, block)
