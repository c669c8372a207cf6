"""Which tokens of which sequences run in each step. NumPy only.

Each step takes a token of every decoding sequence, and fills what is left of its budget with
prompts, in chunks. A sequence is admitted once the pools can hold its prompt. If pages run out
later, the youngest sequence gives up its own and starts again from the head of the queue. With no
prompt to compute, one launch may run several decode steps. Steps with drafts take turns with steps
of prompts.
"""

import sys
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from gemma4_yoco.engine.batching import PREFILL_SEQS, Chunks, Kind, Packer, Step, StepShape
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.runtime.buckets import bucket
from kv_layout import Allocator, Geometry, OutOfPagesError
from kv_layout.prefix import PrefixAllocator

_MOST_PADDING = 512  # or an eighth of the step. Beyond that, more steps cost less than the padding
_LOOKAHEAD = 1024  # waiting sequences that are considered for admission
# A sequence with a grammar gains one token a launch, and repeats that token in any further step.
# Beside many others, a second step gives the host the time that its mask takes.
_STEPS_BESIDE_GRAMMARS = 2
_WORTH_SHARING = 64  # tokens of a common prefix for which a prompt waits a step


@dataclass
class Counters:
    launches: int = 0  # that have finished, each of one step or of several decode steps
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    skipped_rows: int = 0  # tokens that were computed, and whose output nobody wanted
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0


