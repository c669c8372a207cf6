"""The part of prefill that carries the state from chunk to chunk, in place in the pool.

As in decode, a thread block takes 64 columns of one head of one sequence. They stay in registers,
in float32, and the next chunk's operands arrive while this one's are multiplied.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kv_layout import Pool, StateGroup
from pallas_kernels.gated_delta.slots import Slots
from pallas_kernels.gated_delta.sm90.chunks import CHUNK, Chunks
from pallas_kernels.gated_delta.sm90.tiles import operand_buffer, publish, spread
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import Ref, div, rem
from pallas_kernels.mosaic.hopper import matmul

_COLUMNS = 64
_STAGES = 2  # of 64 KiB at the largest state: a third would not fit


class Operands(NamedTuple):
    """The whole arrays, or what a thread block needs of them for a chunk."""

    q: Float[Ref, "chunks key_heads size key_dim"]
    k: Float[Ref, "chunks key_heads size key_dim"]
    v: Float[Ref, "chunks heads size value_dim"]
    decayed: Float[Ref, "chunks heads size"]
    to_outputs: Float[Ref, "chunks heads size size"]
    to_state: Float[Ref, "chunks heads key_dim size"]


def scan(
    operands: Operands, chunks: Chunks, pool: Pool[StateGroup], slots: Slots
) -> tuple[Float[Array, "chunks size heads*value_dim"], Pool[StateGroup]]:
    """The outputs of a sequence that has no slot are never written."""
    group, dim = pool.group, pool.group.key_dim
    shared = group.heads // group.key_heads
    words = jax.new_ref(pool.slabs)

    def gated_delta_scan(
        operands: Operands,
        firsts: Ref,
        slots: Slots,
        out_ref: Ref,
        *,
        stages: Operands,
        filled: Ref,
        stored: Ref,
        landed: Ref,
        state_smem: Ref,
        errors_smem: Ref,
        out_smem: Ref,
    ) -> None:
        i, head, part = map(lax.axis_index, ("sequence", "head", "part"))
        slab, first, stop = slots.slabs[i], firsts[i], firsts[i + 1]
        key_head, columns = div(head, shared), pl.ds(part * _COLUMNS, _COLUMNS)
        values = pl.ds(head * group.value_dim + part * _COLUMNS, _COLUMNS)

        def load(chunk: Array) -> None:
            stage = rem(chunk - first, _STAGES)
            q, k = (ref.at[chunk, key_head] for ref in operands[:2])
            v, *others = (ref.at[chunk, head] for ref in operands[2:])
            for source, target in zip((q, k, v.at[:, columns], *others), stages, strict=True):
                plgpu.copy_gmem_to_smem(source, target.at[stage], filled.at[stage])

        def add_chunk(chunk: Array, state: Float[Array, "key_dim columns"]) -> Array:
            stage = rem(chunk - first, _STAGES)
            own = Operands(*(ref.at[stage] for ref in stages))
            publish(state_smem, state)
            plgpu.barrier_wait(filled.at[stage])

            decay = jnp.exp(spread(own.decayed, (CHUNK, _COLUMNS), 0))
            v = plgpu.load(own.v, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
            publish(errors_smem, v - decay * matmul(own.k, state_smem))
            out = matmul(own.to_outputs, errors_smem, plus=decay * matmul(own.q, state_smem))
            state = matmul(own.to_state, errors_smem, plus=state * jnp.exp(own.decayed[CHUNK - 1]))

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            publish(out_smem, out)  # after which every warp is done with the stage
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[chunk, :, values])
            pl.when(chunk + _STAGES < stop)(lambda: load(chunk + _STAGES))
            return state

        @pl.when(slab >= 0)
        def _() -> None:
            home = words.at[slab, key_head, pl.ds(rem(head, shared) * dim, dim), columns]
            plgpu.copy_gmem_to_smem(home, stored, landed)
            pl.loop(first, jnp.minimum(first + _STAGES, stop))(load)
            keep = (slots.fresh[i] - 1).astype(stored.dtype)  # a mask of bits: it may hold NaN
            plgpu.barrier_wait(landed)

            bits = plgpu.load(stored, layout=plgpu.Layout.WGMMA) & keep
            state = lax.fori_loop(first, stop, add_chunk, lax.bitcast_convert_type(bits, "float32"))
            publish(stored, lax.bitcast_convert_type(state, stored.dtype))
            plgpu.copy_smem_to_gmem(stored, home)
            plgpu.wait_smem_to_gmem(0)

    word, shape = pool.data.dtype, (len(chunks.sizes), CHUNK, group.heads * group.value_dim)
    out = common.kernel(
        gated_delta_scan,
        grid={
            "sequence": len(slots.slabs),
            "head": group.heads,
            "part": group.value_dim // _COLUMNS,
        },
        out_type=jax.ShapeDtypeStruct(shape, jnp.bfloat16),
        scratch_types={
            "stages": Operands(
                q=operand_buffer(_STAGES, CHUNK, dim),
                k=operand_buffer(_STAGES, CHUNK, dim),
                v=operand_buffer(_STAGES, CHUNK, _COLUMNS),
                decayed=plgpu.SMEM((_STAGES, CHUNK), jnp.float32),
                to_outputs=operand_buffer(_STAGES, CHUNK, CHUNK),
                to_state=operand_buffer(_STAGES, dim, CHUNK),
            ),
            "filled": plgpu.Barrier(num_arrivals=len(operands), num_barriers=_STAGES),
            "stored": plgpu.SMEM((dim, _COLUMNS), word, transforms=common.swizzled(word)),
            "landed": plgpu.Barrier(),
            "state_smem": operand_buffer(dim, _COLUMNS),
            "errors_smem": operand_buffer(CHUNK, _COLUMNS),
            "out_smem": plgpu.SMEM((CHUNK, _COLUMNS), jnp.bfloat16, transforms=common.SWIZZLED),
        },
    )(operands, chunks.firsts, Slots(slots.slabs, slots.fresh.astype(jnp.int32)))
    return out, pool.with_data(jax.freeze(words))
