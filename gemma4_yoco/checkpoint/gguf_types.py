"""GGUF's quantised types, from a block's bytes to its levels. These functions run on the device.

A K-quant's block of 256 has a float16 step, and a small integer multiple of it for each group.
Their product is the group's scale here. Levels are centred on 0, and the offset makes up for it.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt8

from gemma4_yoco.checkpoint.gguf_file import block_of, package
from gemma4_yoco.models.weight_formats import GroupedFormat
from pallas_kernels.grouped import Levels

type Bytes = UInt8[Array, "*rows blocks bytes"]
type Decoded = tuple[Array, Array, Array | None]  # each block's levels, scales and offsets


def _split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Fields of these sizes, and the rest."""
    return jnp.split(blocks, list(accumulate(sizes)), axis=-1)


def _half(pair: Bytes) -> Array:
    bits = pair[..., :1].astype(jnp.uint16) | pair[..., 1:].astype(jnp.uint16) << 8
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)


def _fields(packed: Bytes, bits: int, run: int) -> Array:
    """Of each `run` bytes, every byte's lowest field, then every byte's next, and so on."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    fields = (packed.reshape(*packed.shape[:-1], -1, 1, run) >> shifts) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1).astype(jnp.int8)


def _q4_0(blocks: Bytes) -> Decoded:
    step, codes = _split(blocks, 2)
    return _fields(codes, 4, 16) - 8, _half(step), None


def _q4_1(blocks: Bytes) -> Decoded:
    step, least, codes = _split(blocks, 2, 2)
    return _fields(codes, 4, 16) - 8, _half(step), _half(least) + 8 * _half(step)


def _q5_0(blocks: Bytes) -> Decoded:
    step, high, low = _split(blocks, 2, 4)
    return _fields(low, 4, 16) + 16 * _fields(high, 1, 1) - 16, _half(step), None


def _q5_1(blocks: Bytes) -> Decoded:
    step, least, high, low = _split(blocks, 2, 2, 4)
    levels = _fields(low, 4, 16) + 16 * _fields(high, 1, 1) - 16
    return levels, _half(step), _half(least) + 16 * _half(step)


def _q8_0(blocks: Bytes) -> Decoded:
    step, codes = _split(blocks, 2)
    return codes.view(jnp.int8), _half(step), None


def _q2_k(blocks: Bytes) -> Decoded:
    multiples, codes, step, down = _split(blocks, 16, 64, 2)
    scales = _half(step) * (multiples & 15)
    return _fields(codes, 2, 32) - 2, scales, 2 * scales - _half(down) * (multiples >> 4)


def _q3_k(blocks: Bytes) -> Decoded:
    high, low, low_multiples, high_multiples, step = _split(blocks, 32, 64, 8, 4)
    multiples = _fields(low_multiples, 4, 8) + 16 * _fields(high_multiples, 2, 4) - 32
    return _fields(low, 2, 32) + 4 * _fields(high, 1, 32) - 4, _half(step) * multiples, None


def _with_minima(head: Bytes, codes: Array, centre: int) -> Decoded:
    """Q4_K and Q5_K have eight 6-bit multiples of the step, and eight of a step downwards."""
    step, down, ups, downs, rest = _split(head, 2, 2, 4, 4)

    def multiples(first: Bytes, low_bits: Bytes) -> Array:
        return jnp.concatenate([first & 63, low_bits | (first >> 6) << 4], axis=-1)

    scales = _half(step) * multiples(ups, rest & 15)
    return codes - centre, scales, centre * scales - _half(down) * multiples(downs, rest >> 4)


def _q4_k(blocks: Bytes) -> Decoded:
    head, codes = _split(blocks, 16)
    return _with_minima(head, _fields(codes, 4, 32), centre=8)


def _q5_k(blocks: Bytes) -> Decoded:
    head, high, low = _split(blocks, 16, 32)
    return _with_minima(head, _fields(low, 4, 32) + 16 * _fields(high, 1, 32), centre=16)


def _q6_k(blocks: Bytes) -> Decoded:
    low, high, multiples, step = _split(blocks, 128, 64, 16)
    levels = _fields(low, 4, 64) + 16 * _fields(high, 2, 32) - 32
    return levels, _half(step) * multiples.view(jnp.int8), None


def _uneven(codes: Bytes) -> Array:
    """The IQ4 types' codes pick among 16 unevenly spaced levels."""
    return jnp.array(package().quants.IQ4_NL.kvalues, jnp.int8)[_fields(codes, 4, 16)]


def _iq4_nl(blocks: Bytes) -> Decoded:
    step, codes = _split(blocks, 2)
    return _uneven(codes), _half(step), None


def _iq4_xs(blocks: Bytes) -> Decoded:
    step, high, low, codes = _split(blocks, 2, 2, 4)
    return _uneven(codes), _half(step) * (_fields(low, 4, 1) + 16 * _fields(high, 2, 1) - 32), None


class QuantType(NamedTuple):
    name: str
    decode: Callable[[Bytes], Decoded]
    format: GroupedFormat

    def __call__(self, rows: UInt8[Array, "*rows bytes"]) -> Levels:
        blocks = rows.reshape(*rows.shape[:-1], -1, block_of(self.name)[1])
        levels, scales, offsets = jax.tree.map(
            lambda x: x.reshape(*rows.shape[:-1], -1), self.decode(blocks)
        )
        return Levels(levels, scales, offsets=offsets, element=self.format.element)  # type: ignore[call-arg]


TYPES = {
    each.name: each
    for each in (
        QuantType("Q4_0", _q4_0, GroupedFormat("int4", 32)),
        QuantType("Q4_1", _q4_1, GroupedFormat("int4", 32, offsets=True)),
        QuantType("Q5_0", _q5_0, GroupedFormat("int8", 32)),
        QuantType("Q5_1", _q5_1, GroupedFormat("int8", 32, offsets=True)),
        QuantType("Q8_0", _q8_0, GroupedFormat("int8", 32)),
        QuantType("Q2_K", _q2_k, GroupedFormat("int4", 16, offsets=True)),
        QuantType("Q3_K", _q3_k, GroupedFormat("int4", 16)),
        QuantType("Q4_K", _q4_k, GroupedFormat("int4", 32, offsets=True)),
        QuantType("Q5_K", _q5_k, GroupedFormat("int8", 32, offsets=True)),
        QuantType("Q6_K", _q6_k, GroupedFormat("int8", 16)),
        QuantType("IQ4_NL", _iq4_nl, GroupedFormat("int8", 32)),
        QuantType("IQ4_XS", _iq4_xs, GroupedFormat("int8", 32)),
    )
}
