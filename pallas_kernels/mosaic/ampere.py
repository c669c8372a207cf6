"""Helpers for the kernels that run on every card since Ampere, with `mma` and `copies`.

Newer cards have TMA too, but one form of copy serves them all.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.card import current_card
from pallas_kernels.mosaic import internals
from pallas_kernels.mosaic.common import Ref, across

# For a kernel's ring. RTX cards and the L4 give a block 99 KiB, which leaves 3 for the rest.
SMEM_BYTES = 96 * 1024


def resident_blocks() -> int:
    """How many thread blocks with a full ring the card runs at once."""
    card = current_card()
    return card.sms * max(card.shared_memory // (99 * 1024), 1)


class Mma(NamedTuple):
    """The layouts of a matmul's operands and its sums, for one division of it among four warps."""

    lhs: Any
    rhs: Any
    acc: Any

    @classmethod
    def of(cls, m_warps: int) -> Self:
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        return cls(*(kind(jnp.bfloat16, m_warps=m_warps) for kind in kinds))

    def zeros(self, rows: int, columns: int) -> Float[Array, "rows columns"]:
        return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), self.acc)

    def add(self, acc: Float[Array, "m n"], a: Float[Array, "m k"], b: Ref) -> Float[Array, "m n"]:
        """`acc + a @ b`, with `b` in shared memory."""
        return plgpu.mma(acc, a, plgpu.load(b, layout=self.rhs))


BY_ROWS, BY_COLUMNS = Mma.of(m_warps=4), Mma.of(m_warps=1)


def as_lhs(x: Float[Array, "m k"]) -> Float[Array, "m k"]:
    """Sums in `BY_ROWS`'s layout as its left operand. No register moves."""
    return internals.relabel(x, BY_ROWS.acc, BY_ROWS.lhs)


def scale_sums(acc: Float[Array, "m n"], factors: Float[Array, " m"]) -> Float[Array, "m n"]:
    """Scales the rows of sums in `BY_ROWS`'s layout, between two of their matmuls."""
    return internals.multiply_singly(acc, across(factors, acc.shape[1]))


def synchronize() -> None:
    """A barrier for the whole thread block."""
    internals.synchronize()
