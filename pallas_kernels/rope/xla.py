"""Head norms and RoPE on whole arrays."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.norm.xla import sum_partials
from pallas_kernels.rope.reference import Halves, finish_head
from pallas_kernels.rope.types import Rotation

type Heads = Float[Array, "tokens _heads dim"]


def rotate(
    qkv: Float[Array, "splits tokens all_heads dim"],
    rotation: Rotation,
    dtype: DTypeLike,
    heads: int,
    eps: float | None,
    v_eps: float | None,
    q_norm: Float[Array, " dim"] | None = None,
    k_norm: Float[Array, " dim"] | None = None,
) -> tuple[Heads | None, tuple[Heads, Heads] | None]:
    """The queries, and the keys and values. Either part may be absent."""
    half = qkv.shape[-1] // 2

    def halves(x: Array) -> Halves:
        return x[..., :half], x[..., half:]

    def finish(
        x: Array, eps: float | None, weight: Array | None, rotation: Rotation | None
    ) -> Array:
        head = finish_head(halves(x), eps, None if weight is None else halves(weight), rotation)
        return jnp.concatenate(head, axis=-1).astype(dtype)

    rotation = Rotation(rotation.cos[:, None], rotation.sin[:, None])
    q, k, v = jnp.split(sum_partials(qkv), [heads, (heads + qkv.shape[2]) // 2], axis=1)
    kv = (finish(k, eps, k_norm, rotation), finish(v, v_eps, None, None)) if k.size else None
    return finish(q, eps, q_norm, rotation) if heads else None, kv


def with_keys_as_values(
    qk: Float[Array, "splits tokens some_heads dim"], heads: int
) -> Float[Array, "splits tokens all_heads dim"]:
    return jnp.concatenate([qk, qk[:, :, heads:]], axis=2)
