"""What may be wanted of a prompt's rows: log-probabilities or hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gemma4_yoco.engine import step_fns
from gemma4_yoco.engine.batching import Output, Step
from gemma4_yoco.engine.core import Rest
from gemma4_yoco.engine.model_runner import ModelRunner
from gemma4_yoco.engine.programs import Pipeline, Program, Values
from gemma4_yoco.errors import NonFiniteError


class RowsTask(ABC):
    """Collects an array of rows for each prompt. A sequence's owner is its prompt's index."""

    kind: Hashable
    last_programs: tuple[Program, ...]  # from the rows' states to `result`
    result = "logprobs"
    capture: tuple[int, ...] = ()

    def __init__(self, prompts: int) -> None:
        self.chunks: list[list[Float[np.ndarray, "rows ..."]]] = [[] for _ in range(prompts)]

    @abstractmethod
    def inputs(self, step: Step) -> Values:
        """What `last_programs` take from the host."""

    def pipeline(self, runner: ModelRunner, step: Step) -> Pipeline:
        programs = runner.hidden_programs(step.shape)
        programs += self.last_programs if step.rows else ()
        return Pipeline(programs, runner.inputs(step, self.capture) | self.inputs(step))

    def launch(self, runner: ModelRunner, step: Step) -> Rest:
        values = runner.run(*self.pipeline(runner, step))
        return lambda: values[self.result] if step.rows else None

    def by_step(self, step: Step, arrays: Any) -> list[Any]:
        return [arrays]

    def receive(self, output: Output, values: Float[np.ndarray, "rows ..."]) -> bool:
        rows, index = values[output.place], output.sequence.owner
        if not (finite := np.isfinite(rows).reshape(len(rows), -1).all(axis=1)).all():
            raise NonFiniteError.at(output.start + int(finite.argmin()), f"prompt {index}")
        self.chunks[index].append(rows)
        return False


class ScoreTask(RowsTask):
    """Each row's log-probability of the prompt's next token."""

    kind, last_programs = "score", (step_fns.score,)

    def __init__(self, prompts: list[Int[np.ndarray, " n"]]) -> None:
        super().__init__(len(prompts))
        self._prompts = prompts

    def inputs(self, step: Step) -> Values:
        targets = np.zeros(step.shape.rows, np.int32)
        for output in step.outputs:
            prompt = self._prompts[output.sequence.owner]
            targets[output.place] = prompt[output.start + 1 : output.stop + 1]
        return {"targets": targets}


class PredictTask(RowsTask):
    """Each row's log-probabilities of the candidates, or of every token."""

    last_programs = (step_fns.predict,)

    def __init__(self, prompts: int, candidates: Int[np.ndarray, " candidates"] | None) -> None:
        super().__init__(prompts)
        self._candidates = candidates
        self.kind = "predict", None if candidates is None else len(candidates)

    def inputs(self, step: Step) -> Values:
        return {"candidates": self._candidates}


class CaptureTask(RowsTask):
    """Each row's outputs of some layers, as `[rows, layers, hidden]`."""

    last_programs, result = (), "states"

    def __init__(self, prompts: int, layers: list[int]) -> None:
        super().__init__(prompts)
        self._layers = layers
        self.kind = self.capture = tuple(sorted(set(layers)))

    def inputs(self, step: Step) -> Values:
        return {}

    def by_step(self, step: Step, arrays: dict[int, Float[np.ndarray, "rows hidden"]]) -> list[Any]:
        return [np.stack([arrays[layer] for layer in self._layers], axis=1).astype(np.float32)]
