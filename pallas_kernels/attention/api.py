import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Batch, LayoutError, Pool
from pallas_kernels.backend import Backend, implementation, resolve
from pallas_kernels.checks import check_operand


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    layer: int | Int[Array, ""],
    batch: Batch,
    *,
    scale: float,
    sinks: Float[Array, " heads"] | None = None,
    backend: Backend | str = "auto",
) -> Float[Array, "tokens heads dim"]:
    """Causal attention of a ragged batch over one layer of a pool, within the pool's window.

    The batch's own keys and values must be in the pool already. What a sequence cannot see may
    hold anything, NaN included. Padding tokens get zeros. A sequence that needs a page outside the
    pool gets NaN, never another sequence's data.

    A head's sink is one more logit in its softmax, unscaled and with a value of zero.
    """
    check_operand("q", q, pool, layer, batch)
    if q.shape[1] % pool.group.kv_heads:
        raise LayoutError(f"{q.shape[1]} query heads cannot share {pool.group.kv_heads} KV heads")
    if sinks is not None:
        if sinks.shape != q.shape[1:2]:
            raise LayoutError(f"sinks must be [{q.shape[1]} heads], not {sinks.shape}")
        sinks = sinks.astype(jnp.float32)
    attend = implementation("attention", resolve(backend, pool.group, q.dtype)).attend
    return attend(q, pool, jnp.asarray(layer, jnp.int32), batch, scale, sinks)
