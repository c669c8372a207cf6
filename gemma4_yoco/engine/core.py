"""The loop that joins scheduler and runner. It stays one step ahead of the results.

    plan step n + 1, launch its layers, receive step n, launch the rest of n + 1

So the device always has layers to run, and yet a grammar sees one token before it masks the next.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, islice, product
from time import perf_counter
from typing import Any, Protocol

import jax
from rich.console import Console

from gemma4_yoco.engine.batching import Kind, Output, Step, StepShape
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.pacing import Pacer
from gemma4_yoco.engine.programs import Pipeline
from gemma4_yoco.engine.scheduler import Scheduler
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.errors import InputError
from gemma4_yoco.media.item import MediaSpan
from kv_layout import Geometry

_PREVIEW_STEPS = 256

type Rest = Callable[[], Any]


class Task(Protocol):
    """What is wanted of the rows: tokens, log-probabilities or hidden states."""

    @property
    def kind(self) -> Hashable:
        """Tasks of one kind use the same programs."""

    def pipeline(self, runner: ModelRunner, step: Step) -> Pipeline:
        """Every program that a step of this shape may need, to compile ahead."""

    def launch(self, runner: ModelRunner, step: Step) -> Rest:
        """Starts a step. The result starts the rest of it, and returns a pytree of arrays."""

    def by_step(self, step: Step, arrays: Any) -> list[Any]:
        """Those arrays, once on the host, as values for each of the step's `num_steps`."""

    def receive(self, output: Output, values: Any) -> bool:
        """Takes one sequence's part of one step's values, and says whether it wants no more."""


