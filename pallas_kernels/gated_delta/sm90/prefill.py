"""Many tokens a sequence: every chunk's convolution, then its factors, then a scan over chunks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool, StateGroup
from pallas_kernels.gated_delta.slots import Slots
from pallas_kernels.gated_delta.sm90.chunks import Chunks
from pallas_kernels.gated_delta.sm90.convolve import convolve
from pallas_kernels.gated_delta.sm90.factors import factorize
from pallas_kernels.gated_delta.sm90.scan import Operands, scan
from pallas_kernels.gated_delta.xla import Outputs, next_history


@jax.jit
def prefill(
    qkv: Float[Array, "tokens channels"],
    conv_weight: Float[Array, "channels taps"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    pool: Pool[StateGroup],
    layer: Int[Array, ""],
    batch: Batch,
) -> Outputs:
    group, slots, chunks = pool.group, Slots.of(batch, pool, layer), Chunks.of(batch)
    history = slots.read_history(pool, qkv.dtype)
    pool = slots.write_history(pool, next_history(qkv, history, batch))

    q, k, v = convolve(qkv, conv_weight, history, chunks, group)
    decayed = jnp.cumsum(chunks.split(log_decay), axis=2)
    factors = factorize(q, k, decayed, chunks.split(beta), chunks)
    out, pool = scan(Operands(q, k, v, decayed, *factors), chunks, pool, slots)

    out = jnp.where(slots.slabs[chunks.owners, None, None] >= 0, out, jnp.nan)
    return chunks.join(out, batch).reshape(-1, group.heads, group.value_dim), pool
