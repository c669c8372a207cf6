"""How a product is divided among thread blocks, warpgroups and stages."""

from typing import NamedTuple

from pallas_kernels.hopper import SMS
from pallas_kernels.matmul.mosaic.weights import STRIP, TILE, Weights

FEW_ROWS = 32  # beyond this, each block's reading of `x` rivals its reading of the weights
MAX_ROWS = 128  # in a tile: a gate's and an up's accumulators then take half the registers
_SMEM_BYTES = 111 * 1024  # so that two blocks fit an SM
_MAX_SPLITS = 6


class Plan(NamedTuple):
    splits: int  # of the inputs, among blocks. Each gives one term of the product
    warpgroups: int  # which divide a block's split again
    size: int  # the inputs in one stage
    stages: int  # of each warpgroup


def plan(rows: int, inputs: int, weights: Weights, *, may_split: bool) -> Plan:
    few = rows <= FEW_ROWS
    size = next(size for size in ((128, 192, STRIP) if few else (STRIP,)) if inputs % size == 0)
    splits = SMS * TILE // weights.outputs if few and may_split else 1
    splits = max(min(splits, inputs // size, _MAX_SPLITS), 1)
    return fitted(
        rows, inputs, weights, splits, 2 if rows == 8 and weights.scales is not None else 1, size
    )


def fitted(
    rows: int, inputs: int, weights: Weights, splits: int, warpgroups: int, size: int
) -> Plan:
    results = (
        rows
        * TILE
        * 4
        * (1 + (warpgroups - 1) * weights.matrices)
        // (1 if rows <= FEW_ROWS else 2)
    )
    stage = weights.stage_bytes(size) + rows * size * 2
    stages = (_SMEM_BYTES - results) // (stage * warpgroups)
    return Plan(splits, warpgroups, size, min(stages, -(-inputs // (size * splits * warpgroups))))
