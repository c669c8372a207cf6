"""How a matmul is divided among thread blocks, warpgroups and stages."""

from typing import NamedTuple

from pallas_kernels.card import current_card
from pallas_kernels.matmul.sm90.weights import TILE, Weights
from pallas_kernels.mosaic.common import STRIP, SWIZZLE_ROWS

FEW_ROWS = 32  # beyond this, each block's reading of `x` rivals its reading of the weights
MAX_ROWS = 128  # in a tile: a gate's and an up's accumulators then take half the registers
_SMEM_BYTES = 111 * 1024  # so that two blocks fit an SM
_MAX_SPLITS = 6  # the next kernel reads every partial sum


class Plan(NamedTuple):
    splits: int  # of the inputs, among blocks. Each gives one partial sum
    warpgroups: int  # which divide a block's split again
    size: int  # the inputs in one stage
    stages: int  # of each warpgroup


def plan(rows: int, weights: Weights, *, split_k: bool) -> Plan:
    """One warpgroup keeps up with memory on bfloat16. It takes more to convert other formats."""
    inputs = weights.inputs
    reserved = weights.exponent_bytes + (2 * inputs if rows == 1 else 0)
    rows = max(rows, SWIZZLE_ROWS)
    converts = weights.scales is not None and rows == SWIZZLE_ROWS
    warpgroups = (3 if weights.packed else 2) if converts else 1
    results = (4 if split_k else 2) + 4 * weights.matrices * (warpgroups - 1)
    room = (_SMEM_BYTES - reserved - rows * TILE * results) // warpgroups

    def stages(size: int) -> int:
        return room // (weights.stage_bytes(size) + rows * size * 2)

    sizes = (256, 128, 192) if converts else (128, 192) if rows <= FEW_ROWS else ()
    size = next((n for n in sizes if inputs % n == 0 and stages(n) >= 2), STRIP)
    steps = -(-inputs // (size * warpgroups))
    splits = _splits(weights.outputs // TILE, min(steps, _MAX_SPLITS)) if split_k else 1
    return Plan(splits, warpgroups, size, min(stages(size), -(-steps // splits)))


def _splits(tiles: int, most: int) -> int:
    """The count that loads the SMs most evenly, with every block resident at once."""
    counts = range(1, max(min(2 * current_card().sms // tiles, most), 1) + 1)
    return max(counts, key=lambda count: count / -(-count * tiles // current_card().sms))
