"""The maths, in float32. XLA runs it on whole arrays, and the Mosaic kernel on one head."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.rope.types import Rotation

__all__ = ["Halves", "Rotation", "finish_head"]

type Halves = tuple[Float[Array, "*heads half"], Float[Array, "*heads half"]]


def finish_head(
    head: Halves, eps: float | None, weight: Halves | None, rotation: Rotation | None
) -> Halves:
    """An RMS norm unless `eps` is None, then the rotation."""
    a, b = head
    if eps is not None:
        squares = jnp.sum(a * a + b * b, axis=-1, keepdims=a.ndim > 1)
        scale = lax.rsqrt(squares / (2 * a.shape[-1]) + eps)
        a, b = a * scale, b * scale
    if weight is not None:
        a, b = a * weight[0], b * weight[1]
    if rotation is not None:
        a, b = a * rotation.cos - b * rotation.sin, b * rotation.cos + a * rotation.sin
    return a, b
