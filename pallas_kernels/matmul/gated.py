"""A gate whose activation is deferred, so that the next matmul can fuse it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.norm.xla import sum_partials


def glu(activation: Callable[[Array], Array], gate: Array, up: Array) -> Array:
    return activation(gate) * up


def glu_of_sums(
    activation: Callable[[Array], Array], terms: Float[Array, "splits rows 2*width"]
) -> Float[Array, "rows width"]:
    """`glu` of a matmul's partial sums, whose outputs are a gate's and then an up's."""
    return glu(activation, *jnp.split(sum_partials(terms), 2, axis=1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """`activation(sum(terms)) * factors[:, block]`, computed by the matmul that reads it."""

    terms: Float[Array, "splits rows width"]  # the gate, as partial sums
    factors: Float[Array, "rows blocks width"]
    block: Int[Array, "1"]
    activation: Callable[[Array], Array] = field(metadata={"static": True})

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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.factors.dtype

    def value(self) -> Float[Array, "rows width"]:
        factors = lax.dynamic_index_in_dim(self.factors, self.block[0], 1, keepdims=False)
        return (self.activation(sum_partials(self.terms)) * factors).astype(self.dtype)
