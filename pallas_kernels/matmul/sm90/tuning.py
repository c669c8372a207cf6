"""How a matmul is divided among thread blocks, warpgroups and stages."""

from typing import NamedTuple

from pallas_kernels.card import current_card
from pallas_kernels.matmul.sm90.grouped import GroupedWeights
from pallas_kernels.matmul.sm90.weights import TILE, Weights
from pallas_kernels.mosaic.common import STRIP, SWIZZLE_ROWS

type Streamed = Weights | GroupedWeights

FEW_ROWS = 32  # beyond this, each block's reading of `x` rivals its reading of the weights
MAX_ROWS = 128  # in a tile: a gate's and an up's accumulators then take half the registers
_SMEM_BYTES = 111 * 1024  # so that two blocks fit an SM
_MAX_SPLITS = 6  # the next kernel reads every partial sum


class Plan(NamedTuple):
    splits: int  # of the inputs, among blocks. Each gives one partial sum
    warpgroups: int  # which divide a block's split again
    size: int  # the inputs in one stage
    stages: int  # of each warpgroup


def plan(rows: int, weights: Streamed, *, split_k: bool, fused: bool = False) -> Plan:
    """One warpgroup keeps up with memory on bfloat16. It takes more to convert other formats.

    A `fused` row, which the kernel computes itself, takes the registers of two.
    """
    inputs = weights.inputs
    reserved = weights.exponent_bytes + (2 * inputs if rows == 1 else 0)
    sizes = tuple(n for n in (256, 128, 192) if inputs % n == 0 and weights.takes(n, rows))
    rows = max(rows, SWIZZLE_ROWS)
    converts = weights.converts and rows == SWIZZLE_ROWS
    warpgroups = (3 if weights.packed else 2) if converts and not fused else 1
    results = (4 if split_k else 2) + 4 * weights.matrices * (warpgroups - 1)
    room = (_SMEM_BYTES - reserved - rows * TILE * results) // warpgroups

    def stages(size: int) -> int:
        return room // (weights.stage_bytes(size) + rows * size * 2)

    largest = 256 if converts else 192 if rows <= FEW_ROWS else 0
    size = next((n for n in sizes if n <= largest and stages(n) >= 2), STRIP)
    steps = -(-inputs // (size * warpgroups))
    splits = _splits(weights.outputs // TILE, min(steps, _MAX_SPLITS)) if split_k else 1
    return Plan(splits, warpgroups, size, min(stages(size), -(-steps // splits)))


def _splits(tiles: int, most: int) -> int:
    """The count that loads the SMs most evenly, with every block resident at once."""
    counts = range(1, max(min(2 * current_card().sms // tiles, most), 1) + 1)
    return max(counts, key=lambda count: count / -(-count * tiles // current_card().sms))
