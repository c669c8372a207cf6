"""A step as the device takes it: host arrays, padded to one of a few shapes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.page_tables import BULK, NewPages, padded_entries
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.media.item import Item
from gemma4_yoco.models.forward import SOFT
from gemma4_yoco.models.layers.lora import NO_LORA
from gemma4_yoco.runtime.buckets import MIN_TOKENS, bucket
from kv_layout import Allocator, Batch, Rows
from kv_layout.offload import Transfer

PREFILL_SEQS = 32  # in one step; fixed, so that prefill programs differ by token count alone
_MIN_MEDIA_TOKENS = 256  # in a step with soft tokens. Its programs are its own, and so are few
_SHORT_PROMPT = 256  # tokens, which take hardly longer than fewer would

type Chunks = dict[Sequence, int]  # how many tokens of each a step computes


class Kind(Enum):
    PREFILL = auto()
    MIXED = auto()  # prefill, after a token of each decoding sequence
    DECODE = auto()
    DRAFT = auto()  # decode, with drafts to verify


class Need(Enum):
    """The groups of shapes, in the order in which a server compiles them."""

    LARGEST = auto()  # which hold any step but a scored prompt's
    LONE_REQUEST = auto()
    OTHER_DECODES = auto()
    OTHER_PROMPTS = auto()
    SCORED_PROMPTS = auto()


class StepShape(NamedTuple):
    """All that decides which programs a step runs."""

    kind: Kind
    tokens: int  # in a DRAFT step, before the drafts
    rows: int
    single: bool  # no sequence has more than one row, and no row is a soft token's
    media: bool = False  # some of its tokens are soft

    @property
    def has_prompts(self) -> bool:
        return self.kind in (Kind.PREFILL, Kind.MIXED)

    def holds(self, other: "StepShape") -> bool:
        """Whether a step of the other shape can be padded to this one."""
        alike = (self.kind, self.single, self.media) == (other.kind, other.single, other.media)
        rows = self.rows >= other.rows if other.rows else not self.rows
        return alike and rows and self.tokens >= other.tokens


class Output(NamedTuple):
    """A sequence's rows in one step: its positions `start:stop`, at `place` among all rows."""

    sequence: Sequence
    slot: int  # the sequence may have lost it by the time that the step ends
    number: int  # among the step's outputs
    start: int  # a lower bound while drafts are in flight
    stop: int
    place: slice

    @property
    def chooses(self) -> bool:
        """Whether the token after its last row is the model's to choose."""
        return self.stop >= self.sequence.prompt_len


class Placement(NamedTuple):
    """These of an item's soft tokens are a step's tokens from `start` on."""

    item: Item
    tokens: range
    start: int


class TableInputs(NamedTuple):
    slots: Int[np.ndarray, " seqs"]  # whose rows of the page tables are the batch's
    new_pages: NewPages


@dataclass
class Step:
    """The device fills in the page tables, and the decoding sequences' tokens and exact lengths."""

    shape: StepShape
    batch: Batch
    slots: Int[np.ndarray, " decoding"]
    rows: Rows | None  # None if no output is wanted
    outputs: list[Output]
    tables: TableInputs
    bulk_pages: list[NewPages]  # to be set before it, since `tables` has no room for them
    num_steps: int = 1  # how many times the device repeats it, if it has no prompts
    admitted: list[Sequence] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)  # to be made before it
    placements: list[Placement] = field(default_factory=list)


