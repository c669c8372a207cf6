"""A loaded tower, in the form that crosses `jax.jit` cheaply, and the batches that it takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, Shaped

from gemma4_yoco.media.config import (
    ConformerConfig,
    PixelsConfig,
    SamplesConfig,
    TowerConfig,
    ViTConfig,
)
from gemma4_yoco.media.item import Item
from gemma4_yoco.models.towers.audio import Conformer, SampleEmbedder
from gemma4_yoco.models.towers.vision import PixelEmbedder, ViT
from gemma4_yoco.models.weight_spec import WeightSpec
from pallas_kernels import Backend

_MODULES: dict[type, Callable[[Any], Any]] = {
    ViTConfig: ViT,
    PixelsConfig: PixelEmbedder,
    ConformerConfig: Conformer,
    SamplesConfig: SampleEmbedder,
}
_BATCH_TOKENS, _BATCH_ITEMS = 1120, 8  # so many tokens of the ViT fill a GPU


class TowerBatch(NamedTuple):
    rows: tuple[Shaped[np.ndarray, "tokens width"], ...]  # the device stacks them sooner
    lengths: Int32[np.ndarray, " items"]
    extents: Int32[np.ndarray, " items"]

    @classmethod
    def of(cls, items: Sequence[Item]) -> Self:
        sizes = np.array([[len(i) for i in items], [i.extent for i in items]], np.int32)
        return cls(tuple(item.padded for item in items), *sizes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Tower:
    weights: tuple[Array, ...]  # in the order of `tower_specs`
    config: TowerConfig = field(metadata={"static": True})

    def __call__(self, batch: TowerBatch, *, backend: Backend) -> Float[Array, "items tokens text"]:
        """Each item's soft tokens. The rows past its length hold anything."""
        modules = jax.tree.unflatten(_abstract(self.config)[1], self.weights)
        return modules(jnp.stack(batch.rows), *map(jnp.asarray, batch[1:]), backend)


def tower_specs(config: TowerConfig) -> list[WeightSpec]:
    return _abstract(config)[0]


def tower_bytes(config: TowerConfig, dtype: DTypeLike) -> int:
    return sum(spec.nbytes(dtype) for spec in tower_specs(config))


def full_batch(item: Item) -> int:
    """How many items like this one run together."""
    return min(_BATCH_TOKENS // len(item.padded), _BATCH_ITEMS)


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Full batches of like items, and then the rest alone. So each length has two shapes."""
    alike: dict[tuple[TowerConfig, int], list[Item]] = {}
    for item in items:
        alike.setdefault((item.tower, len(item.padded)), []).append(item)
    for group in alike.values():
        size = full_batch(group[0])
        whole = len(group) // size * size
        yield from (group[start : start + size] for start in range(0, whole, size))
        yield from ([item] for item in group[whole:])


@cache
def _abstract(config: TowerConfig) -> tuple[list[WeightSpec], Any]:
    return jax.tree.flatten(_MODULES[type(config)](config))
