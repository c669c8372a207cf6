"""The kernels' tunable sizes."""

from dataclasses import dataclass

from kv_layout import Pool
from pallas_kernels.attention.mosaic import merge
from pallas_kernels.attention.sm90.fp8 import ConvertingRing, FP8Ring
from pallas_kernels.attention.sm90.gather import GatheringRing
from pallas_kernels.attention.sm90.ring import BLOCK, Ring
from pallas_kernels.attention.spans import Spans
from pallas_kernels.card import current_card
from pallas_kernels.mosaic.common import SWIZZLE_ROWS
from pallas_kernels.mosaic.copies import ROWS_AT_ONCE

_SMEM_BYTES = 224 * 1024  # of 227 KiB; the rest is for barriers and reductions
_MAX_SCALE_BYTES = 1024  # of one block of FP8
_MAX_SLOTS = 6
_FEW_HEADS = 8  # KV heads of all sequences. These already have 16 splits each, or more
_UNSPLIT_BLOCKS = 3  # up to this many blocks of keys, splitting saves less than a merge costs

# Queries x heads per KV head. At head 512, this many already fill the decode kernel's registers.
MAX_DECODE_ROWS = 40


@dataclass(frozen=True)
class Buffers:
    slots: int  # of the ring
    stages: int = 0  # buffers that hold FP8 before the loader converts it
    parts: int = 1  # of a block's channels, each in a slot of its own

    def ring(self, pool: Pool, readers: int) -> Ring:
        if self.stages:
            return ConvertingRing.with_stages(pool, self.slots, self.stages, readers)
        if pool.scales is not None:
            return FP8Ring.scratch(pool, self.slots, readers, self.parts)
        kind = GatheringRing if pool.page_size < SWIZZLE_ROWS else Ring
        return kind.scratch(pool, self.slots, readers, self.parts)


@dataclass(frozen=True)
class DecodePlan:
    buffers: Buffers
    splits: int  # blocks among which a sequence's keys are divided
    shares_sm: bool  # with another block


def finishes(splits: int, max_query_len: int, pairs: int) -> bool:
    """Whether the decode kernel writes the result itself, so that no merge follows."""
    return splits == max_query_len == 1 and pairs == SWIZZLE_ROWS


def query_rows(pairs: int) -> int:
    """Of the decode kernel's buffer for its queries."""
    return pairs + -pairs % ROWS_AT_ONCE


def for_prefill(pool: Pool) -> Buffers:
    is_wide = pool.group.head_dim == 512
    if pool.scales is None:
        return Buffers(4, parts=2 if is_wide else 1)
    # The smallest pages' scales take the most room, and leave too little for a second stage.
    return Buffers(2 if is_wide else 4, stages=2 if pool.page_size > SWIZZLE_ROWS else 1)


def for_decode(pool: Pool, spans: Spans, max_query_len: int, rows: int) -> DecodePlan:
    """Two blocks may share an SM, so that one reads while the other starts, ends or converts."""
    group, sms, is_fp8 = pool.group, current_card().sms, pool.scales is not None
    heads, pairs = len(spans.ends) * group.kv_heads, rows + -rows % SWIZZLE_ROWS
    slot_bytes = BLOCK * group.head_dim * pool.data.dtype.itemsize + is_fp8 * _MAX_SCALE_BYTES
    # Half an SM must hold a slot of keys, one of values, and as much again for the queries.
    fits_twice = pairs == SWIZZLE_ROWS and 3 * slot_bytes <= _SMEM_BYTES // 2
    # FP8 gains even if the keys must be split further for it. bfloat16 does not.
    gains = heads > (_FEW_HEADS if is_fp8 else sms) and pool.page_size >= SWIZZLE_ROWS
    resident = 2 if fits_twice and gains else 1

    most_blocks = -(-(spans.most_keys(pool, max_query_len) - 1) // BLOCK) + 1
    splits = min(resident * sms // heads, most_blocks)
    splits = 1 if most_blocks <= _UNSPLIT_BLOCKS else merge.rounded(splits)

    # The queries, the softmax's weights and the unsplit result.
    finished = pairs * finishes(splits, max_query_len, pairs)
    reserved = 2 * ((query_rows(pairs) + finished) * group.head_dim + pairs * BLOCK)
    slots = (_SMEM_BYTES // resident - reserved) // slot_bytes
    items = 2 * -(-most_blocks // splits)  # what it doesn't need is room for the next kernel
    return DecodePlan(Buffers(min(slots, items, _MAX_SLOTS)), splits, shares_sm=resident > 1)
