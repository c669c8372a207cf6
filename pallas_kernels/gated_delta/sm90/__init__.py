"""Gated DeltaNet on Hopper: one kernel for sequences that decode, and three for the others."""

from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool, StateGroup
from pallas_kernels.gated_delta import xla
from pallas_kernels.gated_delta.sm90.decode import step
from pallas_kernels.gated_delta.sm90.prefill import prefill


def gated_delta(
    qkv: Float[Array, "tokens channels"],
    conv_weight: Float[Array, "channels taps"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    pool: Pool[StateGroup],
    layer: Int[Array, ""],
    batch: Batch,
) -> xla.Outputs:
    def decode(pool: Pool[StateGroup], batch: Batch) -> xla.Outputs:
        own = slice(batch.num_tokens)
        inputs = qkv[own], conv_weight, log_decay[own], beta[own]
        return xla.gated_delta(*inputs, pool, layer, batch, step)

    def prompts(pool: Pool[StateGroup], batch: Batch) -> xla.Outputs:
        return prefill(qkv, conv_weight, log_decay, beta, pool, layer, batch)

    return xla.by_kind(decode, prompts, pool, batch)
