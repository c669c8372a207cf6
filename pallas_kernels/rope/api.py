import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Batch, Pool
from pallas_kernels.backend import Backend, implementation
from pallas_kernels.kv_write.api import places_of, write_kv
from pallas_kernels.rope import xla
from pallas_kernels.rope.types import Rotation


def rotate_and_write(
    qkv: Float[Array, "splits tokens features"],
    rotation: Rotation,
    pool: Pool,
    layer: Int[Array, ""],
    batch: Batch,
    *,
    heads: int,
    eps: float | None = None,
    q_norm: Float[Array, " dim"] | None = None,
    k_norm: Float[Array, " dim"] | None = None,
    norm_values: bool = True,
    k_is_v: bool = False,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads dim"] | None, Pool]:
    """Returns the queries, and writes the keys and values. Either part may be absent.

    The features are `heads` queries, then every key head, then every value head unless `k_is_v`.
    With `eps`, each head is normed, values only if `norm_values`. Queries and keys are rotated.
    The Mosaic backend does it all in one kernel from head size 256 up, and in a small decode step.

    The queries have the pool's dtype or, if it is quantised, that of `qkv`. On the Mosaic backend,
    whose partial sums may be float32, they are always bfloat16.
    """
    dim, unquantized = (
        pool.group.head_dim,
        jnp.bfloat16 if Backend(backend).is_mosaic else qkv.dtype,
    )
    dtype = pool.data.dtype if pool.scales is None else unquantized
    qkv = qkv.reshape(*qkv.shape[:2], -1, dim)
    v_eps = eps if norm_values else None
    # The kernel rounds to FP8 with an instruction that cards before Ada lack.
    fused = backend is Backend.MOSAIC or (Backend(backend).is_mosaic and pool.scales is None)
    reduces = eps is not None or pool.scales is not None
    if fused and (mosaic := implementation("rope", backend)).suits(
        dim, qkv.shape[1], reduces=reduces
    ):
        places = (layer[None], *places_of(batch, pool))
        return mosaic.rotate_and_write(
            qkv, rotation, pool, places, heads, eps, v_eps, q_norm, k_norm, k_is_v
        )

    qkv = xla.with_keys_as_values(qkv, heads) if k_is_v else qkv
    q, kv = xla.rotate(qkv, rotation, dtype, heads, eps, v_eps, q_norm, k_norm)
    return q, pool if kv is None else write_kv(*kv, pool, layer, batch, backend=backend)
