"""Times E4B and E2B on the sm80 kernels and on the XLA backend, against the Hopper kernels.

It needs a Hopper GPU. `bench_kernels.py --attention mosaic-sm80` times the attention kernels alone.
With --compile-only, each setting compiles in a process of its own, to fill the cache on disk.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from targets import Results, Section, Target, isolated, parser_for, run

from gemma4_yoco import LLM
from gemma4_yoco.bench import candidates
from gemma4_yoco.bench.candidates import Call, Candidate
from gemma4_yoco.bench.timing import interleaved_medians

HOPPER, SM80, LAYERS, XLA = "mosaic", "mosaic-sm80", "mosaic-sm80, layer-major", "xla"
SETTINGS = HOPPER, SM80, LAYERS, XLA
MOST = {  # of the first setting's time ÷ the second's: for the first token, and for a decode step
    (SM80, HOPPER): (1.35, 1.25),
    (SM80, LAYERS): (1.03, 1.03),
    (XLA, HOPPER): (2.5, 1.8),
}
STEPS = 32


def sizes(args: argparse.Namespace) -> tuple[int, int, int]:
    """The long prompt, and decode's context and larger batch."""
    return (32, 8, 2) if args.tiny else (8192, 1024, 32)


def calls(args: argparse.Namespace) -> list[Call]:
    long, context, batch = sizes(args)
    return [(1, long, 1), *((n, context, new) for n in (1, batch) for new in (1, 1 + STEPS))]


def engine(model: Any, setting: str, args: argparse.Namespace) -> tuple[LLM, Candidate]:
    attention, _, layout = setting.partition(", ")
    long, context, batch = sizes(args)
    llm = LLM(
        model,
        attention="xla" if args.tiny else attention,
        kv_layout=layout or "page-major",
        prefix_cache=False,
        max_model_len=long + STEPS,
        max_num_seqs=batch,
        max_batch_tokens=batch * context,  # one step, so that each decode step has every prompt
        kv_cache_bytes=5 * 2**29,
    )
    return llm, candidates.ours(llm, setting, fast_prefill=True)


def model_of(preset: str, args: argparse.Namespace) -> str:
    return "random:tiny" if args.tiny else f"random:gemma-4-{preset}"


def precompile(preset: str, setting: str, args: argparse.Namespace) -> None:
    engine(model_of(preset, args), setting, args)[1].precompile(calls(args))


def compare(preset: str, args: argparse.Namespace) -> Results:
    llm, first = engine(model_of(preset, args), HOPPER, args)
    field = [first, *(engine(llm, setting, args)[1] for setting in SETTINGS[1:])]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda candidate: candidate.precompile(calls(args)), field))
    rng, (long, context, batch) = np.random.default_rng(0), sizes(args)

    def seconds(candidate: Candidate, batch: int, length: int, tokens: int) -> float:
        prompts = rng.integers(llm.model.config.vocab_size, size=(batch, length))
        start = time.perf_counter()
        candidate.generate(prompts, tokens)
        return time.perf_counter() - start

    def decode_step(candidate: Candidate, batch: int) -> float:
        whole = seconds(candidate, batch, context, 1 + STEPS)
        return (whole - seconds(candidate, batch, context, 1)) / STEPS

    measures = {"first token at 8k": partial(seconds, batch=1, length=long, tokens=1)}
    measures |= {f"decode at batch {n}": partial(decode_step, batch=n) for n in (1, batch)}
    figures, targets = {}, []
    for name, measure in measures.items():
        timers = {candidate.name: partial(measure, candidate) for candidate in field}
        interleaved_medians(timers, laps=1)
        figures[name] = own = interleaved_medians(timers, args.repeats, rest="first" in name)
        print(f"{name}:", "; ".join(f"{k} {s * 1e3:.2f} ms" for k, s in own.items()), flush=True)
        for (ours, other), most in MOST.items():
            ratio = own[ours] / own[other]
            targets.append(Target(f"{name}: {ours} ÷ {other}", ratio, most=most["decode" in name]))
    return figures, targets


SECTIONS: dict[str, Section] = {preset: partial(compare, preset) for preset in ("E4B", "E2B")}


def main() -> None:
    parser = parser_for(__doc__, SECTIONS)
    parser.add_argument("--repeats", type=int, default=5, help="the timings in a median")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    if not args.compile_only:
        run(SECTIONS, args)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with ThreadPoolExecutor(len(SETTINGS)) as pool:
        for preset in (preset for preset in SECTIONS if args.only in preset):
            list(pool.map(lambda one, p=preset: isolated(precompile, p, one, args), SETTINGS))


if __name__ == "__main__":
    main()
