"""The kernels' tunable sizes."""

from dataclasses import dataclass

from kv_layout import Pool
from pallas_kernels.attention.mosaic import merge
from pallas_kernels.attention.sm90.fp8 import ConvertingRing
from pallas_kernels.attention.sm90.gather import GatheringRing
from pallas_kernels.attention.sm90.ring import BLOCK, Ring
from pallas_kernels.attention.spans import Spans
from pallas_kernels.card import current_card
from pallas_kernels.mosaic.common import SWIZZLE_ROWS
from pallas_kernels.mosaic.copies import ROWS_AT_ONCE
from pallas_kernels.mosaic.hopper import MAX_COPY_WIDTH

_SMEM_BYTES = 224 * 1024  # of 227 KiB; the rest is for barriers and reductions
_MAX_SCALE_BYTES = 1024  # of one FP8 stage
_MAX_SLOTS = 6
_UNSPLIT_BLOCKS = 3  # up to this many blocks of keys, splitting saves less than a merge costs

# Queries x heads per KV head. At head 512, this many already fill the decode kernel's registers.
MAX_DECODE_ROWS = 40


@dataclass(frozen=True)
class Buffers:
    slots: int  # of the ring
    stages: int = 0  # buffers that hold FP8 before it is converted
    converters: int = 0  # warpgroups for that alone. With none, the loader converts
    parts: int = 1  # of a block's channels, each in a slot of its own

    def ring(self, pool: Pool, readers: int) -> Ring:
        if self.stages:
            return ConvertingRing.with_stages(
                pool, self.slots, self.stages, readers, self.converters
            )
        kind = GatheringRing if pool.page_size < SWIZZLE_ROWS else Ring
        return kind.scratch(pool, self.slots, readers, self.parts)


@dataclass(frozen=True)
class DecodePlan:
    buffers: Buffers
    splits: int  # blocks among which a sequence's keys are divided
    registers: tuple[int, ...] = ()  # of a lane that computes, loads or converts, unless all alike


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
    group = pool.group
    most_blocks = -(-(spans.most_keys(pool, max_query_len) - 1) // BLOCK) + 1
    splits = min(current_card().sms // (len(spans.ends) * group.kv_heads), most_blocks)
    splits = 1 if most_blocks <= _UNSPLIT_BLOCKS else merge.rounded(splits)

    # The queries, the softmax's weights and the unsplit result.
    pairs = rows + -rows % SWIZZLE_ROWS
    finished = pairs * finishes(splits, max_query_len, pairs)
    reserved = 2 * ((query_rows(pairs) + finished) * group.head_dim + pairs * BLOCK)
    slot_bytes, staged = BLOCK * group.head_dim * 2, BLOCK * min(group.head_dim, MAX_COPY_WIDTH)
    if pool.scales is not None:  # the stages hide the memory's latency, so they get the room
        stages = (_SMEM_BYTES - reserved - 2 * slot_bytes) // (staged + _MAX_SCALE_BYTES)
        return DecodePlan(Buffers(2, min(stages // 2 * 2, 8), converters=2), splits, (232, 56, 112))
    is_narrow = pairs == SWIZZLE_ROWS and group.head_dim <= 256 and pool.page_size >= SWIZZLE_ROWS
    if is_narrow and len(spans.ends) * group.kv_heads > current_card().sms:
        # Two blocks share an SM, so that one reads while the other starts or ends.
        slots = (_SMEM_BYTES // 2 - reserved) // slot_bytes
        return DecodePlan(Buffers(min(slots, _MAX_SLOTS)), splits, (216, 40))
    slots = (_SMEM_BYTES - reserved) // slot_bytes
    items = 2 * -(-most_blocks // splits)  # what it doesn't need is room for the next kernel
    return DecodePlan(Buffers(min(slots, items, _MAX_SLOTS)), splits)
