"""How far a server's launches run ahead of the device, since a new request waits for all of them.

Left alone, the loop queues a launch of several decode steps as soon as the one before it begins.
With few sequences the host has time to spare. So it makes launches no longer than it needs to keep
up, and holds each back until the device is nearly ready for it.
"""

import math
from collections import deque
from collections.abc import Callable
from statistics import median
from time import perf_counter

from gemma4_yoco.engine.batching import Step

_FEW_SEQS = 16  # with more, the host's time varies too much to cut it fine
_LEAST_STEPS = 2  # a launch costs the device a little too
_MARGIN_SECONDS = 5e-4  # for a result to reach the host
_SAMPLES = 7


class Pacer:
    def __init__(self, most_steps: int, sleep: Callable[[float], object]) -> None:
        """`sleep` returns early if a request arrives."""
        self.num_steps = self._most_steps = most_steps  # for the next launch
        self._sleep = sleep
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._host_seconds = math.inf  # for a launch and its results
        # The shortest so far. If it could grow, a late launch would make the next one later still.
        self._step_seconds = math.inf
        self._last_end, self._slept, self._was_paced = 0.0, 0.0, False

    def hold_back(self, running: Step) -> None:
        """Sleeps until it is time to plan the launch that follows this one."""
        if self._is_paced(running) and self._step_seconds < math.inf:
            start, end = perf_counter(), self._last_end + running.num_steps * self._step_seconds
            if (spare := end - self._host_seconds - _MARGIN_SECONDS - start) > 0:
                self._sleep(spare)
                self._slept = min(perf_counter() - start, spare)

    def record(self, step: Step, waited_from: float) -> None:
        """Notes that a launch's results have just come."""
        now, paced = perf_counter(), self._is_paced(step)
        if paced and self._was_paced:
            host = waited_from - self._last_end - self._slept
            self._samples.append((host, (now - self._last_end) / step.num_steps))
            if len(self._samples) == _SAMPLES:
                self._host_seconds, each = map(median, zip(*self._samples, strict=True))
                self._step_seconds = min(self._step_seconds, each)
        self._last_end, self._slept, self._was_paced = now, 0.0, paced
        if len(step.outputs) > _FEW_SEQS or self._step_seconds == math.inf:
            self.num_steps = self._most_steps
        else:
            enough = math.ceil(1.5 * self._host_seconds / self._step_seconds)
            self.num_steps = min(max(enough, _LEAST_STEPS), self._most_steps)

    def _is_paced(self, step: Step) -> bool:
        few = len(step.outputs) <= _FEW_SEQS and not step.shape.has_prompts
        return few and not any(output.sequence.has_grammar for output in step.outputs)
