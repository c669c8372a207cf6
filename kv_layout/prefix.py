"""The prefix cache: an allocator whose pages outlive their sequences.

A page's key is the SHA-256 of its tokens and of the key before it, so it names a whole prefix. A
salt and an adapter go before the first. A sequence can resume after page `n` if each group has what
the next token needs:

    global      pages 0 to n
    sliding     the pages of the window that ends there
    recurrent   a snapshot of the state, under page n's key

Images and audio all have the same token ids, so the key of the page where one starts takes its
digest too. The page where it ends is shared with the text that follows, which differs from one
question to the next. So a copy of that page is kept under a key of its own, as the span's tail, and
a sequence can resume exactly at the span's end.
"""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from jaxtyping import Int

from kv_layout.allocator import Allocator
from kv_layout.batch import NO_PAGE
from kv_layout.geometry import Geometry
from kv_layout.offload import Block, HostTier, Move, Offload, Restore, Transfer, padded_ids
from kv_layout.page_pool import Key

type Tokens = Int[np.ndarray, " tokens"]

# A chat's next turn may leave out the last few tokens of a prompt, such as an empty thought.
_LAST_FEW = 8


@dataclass(frozen=True)
class Span:
    """The tokens `start:stop` stand for an image or a clip, whose content has this digest."""

    start: int
    stop: int
    digest: bytes
    two_way: bool  # its tokens attend to its later ones, so no chunk or hit may end within it


def whole_pages(length: int, page_size: int, spans: Sequence[Span]) -> int:
    """The most of `length` tokens that fill whole pages, and do not end within a two-way span."""
    length -= length % page_size
    for span in reversed(spans):
        if span.two_way and span.start < length < span.stop:
            length = span.start - span.start % page_size
    return length


@dataclass
class _Trail:
    """A sequence's prefixes, counted in pages."""

    root: Key  # stands before the first page's key
    spans: Sequence[Span] = ()
    keys: list[Key] = field(default_factory=list)
    hit: int = 0
    hit_tokens: int = 0
    tail: Key | None = None  # of those beyond `hit` pages, if the hit ends with a span
    ends: list[int] = field(default_factory=list)  # of the spans whose tails are yet to be kept
    published: int = 0
    # Where others are likely to resume: at the hit, where it parts from all known prompts, and at
    # the end of its own, with and without its tail. State is snapshotted there, and those windows
    # are evicted last.
    marks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Reservation:
    """The pages of a prefix that is on its way from elsewhere, by group."""

    pages: dict[str, list[int]]  # all of them, in order
    empty: dict[str, dict[Key, int]]  # those that are yet to be filled


def _root(salt: str | None, lora: str | None) -> Key:
    return hashlib.sha256(ascii((salt, lora)).encode()).digest()


def _key(before: Key, data: bytes, start: int, spans: Sequence[Span]) -> Key:
    """For a page or a tail, whose tokens begin at `start` and are `data`."""
    for span in spans:
        if start <= span.start < start + len(data) // 4:
            before = hashlib.sha256(before + span.digest + b"%d" % span.start).digest()
    return hashlib.sha256(before + data).digest()


