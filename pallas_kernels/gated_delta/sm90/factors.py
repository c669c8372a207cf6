"""The part of prefill that needs no state, with a thread block for each chunk and head.

A token's error is its value less what the state that began the chunk holds under its key. Its
update is `beta` times that error, corrected for the chunk's earlier updates: a unit triangular
system. With the system inverted, the outputs and the next state are both linear in the errors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.gated_delta.sm90.chunks import CHUNK, Chunks
from pallas_kernels.gated_delta.sm90.tiles import OPERAND, operand_buffer, publish, spread
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import Ref, div, iota
from pallas_kernels.mosaic.hopper import matmul

_SQUARE = (CHUNK, CHUNK)


class Factors(NamedTuple):
    """The matrices that map a chunk's errors to its outputs and to the next state."""

    to_outputs: Float[Array, "chunks heads size size"]
    to_state: Float[Array, "chunks heads key_dim size"]


def factorize(
    q: Float[Array, "chunks key_heads size key_dim"],
    k: Float[Array, "chunks key_heads size key_dim"],
    decayed: Float[Array, "chunks heads size"],  # the log of the decay since the chunk began
    beta: Float[Array, "chunks heads size"],
    chunks: Chunks,
) -> Factors:
    (count, key_heads, _, dim), heads = k.shape, beta.shape[1]

    def gated_delta_factors(
        q_ref: Ref,
        k_ref: Ref,
        decayed_ref: Ref,
        beta_ref: Ref,
        sizes: Ref,
        to_outputs_ref: Ref,
        to_state_ref: Ref,
        *,
        q: Ref,
        k: Ref,
        squares: tuple[Ref, Ref],
        to_state: Ref,
        landed: Ref,
    ) -> None:
        chunk, head = lax.axis_index("chunk"), lax.axis_index("head")

        @pl.when(sizes[chunk] > 0)
        def _() -> None:
            key_head = div(head, heads // key_heads)
            plgpu.copy_gmem_to_smem(q_ref.at[chunk, key_head], q, landed)
            plgpu.copy_gmem_to_smem(k_ref.at[chunk, key_head], k, landed)
            decayed, beta = (  # of each row's token, and of each column's
                [spread(ref.at[chunk, head], _SQUARE, axis) for axis in (0, 1)]
                for ref in (decayed_ref, beta_ref)
            )
            whole = decayed_ref[chunk, head, CHUNK - 1]
            age = iota(_SQUARE, 0) - iota(_SQUARE, 1)
            between = jnp.exp(jnp.where(age >= 0, decayed[0] - decayed[1], -jnp.inf))
            plgpu.barrier_wait(landed)

            overlaps = matmul(k, k.transpose((1, 0))) * between * beta[0]
            scores = (matmul(q, k.transpose((1, 0))) * between).astype(OPERAND)
            to_updates = _invert(jnp.where(age > 0, overlaps, 0), *squares) * beta[1]

            publish(squares[0], to_updates)
            publish(squares[1], to_updates * jnp.exp(whole - decayed[0]))
            publish(squares[0], matmul(scores, squares[0]))
            plgpu.copy_smem_to_gmem(squares[0], to_outputs_ref.at[chunk, head])
            publish(to_state, matmul(k.transpose((1, 0)), squares[1]))
            plgpu.copy_smem_to_gmem(to_state, to_state_ref.at[chunk, head])
            plgpu.wait_smem_to_gmem(0)

    factors = common.kernel(
        gated_delta_factors,
        grid={"chunk": count, "head": heads},
        out_type=[jax.ShapeDtypeStruct((count, heads, n, CHUNK), OPERAND) for n in (CHUNK, dim)],
        scratch_types={
            "q": operand_buffer(CHUNK, dim),
            "k": operand_buffer(CHUNK, dim),
            "squares": (operand_buffer(*_SQUARE), operand_buffer(*_SQUARE)),
            "to_state": operand_buffer(dim, CHUNK),
            "landed": plgpu.Barrier(num_arrivals=2),
        },
    )(q, k, decayed, beta, chunks.sizes)
    return Factors(*factors)


def _invert(
    lower: Float[Array, "size size"], lower_smem: Ref, inverse_smem: Ref
) -> Float[Array, "size size"]:
    """The inverse of the identity plus a strictly lower triangle.

    Diagonal blocks double in size: the inverse of `[[A, 0], [C, B]]` has `-B⁻¹ C A⁻¹` in its
    corner. Each step's result is part of the answer, so it stays small. The powers in a Neumann
    series would reach 1e17 when keys repeat.
    """
    apart = iota(_SQUARE, 0) ^ iota(_SQUARE, 1)  # below `n` within a diagonal block of that size
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -lower, 0))
    publish(lower_smem, -lower)
    for size in (2, 4, 8, 16, 32):
        publish(inverse_smem, inverse)
        half = matmul(inverse.astype(OPERAND), lower_smem)
        corners = matmul(half.astype(OPERAND), inverse_smem)
        inverse = jnp.where((apart & -size) == size, corners, inverse)
    return inverse
