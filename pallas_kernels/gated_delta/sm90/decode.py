"""One step of the gated delta rule on Hopper, in place in the pool.

Each value channel's column of a state is independent of the others. So a thread block, which is
one warpgroup, takes 64 columns of one head of one sequence: it copies them in, updates them in
registers, and copies them back. The state crosses the memory bus once in each direction.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kv_layout import Pool, StateGroup
from pallas_kernels.gated_delta.reference import Tokens
from pallas_kernels.gated_delta.slots import Slots
from pallas_kernels.gated_delta.xla import Outputs
from pallas_kernels.mosaic import common
from pallas_kernels.mosaic.common import Ref, div, rem

_COLUMNS = 64


@jax.jit
def step(tokens: Tokens, pool: Pool[StateGroup], slots: Slots) -> Outputs:
    """Advances each sequence by one token, as `xla.step` does."""
    group, shape = pool.group, (pool.group.key_dim, _COLUMNS)
    shared = group.heads // group.key_heads
    words = jax.new_ref(pool.slabs)

    def vector(ref: Ref, axis: int) -> jax.Array:
        """Loads a vector that runs along this axis of the state."""
        return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)

    def gated_delta_step(
        tokens: Tokens, slots: Slots, out_ref: Ref, *, tile: Ref, out_smem: Ref, landed: Ref
    ) -> None:
        i, head, part = map(lax.axis_index, ("sequence", "head", "part"))
        slab, columns = slots.slabs[i], pl.ds(part * _COLUMNS, _COLUMNS)

        @pl.when(slab >= 0)
        def _() -> None:
            rows = pl.ds(rem(head, shared) * group.key_dim, group.key_dim)
            home = words.at[slab, div(head, shared), rows, columns]
            plgpu.copy_gmem_to_smem(home, tile, landed)
            q, k = (lax.broadcast_in_dim(vector(x.at[i, head], 0), shape, [0]) for x in tokens[:2])
            v = vector(tokens.v.at[i, head, columns], 1)
            decay, beta = jnp.exp(tokens.log_decay[i, head]), tokens.beta[i, head]
            keep = (slots.fresh[i] - 1).astype(tile.dtype)  # a mask of bits: the slot may hold NaN
            plgpu.barrier_wait(landed)

            stored = plgpu.load(tile, layout=plgpu.Layout.WGMMA) & keep
            state = lax.bitcast_convert_type(stored, jnp.float32) * decay
            error = v - (state * k).sum(axis=0)
            state += k * lax.broadcast_in_dim(beta * error, shape, [1])
            tile[...] = lax.bitcast_convert_type(state, tile.dtype)
            out_smem[...] = (state * q).sum(axis=0)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile, home)
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[i, head, columns])
            plgpu.wait_smem_to_gmem(0)

    out = common.kernel(
        gated_delta_step,
        grid={"sequence": len(tokens.v), "head": group.heads, "part": group.value_dim // _COLUMNS},
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32),
        scratch_types={
            "tile": plgpu.SMEM(shape, pool.data.dtype, transforms=common.swizzled(pool.data.dtype)),
            "out_smem": plgpu.SMEM((_COLUMNS,), jnp.float32),
            "landed": plgpu.Barrier(),
        },
    )(tokens, Slots(slots.slabs, slots.fresh.astype(jnp.int32)))
    out = jnp.where(slots.slabs[:, None, None] >= 0, out, jnp.nan)
    return out, pool.with_data(jax.freeze(words))
