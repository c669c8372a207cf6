"""A gate whose activation is deferred, so that the next matmul can fuse it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.norm.xla import sum_partials


def glu(activation: Callable[[Array], Array], gate: Array, up: Array) -> Array:
    return activation(gate) * up


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """`activation(sum(terms)) * factors[:, block]`, computed by the matmul that reads it.

    Without factors, `terms` has an up's columns after the gate's, and their sum is the factor.
    """

    terms: Float[Array, "splits rows _columns"]  # partial sums
    factors: Float[Array, "rows blocks width"] | None
    block: Int[Array, "1"] | None
    activation: Callable[[Array], Array] = field(metadata={"static": True})
    result: DTypeLike | None = field(default=None, metadata={"static": True})  # or the factors'

    @classmethod
    def of(
        cls,
        terms: Float[Array, "splits rows width"],
        factors: Float[Array, "rows blocks*width"],
        block: Int[Array, ""],
        activation: Callable[[Array], Array],
    ) -> Self:
        factors = factors.reshape(len(factors), -1, terms.shape[2])
        return cls(terms, factors, block[None], activation)  # type: ignore[call-arg]

    @classmethod
    def of_halves(
        cls,
        terms: Float[Array, "splits rows 2*width"],
        activation: Callable[[Array], Array],
        dtype: DTypeLike,
    ) -> Self:
        return cls(terms, None, None, activation, dtype)  # type: ignore[call-arg]

    @property
    def shape(self) -> tuple[int, ...]:
        _, rows, columns = self.terms.shape
        return rows, columns // 2 if self.factors is None else columns

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.result) if self.factors is None else self.factors.dtype

    def value(self) -> Float[Array, "rows width"]:
        gate = sum_partials(self.terms)
        if self.factors is None or self.block is None:
            gate, factors = jnp.split(gate, 2, axis=1)
        else:
            factors = lax.dynamic_index_in_dim(self.factors, self.block[0], 1, keepdims=False)
        return glu(self.activation, gate, factors).astype(self.dtype)
