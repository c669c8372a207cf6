"""Residual additions and norms that are deferred, so that the next kernel can fuse them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float


class Residual(NamedTuple):
    """`(hidden + norm(sum(terms))) * scalar`, computed by the norm that reads it."""

    hidden: Float[Array, "rows width"]
    terms: Float[Array, "splits rows width"] | Sequence[Array] | None = None  # partial sums
    norm: Float[Array, " width"] | None = None  # its weight; None adds the sum as it is
    scalar: Float[Array, "1"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normed:
    """A residual's norm, computed by the matmul that reads it. Without a weight, no norm."""

    residual: Residual
    weight: Float[Array, " width"] | None
    eps: float = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.residual.hidden.shape

    @property
    def dtype(self) -> np.dtype:
        return self.residual.hidden.dtype
