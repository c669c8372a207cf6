"""Checks on a GPU that a prompt and a long decode repeat bit for bit. A race would not.

The first run has no chains, so its kernels take turns. Tokens are sampled, so that they vary.
"""

import argparse
import os
import sys
import time

import numpy as np

from gemma4_yoco import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:gemma-4-E4B")
    parser.add_argument("--quantization")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=2, help="with chains")
    args = parser.parse_args()

    prompts = np.random.default_rng(0).integers(256, size=(args.batch, args.prompt_tokens))
    params = SamplingParams(
        max_tokens=1 + args.steps, temperature=1, top_k=64, seed=0, ignore_eos=True, logprobs=0
    )
    length = args.prompt_tokens + args.steps + 1
    settings = {"max_model_len": length, "max_num_seqs": args.batch, "prefix_cache": False}
    os.environ["GEMMA4_YOCO_CHAINS"] = "0"
    plain = LLM(args.model, quantization=args.quantization, **settings)
    del os.environ["GEMMA4_YOCO_CHAINS"]
    chained = LLM(plain, **settings)
    if not chained.engine.runner.executables.chains:
        sys.exit("this device runs no chains")

    expected, failed = None, False
    for llm in (plain, *[chained] * args.runs):
        start = time.perf_counter()
        logprobs = np.array([own.logprobs for own in llm.generate(prompts, params)])
        expected = logprobs if expected is None else expected
        differing = np.flatnonzero((logprobs != expected).any(axis=0))
        verdict = f"differs from step {differing[0]} on" if differing.size else "the same"
        verdict = "without chains" if llm is plain else f"with chains, {verdict}"
        print(f"{args.steps} steps in {time.perf_counter() - start:.0f} s {verdict}", flush=True)
        failed |= bool(differing.size)
    sys.exit(failed)


if __name__ == "__main__":
    main()
