"""Seeded weights, made on the device.

An element depends only on its tensor's name and its index there, so a model has the same weights
however it slices and joins its tensors. `jax.random` can't promise that, and costs far more.
"""

import math
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Shaped, UInt32

from gemma4_yoco.models.weight_spec import Part, WeightSpec

_STEP = np.uint32(0x9E3779B9)  # 2^32 / golden ratio: successive counters land far apart
_HALF_RANGE = 2**15


def random_array(spec: WeightSpec, dtype: np.dtype) -> Shaped[Array, "..."]:
    """Uniform values with each part's own mean and deviation, all exact in bfloat16."""
    rows = [part.shape[0] for part in spec.parts]
    counters = np.concatenate([_row_counters(part) for part in spec.parts])
    mean = np.repeat([part.mean for part in spec.parts], rows).astype(np.float32)
    step = np.repeat([part.std * math.sqrt(3) / _HALF_RANGE for part in spec.parts], rows)
    # An 8-bit step times a 16-bit level is exact in float32, so it doesn't matter to the result
    # whether a compiler fuses the multiply with the add.
    step = step.astype(jnp.bfloat16).astype(np.float32)
    shape = (sum(rows), *spec.parts[0].shape[1:])
    return spec.finish(_fill(counters, mean, step, shape, spec.struct(dtype).dtype))


def _row_counters(part: Part) -> UInt32[np.ndarray, " rows"]:
    """The counter of the first element in each of the part's rows."""
    first_row, *others = (side.start for side in part.box)
    first_column = others[0] * math.prod(part.tensor_shape[2:]) if others else 0
    rows = np.arange(first_row, first_row + part.shape[0], dtype=np.uint32)
    seed = np.uint32(zlib.crc32(part.name.encode()))
    return _mix(_mix(rows) ^ seed) + np.full_like(rows, first_column) * _STEP


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _fill(
    counters: UInt32[Array, " rows"],
    mean: Float32[Array, " rows"],
    step: Float32[Array, " rows"],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> Shaped[Array, "rows ..."]:
    """One elementwise fusion per shape. All that tells tensors apart comes in by row."""
    columns = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32)
    bits = _mix(counters[:, None] + columns * _STEP)
    level = (bits >> 16).astype(jnp.float32) - (_HALF_RANGE - 0.5)
    values = mean[:, None] + step[:, None] * level
    if jnp.issubdtype(dtype, jnp.integer):
        values = jnp.round(values)
    # XLA may drop a cast to bfloat16 and back; it must keep this.
    values = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return values.astype(dtype).reshape(shape)


def _mix[Bits: (np.ndarray, jax.Array)](x: Bits) -> Bits:
    """MurmurHash3's finaliser: each bit of a uint32 flips about half the bits of the result."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
