"""The loop that joins scheduler and runner. It stays one step ahead of the results.

    plan step n + 1, launch its layers, receive step n, launch the rest of n + 1

So the device always has layers to run, and yet a grammar sees one token before it masks the next.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, islice, product
from operator import itemgetter
from typing import Any, Protocol

import jax
from rich.console import Console

from gemma4_yoco.engine.batching import Kind, Output, Step, StepShape
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.scheduler import Scheduler
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.errors import InputError
from kv_layout import Geometry

_PREVIEW_STEPS = 256

type Rest = Callable[[], Any]


class Task(Protocol):
    """What is wanted of the rows."""

    @property
    def kind(self) -> Hashable:
        """Tasks of one kind use the same programs."""

    def launch(self, runner: ModelRunner, step: Step) -> Rest | None:
        """Starts a step. The result starts the rest of it, and returns a pytree of arrays.

        After a burst, each has a first axis of steps.
        """

    def receive(self, output: Output, values: Any) -> bool:
        """Takes one sequence's part of one step's arrays, and says whether it wants no more."""


class Engine:
    def __init__(
        self, runner: ModelRunner, geometry: Geometry, limits: Limits, progress: bool
    ) -> None:
        self.runner, self.geometry, self.limits = runner, geometry, limits
        self.scheduler = Scheduler(geometry, limits)
        self._status: Callable[[str], AbstractContextManager[Any]] = (
            Console(stderr=True).status if progress else nullcontext
        )
        self._precompiled: set[tuple[Hashable, StepShape]] = set()
        self._lock, self._busy = threading.RLock(), False

    def run(
        self,
        sequences: Iterable[Sequence],
        task: Task,
        poll: Callable[[], None] = lambda: None,
        max_rows: int = sys.maxsize,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Runs until no sequence is left. Between steps, `poll` may add some, and `end` some.

        A step gives at most `max_rows` rows of prompts. `meanwhile` is called once, when the device
        has its first step to run and before any result is received.
        """
        with self.exclusive():
            self.scheduler.waiting.extend(sequences)
            self.scheduler.max_rows = max_rows
            in_flight: tuple[Step, Any] | None = None
            while True:
                poll()
                step = self.scheduler.next_step()
                if not (step or in_flight):
                    return
                rest = self._launch(step, task) if step else None
                if in_flight:
                    self._receive(*in_flight, task)
                in_flight = (step, rest and jax.copy_to_host_async(rest())) if step else None
                # Its logits are freed now, so that the next step's temporaries get the same address
                # as this one's. At another, XLA would update every node of the step's CUDA graph.
                del rest
                if meanwhile:
                    meanwhile()
                    meanwhile = None

    def end(self, sequence: Sequence) -> None:
        """It may be in a step already. That row is dropped."""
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

    def warm_up(self, task: Task) -> None:
        """Compiles all that this kind of task can ever need."""
        with self.exclusive():
            self.scheduler.always_mixed = True
            self._compile(self.scheduler.packer.shapes(), task)
            if prefixes := self.scheduler.prefixes:
                self.runner.transfer(prefixes.idle_transfers())

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """A call has the engine to itself. Another thread waits; its own callback never could.

        An exception can fall anywhere in the books, so it empties them, the prefix cache too.
        The programs run where the weights are, whatever mesh the caller has set.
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

    def _launch(self, step: Step, task: Task) -> Rest | None:
        if (task.kind, step.shape) not in self._precompiled:
            self._compile(
                chain([step.shape], islice(self.scheduler.preview(), _PREVIEW_STEPS)), task
            )
        self.runner.transfer(step.transfers)
        return task.launch(self.runner, step)

    def _receive(self, step: Step, values: Any, task: Task) -> None:
        by_step = [values := jax.device_get(values)]
        if step.num_steps > 1:
            by_step = [jax.tree.map(itemgetter(i), values) for i in range(step.num_steps)]
        for output in step.outputs:
            output.sequence.in_flight -= 1
        for values, output in product(by_step, step.outputs):
            if (sequence := output.sequence).ended:
                continue
            if step.shape.kind is Kind.DRAFT:
                self.scheduler.confirm(sequence, int(values.chosen.accepted[output.number]))
            num_tokens = sequence.num_tokens
            done = task.receive(output, values)
            self.scheduler.counters.generated_tokens += sequence.num_tokens - num_tokens
            if done:
                self.end(sequence)

    def _compile(self, shapes: Iterable[StepShape], task: Task) -> None:
        """Compiles side by side what steps of these shapes will need."""
        new = [s for s in dict.fromkeys(shapes) if (task.kind, s) not in self._precompiled]
        with self._status("Compiling"), self.runner.programs.rehearsal():
            for shape in new:
                if rest := task.launch(
                    self.runner.understudy(), self.scheduler.packer.blank(shape)
                ):
                    rest()
        self._precompiled.update((task.kind, shape) for shape in new)
