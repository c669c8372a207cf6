"""A step's bitmasks, from its requests' constraints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, UInt32

from gemma4_yoco.engine.requests import Constraint

type Bitmasks = UInt32[np.ndarray, "masks words"]


class Wanted(NamedTuple):
    """A mask for `row`, and one for the row after each of the drafts."""

    constraint: Constraint
    row: int
    drafts: Sequence[int] = ()


class Masks:
    """Room for `size` bitmasks, and each row's place among them or -1, as parts of one array."""

    def __init__(self, size: int, words: int, rows: int) -> None:
        self.full_length = rows + rows * words  # of `packed`, were there room for every row's mask
        self.packed: Int32[np.ndarray, " length"] = np.empty(rows + size * words, np.int32)
        self.index: Int32[np.ndarray, " rows"] = self.packed[:rows]
        self.index[:] = -1
        self.allowed: Bitmasks = self.packed[rows:].view(np.uint32).reshape(size, words)

    def fill(self, wanted: Sequence[Wanted]) -> dict[int, Exception]:
        """Returns the failures, by row.

        Rows get no mask from the first draft that the constraint forbids. Copies follow the drafts,
        so only a token that was really chosen can move a constraint, or make it fail.
        """
        failures, first, ahead = dict[int, Exception](), 0, False
        while wanted:
            errors = dict(_compute([own.constraint for own in wanted], self.allowed, first))
            following = []
            for place, (constraint, row, drafts) in enumerate(wanted, first):
                if place in errors:
                    failures |= {} if ahead else {row: errors[place]}
                elif not (ahead and constraint.failed):
                    self.index[row] = place
                    if drafts and self.allowed[place, drafts[0] // 32] >> drafts[0] % 32 & 1:
                        copy = constraint if ahead else constraint.copy()
                        copy.accept(drafts[0])
                        following.append(Wanted(copy, row + 1, drafts[1:]))
            wanted, first, ahead = following, first + len(wanted), True
        return failures


def _compute(
    constraints: list[Constraint], allowed: Bitmasks, first: int
) -> Iterator[tuple[int, Exception]]:
    """Fills the places from `first` on, and gives those that failed."""
    batches = defaultdict(list)
    for place, constraint in enumerate(constraints, first):
        if fill := getattr(type(constraint), "fill_masks", None):
            batches[fill].append((constraint, place))
            continue
        try:
            allowed[place] = constraint.mask().view(np.uint32)
        except Exception as error:
            yield place, error
    for fill, batch in batches.items():
        try:
            fill(batch, allowed)
        except Exception as error:
            yield from ((place, error) for _, place in batch)
