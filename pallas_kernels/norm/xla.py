"""RMS norms and residual additions in float32. The Mosaic kernels call these too."""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.norm.types import Residual


def rms_norm(
    x: Float[Array, "*rows width"], weight: Float[Array, " width"] | None, eps: float
) -> Float[Array, "*rows width"]:
    x = x.astype(jnp.float32)
    x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=x.ndim > 1) / x.shape[-1] + eps)
    return x if weight is None else x * weight


def sum_partials(terms: Float[Array, "splits *shape"] | Sequence[Array]) -> Float[Array, "*shape"]:
    """Adds up a split-K matmul's partial sums, in float32."""
    return reduce(jnp.add, (split.astype(jnp.float32) for split in terms))


def settle(residual: Residual, eps: float) -> Float[Array, "*rows width"]:
    """Computes a deferred residual's value."""
    hidden, terms, norm, scalar = residual
    if terms is not None:
        hidden += sum_partials(terms) if norm is None else rms_norm(sum_partials(terms), norm, eps)
    return hidden if scalar is None else hidden * scalar
