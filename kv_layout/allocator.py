"""Page allocation: on the host with `Allocator`, or inside jit with `ring_tables`."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from kv_layout.batch import NO_PAGE
from kv_layout.geometry import Geometry, Group, LayoutError
from kv_layout.page_pool import PagePool


class OutOfPagesError(LayoutError):
    """A pool has too few free pages."""


def ring_tables(
    geometry: Geometry, seqs: int, max_len: int, max_step: int
) -> dict[str, Int[Array, "seqs _width"]]:
    """Fixed page tables for sequences that grow to `max_len`, by at most `max_step` at a time.

    A sliding group's rows are narrower than that length, so each new page lands on one that has
    left the window. A group's pool needs as many pages as its table has entries.
    """
    widths = {g.name: geometry.pages_held(g, max_len, max_step) for g in geometry.groups}
    return {name: jnp.arange(seqs * width).reshape(seqs, width) for name, width in widths.items()}


@dataclass
class Holding:
    """One sequence's pages `first:stop` in one group, as a row of its page table."""

    row: Int[np.ndarray, " width"]
    first: int = 0
    stop: int = 0
    reported: int = 0  # `new_pages` has given those before this one

    def columns(self, first: int, stop: int) -> Int[np.ndarray, " pages"]:
        return np.arange(first, stop) % len(self.row)

    def append(self, pages: list[int]) -> None:
        if len(pages) == 1:  # as in decode, where NumPy's indexing would be most of the cost
            self.row[self.stop % len(self.row)] = pages[0]
        else:
            self.row[self.columns(self.stop, self.stop + len(pages))] = pages
        self.stop += len(pages)

    def pages(self, first: int, stop: int) -> list[int]:
        start, count = first % len(self.row), max(stop - first, 0)
        pages = self.row[start : start + count].tolist()
        return pages + self.row[: count - len(pages)].tolist() if len(pages) < count else pages

    def drop(self, before: int) -> list[int]:
        if before <= self.first:
            return []
        pages, start = self.pages(self.first, before), self.first % len(self.row)
        self.row[start : start + len(pages)] = NO_PAGE
        if (wrapped := start + len(pages) - len(self.row)) > 0:
            self.row[:wrapped] = NO_PAGE
        self.first = before
        return pages


class Allocator:
    """Allocates pages for sequences that grow to `max_len`, by at most `max_step` at a time.

    For each step: `extend`, run it, then `trim`. A sequence is named by any hashable value. In a
    group of recurrent state it holds one page, its slot, at any length.
    """

    def __init__(
        self, geometry: Geometry, pages: Mapping[str, int], max_len: int, max_step: int
    ) -> None:
        self.geometry = geometry
        self._widths = {g.name: geometry.pages_held(g, max_len, max_step) for g in geometry.groups}
        self._states = [g.name for g in geometry.groups if not isinstance(g, Group)]
        self._windows = {g.name: g.window for g in geometry.groups if g.window is not None}
        self._page_pools = {name: PagePool(pages[name]) for name in self._widths}
        self._held: dict[Hashable, dict[str, Holding]] = {}

    def free_pages(self, group: str) -> int:
        """How many pages no sequence holds."""
        return self._page_pools[group].available

    def held_pages(self, sequence: Hashable, group: str) -> int:
        holding = self._held[sequence][group] if sequence in self._held else None
        return holding.stop - holding.first if holding else 0

    def pages_seen(self, group: str, length: int) -> int:
        """How many pages of `length` tokens the next token needs. They are the last ones."""
        if group in self._states:
            return 1
        return -(-length // self.geometry.page_size) - self._first_seen(group, length)

    def pages_of(self, sequence: Hashable, length: int) -> dict[str, Int[np.ndarray, " _pages"]]:
        """The pages that the next token needs, in order, of a sequence extended to `length`."""
        return {
            name: own.row[own.columns(own.stop - self.pages_seen(name, length), own.stop)]
            for name, own in self._held[sequence].items()
        }

    def extend(self, sequence: Hashable, length: int) -> None:
        """Gives a sequence pages for its first `length` tokens, in every group or in none."""
        held, needs = self._held.get(sequence) or self._nothing(), {}
        for name, holding in held.items():
            stop = 1 if name in self._states else -(-length // self.geometry.page_size)
            if stop <= holding.stop:
                continue
            if stop - holding.first > len(holding.row):
                raise LayoutError(f"{length} tokens overrun the {name} page table")
            needs[name] = stop - holding.stop
            if needs[name] > (free := self.free_pages(name)):
                raise OutOfPagesError(f"the {name} pool has {free} free pages, not {needs[name]}")
        self._held[sequence] = held
        for name, count in needs.items():
            held[name].append(self._take(name, count))

    def trim(self, sequence: Hashable, length: int) -> None:
        """Frees the sliding pages that no token after the first `length` can see.

        Call it after a whole step: until then, shared layers still read their donor's pages.
        """
        for name in self._windows:
            holding = self._held[sequence][name]
            if (first := min(self._first_seen(name, length), holding.stop)) > holding.first:
                self._leave_behind(sequence, name, first)

    def next_trim(self, length: int) -> int:
        """The least length after this one at which `trim` may free a page."""
        size = self.geometry.page_size
        ends = ((self._first_seen(n, length) + 1) * size + w - 1 for n, w in self._windows.items())
        return min(ends, default=sys.maxsize)

    def free(self, sequence: Hashable) -> None:
        for name, holding in self._held.pop(sequence, {}).items():
            # Last page first: a cached page is no use once one before it has been evicted.
            self._page_pools[name].release(holding.drop(holding.stop)[::-1])

    def tables(
        self, sequences: Sequence[Hashable], size: int
    ) -> dict[str, Int[np.ndarray, "size _width"]]:
        """These sequences' page tables, padded to `size` rows. None stands for an empty row."""
        tables = {}
        for name, width in self._widths.items():
            table = tables[name] = np.full((size, width), NO_PAGE, np.int32)
            for row, sequence in enumerate(sequences):
                if sequence is not None:
                    table[row] = self._held[sequence][name].row
        return tables

    def new_pages(self, sequences: Mapping[Hashable, int]) -> Int[np.ndarray, "entries 3"]:
        """A row, a column and a page for each that these sequences have gained since the last call.

        `sequences` gives each one's row. The groups' columns lie side by side.
        """
        entries: list[int] = []
        for sequence, row in sequences.items():
            before = 0
            for holding in self._held[sequence].values():
                width = len(holding.row)
                if holding.reported < holding.stop:
                    first, holding.reported = max(holding.first, holding.reported), holding.stop
                    for index, page in enumerate(holding.pages(first, holding.stop), first):
                        entries += row, before + index % width, page
                before += width
        return np.array(entries, np.int32).reshape(-1, 3)

    def _nothing(self) -> dict[str, Holding]:
        return {name: Holding(np.full(n, NO_PAGE, np.int32)) for name, n in self._widths.items()}

    def _first_seen(self, group: str, length: int) -> int:
        """The first page that the token after `length` others attends to."""
        window = self._windows.get(group, length + 1)
        return max(length - window + 1, 0) // self.geometry.page_size

    def _take(self, group: str, count: int) -> list[int]:
        return self._page_pools[group].take(count)

    def _leave_behind(self, sequence: Hashable, group: str, before: int) -> None:
        self._page_pools[group].release(self._held[sequence][group].drop(before))
