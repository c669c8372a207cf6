"""How a matmul is divided among thread blocks, warpgroups and stages."""

from typing import NamedTuple

from pallas_kernels.card import current_card
from pallas_kernels.matmul.sm90.fp8_row import FP8Row
from pallas_kernels.matmul.sm90.grouped import GroupedWeights
from pallas_kernels.matmul.sm90.weights import TILE, Weights
from pallas_kernels.mosaic.common import LANES, STRIP, SWIZZLE_ROWS

type Streamed = Weights | GroupedWeights

FEW_ROWS = 32  # beyond this, a block's reading of `x` rivals its reading of the weights
MAX_ROWS = 128  # in a tile: a gate's and an up's accumulators then take half the registers
_SM_BYTES = 222 * 1024  # of shared memory, for all its blocks
_BLOCK_BYTES = 2048  # that the driver and the barriers take
_WARPGROUPS = 5  # on an SM, that convert weights
REGISTERS = 96  # of each of their lanes
_SMALL_WEIGHTS = 2**24
_MAX_SPLITS = 6  # the next kernel reads every partial sum
# For one row, from E4B's, E2B's and 26B-A4B's decode steps on an H200.
_ROW_BLOCKS = 3  # on an SM
_ROW_SPLITS = 8  # at most
_ROW_INPUTS = 512  # in a split, at least


