"""An engine on a thread of its own, which requests join and leave between steps."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gemma4_yoco.engine.batching import StepShape
from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.generation import GenerateTask
from gemma4_yoco.engine.inputs import InputProcessor, Prompt
from gemma4_yoco.engine.pacing import Pacer
from gemma4_yoco.engine.requests import Constraint, Request, Token
from gemma4_yoco.engine.scheduler import Counters
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.sampling.params import SamplingParams

__all__ = ["AsyncEngine", "Constraint", "Request", "Stats", "Token"]

logger = logging.getLogger("gemma4_yoco")

# Tracing is Python. While it runs, a step or a socket's write waits this long each time that it
# wants the interpreter lock back. Python's default is 5 ms.
_SWITCH_SECONDS = 1e-4


@dataclass(kw_only=True)
class Stats(Counters):
    running: int
    waiting: int
    compiling: int = 0  # 1 while programs compile in the background
    pages: dict[str, int]
    free_pages: dict[str, int]  # held by no sequence; the prefix cache gives them up on demand
    transfers: Mapping[str, float] = field(default_factory=dict)  # a worker's, by the metric's name


class AsyncEngine:
    """All of its methods may be called from any thread."""

    IDLE_SECONDS: float | None = None  # the longest that it goes without a `_poll`

    def __init__(self, engine: Engine, inputs: InputProcessor, name: str = "") -> None:
        self.name, self.tokenizer, self.defaults = name, inputs.tokenizer, inputs.defaults
        self.vocab_size, self.max_model_len = inputs.vocab_size, inputs.max_model_len
        self.loras, self.media = inputs.loras, inputs.media
        self.failure: BaseException | None = None  # what stopped the engine
        self._engine, self._inputs = engine, inputs
        self._task: Any = GenerateTask(engine.runner, prompt_logprobs=True)
        self._sequences: dict[Request, Sequence] = {}  # of those that have not ended
        self._arrivals: deque[Sequence] = deque()
        self._departures: deque[Sequence] = deque()
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._uncompiled: list[list[StepShape]] = []
        self.compiling = False  # whether `compile_rest` is at work

    def warm_up(self, *, common_only: bool = False) -> None:
        """Precompiles every program, or only a few that can stand in until `compile_rest` ends."""
        self._uncompiled = self._engine.warm_up(self._task, common_only=common_only)

    def compile_rest(self, then: Callable[[], object] = lambda: None) -> None:
        """Compiles in the background what `warm_up` has left. A failure stops the engine."""
        self.compiling = True
        threading.Thread(target=self._compile_rest, args=(then,), name="compile").start()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends the engine's thread. Unfinished requests get an error."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()

    def prepare(self, prompt: Prompt, params: SamplingParams) -> None:
        """Loads and compiles what media or `prompt_logprobs` need. `submit` would block for it."""
        self._inputs.check_lora(prompt)
        self._engine.prepare(prompt.media, self._task, scored=params.prompt_logprobs is not None)

    def submit(self, request: Request) -> None:
        prompt = self._inputs.prompt(request.prompt, room=1)
        [params] = self._inputs.params(request.params)
        self.prepare(prompt, params)
        request.on_error = request.on_error or _log
        sequence = self._sequence(request, prompt, params)
        with self._changed:
            if self._stopping:
                raise RuntimeError("the engine has stopped") from self.failure
            self._sequences[request] = sequence
            self._arrivals.append(sequence)
            self._changed.notify()

    def cancel(self, request: Request) -> None:
        with self._changed:
            if sequence := self._sequences.pop(request, None):
                self._departures.append(sequence)

    def stats(self) -> Stats:
        scheduler, pages = self._engine.scheduler, self._engine.limits.pages
        skipped = scheduler.counters.skipped_rows if self._engine.runner.fast_prefill else 0
        counters: dict[str, Any] = vars(scheduler.counters) | {"skipped_rows": skipped}
        return Stats(
            **counters,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrivals),
            compiling=int(self.compiling),
            pages=dict(pages),
            free_pages={name: scheduler.allocator.free_pages(name) for name in pages},
        )

    def _sequence(self, request: Request, prompt: Prompt, params: SamplingParams) -> Sequence:
        return self._task.sequence(request, prompt, params)

    def _compile_rest(self, then: Callable[[], object]) -> None:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            for shapes in self._uncompiled:
                if self._stopping:
                    return
                self._engine.add_shapes(shapes, self._task)
            then()
        except BaseException as error:
            logger.exception("a program failed to compile")
            self.failure = error
            self.stop()
        finally:
            sys.setswitchinterval(interval)
            self.compiling = False

    def _serve(self) -> None:
        most_steps = self._engine.limits.decode_steps
        pacer = Pacer(most_steps, self._wait) if most_steps > 1 else None
        try:
            while self._wait(self.IDLE_SECONDS):
                self._engine.run((), self._task, self._poll, pacer=pacer)
        except BaseException as error:
            logger.exception("the engine failed")
            self.failure = error
        with self._changed:
            self._stopping = True
            self._fail_all(self.failure or RuntimeError("the engine has stopped"))

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            self._changed.wait_for(self._has_news, seconds)
            return not self._stopping

    def _has_news(self) -> bool:
        return bool(self._arrivals) or self._stopping

    def _enqueue(self, sequence: Sequence) -> None:
        self._engine.scheduler.waiting.append(sequence)

    def _poll(self) -> None:
        with self._changed:
            while self._arrivals:  # each is counted as waiting throughout
                self._enqueue(self._arrivals[0])
                self._arrivals.popleft()
            if self._stopping:
                self._fail_all(RuntimeError("the engine has stopped"))
            while self._departures:
                self._engine.end(self._departures.popleft())
            self._sequences = {r: s for r, s in self._sequences.items() if not s.ended}

    def _fail_all(self, error: BaseException) -> None:
        for request, sequence in list(self._sequences.items()):
            self.cancel(request)
            if not sequence.ended:
                (request.on_error or _log)(error)


def _log(error: BaseException) -> None:
    logger.error("a request failed", exc_info=error)
