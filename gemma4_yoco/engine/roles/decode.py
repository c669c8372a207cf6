"""The decode worker's engine: it pulls a prompt's pages into its prefix cache, and then runs it.

    queued     until the pools have room for it
    pulling    pages are reserved, and a thread fetches them while the steps go on
    waiting    in the scheduler, where it hits the prefix cache like any other prompt

So a pull that fails needs no repair: the prompt misses the cache, and is computed.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Protocol

import jax

from gemma4_yoco.engine import memory
from gemma4_yoco.engine.async_engine import Stats
from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.inputs import InputProcessor
from gemma4_yoco.engine.roles.blocks import Block, Payload
from gemma4_yoco.engine.roles.worker import Worker
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.errors import TransferError
from gemma4_yoco.runtime import link
from kv_layout.page_pool import Key
from kv_layout.prefix import Reservation, whole_pages

logger = logging.getLogger("gemma4_yoco")

ROUND_BYTES = memory.STAGING_BYTES // 2  # each round waits for a step of the prefill worker's
ROUND_BLOCKS = 256
_MOST_PULLS = 32
_MOST_AHEAD = 8  # sequences whose pages have come, and that are waiting for a slot
_COUNTS = ("pulls", "failed_pulls", "pulled_tokens", "pulled_bytes", "pull_seconds")


class Source(Protocol):
    """A prefill worker that holds one transfer's pages. Its methods wait for the network."""

    def fetch(self, blocks: list[Block], shapes: list[Payload]) -> list[Payload]:
        """Starts to pull these blocks, as `Link.pull` does."""

    def close(self, failed: bool) -> None:
        """Says that no more will be fetched."""


@dataclass(eq=False)
class Transfer:
    """The `transfer` of one or more requests."""

    source: Source
    pending: int  # requests that have yet to get their pages
    failed: bool = False


@dataclass(eq=False)
class _Pull:
    transfer: Transfer
    reservation: Reservation
    keys: set[Key]
    rounds: list[list[Block]]
    staged: int  # the most bytes that it has outside the pools
    tokens: int
    sequences: list[Sequence]  # its own, then those that wait for it to end
    start: float = field(default_factory=time.monotonic)


