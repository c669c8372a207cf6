import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kv_layout import Batch, LayoutError, Pool, StateGroup
from pallas_kernels.backend import Backend, implementation, resolve
from pallas_kernels.checks import check_layer


def gated_delta(
    qkv: Float[Array, "tokens channels"],
    conv_weight: Float[Array, "channels taps"] | Float[Array, "channels 1 taps"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    pool: Pool[StateGroup],
    layer: int | Int[Array, ""],
    batch: Batch,
    *,
    backend: Backend | str = "auto",
) -> tuple[Float[Array, "tokens heads value_dim"], Pool[StateGroup]]:
    """One layer of Gated DeltaNet over a ragged batch, in place if the pool is donated.

    The channels are every query head, every key head, then every value head, in the geometry's
    dtype. They pass a causal convolution and SiLU; queries and keys are L2-normed; and the gated
    delta rule runs in float32, with `beta` between 0 and 1 and `log_decay` at most 0.

    A sequence with no past starts from zero, whatever its slot holds. One that owns no token
    changes nothing, and padding tokens get zeros. One whose slot is outside the pool gets NaN.

    The Mosaic backend needs bfloat16, a state whose sides are 64 or 128, and 64 taps at most. Its
    prefill keeps the state and every sum in float32, but multiplies in float16: a value or an entry
    of the state beyond 65,504 overflows. Sequences that decode use the XLA backend's convolution.
    """
    group, tokens = pool.group, batch.num_tokens
    if not isinstance(group, StateGroup):
        raise LayoutError(f"group {group.name!r} holds no recurrent state")
    check_layer(pool, layer, batch)
    conv_weight = conv_weight.squeeze(1) if conv_weight.ndim == 3 else conv_weight
    for name, x, shape in (
        ("qkv", qkv, (tokens, group.channels)),
        ("conv_weight", conv_weight, (group.channels, group.conv_taps)),
        ("log_decay", log_decay, (tokens, group.heads)),
        ("beta", beta, (tokens, group.heads)),
    ):
        if x.shape != shape:
            raise LayoutError(f"{name} must be {shape}, not {x.shape}")
    if pool.data.shape[2:] != group.slab_shape(qkv.dtype):
        raise LayoutError(f"qkv is {qkv.dtype}, but the pool was made for another dtype")

    run = implementation("gated_delta", resolve(backend, group, qkv.dtype)).gated_delta
    floats = (jnp.asarray(x, jnp.float32) for x in (conv_weight, log_decay, beta))
    out, pool = run(jnp.asarray(qkv), *floats, pool, jnp.asarray(layer, jnp.int32), batch)
    return out.astype(qkv.dtype), pool
