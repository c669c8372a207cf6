"""What may be wanted of a prompt's rows: log-probabilities or hidden states."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gemma4_yoco.engine.batching import Output, Step
from gemma4_yoco.engine.core import Rest
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.models.forward import last


class ScoreTask:
    """A sequence's owner is its prompt's index, here and below."""

    kind: Hashable = "score"

    def __init__(self, prompts: list[Int[np.ndarray, " n"]]) -> None:
        self._prompts = prompts
        self.logprobs: list[list[float]] = [[] for _ in prompts]

    def launch(self, runner: ModelRunner, step: Step) -> Rest | None:
        if (rows := runner.hidden_states(step)) is None:
            return None
        targets = np.zeros(step.shape.rows, np.int32)
        for output in step.outputs:
            prompt = self._prompts[output.sequence.owner]
            targets[output.place] = prompt[output.start + 1 : output.stop + 1]
        return lambda: runner.score(last(rows), targets)

    def receive(self, output: Output, values: Float[np.ndarray, " rows"]) -> bool:
        self.logprobs[output.sequence.owner] += values[output.place].tolist()
        return False


class PredictTask:
    def __init__(self, prompts: int, candidates: Int[np.ndarray, " candidates"] | None) -> None:
        self._candidates = candidates
        self.kind: Hashable = ("predict", None if candidates is None else len(candidates))
        self.chunks: list[list[Float[np.ndarray, "rows candidates"]]] = [[] for _ in range(prompts)]

    def launch(self, runner: ModelRunner, step: Step) -> Rest | None:
        if (rows := runner.hidden_states(step)) is None:
            return None
        return lambda: runner.predict(last(rows), self._candidates)

    def receive(self, output: Output, values: Float[np.ndarray, "rows candidates"]) -> bool:
        self.chunks[output.sequence.owner].append(values[output.place])
        return False


class CaptureTask:
    def __init__(self, prompts: int, layers: list[int]) -> None:
        self._layers, self._capture = layers, tuple(sorted(set(layers)))
        self.kind: Hashable = self._capture
        self.chunks: list[list[Float[np.ndarray, "layers rows hidden"]]] = [
            [] for _ in range(prompts)
        ]

    def launch(self, runner: ModelRunner, step: Step) -> Rest | None:
        if (rows := runner.hidden_states(step, self._capture)) is None:
            return None
        return lambda: rows

    def receive(self, output: Output, values: dict[int, Any]) -> bool:
        states = np.stack([values[layer][output.place] for layer in self._layers])
        self.chunks[output.sequence.owner].append(states.astype(np.float32))
        return False