class Plan(NamedTuple):
    splits: int  # of the inputs, among blocks. Each gives one partial sum
    warpgroups: int  # which divide a block's split again
    size: int  # the inputs in one stage
    stages: int  # of each warpgroup

    def span(self, inputs: int) -> int:
        """The most inputs that one warpgroup takes, rounded up to one for each lane."""
        most = -(-inputs // (self.size * self.splits * self.warpgroups)) * self.size
        return min(most + -most % LANES, inputs)


def split_rows(weights: Streamed) -> int:
    """The most rows for which a matmul is split along its inputs."""
    return FEW_ROWS if weights.converts else MAX_ROWS


def plan(
    rows: int, weights: Streamed, *, split_k: bool, fused: bool = False, row_tiles: int = 1
) -> Plan:
    """One warpgroup keeps up with memory, unless it must convert the weights.

    A `fused` row, which the kernel computes itself, leaves no registers for more warpgroups.
    """
    if isinstance(weights, GroupedWeights) and rows <= FEW_ROWS:
        return _plan_grouped(rows, weights, row_tiles, split_k=split_k, fused=fused)
    if rows == row_tiles == 1 and not weights.converts:
        return _plan_row(weights, split_k=split_k, fused=fused)
    inputs, lines = weights.inputs, max(rows, SWIZZLE_ROWS)
    converts = weights.converts and lines == SWIZZLE_ROWS
    warpgroups = (3 if weights.packed else 2) if converts else 1
    # Many rows make large stages and many partial sums, so a block then has its SM to itself.
    resident = 1 if split_k and rows > MAX_ROWS // 2 else 2
    if weights.packed and rows == 1 and row_tiles * weights.outputs > 2 * current_card().sms * TILE:
        resident, warpgroups = 3, 2  # so that all blocks still run at once
    results = (4 if split_k else 2) + 4 * weights.matrices * (warpgroups - 1)
    reserved = weights.exponent_bytes + (2 * inputs if rows == 1 else 0) + lines * TILE * results
    room = (_SM_BYTES // resident - reserved) // warpgroups
    largest = 256 if converts else 192 if rows <= FEW_ROWS else 128 * split_k
    size, stages = _ring(weights, rows, room, largest)
    steps = -(-inputs // (size * warpgroups))
    splits = (
        _splits(weights.outputs // TILE, min(steps, _MAX_SPLITS), resident)[0] if split_k else 1
    )
    return Plan(splits, warpgroups, size, min(stages, -(-steps // splits)))


def _plan_row(weights: Streamed, *, split_k: bool, fused: bool) -> Plan:
    """As many blocks as the SMs can hold, all at once.

    In a chain they go wherever there is room, and an SM can read only about 1.5 times its share
    of the memory's speed. With fewer blocks, some SMs would get twice theirs.
    """
    inputs, tiles, sms = weights.inputs, weights.outputs // TILE, current_card().sms
    most = min(_ROW_BLOCKS * sms // tiles, inputs // _ROW_INPUTS, _ROW_SPLITS)
    splits = max(most, 1) if split_k else 1
    room = _SM_BYTES // _ROW_BLOCKS - 2 * (inputs if fused else inputs // splits + 256)
    size, stages = _ring(weights, 1, room, 256 if isinstance(weights, FP8Row) else 128)
    return Plan(splits, 1, size, min(stages, -(-inputs // (size * splits))))


def _ring(weights: Streamed, rows: int, room: int, largest: int) -> tuple[int, int]:
    """A stage's inputs, up to the `largest`, and how many fit in `room` bytes, or two."""

    def stages(size: int) -> int:
        return room // (weights.stage_bytes(size) + 2 * max(rows, SWIZZLE_ROWS) * size)

    sizes = (n for n in (256, 128, 192) if n <= largest and weights.inputs % n == 0)
    size = next((n for n in sizes if weights.takes(n, rows) and stages(n) >= 2), STRIP)
    return size, max(stages(size), 2)


def _plan_grouped(
    rows: int, weights: GroupedWeights, row_tiles: int, *, split_k: bool, fused: bool
) -> Plan:
    """Converting takes longer than reading, so each SM gets as many warpgroups as it can hold."""
    inputs, lines = weights.inputs, max(rows, SWIZZLE_ROWS)
    # A small matrix takes as long as one warpgroup's steps do, so each gets one if it can.
    is_narrow, sums = lines == SWIZZLE_ROWS, 4 * lines * TILE
    count = row_tiles * weights.matrices * weights.outputs * inputs
    is_small = is_narrow and not fused and count <= _SMALL_WEIGHTS
    least, sizes = (1, (128,)) if is_small else (2, (256, 192, 128))
    size = next((n for n in sizes if inputs % n == 0 and weights.takes(n, rows)), STRIP)
    steps, tiles = inputs // size, row_tiles * weights.outputs // TILE
    # The bytes of a stage, of a block's own, and of a warpgroup with two stages.
    stage = weights.stage_bytes(size) + 2 * lines * size
    reserved = sums + _BLOCK_BYTES + (2 * inputs if rows == 1 else 0)
    each = 2 * stage + (sums * weights.matrices if is_narrow else 0)

    resident = 2 if fused else max(min(_SM_BYTES // (reserved + each), _WARPGROUPS), 1)
    splits = _splits(tiles, min(steps // least, _MAX_SPLITS), resident)[-1] if split_k else 1
    blocks = min(-(-tiles * splits // current_card().sms), resident)  # on an SM at once
    room, own = _SM_BYTES // blocks - reserved, -(-steps // splits)
    warpgroups = min(_WARPGROUPS // blocks, room // each, own // least, 4)
    warpgroups = max(warpgroups, 1) if is_narrow and not fused else 1
    if rows == warpgroups == 1 and not fused:  # it stages no sums, and holds its own split alone
        room += sums * (1 + weights.matrices) + 2 * (inputs - own * size)
    stages = min(2 + max(room // warpgroups - each, 0) // stage, -(-own // warpgroups), 4)
    return Plan(splits, warpgroups, size, stages)


def _splits(tiles: int, most: int, resident: int = 2) -> list[int]:
    """The counts that load the SMs most evenly, with all blocks resident at once."""
    sms = current_card().sms
    counts = range(1, max(min(resident * sms // tiles, most), 1) + 1)
    shares = {count: count / -(-count * tiles // sms) for count in counts}
    return [count for count in counts if shares[count] == max(shares.values())]
