"""The bookkeeping of one pool's pages. Each is free, held by sequences, or idle.

A page that was published under a key can have several holders. When the last one releases it, it
turns idle: it keeps its contents and can be found again, until it is evicted.
"""

from collections import OrderedDict
from collections.abc import Iterator

type Key = bytes


class PagePool:
    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))
        self._pages: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._holders: dict[int, int] = {}  # of published pages that are not idle
        # Oldest first. Idle pages of low priority (`_spare`) are evicted before those in `_valued`.
        self._spare: OrderedDict[int, Key] = OrderedDict()
        self._valued: OrderedDict[int, Key] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._spare) + len(self._valued)

    def find(self, key: Key) -> int | None:
        return self._pages.get(key)

    def is_held(self, key: Key) -> bool:
        return self._pages.get(key) in self._holders

    def valued_evictions(self, count: int) -> int:
        """How many high-priority idle pages `take(count)` would evict."""
        return max(count - len(self._free) - len(self._spare), 0)

    def valued(self) -> Iterator[tuple[int, Key]]:
        """The high-priority idle pages and their keys, in the order of their eviction."""
        return iter(self._valued.items())

    def take(self, count: int) -> list[int]:
        for _ in range(count - len(self._free)):
            page, key = (self._spare or self._valued).popitem(last=False)
            del self._pages[key], self._keys[page]
            self._free.append(page)
        taken = self._free[:~count:-1]
        del self._free[len(self._free) - count :]
        return taken

    def publish(self, page: int, key: Key) -> None:
        """Registers a page that has one holder under `key`, unless another page has that key."""
        if key not in self._pages:
            self._pages[key], self._keys[page], self._holders[page] = page, key, 1

    def share(self, page: int) -> None:
        """Adds a holder to a published page."""
        self._spare.pop(page, None)
        self._valued.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: list[int], valued: bool = True) -> None:
        if not self._keys:
            self._free += pages
            return
        for page in pages:
            if page not in self._keys:
                self._free.append(page)
            elif holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            else:
                (self._valued if valued else self._spare)[page] = self._keys[page]
