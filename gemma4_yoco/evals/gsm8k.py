"""GSM8K as lm-evaluation-harness asks and marks it."""

import random
import re
from pathlib import Path

from gemma4_yoco.errors import InputError
from gemma4_yoco.evals.benchmark import Answer, Question
from gemma4_yoco.evals.dataset import Dataset
from gemma4_yoco.evals.rows import Row, read_rows
from gemma4_yoco.llm import LLM
from gemma4_yoco.sampling.params import SamplingParams
from gemma4_yoco.text import Tokenizer

_DATASET = Dataset("openai/gsm8k", subset="main", examples="train")
_SEED = 1234  # the harness's, which draws each question's examples afresh
_STOP = ("Question:", "</s>", "<|im_end|>")
_MARK = "#### "
_MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
_ANY_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


class GSM8K:
    name = "gsm8k"

    def __init__(
        self, data: Path | None, *, shots: int, limit: int | None, max_tokens: int = 256
    ) -> None:
        tests, examples = map(_read, _DATASET.files(data, with_examples=shots > 0))
        if len(examples) < shots:
            raise InputError(
                f"{shots} shots need as many training questions, and there are {len(examples)}"
            )
        self._params = SamplingParams(max_tokens=max_tokens, temperature=0, stop=_STOP)
        self.questions, rng = [], random.Random(_SEED)
        for number, row in enumerate(tests[:limit]):
            solved = (f"{_ask(each)} {each.text('answer')}" for each in rng.sample(examples, shots))
            target = _plain(row.text("answer").rpartition(_MARK)[2])
            prompt = "\n\n".join([*solved, _ask(row)])
            self.questions.append(Question(str(number), row.where, prompt, target))

    def room(self, tokenizer: Tokenizer) -> int:
        return self._params.max_tokens

    def answer(
        self, llm: LLM, tokenizer: Tokenizer, prompts: list[list[int]], targets: list[str]
    ) -> list[Answer]:
        completions = llm.generate(prompts, self._params)
        return [
            mark(completion.text, target) | {"finish_reason": completion.finish_reason}
            for completion, target in zip(completions, targets, strict=True)
        ]


def mark(text: str, target: str) -> Answer:
    """`correct` is the harness's strict match, and `flexibly_correct` takes the last number."""
    marked, numbers = _MARKED_NUMBER.search(text), _ANY_NUMBER.findall(text)
    prediction = _plain(marked[1]) if marked else None
    return {
        "prediction": prediction,
        "correct": prediction == target,
        "flexibly_correct": bool(numbers) and _plain(numbers[-1]) == target,
        "text": text,
    }


def _plain(number: str) -> str:
    return number.strip().replace(",", "").replace("$", "").removesuffix(".")


def _ask(row: Row) -> str:
    return f"Question: {row.text('question')}\nAnswer:"


def _read(files: list[Path]) -> list[Row]:
    rows = [row for file in files for row in read_rows(file, ("question", "answer"))]
    for row in rows:
        row.text("question")
        _, found, number = row.text("answer").rpartition(_MARK)
        if not (found and _ANY_NUMBER.fullmatch(number.strip())):
            raise row.error(f"the answer must end in {_MARK!r} and a number")
    return rows
