"""Compare `eval` in both layouts with what record_harness.py recorded. Needs no torch.

Prompts and generations must be equal, and each choice's log-likelihood within 1e-3.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemma4_yoco.evals.engines import Engines
from gemma4_yoco.evals.gsm8k import GSM8K
from gemma4_yoco.evals.mmlu import MMLU
from kv_layout import Layout

TOLERANCE = 1e-3


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--mmlu", type=Path, required=True)
    parser.add_argument("--gsm8k", type=Path, required=True)
    args = parser.parse_args()

    recording = json.loads(args.recording.read_text())
    engines = Engines({"model": recording["model"], "dtype": "float32"})
    settings = [replace(engines.chosen, kv_layout=layout.value) for layout in Layout]
    passed = []
    for benchmark in (
        MMLU(args.mmlu, shots=5, limit=len(recording["mmlu"]), subjects=[recording["subject"]]),
        GSM8K(args.gsm8k, shots=5, limit=len(recording["gsm8k"])),
    ):
        questions, expected = benchmark.questions, recording[benchmark.name]
        equal = sum(q.prompt == e["prompt"] for q, e in zip(questions, expected, strict=True))
        print(f"{benchmark.name}: {equal} of {len(expected)} prompts are equal")
        passed.append(equal == len(expected))

        room = benchmark.room(engines.tokenizer)
        prompts = [engines.encode(question.where, question.prompt, room) for question in questions]
        targets = [question.target for question in questions]
        for setting, llm in engines.load(settings, max(map(len, prompts)) + room).items():
            answers = benchmark.answer(llm, engines.tokenizer, prompts, targets)
            pairs = list(zip(answers, expected, strict=True))
            if benchmark.name == "mmlu":
                gap = np.abs([np.subtract(a["logprobs"], e["logprobs"]) for a, e in pairs]).max()
                equal = sum(a["prediction"] == "ABCD"[np.argmax(e["logprobs"])] for a, e in pairs)
                print(f"  {setting}: {equal} letters are equal, log-likelihoods within {gap:.2g}")
                passed.append(gap <= TOLERANCE)
            else:
                equal = sum(
                    (a["text"], a["correct"], a["flexibly_correct"])
                    == (e["text"], e["strict-match"], e["flexible-extract"])
                    for a, e in pairs
                )
                print(f"  {setting}: {equal} generations and their marks are equal")
            passed.append(equal == len(expected))
    return all(passed)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
