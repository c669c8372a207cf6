"""Compare lm-evaluation-harness's `local-completions` on a float32 server with its `hf` model.

Generations must be equal, and each choice's log-likelihood within 1e-3. Needs `lm-eval[api]`,
torch and transformers.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from record_harness import gsm8k_task, mmlu_task, record

TOLERANCE = 1e-3


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("model", help="the hub id or folder that it serves")
    parser.add_argument("--mmlu", type=Path, required=True, help="holds dev/ and test/")
    parser.add_argument("--gsm8k", type=Path, required=True, help="holds {train,test}.jsonl")
    parser.add_argument("--subject", default="world_religions")
    parser.add_argument("--mmlu-limit", type=int, default=10)
    parser.add_argument("--gsm8k-limit", type=int, default=3)
    args = parser.parse_args()

    models = (
        LocalCompletionsAPI(
            f"{args.url}/v1/completions", "huggingface", model=args.model, batch_size=2, timeout=900
        ),
        HFLM(args.model, dtype="float32", device="cpu"),
    )
    mmlu = (record(m, mmlu_task(args.mmlu, args.subject), args.mmlu_limit) for m in models)
    ours, theirs = ([question["logprobs"] for question in questions] for questions in mmlu)
    gap = np.abs(np.subtract(ours, theirs)).max()
    print(f"mmlu: {np.size(ours)} log-likelihoods, within {gap:.2g}")

    ours, theirs = (record(m, gsm8k_task(args.gsm8k), args.gsm8k_limit) for m in models)
    equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"gsm8k: {equal} of {len(ours)} generations and their marks are equal")
    return gap <= TOLERANCE and equal == len(ours)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
