"""Residual additions and norms that are deferred, so that the next kernel can fuse them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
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
