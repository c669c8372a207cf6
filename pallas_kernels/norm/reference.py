"""The maths, in float32. It is also the XLA backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


class Residual(NamedTuple):
    """`(hidden + norm(sum(terms))) * scalar`, left undone until a norm needs it."""

    hidden: Float[Array, "rows width"]
    terms: Float[Array, "terms rows width"] | Sequence[Array] | None = None
    norm: Float[Array, " width"] | None = None  # its weight; None adds the terms as they are
    scalar: Float[Array, "1"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normed:
    """A residual's norm, left undone until a product needs it. With no weight there is no norm."""

    residual: Residual
    weight: Float[Array, " width"] | None
    eps: float = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.residual.hidden.shape

    @property
    def dtype(self) -> np.dtype:
        return self.residual.hidden.dtype


def rms_norm(
    x: Float[Array, "*rows width"], weight: Float[Array, " width"] | None, eps: float
) -> Float[Array, "*rows width"]:
    x = x.astype(jnp.float32)
    x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=x.ndim > 1) / x.shape[-1] + eps)
    return x if weight is None else x * weight


def total(terms: Float[Array, "terms *shape"] | Sequence[Array]) -> Float[Array, "*shape"]:
    return reduce(jnp.add, (term.astype(jnp.float32) for term in terms))


def settle(residual: Residual, eps: float) -> Float[Array, "*rows width"]:
    hidden, terms, norm, scalar = residual
    if terms is not None:
        hidden += total(terms) if norm is None else rms_norm(total(terms), norm, eps)
    return hidden if scalar is None else hidden * scalar