class Scheduler:
    def __init__(self, geometry: Geometry, limits: Limits) -> None:
        self._geometry, self._limits, self.counters = geometry, limits, Counters()
        self.always_mixed = False  # spares the programs of the kind PREFILL
        self.ready: list[StepShape] = []  # steps are padded to these. Other threads add to them
        self.max_rows = sys.maxsize  # of prompts, in a step
        self.max_steps = limits.decode_steps  # in a launch
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and every page."""
        limits = self._limits
        sizes = self._geometry, limits.pages, limits.max_model_len, limits.max_step
        self.prefixes = (
            PrefixAllocator(*sizes, limits.host_cache_bytes) if limits.prefix_cache else None
        )
        self.allocator = self.prefixes or Allocator(*sizes)
        self.packer = Packer(limits, self.allocator)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        # Owners of pages that are on their way to or from another worker. Each lets go in time.
        self.parked: set[Hashable] = set()
        self._had_prompts = False  # the last step
        self._slots = list(range(limits.max_num_seqs))
        self.refused: Sequence | None = None  # no use trying it again until another finishes

    def next_step(self) -> Step | None:
        """Plans a step and counts it as run: the device takes steps in order.

        The outputs of all steps but the last must have been received.
        """
        for sequence in [s for s in self.running if s.num_computed >= s.next_upkeep]:
            self._after_launch(sequence)
        admitted = self._admit()
        while True:
            kind, decodes, prefills, num_steps = self._plan()
            try:
                for sequence, count in (decodes | prefills).items():
                    if (length := sequence.length_after(count)) > sequence.room:
                        self.allocator.extend(sequence, length)
                        sequence.room = length + -length % self._geometry.page_size
                break
            except OutOfPagesError:
                self._preempt(self.running[-1])
        if not (decodes or prefills):
            return None

        step = self.packer.pack(kind, decodes, prefills, self.ready)
        step.num_steps, self._had_prompts = num_steps, bool(prefills)
        step.admitted = [sequence for sequence in admitted if sequence.slot >= 0]
        if self.prefixes:
            step.transfers = self.prefixes.drain()
        for sequence, count in decodes.items():
            own_steps = 1 if sequence.has_grammar else num_steps
            sequence.num_computed += own_steps
            sequence.drafts += count - own_steps
        for sequence, count in prefills.items():
            sequence.num_computed += count
            self.counters.skipped_rows += count
        for sequence, _, _, start, stop, _ in step.outputs:
            sequence.in_flight += 1
            if sequence in prefills:
                sequence.next_row = stop
                self.counters.skipped_rows -= stop - start
        return step

    def confirm(self, sequence: Sequence, accepted: int) -> None:
        """Advances a sequence by the number of a step's drafts that were accepted."""
        sequence.num_computed += accepted
        sequence.drafts -= self._limits.draft_tokens
        sequence.draft_steps += 1
        sequence.accepted += accepted
        self.counters.drafted += self._limits.draft_tokens
        self.counters.accepted += accepted

    def finish(self, sequence: Sequence) -> None:
        """Takes a sequence out, wherever it is. Its steps in flight still run."""
        if sequence.slot >= 0:
            self._leave_slot(sequence)
        elif not sequence.retired and sequence in self.waiting:
            self.waiting.remove(sequence)
        self.unpark(sequence)
        self.allocator.free(sequence)

    def unpark(self, owner: Hashable) -> None:
        """Notes that an owner has let go of its pages."""
        self.parked.discard(owner)
        self.refused = None

    def match(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens the prefix cache has."""
        if not self.prefixes:
            return 0
        needed, salt = sequence.tokens[: sequence.next_row], sequence.cache_salt
        return self.prefixes.match(sequence, needed, salt, sequence.lora, sequence.media)

    def has_room(self, sequences: Iterable[Sequence]) -> bool:
        """Whether the pools can hold these matched sequences too, if all hit the prefix cache."""
        spare = self._spare_pages()
        for sequence in sequences:
            self._deduct(spare, sequence, self._geometry.page_size)
        return min(spare.values()) >= 0

    def preview(self) -> Iterator[StepShape]:
        """The coming steps' shapes, assuming no early stop and no prefix hit, to precompile."""
        twin = Scheduler(self._geometry, replace(self._limits, prefix_cache=False))
        twin.always_mixed, twin.max_rows = self.always_mixed, self.max_rows
        twin.ready, twin._had_prompts = self.ready, self._had_prompts
        for sequence in self.running:
            if sequence.num_computed < sequence.length:
                twin._start(copy := sequence.remainder(), 0)
                copy.prefill_to = sequence.num_uncomputed
        twin.waiting.extend(sequence.remainder() for sequence in self.waiting)
        for step in iter(twin.next_step, None):
            yield step.shape
            for output in step.outputs * step.num_steps if step.shape.kind is Kind.DRAFT else ():
                twin.confirm(output.sequence, 0)

    def _after_launch(self, sequence: Sequence) -> None:
        """Publishes and frees the pages that the last step has finished with."""
        sequence.retired = sequence.num_computed >= sequence.length
        if sequence.retired and not sequence.on_parked:
            self.finish(sequence)
        elif sequence.num_computed:
            self._publish(sequence)
            self.allocator.trim(sequence, sequence.num_computed)
            known, size = min(sequence.num_tokens, sequence.num_computed), self._geometry.page_size
            trim = self.allocator.next_trim(sequence.num_computed)
            sequence.next_upkeep = min(known - known % size + size, trim, sequence.length)
        if sequence.retired and sequence.on_parked:
            self._leave_slot(sequence)
            self.parked.add(sequence)
            sequence.on_parked()

    def _leave_slot(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        sequence.slot = -1

    def _publish(self, sequence: Sequence) -> None:
        if self.prefixes:
            # Drafts can end it a step sooner than planned.
            num_computed = min(sequence.num_computed, sequence.length)
            self.prefixes.publish(sequence, sequence.tokens, num_computed)

    def _admit(self) -> list[Sequence]:
        admitted: list[Sequence] = []
        if not (self.waiting and self._slots):
            return admitted
        prefilling, spare = [s for s in self.running if s.num_uncomputed], None
        for sequence in self._next_in_line(prefilling):
            hit, prefixes = self.match(sequence), self.prefixes
            if prefixes and prefixes.is_being_computed(sequence, _WORTH_SHARING, by=prefilling):
                continue
            spare = spare or self._spare_pages()
            self._deduct(spare, sequence, sequence.num_tokens - hit)
            if min(spare.values()) < 0 and (self.running or self.parked):
                # Prompts in prefill will free their chunks, and publish their pages.
                self.refused = None if prefilling else sequence
                break
            self.waiting.remove(sequence)
            self._start(sequence, hit)
            if sequence.num_uncomputed:
                admitted.append(sequence)
                prefilling.append(sequence)
            else:  # only its pages were wanted, and the prefix cache had them all
                self._after_launch(sequence)
        return admitted

    def _next_in_line(self, prefilling: list[Sequence]) -> Iterator[Sequence]:
        """Waiting sequences whose turn it is, while the caller adds to `prefilling`.

        They go in order, but for two cases. When long prompts fill the step, short ones may take
        half of it. And a client that holds a sixteenth of the slots goes last, and takes more only
        while all clients together leave an eighth to sequences without a client.
        """
        budget = self._limits.max_batch_tokens - (len(self.running) - len(prefilling))
        held = Counter(s.client for s in self.running if s.client is not None)
        slots = self._limits.max_num_seqs
        most, share = slots - max(slots // 8, 1), max(slots // 16, 1)
        longest = _longest_admissible(prefilling, budget)
        for sequence in _within_share_first(list(islice(self.waiting, _LOOKAHEAD)), held, share):
            if sequence.in_flight or sequence is self.refused:
                return
            has_turn = held[sequence.client] < share or held.total() < most
            if has_turn and sequence.num_tokens <= longest:
                yield sequence
                if not self._slots or len(prefilling) == PREFILL_SEQS:
                    return
                if sequence.client is not None and sequence.slot >= 0:
                    held[sequence.client] += 1
                longest = _longest_admissible(prefilling, budget)

    def _spare_pages(self) -> dict[str, int]:
        """The free pages that running sequences have no claim on."""
        claims = [self._claim(sequence, sequence.num_uncomputed) for sequence in self.running]
        return {
            name: self.allocator.free_pages(name) - sum(claim[name] for claim in claims)
            for name in self._limits.pages
        }

    def _deduct(self, spare: dict[str, int], sequence: Sequence, num_uncomputed: int) -> None:
        for name, pages in self._claim(sequence, num_uncomputed).items():
            shared = self.prefixes.shared_pages(sequence, name) if self.prefixes else 0
            spare[name] -= pages - shared

    def _claim(self, sequence: Sequence, num_uncomputed: int) -> dict[str, int]:
        """The pages that a sequence has yet to take for its prompt, and for a page of its own."""
        length = min(sequence.num_tokens + self._geometry.page_size, sequence.length)
        step = min(num_uncomputed, self._limits.max_batch_tokens) or 1
        held = self.allocator.held_pages
        return {
            g.name: max(self._geometry.pages_held(g, length, step) - held(sequence, g.name), 0)
            for g in self._geometry.groups
        }

    def _start(self, sequence: Sequence, hit: int) -> None:
        if self.prefixes:
            self.prefixes.resume(sequence)
        sequence.slot = self._slots.pop()
        sequence.num_computed, sequence.prefill_to = hit, sequence.num_tokens
        sequence.stalled, sequence.room, sequence.next_upkeep = False, 0, 0
        self.running.append(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = hit
            self.counters.prompt_tokens += sequence.num_tokens
            self.counters.cached_tokens += hit

    def _preempt(self, sequence: Sequence) -> None:
        assert len(self.running) > 1 or self.parked, "the pools hold any one sequence"
        self.finish(sequence)
        self.waiting.appendleft(sequence)
        self.counters.preemptions += 1

    def _plan(self) -> tuple[Kind, Chunks, Chunks, int]:
        """The kind of step, its decodes and prefills, and how many times the device repeats it."""
        decoding = [sequence for sequence in self.running if not sequence.num_uncomputed]
        waited = (_next_media(s) for s in self.running if s.stalled)
        if len(decoding) + next(waited, 0) > self._limits.max_batch_tokens:
            decoding = []  # they wait for one step
        drafts = decoding and self._limits.drafts_for(len(decoding))
        kind, size = (Kind.DRAFT, 1 + self._limits.draft_tokens) if drafts else (Kind.DECODE, 1)
        if drafts and self._had_prompts and len(decoding) < len(self.running):
            return kind, dict.fromkeys(decoding, size), {}, 1  # between two steps of prompts
        if prefills := self._chunks(len(decoding)):
            kind = Kind.MIXED if decoding or self.always_mixed else Kind.PREFILL
            return kind, dict.fromkeys(decoding, 1), prefills, 1
        free, most = [s for s in decoding if not s.has_grammar], self.max_steps
        if len(free) < len(decoding):
            # Drafts would hide where it has got to, and a recurrent state would take a token twice.
            geometry = self._geometry
            repeats = not self._limits.draft_tokens and geometry.groups == geometry.kv_groups
            are_few = 4 * len(free) >= 3 * len(decoding)
            most = min(most, _STEPS_BESIDE_GRAMMARS if repeats and are_few else 1)
        # No more steps than every sequence is sure to last.
        left = ((s.length - s.num_computed - s.drafts) // size for s in free)
        num_steps = max(min([most, *left]), 1)
        counts = dict.fromkeys(decoding, size) | dict.fromkeys(free, num_steps * size)
        return kind, counts, {}, num_steps

    def _chunks(self, decodes: int) -> Chunks:
        """Deals out what so many decodes leave of a step: to short prompts first, then in order.

        Before them all comes one whose image or clip found no room in the last step.
        """
        prefilling = [sequence for sequence in self.running if sequence.num_uncomputed]
        total = min(
            decodes + sum(s.num_uncomputed for s in prefilling), self._limits.max_batch_tokens
        )
        if (size := self.packer.padded_size(total)) - total > max(_MOST_PADDING, size // 8):
            spans = (span for s in prefilling for span in s.media_in(s.num_computed, s.length))
            longest = max((span.stop - span.start for span in spans), default=0)
            if not longest or decodes + longest <= bucket(total) // 2:
                total = max(bucket(total) // 2, decodes + 1)
        budget, rows, chunks = total - decodes, self.max_rows, {}
        half = budget // 2
        prefilling.sort(key=lambda s: 0 if s.stalled else 1 if s.num_uncomputed <= half else 2)
        for sequence in prefilling:
            start = sequence.num_computed
            unwanted = max(sequence.next_row - start, 0)
            count = min(sequence.num_uncomputed, budget, unwanted + max(rows, 0))
            if sequence.media:
                count = self._uncut(sequence, count, budget)
            if count > 0:
                if self.prefixes:
                    count = self.prefixes.chunk_end(sequence, start, start + count) - start
                chunks[sequence], budget = count, budget - count
                rows -= max(count - unwanted, 0)
        return chunks

    def _uncut(self, sequence: Sequence, count: int, budget: int) -> int:
        """Moves a chunk's end out of an image or a clip, unless that is longer than any step.

        Each step that has a part of one runs its tower, and a two-way image has no parts.
        """
        start, most = sequence.num_computed, self._limits.max_batch_tokens
        for span in sequence.media_in(start + count, start + count) if count else ():
            stop = min(span.stop, sequence.prefill_to)
            if start + count < stop <= max(span.start, start) + most:
                fits = span.start <= start and stop - start <= budget
                count = stop - start if fits else max(span.start - start, 0)
        sequence.stalled = not count and 0 < _next_media(sequence) <= most
        return count


def _next_media(sequence: Sequence) -> int:
    """How many tokens are left of the image or clip that its next token is in, if any."""
    start = sequence.num_computed
    spans = sequence.media_in(start, start + 1)
    return min(spans[0].stop, sequence.prefill_to) - start if spans else 0


def _within_share_first(
    waiting: list[Sequence], held: Counter[Hashable], share: int
) -> Iterator[Sequence]:
    """Puts last those whose client holds `share` slots, while the caller adds to `held`."""
    later = []
    for sequence in waiting:
        if held[sequence.client] < share:
            yield sequence
        else:
            later.append(sequence)
    yield from later


def _longest_admissible(prefilling: list[Sequence], budget: int) -> int:
    """The most tokens that one more prompt may have, beside these in a step of `budget` tokens."""
    if len(prefilling) == PREFILL_SEQS:
        return 0
    backlog = [sequence.num_uncomputed for sequence in prefilling]
    if sum(backlog) < budget:
        return sys.maxsize
    return budget // 2 - sum(tokens for tokens in backlog if tokens <= budget // 2)
