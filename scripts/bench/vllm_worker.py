"""vLLM's side of `bench_vllm.py`, for whichever Python has vLLM. It imports nothing of ours.

Its argument is the keywords of `vllm.LLM`, as JSON. It prints vLLM's version, and then answers
each line `[prompts, sampling settings]` with the seconds that `generate` took.
"""

import json
import os
import sys
import time
from importlib import import_module


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM and its own processes log to the standard output
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    vllm = import_module("vllm")
    llm = vllm.LLM(**json.loads(sys.argv[1]))
    print(json.dumps(vllm.__version__), file=answers)
    for rows, settings in map(json.loads, sys.stdin):
        prompts = [{"prompt_token_ids": row} for row in rows]
        params = vllm.SamplingParams(**settings, detokenize=False)
        start = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(result.outputs[0].token_ids) != params.max_tokens for result in results):
            sys.exit("vLLM cut an answer short")
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