class PrefixAllocator(Allocator):
    """For a new sequence: `match`, then `resume`. After each step: `publish`, then `trim`.

    Before each step, make the transfers that `drain` gives, in order.
    """

    def __init__(
        self,
        geometry: Geometry,
        pages: Mapping[str, int],
        max_len: int,
        max_step: int,
        host_bytes: int = 0,
    ) -> None:
        super().__init__(geometry, pages, max_len, max_step)
        self.host = HostTier(geometry, pages, host_bytes) if host_bytes else None
        self._transfers: list[Transfer] = []
        self._globals = [name for name in pages if name not in (*self._windows, *self._states)]
        self._trails: dict[Hashable, _Trail] = {}

    def match(
        self,
        sequence: Hashable,
        tokens: Tokens,
        salt: str | None = None,
        lora: str | None = None,
        spans: Sequence[Span] = (),
    ) -> int:
        """How many of these tokens need not be computed. It takes no page.

        Only sequences with the same `salt` and the same adapter, `lora`, share pages. `spans`
        are in order.
        """
        trail = self._trails.setdefault(sequence, _Trail(_root(salt, lora), spans))
        keys, size = self._keys(trail, tokens), self.geometry.page_size
        whole = len(tokens) // size
        unknown = (n for n in range(whole) if not all(self._has(g, keys[n]) for g in self._globals))
        known, ends = next(unknown, whole), self._tail_ends(spans)
        count = self._longest_hit(trail, tokens, known, ends)
        hit, body = count // size, max(len(tokens) - _LAST_FEW, count) // size
        last_span = [end // size for end in ends[-1:] if end <= len(tokens)]
        trail.hit, trail.marks = hit, tuple(sorted({hit, known, body, whole, *last_span}))
        trail.hit_tokens = count
        trail.tail = self._tail_key(trail, tokens, count) if count % size else None
        trail.ends = [end for end in ends if end > count]
        return count

    def is_being_computed(self, sequence: Hashable, tokens: int, by: Iterable[Hashable]) -> bool:
        """Whether a sequence in `by` is still computing the `tokens` that follow this one's hit.

        If this prompt has fewer tokens left in whole pages, only those count.
        """
        trail = self._trails[sequence]
        end = min(trail.hit + -(-tokens // self.geometry.page_size), trail.marks[-1])
        others = (self._trails[other] for other in by)
        return end > trail.hit and any(
            other.published < end <= len(other.keys) and other.keys[end - 1] == trail.keys[end - 1]
            for other in others
        )

    def shared_pages(self, sequence: Hashable, group: str) -> int:
        """How many pages of a sequence's hit other sequences hold, so that they take no room."""
        trail = self._trails[sequence]
        keys = trail.keys[: trail.hit] if group in self._globals else []
        return sum(map(self._page_pools[group].is_held, keys))

    def resume(self, sequence: Hashable) -> None:
        """Gives a sequence the pages of its prefix hit. The pools must have room for them."""
        trail = self._trails[sequence]
        trail.published, held = trail.hit, self._held.setdefault(sequence, self._nothing())
        if not (trail.hit or trail.tail):
            return
        # Taking pages may push blocks out of the host tier, so everything is secured first.
        found = {name: self._secure(name, self._needed_keys(name, trail)) for name in held}
        for name, places in found.items():
            page_pool, holding = self._page_pools[name], held[name]
            absent = {key: place for key, place in places.items() if isinstance(place, tuple)}
            fresh = self._take(name, len(absent))
            if self.host:
                self._transfers += self.host.restores(absent.values(), fresh)
            for key, page in zip(absent, fresh, strict=True):
                page_pool.publish(page, key)
            pages = [page_pool.find(key) or 0 for key in places]
            if name not in self._states:
                holding.first = holding.stop = self._needed(name, trail.hit).start
            if name in self._states or trail.tail:  # the last one will change, so it takes a copy
                page_pool.release([source := pages.pop()])
                pages += self._take(name, 1)
                self._transfers.append(Move(name, source, pages[-1]))
            holding.append(pages)
        self.trim(sequence, trail.hit_tokens)

    def chunk_end(self, sequence: Hashable, start: int, stop: int) -> int:
        """Where a chunk of tokens `start:stop` should end, so that the state there is kept."""
        size, marks = self.geometry.page_size, self._trails[sequence].marks
        if not self._states:
            return stop
        ends = (page * size for page in (*marks, min(stop // size, marks[-1])))
        return min((end for end in ends if start < end <= stop), default=stop)

    def publish(self, sequence: Hashable, tokens: Tokens, fed: int) -> None:
        """Puts the whole pages of a sequence's first `fed` tokens in the cache."""
        trail, size = self._trails[sequence], self.geometry.page_size
        while trail.ends and trail.ends[0] <= fed:
            key = self._tail_key(trail, tokens, end := trail.ends.pop(0))
            for name, holding in self._held[sequence].items():
                self._snapshot(name, int(holding.row[end // size % len(holding.row)]), key, True)
        if (whole := min(len(tokens), fed) // size) <= trail.published:
            return
        keys = self._keys(trail, tokens)
        for name, holding in self._held[sequence].items():
            if name not in self._states:
                first = max(trail.published, holding.first)
                pages = holding.pages(first, whole)
                for page, key in zip(pages, keys[first:whole], strict=True):
                    self._page_pools[name].publish(page, key)
            elif fed == whole * size and whole <= trail.marks[-1]:
                self._snapshot(name, int(holding.row[0]), keys[whole - 1], whole in trail.marks)
        trail.published = whole

    def adopt(
        self,
        sequence: Hashable,
        tokens: Tokens,
        lora: str | None = None,
        spans: Sequence[Span] = (),
    ) -> None:
        """Allocates and publishes pages for a loaded prefix. The caller must fill them at once."""
        trail = self._trails[sequence] = _Trail(_root(None, lora), spans)
        trail.published = trail.hit = len(self._keys(trail, tokens))
        held = self._held[sequence] = self._nothing()
        for name, holding in held.items():
            keys = self._needed_keys(name, trail)
            pages = self._take(name, len(keys))
            holding.first = holding.stop = 0 if name in self._states else trail.hit - len(keys)
            holding.append(pages)
            for page, key in zip(pages, keys, strict=True):
                self._page_pools[name].publish(page, key)

    def keys_of(self, sequence: Hashable, length: int) -> dict[str, list[Key]]:
        """The keys of what a matched sequence needs to resume after `length`, in whole pages."""
        keys, pages = self._trails[sequence].keys, length // self.geometry.page_size
        return {
            name: [keys[page] for page in self._needed(name, pages)] if pages else []
            for name in self._page_pools
        }

    def missing(self, keys: Mapping[str, list[Key]]) -> set[Key]:
        """Those of each group's keys that it has no page for."""
        return {key for name, own in keys.items() for key in own if not self._has(name, key)}

    def reserve(self, keys: Mapping[str, list[Key]]) -> Reservation:
        """Holds a page for each key, until `settle`. The pools must have room for them."""
        reservation = Reservation({}, {})
        for name, own in keys.items():
            places = self._secure(name, [key for key in own if self._has(name, key)])
            absent = [key for key in own if key not in places]
            empty = dict(zip(absent, self._take(name, len(absent)), strict=True))
            in_order = (empty.get(key, places.get(key)) for key in own)
            reservation.pages[name] = [page for page in in_order if isinstance(page, int)]
            reservation.empty[name] = empty
        return reservation

    def settle(self, reservation: Reservation, filled: bool) -> None:
        """Lets go of the pages. If the empty ones have been filled, they join the cache."""
        for name, page_pool in self._page_pools.items():
            for key, page in reservation.empty[name].items() if filled else ():
                page_pool.publish(page, key)
            page_pool.release(reservation.pages[name][::-1])

    def drain(self) -> list[Transfer]:
        """Returns the pending transfers, and forgets them."""
        transfers, self._transfers = self._transfers, []
        return transfers

    def idle_transfers(self, tails: bool = False) -> list[Transfer]:
        """An empty transfer of each kind, with which to precompile their programs."""
        moved = self._page_pools if tails else self._states
        transfers: list[Transfer] = [Move(name, NO_PAGE, NO_PAGE) for name in moved]
        for name, size in self.host.block_pages.items() if self.host else ():
            block, nowhere = Block(name, ()), padded_ids((), size)
            transfers += [Offload(block, nowhere), Restore(block, nowhere)]
        return transfers * 2  # a restore commits a pool to its device, and jit tells those apart

    def free(self, sequence: Hashable) -> None:
        super().free(sequence)
        self._trails.pop(sequence, None)

    def _keys(self, trail: _Trail, tokens: Tokens) -> list[Key]:
        keys, size = trail.keys, self.geometry.page_size
        new = tokens[len(keys) * size : len(tokens) // size * size].astype("<i4").tobytes()
        for start in range(0, len(new), 4 * size):
            before = keys[-1] if keys else trail.root
            keys.append(_key(before, new[start : start + 4 * size], len(keys) * size, trail.spans))
        return keys

    def _tail_ends(self, spans: Sequence[Span]) -> list[int]:
        """The ends of the spans that have tails: those in a page where no later span starts."""
        size = self.geometry.page_size
        ends = [a.stop for a, b in pairwise(spans) if a.stop // size < b.start // size]
        return [end for end in (*ends, *(span.stop for span in spans[-1:])) if end % size]

    def _tail_key(self, trail: _Trail, tokens: Tokens, end: int) -> Key:
        page, size = end // self.geometry.page_size, self.geometry.page_size
        before = self._keys(trail, tokens)[page - 1] if page else trail.root
        data = tokens[page * size : end].astype("<i4").tobytes()
        return _key(before, data, page * size, trail.spans)

    def _longest_hit(self, trail: _Trail, tokens: Tokens, pages: int, ends: list[int]) -> int:
        """The most tokens to resume after: at most so many pages, and perhaps a tail."""
        size = self.geometry.page_size
        while True:
            while pages and (gap := self._last_gap(trail.keys, pages)) is not None:
                pages = gap
            for end in (end for end in ends if end // size == pages and end <= len(tokens)):
                key = self._tail_key(trail, tokens, end)
                if all(self._has(name, key) for name in self._page_pools):
                    return end
            cut = (s for s in trail.spans if s.two_way and s.start < pages * size < s.stop)
            if (span := next(cut, None)) is None:
                return pages * size
            pages = span.start // size

    def _needed(self, group: str, hit: int) -> range:
        return range(hit - self.pages_seen(group, hit * self.geometry.page_size), hit)

    def _needed_keys(self, group: str, trail: _Trail) -> list[Key]:
        keys = [trail.keys[page] for page in self._needed(group, trail.hit)]
        return [*keys, trail.tail] if trail.tail else keys

    def _has(self, group: str, key: Key) -> bool:
        on_host = self.host is not None and self.host.has(group, key)
        return on_host or self._page_pools[group].find(key) is not None

    def _last_gap(self, keys: list[Key], hit: int) -> int | None:
        """A missing window page or state snapshot that rules out a hit of `hit` pages."""
        for name in (*self._states, *self._windows):
            for page in reversed(self._needed(name, hit)):
                if not self._has(name, keys[page]):
                    return page
        return None

    def _secure(self, group: str, keys: list[Key]) -> dict[Key, int | tuple]:
        """Pins each key's page against eviction, or else finds its place in the host tier."""
        page_pool, places = self._page_pools[group], dict[Key, int | tuple]()
        for key in keys:
            if (page := page_pool.find(key)) is not None:
                page_pool.share(page)
                places[key] = page
            elif self.host:
                places[key] = self.host.use(group, key)
        return places

    def _snapshot(self, group: str, slot: int, key: Key, valued: bool) -> None:
        page_pool = self._page_pools[group]
        if page_pool.available and page_pool.find(key) is None:
            [copy] = self._take(group, 1)
            self._transfers.append(Move(group, slot, copy))
            page_pool.publish(copy, key)
            page_pool.release([copy], valued)

    def _take(self, group: str, count: int) -> list[int]:
        page_pool = self._page_pools[group]
        # Decoding sheds sliding pages all the time. Those would soon push all else off the host.
        if self.host and (evictions := page_pool.valued_evictions(count)):
            self._transfers += self.host.save(group, page_pool.valued(), evictions)
        return page_pool.take(count)

    def _leave_behind(self, sequence: Hashable, group: str, before: int) -> None:
        holding, page_pool = self._held[sequence][group], self._page_pools[group]
        for mark in (mark for mark in self._trails[sequence].marks if mark > holding.first):
            window = self._needed(group, mark)
            page_pool.release(holding.drop(min(window.start, before)), valued=False)
            page_pool.release(holding.drop(min(window.stop, before)))
        page_pool.release(holding.drop(before), valued=False)