class DecodeWorker(Worker):
    def __init__(self, engine: Engine, inputs: InputProcessor, name: str, timeout: float) -> None:
        super().__init__(engine, inputs, name, timeout)
        self._queue: deque[Sequence] = deque()
        self._pulls: list[_Pull] = []
        self._ahead: list[Sequence] = []
        self._outside = 0  # sequences that are queued or pulling
        self._pullers = ThreadPoolExecutor(_MOST_PULLS, "pull")
        self._closers = ThreadPoolExecutor(_MOST_PULLS, "close")

    def warm_up(self, *, common_only: bool = False) -> None:
        super().warm_up(common_only=common_only)
        self.blocks.precompile(writes=True)

    def stop(self) -> None:
        super().stop()
        for threads in (self._pullers, self._closers):
            threads.shutdown(wait=False, cancel_futures=True)

    def stats(self) -> Stats:
        stats = super().stats()
        counts = {f"kv_{name}_total": self._counts[name] for name in _COUNTS}
        return replace(stats, waiting=stats.waiting + self._outside, transfers=counts)

    def _enqueue(self, sequence: Sequence) -> None:
        if _transfer_of(sequence) is None:
            super()._enqueue(sequence)
        else:
            self._outside += 1
            self._queue.append(sequence)

    def _poll(self) -> None:
        super()._poll()
        if not self._queue:
            return
        self._ahead = [s for s in self._ahead if s.num_cached is None and not s.ended]
        for sequence in [s for s in self._queue if s.ended]:
            self._queue.remove(sequence)
            self._pass_on(sequence)
        while self._queue and self._begin(self._queue[0]):
            self._queue.popleft()

    def _begin(self, sequence: Sequence) -> bool:
        """Starts a sequence's pull, if it needs one. False if it must stay in the queue."""
        scheduler, transfer = self._scheduler, _transfer_of(sequence)
        hit = scheduler.match(sequence)
        length = whole_pages(sequence.next_row, self._engine.geometry.page_size, sequence.media)
        needed = self._prefixes.keys_of(sequence, length)
        if transfer.failed or hit >= length or not (keys := self._prefixes.missing(needed)):
            self._pass_on(sequence)
            return True
        for other in self._pulls:
            if other.transfer is transfer or not keys.isdisjoint(other.keys):
                other.sequences.append(sequence)
                return True

        is_alone = not (scheduler.running or self._pulls or self._ahead)
        is_full = len(self._pulls) == _MOST_PULLS or len(self._ahead) >= _MOST_AHEAD
        staged = sum(pull.staged for pull in self._pulls) + ROUND_BYTES
        if is_full or staged > memory.STAGING_BYTES:
            return False
        if not (is_alone or scheduler.has_room([*self._ahead, sequence])):
            return False

        reservation = self._prefixes.reserve(needed)
        rounds = list(self._rounds(self.blocks.split(reservation.empty)))
        most = max(sum(map(self.blocks.nbytes, blocks)) for blocks in rounds)
        pull = _Pull(transfer, reservation, keys, rounds, most, length - hit, [sequence])
        self._pulls.append(pull)
        scheduler.parked.add(pull)
        self._pullers.submit(self._pull, pull)
        return True

    def _rounds(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        some, nbytes = list[Block](), 0
        for block in blocks:
            size = self.blocks.nbytes(block)
            if some and (nbytes + size > ROUND_BYTES or len(some) == ROUND_BLOCKS):
                yield some
                some, nbytes = [], 0
            some.append(block)
            nbytes += size
        yield some

    def _pull(self, pull: _Pull) -> None:
        """Runs on a thread of its own."""
        failure = None
        try:
            for blocks in pull.rounds:
                self._pull_round(pull, blocks)
        except CancelledError:  # the engine has stopped
            return
        except Exception as error:
            failure = str(error) or type(error).__name__
        self._call(partial(self._end, pull, failure))

    def _pull_round(self, pull: _Pull, blocks: list[Block]) -> None:
        deadline = time.monotonic() + self.timeout
        payloads = pull.transfer.source.fetch(blocks, list(map(self.blocks.shapes, blocks)))
        writes = []
        for block, payload in zip(blocks, payloads, strict=True):
            link.wait(payload, deadline)
            writes.append(self._call(partial(self._write, pull, block, payload)))
        if not all(jax.device_get([write.result() for write in writes])):
            raise TransferError("a page was damaged on its way")

    def _write(self, pull: _Pull, block: Block, payload: Payload) -> jax.Array:
        self._make_transfers()  # the reserved pages' last contents may be bound for the host tier
        return self.blocks.write(block, pull.reservation.empty[block.group], payload)

    def _end(self, pull: _Pull, failure: str | None) -> None:
        self._pulls.remove(pull)
        self._prefixes.settle(pull.reservation, filled=failure is None)
        self._scheduler.unpark(pull)
        own, *others = pull.sequences
        self._counts["pulls"] += 1
        if failure is None:
            self._ahead.append(own)
            self._counts["pulled_tokens"] += pull.tokens
            self._counts["pulled_bytes"] += sum(map(self.blocks.nbytes, chain(*pull.rounds)))
            self._counts["pull_seconds"] += time.monotonic() - pull.start
        else:
            logger.warning(
                "a pull from %s failed, and is recomputed: %s", pull.transfer.source, failure
            )
            self._counts["failed_pulls"] += 1
            pull.transfer.failed = True
        self._pass_on(own)
        self._queue.extendleft(reversed(others))

    def _pass_on(self, sequence: Sequence) -> None:
        """Gives the scheduler a sequence that will pull no more."""
        if not sequence.ended:
            super()._enqueue(sequence)
        self._outside -= 1
        transfer = _transfer_of(sequence)
        transfer.pending -= 1
        if not transfer.pending:
            self._closers.submit(transfer.source.close, transfer.failed)


def _transfer_of(sequence: Sequence) -> Transfer:
    return sequence.owner.request.transfer
