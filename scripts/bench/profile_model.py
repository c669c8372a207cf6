"""Lists where the GPU's time goes, kernel by kernel, in one prefill and in one decode step."""

import argparse
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.engine import memory

STEPS = 16


def kernels(run: Callable[[], object]) -> list[tuple[float, float, str]]:
    """The start, duration (both in microseconds) and name of everything that ran on the GPU."""
    run()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        return sorted(
            (event.start_ns / 1e3, event.duration_ns / 1e3, event.name)
            for plane in planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        )


def summarise(title: str, events: list[tuple[float, float, str]], steps: int) -> None:
    counts, times = Counter[str](), dict[str, float]()
    for _, duration, name in events:
        kind = re.sub(r"[_.]\d+$", "", name)[:70]
        counts[kind] += 1
        times[kind] = times.get(kind, 0) + duration
    span = events[-1][0] + events[-1][1] - events[0][0]
    print(f"{title}: {span / steps:.0f} us, {sum(times.values()) / steps:.0f} us in kernels")
    for kind in sorted(times, key=times.__getitem__, reverse=True)[:14]:
        print(f"  {times[kind] / steps:9.1f} us {counts[kind] / steps:6.1f} calls  {kind}")


def profile(llm: LLM, prompt_len: int, batch: int, context: int) -> dict[str, list]:
    def generate(seqs: int, length: int, tokens: int) -> Callable[[], object]:
        prompts = np.random.default_rng(0).integers(256, size=(seqs, length))
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return lambda: llm.generate(prompts, params)

    prefill = kernels(generate(1, prompt_len, 1))
    summarise(f"prefill of {prompt_len}", prefill, 1)
    skipped = len(kernels(generate(batch, context, 1)))
    decode = kernels(generate(batch, context, 1 + STEPS))[skipped:]
    summarise(f"decode step at batch {batch}", decode, STEPS)
    return {"prefill": prefill, "decode": decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:gemma-4-E4B")
    parser.add_argument("--prompt-len", type=int, default=8192)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--context", type=int, default=1024)
    args = parser.parse_args()
    flags = os.environ.get("XLA_FLAGS", "")  # or it would launch the kernels one by one
    os.environ["XLA_FLAGS"] = f"{flags} --xla_enable_command_buffers_during_profiling=true"
    longest = max(args.prompt_len, args.context + STEPS) + 1
    sizes = {"max_model_len": longest, "max_num_seqs": args.batch_size}
    # The profiler sees only the first turn of a loop inside a CUDA graph.
    memory.default_decode_steps = lambda *_: 1
    llm = LLM(args.model, prefix_cache=False, progress=True, **sizes)
    profile(llm, args.prompt_len, args.batch_size, args.context)


if __name__ == "__main__":
    main()
