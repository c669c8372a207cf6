"""A step as the device takes it: host arrays, padded to one of a few shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.models.layers.lora import NO_LORA
from gemma4_yoco.runtime.buckets import MIN_TOKENS, bucket
from kv_layout import Allocator, Batch, Rows
from kv_layout.offload import Transfer

PREFILL_SEQS = 32  # in one step; fixed, so that prefill programs differ by token count alone

type Chunks = dict[Sequence, int]  # how many tokens of each a step computes


class Kind(Enum):
    PREFILL = auto()
    MIXED = auto()  # prefill, after a token of each decoding sequence
    DECODE = auto()
    DRAFT = auto()  # decode, with drafts to verify


class StepShape(NamedTuple):
    """All that decides which programs a step runs."""

    kind: Kind
    tokens: int  # in a DRAFT step, before the drafts
    rows: int
    single: bool  # no sequence has more than one row

    @property
    def has_prompts(self) -> bool:
        return self.kind in (Kind.PREFILL, Kind.MIXED)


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


@dataclass
class Step:
    """The device fills in the decoding sequences' tokens, and their exact context lengths."""

    shape: StepShape
    batch: Batch
    slots: Int[np.ndarray, " decoding"]
    rows: Rows | None  # None if no output is wanted
    outputs: list[Output]
    num_steps: int = 1  # how many times the device repeats it, if it has no prompts
    admitted: list[Sequence] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)  # to be made before it


class Packer:
    def __init__(self, limits: Limits, allocator: Allocator) -> None:
        self._limits, self._allocator = limits, allocator
        self._lora_ids = {None: NO_LORA} | {name: i for i, name in enumerate(limits.loras)}

    def padded_size(self, tokens: int) -> int:
        return min(bucket(tokens, MIN_TOKENS), self._limits.max_batch_tokens)

    def pack(self, kind: Kind, decodes: Chunks, prefills: Chunks) -> Step:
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
        single = total == len(outputs)
        rows = total and (bucket(total) if single else self.padded_size(total))
        tokens = self.padded_size(len(decodes) + sum(prefills.values())) if prefills else rows
        return self._step(StepShape(kind, tokens, rows, single), decodes, prefills, outputs)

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
            self._allocator.tables(members, seqs),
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
        return Step(shape, batch, padded([s.slot for s in decodes], decoding, most), rows, outputs)


def padded(values: Any, size: int, fill: int = 0) -> Any:
    array = np.full(size, fill, np.int32)
    array[: len(values)] = values
    return array