class Packer:
    def __init__(self, limits: Limits, allocator: Allocator) -> None:
        self._limits, self._allocator = limits, allocator
        self._lora_ids = {None: NO_LORA} | {name: i for i, name in enumerate(limits.loras)}

    def padded_size(self, tokens: int, media: bool = False) -> int:
        least = _MIN_MEDIA_TOKENS if media else MIN_TOKENS
        return min(bucket(tokens, least), self._limits.max_batch_tokens)

    def pack(
        self, kind: Kind, decodes: Chunks, prefills: Chunks, ready: Collection[StepShape] = ()
    ) -> Step:
        """It takes the smallest of the `ready` shapes that holds the step, if any does."""
        outputs: list[Output] = []
        total = 0
        for sequence, count in (dict.fromkeys(decodes, 1) | prefills).items():
            start = (
                sequence.num_computed
                if sequence in decodes
                else max(sequence.num_computed, sequence.next_row)
            )
            if start < (stop := sequence.num_computed + count):
                place = slice(total, total + stop - start)
                outputs.append(Output(sequence, sequence.slot, len(outputs), start, stop, place))
                total += stop - start
        # With a row each, the cross-decoder takes the decode kernels.
        media = any(s.media_in(s.num_computed, s.num_computed + n) for s, n in prefills.items())
        single = total == len(outputs)
        single &= not (media and any(o.sequence.media_in(o.start, o.stop) for o in outputs))
        rows = total and (bucket(total) if single else self.padded_size(total))
        tokens = self.padded_size(len(decodes) + sum(prefills.values()), media)
        shape = StepShape(kind, tokens if prefills else rows, rows, single, media)
        if shape not in ready:
            shape = min((larger for larger in ready if larger.holds(shape)), default=shape)
        return self._step(shape, decodes, prefills, outputs)

    def blank(self, shape: StepShape) -> Step:
        """A step that is all padding."""
        return self._step(shape, {}, {}, [])

    def shapes(self) -> Iterator[StepShape]:
        """Every shape but those of the kind PREFILL, for which MIXED can stand in."""
        limits = self._limits
        counts = sorted({bucket(n + 1) for n in range(limits.max_num_seqs)})
        sizes = sorted({self.padded_size(n + 1) for n in range(limits.max_batch_tokens)})
        for size in reversed(sizes):  # the slowest to compile go first
            yield from (
                StepShape(Kind.MIXED, size, n, True) for n in (0, *counts) if n <= bucket(size)
            )
            yield from (StepShape(Kind.MIXED, size, n, False) for n in sizes if n <= size)
        yield from (StepShape(Kind.DECODE, n, n, True) for n in counts)
        yield from (StepShape(Kind.DRAFT, n, n, True) for n in counts if limits.drafts_for(n))

    def shapes_by_need(self) -> list[list[StepShape]]:
        """`shapes` in a group for each `Need`."""
        shapes = list(self.shapes())
        most = {s.kind: s.rows for s in sorted(shapes, key=lambda s: s.rows) if s.single}
        short, long = self.padded_size(_SHORT_PROMPT), self._limits.max_batch_tokens

        def need_of(shape: StepShape) -> Need:
            if not shape.single:
                return Need.SCORED_PROMPTS
            sizes = (short, long) if shape.has_prompts else (shape.tokens,)
            if shape.tokens == sizes[-1] and shape.rows in (0, most[shape.kind]):
                return Need.LARGEST
            if shape.tokens in sizes and shape.rows in (0, 1, most[shape.kind]):
                return Need.LONE_REQUEST
            return Need.OTHER_PROMPTS if shape.has_prompts else Need.OTHER_DECODES

        return [[shape for shape in shapes if need_of(shape) is need] for need in Need]

    def media_shapes(self) -> Iterator[StepShape]:
        """Likewise, those of steps with soft tokens."""
        for shape in self.shapes():
            if shape.has_prompts and shape.tokens == self.padded_size(shape.tokens, media=True):
                yield shape._replace(media=True)

    def _step(
        self, shape: StepShape, decodes: Chunks, prefills: Chunks, outputs: list[Output]
    ) -> Step:
        size, most = shape.tokens, self._limits.max_num_seqs
        prefilling = min(PREFILL_SEQS, most, size)
        decoding, prefilling = {
            Kind.PREFILL: (0, prefilling),
            Kind.MIXED: (min(most - 1, size), prefilling),
        }.get(shape.kind, (size, 0))
        seqs, gap = decoding + prefilling, [0] * (decoding - len(decodes))

        members = [*decodes, *[None] * len(gap), *prefills]
        counts = [0, *[1] * len(decodes), *gap, *prefills.values()]
        contexts = [s.length_after(n) for s, n in decodes.items()]
        contexts += [*gap, *(s.num_computed + n for s, n in prefills.items())]
        prompts = (s.tokens[s.num_computed : s.num_computed + n] for s, n in prefills.items())
        lora_ids = None
        if self._limits.loras:
            own = [self._lora_ids[s.lora if s else None] for s in members]
            lora_ids = padded(own, seqs, NO_LORA)
        promises = (size, decoding) if prefilling else (1, 0)
        parts: Any = (
            padded(np.concatenate([np.zeros(len(decodes), np.int32), *prompts]), size),
            np.cumsum(padded(counts, seqs + 1), dtype=np.int32),
            padded(contexts, seqs),
            {},
            *promises,
            lora_ids,
        )
        batch = Batch(*parts)

        rows = None
        if shape.rows:
            wanted = shape.rows if shape.single else min(bucket(most), shape.rows)
            index = {sequence: i for i, sequence in enumerate(members)}
            rows = Rows(
                padded([index[output.sequence] for output in outputs], wanted),
                padded([output.stop - output.start for output in outputs], wanted),
                shape.rows,
                1 if shape.single else shape.rows,
            )
        slots = padded([s.slot if s else most for s in members], seqs, most)
        new_pages, *bulk = self._new_pages([*decodes, *prefills], seqs, size if prefilling else 0)
        tables = TableInputs(slots, new_pages)
        step = Step(shape, batch, slots[:decoding], rows, outputs, tables, bulk)
        return self._with_media(step, len(decodes), prefills) if shape.media else step

    def _new_pages(self, sequences: list[Sequence], seqs: int, tokens: int) -> list[NewPages]:
        """First as many entries as the tokens of a step can need, then any others in bulk."""
        limits, geometry = self._limits, self._allocator.geometry
        each = -(-limits.decode_steps * (1 + limits.draft_tokens) // geometry.page_size)
        room = len(geometry.groups) * (seqs * each + tokens // geometry.page_size)
        entries = self._allocator.new_pages({sequence: sequence.slot for sequence in sequences})
        rest = (entries[start : start + BULK] for start in range(room, len(entries), BULK))
        return [padded_entries(entries[:room], room), *(padded_entries(own, BULK) for own in rest)]

    def _with_media(self, step: Step, decodes: int, prefills: Chunks) -> Step:
        """Marks the soft tokens. A decoding token's horizon is the device's to fill in."""
        tokens, horizons = np.array(step.batch.tokens), padded((), step.shape.tokens)
        placements, before = [], decodes
        for sequence, count in prefills.items():
            start, stop = sequence.num_computed, sequence.num_computed + count
            horizons[before : before + count] = np.arange(start, stop)
            for span in sequence.media_in(start, stop):
                own = range(max(start - span.start, 0), min(stop, span.stop) - span.start)
                first = before + span.start + own.start - start
                placements.append(Placement(span.item, own, first))
                tokens[first : first + len(own)] = SOFT
                if span.two_way:
                    horizons[first : first + len(own)] = span.stop - 1
            before += count
        arrays: Any = {"tokens": tokens, "horizons": horizons if self._limits.two_way else None}
        return replace(step, batch=replace(step.batch, **arrays), placements=placements)


def padded(values: Any, size: int, fill: int = 0) -> Any:
    array = np.full(size, fill, np.int32)
    array[: len(values)] = values
    return array