class Engine:
    def __init__(
        self, runner: ModelRunner, geometry: Geometry, limits: Limits, progress: bool
    ) -> None:
        self.runner, self.geometry, self.limits = runner, geometry, limits
        self.scheduler = Scheduler(geometry, limits)
        self.console = Console(stderr=True) if progress else None
        self._precompiled: set[tuple[Hashable, StepShape]] = set()
        self._lock, self._busy = threading.RLock(), False
        self._prepared: set[Hashable] = set()
        self._preparing = threading.Lock()
        self._for_scores: list[StepShape] = []  # holds any step of a scored prompt

    def run(
        self,
        sequences: Iterable[Sequence],
        task: Task,
        poll: Callable[[], None] = lambda: None,
        max_rows: int = sys.maxsize,
        meanwhile: Callable[[], None] | None = None,
        pacer: Pacer | None = None,
    ) -> None:
        """Runs until no sequence is left. Between steps, `poll` may add some, and `end` some.

        A step gives at most `max_rows` rows of prompts. `meanwhile` is called once, when the device
        has its first step to run and before any result is received. A `pacer` keeps the wait short
        for what `poll` adds.
        """
        with self.exclusive():
            self.scheduler.waiting.extend(sequences)
            self.scheduler.max_rows = max_rows
            in_flight: tuple[Step, Any] | None = None
            while True:
                if pacer and in_flight:
                    pacer.hold_back(in_flight[0])
                poll()
                self.scheduler.max_steps = pacer.num_steps if pacer else self.limits.decode_steps
                step = self.scheduler.next_step()
                if not (step or in_flight):
                    return
                rest = self._launch(step, task) if step else None
                if in_flight:
                    waited_from, arrays = perf_counter(), jax.device_get(in_flight[1])
                    if pacer:
                        pacer.record(in_flight[0], waited_from)
                    self._receive(in_flight[0], arrays, task)
                in_flight = (step, jax.copy_to_host_async(rest())) if step and rest else None
                # Its logits are freed now, so that the next step's temporaries get the same address
                # as this one's. At another, XLA would update every node of the step's CUDA graph.
                del rest
                if meanwhile:
                    meanwhile()
                    meanwhile = None

    def end(self, sequence: Sequence) -> None:
        """Stops a sequence. If it is in a step already, that row is dropped."""
        sequence.ended = True
        self.scheduler.finish(sequence)

    def precompile(self, calls: Iterable[Iterable[Sequence]], task: Task) -> None:
        """Compiles side by side what a `run` of each would, and runs none."""
        shapes: list[StepShape] = []
        with self.exclusive():
            for sequences in calls:
                self.scheduler.waiting.extend(sequences)
                shapes += islice(self.scheduler.preview(), _PREVIEW_STEPS)
                self.scheduler.waiting.clear()
            self._compile(shapes, task)

    def warm_up(self, task: Task, *, common_only: bool = False) -> list[list[StepShape]]:
        """Compiles all that this kind of task can ever need, or only the common shapes.

        Returns the groups of shapes that are left for `add_shapes`, likeliest first. Until then,
        steps are padded to the shapes that are ready.
        """
        with self.exclusive():
            self.scheduler.always_mixed, packer = True, self.scheduler.packer
            now, *later = packer.shapes_by_need() if common_only else [list(packer.shapes())]
            self._compile(now, task)
            self.scheduler.ready = now if later else []
            self._for_scores = [max(later[-1])] if later else []
            if prefixes := self.scheduler.prefixes:
                self.runner.transfer(prefixes.idle_transfers(tails=self.limits.media))
        return later

    def add_shapes(self, shapes: list[StepShape], task: Task) -> None:
        """Compiles shapes that `warm_up` has left. On a thread of its own, it holds up no step."""
        with jax.set_mesh(None):
            self._compile(shapes, task, quiet=True)
        self.scheduler.ready.extend(shapes)

    def prepare(self, media: Iterable[MediaSpan], task: Task, *, scored: bool) -> None:
        """Loads these items' towers, and compiles what their prompt needs and `warm_up` left out.

        Any thread may call it while the engine runs, and holds up no step. A prompt that is
        `scored` wants outputs of all its tokens.
        """
        if scored and self._for_scores:
            self.add_shapes(self._for_scores, task)
            self._for_scores = []
        items = {(span.item.tower, len(span.item.padded)): span.item for span in media}
        needs = {*items, (task.kind, scored)}
        if not items or needs <= self._prepared:
            return
        with self._preparing, jax.set_mesh(None):
            towers = self.runner.encoder.pipelines(items.values())
            shapes = self.scheduler.packer.media_shapes() if self.scheduler.always_mixed else ()
            self._compile((s for s in shapes if scored or s.single), task, towers)
            self._prepared |= needs

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Gives one call the engine. Other threads wait, and a call from its callback is refused.

        Any exception resets the scheduler and the prefix cache. The programs run where the weights
        are, whatever mesh the caller has set.
        """
        with self._lock, jax.set_mesh(None):
            if self._busy:
                raise InputError("an LLM cannot be called from its own on_text callback")
            try:
                self._busy = True
                if self.runner.lost:
                    self.scheduler.reset()
                    self.runner.recover()
                yield
            except BaseException:
                self.scheduler.reset()
                raise
            finally:
                self._busy = False

    def _launch(self, step: Step, task: Task) -> Rest:
        if (task.kind, step.shape) not in self._precompiled:
            coming = islice(self.scheduler.preview(), _PREVIEW_STEPS)
            self._compile(chain([step.shape], coming), task)
        self.runner.transfer(step.transfers)
        for new_pages in step.bulk_pages:
            self.runner.set_pages(new_pages)
        if step.shape.media:
            self.runner.encode(step)
        return task.launch(self.runner, step)

    def _receive(self, step: Step, arrays: Any, task: Task) -> None:
        by_step = task.by_step(step, arrays) if step.outputs else []
        self.scheduler.counters.launches += 1
        for output in step.outputs:
            output.sequence.in_flight -= 1
        # A sequence's tokens go out together, so that a server can send them in one write.
        for output, (turn, values) in product(step.outputs, enumerate(by_step)):
            if (sequence := output.sequence).ended or (turn and sequence.has_grammar):
                continue
            if step.shape.kind is Kind.DRAFT:
                self.scheduler.confirm(sequence, int(values.accepted[output.number]))
            before = sequence.num_tokens
            done = task.receive(output, values)
            self.scheduler.counters.generated_tokens += sequence.num_tokens - before
            if done:
                self.end(sequence)

    def _compile(
        self,
        shapes: Iterable[StepShape],
        task: Task,
        others: Iterable[Pipeline] = (),
        quiet: bool = False,
    ) -> None:
        """Compiles side by side what steps of these shapes will need."""
        new = [s for s in dict.fromkeys(shapes) if (task.kind, s) not in self._precompiled]
        steps = map(self.scheduler.packer.blank, new)
        status: AbstractContextManager[Any] = nullcontext()
        with self.console.status("Compiling") if self.console and not quiet else status:
            self.runner.precompile(chain(others, (task.pipeline(self.runner, s) for s in steps)))
        self._precompiled.update((task.kind, shape) for shape in new)
