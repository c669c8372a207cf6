"""Low-rank adapters beside a matmul, where each row has its own adapter or none.

All adapters' factors are joined along their ranks. Every row goes down through all of them, keeps
its own adapter's ranks, and goes up again. That is three kernels for a matmul, with any number of
adapters and projections, and each factor is read once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from gemma4_yoco.models.weight_spec import Part, WeightSpec
from kv_layout import Batch
from pallas_kernels import Backend
from pallas_kernels.matmul import xla
from pallas_kernels.matmul.api import PartialSums, matmul
from pallas_kernels.norm.xla import sum_partials

NO_LORA = -1


class Factors(NamedTuple):
    """One adapter's change to one matrix, which is `b @ a`. The scale is in `b`."""

    a: Float[np.ndarray, "rank inputs"]
    b: Float[np.ndarray, "outputs rank"]

    def cut(self, parts: list[Part]) -> Self:
        """The factors of these parts of the matrix, one below another."""
        rows = np.concatenate([self.b[part.index[0]] for part in parts])
        return type(self)(self.a[:, parts[0].index[1]], rows)


def projections(spec: WeightSpec) -> Iterator[tuple[str, list[Part], int]]:
    """The tensors that an array joins, each with its parts and its first row."""
    start = 0
    for name, group in groupby(spec.parts, lambda part: part.name):
        yield name, (parts := list(group)), start
        start += sum(part.shape[0] for part in parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoRA:
    """Every adapter's factors for one matmul. A rank's `b` is zero outside its own projection."""

    a: Float[Array, "ranks inputs"]
    b: Float[Array, "outputs ranks"]
    owners: Int[Array, " ranks"]  # each rank's adapter
    ids: Int[Array, " tokens"] | None = None  # each row's adapter, which `for_batch` fills in

    def add_to(
        self, partials: PartialSums, x: Float[Array, "rows inputs"], backend: Backend
    ) -> PartialSums:
        """The base's result for `x`, plus each row's own adapter's."""
        assert self.ids is not None
        splits, rows, _ = partials.shape
        ids = jnp.pad(self.ids, (0, rows), constant_values=NO_LORA)[:rows]
        down = sum_partials(matmul(x, self.a, backend=backend))
        own = jnp.where(ids[:, None] == self.owners, down, 0).astype(x.dtype)
        # With rows of zeros for the other splits, cuBLAS adds its result to the base's in place.
        up = xla.matmul(jnp.pad(own, ((0, (splits - 1) * rows), (0, 0))), self.b, partials.dtype)
        # XLA would move a gate's GELU into that call too, and then write every column twice.
        return lax.optimization_barrier(lax.collapse(partials, 0, 2) + up).reshape(partials.shape)


def for_batch[Modules](modules: Modules, batch: Batch) -> Modules:
    """The modules, with their adapters set to those of the batch's tokens. Padding has none."""
    if batch.lora_ids is None:
        return modules
    sequence, _, real = batch.places()
    # Computed once, and not again in each kernel that reads them.
    ids = lax.optimization_barrier(jnp.where(real, batch.lora_ids[sequence], NO_LORA))
    return jax.tree.map(
        lambda node: replace(node, ids=ids) if isinstance(node, LoRA) else node,
        modules,
        is_leaf=lambda node: isinstance(node, LoRA),
    )
