"""The running sequences' page tables. They stay on the device, and a step sends only new pages.

Whole, the tables of 128 sequences of up to 128k tokens are 4 MiB. An entry is never cleared: no
kernel reads a column outside its sequence's pages.
"""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gemma4_yoco.engine.memory import Limits
from kv_layout import Batch, Geometry
from kv_layout.batch import NO_PAGE

type NewPages = Int[np.ndarray, "entries 3"]  # each a slot, a column and a page

BULK = 8192  # entries that one launch sets, when a step has no room for a cached prefix's


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PageTables:
    """A row for each slot and one for padding. The groups' columns lie side by side."""

    entries: Int[Array, "slots columns"]
    widths: tuple[tuple[str, int], ...] = field(metadata={"static": True})

    @classmethod
    def empty(cls, geometry: Geometry, limits: Limits) -> Self:
        sizes = limits.max_model_len, limits.max_step
        widths = tuple((g.name, geometry.pages_held(g, *sizes)) for g in geometry.groups)
        shape = limits.max_num_seqs + 1, sum(width for _, width in widths)
        return cls(jnp.full(shape, NO_PAGE, jnp.int32), widths)  # type: ignore[call-arg]

    def updated(self, new: Int[Array, "entries 3"]) -> Self:
        slots, columns, pages = new.T
        return replace(self, entries=self.entries.at[slots, columns].set(pages, mode="drop"))

    def fill(self, batch: Batch, slots: Int[Array, " seqs"]) -> Batch:
        """The batch with these slots' rows as its page tables."""
        names, widths = zip(*self.widths, strict=True)
        tables = jnp.split(self.entries[slots], list(accumulate(widths[:-1])), axis=1)
        return replace(batch, page_tables=dict(zip(names, tables, strict=True)))


def padded_entries(entries: NewPages, size: int) -> NewPages:
    """The padding is outside the tables, and so sets nothing."""
    array = np.full((size, 3), np.iinfo(np.int32).max, np.int32)
    array[: len(entries)] = entries
    return array
