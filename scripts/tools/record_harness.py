"""Record what lm-evaluation-harness computes with its own transformers model, in float32.

Nothing of gemma4_yoco is used here, not even to read the data. check_harness.py compares with it.
The tests' recording is made in tests/goldens/harness, with the arguments

    ../gemma4-e4b-like recording.json --mmlu mmlu --gsm8k gsm8k --tokenizer tokenizer \\
        --subject elementary_mathematics
"""

import argparse
import csv
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

TASKS = Path(lm_eval.__file__).parent / "tasks"


def mmlu_task(data: Path, subject: str) -> dict[str, Any]:
    def split(name: str) -> list[dict[str, Any]]:
        with (data / name / f"{subject}_{name}.csv").open(encoding="utf-8", newline="") as file:
            return [
                {"question": question, "choices": choices, "answer": "ABCD".index(answer)}
                for question, *choices, answer in csv.reader(file)
            ]

    return local(f"mmlu/default/mmlu_{subject}.yaml", dev=split("dev"), test=split("test"))


def gsm8k_task(data: Path) -> dict[str, Any]:
    def split(name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (data / f"{name}.jsonl").read_bytes().splitlines()]

    return local("gsm8k/gsm8k.yaml", train=split("train"), test=split("test"))


def local(definition: str, **splits: list[dict[str, Any]]) -> dict[str, Any]:
    """The harness's own task, with these rows in place of the hub's."""
    tables = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    return load_yaml(TASKS / definition) | {"custom_dataset": lambda **_: tables}


def record(model: Any, task: dict[str, Any], limit: int | None) -> list[dict[str, Any]]:
    """For each question, the prompt, the model's response and whether each filter passed it."""
    results = lm_eval.simple_evaluate(model, tasks=[task], num_fewshot=5, limit=limit)
    questions: dict[int, dict[str, Any]] = {}
    for sample in results["samples"][task["task"]]:
        responses = [response for [response] in sample["resps"]]
        question = questions.setdefault(sample["doc_id"], {"prompt": sample["arguments"][0][0]})
        if "acc" in sample:
            question |= {"logprobs": [logprob for logprob, _ in responses]}
        else:
            question |= {"text": responses[0], sample["filter"]: bool(sample["exact_match"])}
    return [questions[number] for number in sorted(questions)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--mmlu", type=Path, required=True, help="holds dev/ and test/")
    parser.add_argument("--gsm8k", type=Path, required=True, help="holds {train,test}.jsonl")
    parser.add_argument("--tokenizer", help="a folder whose tokenizer replaces the model's")
    parser.add_argument("--subject", default="world_religions")
    parser.add_argument("--mmlu-limit", type=int, default=100)
    parser.add_argument("--gsm8k-limit", type=int, default=20)
    args = parser.parse_args()

    model = HFLM(args.model, tokenizer=args.tokenizer, dtype="float32", device="cpu")
    recording = {
        "version": 1,
        "model": args.model,
        "subject": args.subject,
        "made_with": {name: version(name) for name in ("lm_eval", "transformers", "torch")},
        "mmlu": record(model, mmlu_task(args.mmlu, args.subject), args.mmlu_limit),
        "gsm8k": record(model, gsm8k_task(args.gsm8k), args.gsm8k_limit),
    }
    args.output.write_text(json.dumps(recording, indent=1) + "\n")


if __name__ == "__main__":
    main()
