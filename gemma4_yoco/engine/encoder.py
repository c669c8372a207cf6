"""The towers' part of a step: its soft tokens, computed just before its self-decoder runs.

Nothing of it is on the device until a prompt has media. A tower's output lasts for one step, since
what is worth keeping is the keys and values that come of it, and the prefix cache keeps those.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gemma4_yoco.engine import step_fns
from gemma4_yoco.engine.batching import Placement
from gemma4_yoco.engine.programs import Pipeline, Values
from gemma4_yoco.media.config import TowerConfig
from gemma4_yoco.media.item import Item
from gemma4_yoco.models.model import Model
from gemma4_yoco.models.towers.tower import Tower, TowerBatch, batches, full_batch
from gemma4_yoco.runtime import sharding


class Encoder:
    def __init__(
        self,
        load: Callable[[TowerConfig], Tower],
        place: Callable[[Any], Any],
        model: Model,
        step_tokens: int,
    ) -> None:
        """`place` commits arrays to the device of `model`."""
        self._load, self._place = load, place
        self._mesh, self._dtype = model.mesh, model.dtype
        self._shape = step_tokens, model.config.hidden_size
        self._towers: dict[TowerConfig, Tower] = {}
        self.items_encoded = 0

    @cached_property
    def soft_tokens(self) -> Float[Array, "tokens hidden"]:
        """A row for each of a step's tokens. Those of text hold anything."""
        return self._zeros()

    def run(self, placements: list[Placement], launch: Callable[[Values], Values]) -> None:
        """`launch` runs the program `encode`."""
        if self.soft_tokens.is_deleted():  # by a launch that was interrupted
            self.soft_tokens = self._zeros()
        for items in batches({each.item.digest: each.item for each in placements}.values()):
            values = self._inputs(items, placements)
            self.soft_tokens = launch(values)["soft_tokens"]
            self.items_encoded += len(items)

    def pipelines(self, items: Iterable[Item]) -> Iterator[Pipeline]:
        """Every program that items like these may need. It loads their towers."""
        for item in items:
            for count in {1, full_batch(item)}:
                yield Pipeline([step_fns.encode], self._inputs([item] * count, []))

    def _zeros(self) -> Float[Array, "tokens hidden"]:
        return self._place(sharding.create(self._mesh, lambda: jnp.zeros(self._shape, self._dtype)))

    def _inputs(self, items: list[Item], placements: list[Placement]) -> Values:
        if (config := items[0].tower) not in self._towers:
            self._towers[config] = self._place(self._load(config))
        batch, sources = TowerBatch.of(items), np.full(self._shape[0], -1, np.int32)
        firsts = {item.digest: i * len(item.padded) for i, item in enumerate(items)}
        for item, tokens, start in placements:
            if item.digest in firsts:
                sources[start : start + len(tokens)] = firsts[item.digest] + np.array(tokens)
        arrays = {"soft_tokens": self.soft_tokens, "items": batch, "sources": sources}
        return arrays | {"tower": self._towers[config]}
