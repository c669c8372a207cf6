"""Times whole models through `LLM` against the project's targets, as `gemma4-yoco bench` does.

The two sections on transformers need it and torch. The compiled one takes minutes, so it is last.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from typing import Any

import jax
from targets import Results, Section, Target, isolated, parser_for, run, same_speed

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.bench import run as bench
from gemma4_yoco.bench.ceilings import measure_ceilings
from gemma4_yoco.engine.async_engine import AsyncEngine

OURS, SLOW = "page-major", "page-major, fast prefill off"
SHORT = (16, 64, 128, 512)
CONTEXT, DECODE_STEPS = 1024, 32
RACE_SECONDS = 5  # a short prompt's time varies by a tenth, and its target is 2%
POOL_BYTES = 5 * 2**29  # of each setting: enough for 32 such contexts
TINY = {"max_model_len": 64, "max_num_seqs": 2, "max_batch_tokens": 16}


class Report:
    """A run of `bench`, looked up by the sizes that were asked for even if they were shrunk."""

    def __init__(
        self,
        args: argparse.Namespace,
        preset: str,
        lengths: list[int],
        batch: int,
        **switches: bool,
    ) -> None:
        self._length = (lambda n: min(n, 32)) if args.tiny else int
        self._batch = (lambda n: min(n, 2)) if args.tiny else int
        load = bench.Workload(
            sorted({*map(self._length, lengths)}),
            [self._batch(batch)],
            self._length(CONTEXT),
            DECODE_STEPS,
            *((1, 0) if args.tiny else (args.repeats, RACE_SECONDS)),
        )
        settings: dict[str, Any] = {
            "model": model_of(args, preset),
            "kv_layout": OURS,
            "fast_prefill": True,
        }
        settings["kv_cache_bytes"] = POOL_BYTES
        if batch > 1:  # its prompts take one step, so that each decode step has them all
            settings["max_batch_tokens"] = load.batch_sizes[0] * load.context
        switches = dict.fromkeys(("compare", "against_eager", "against_compiled"), False) | switches
        self.figures = bench.run(settings, load, **switches, say=partial(print, file=sys.stderr))
        self._ceilings = self.figures["ceilings"] or measure_ceilings(side=128)._asdict()

    def first_token(self, tokens: int) -> dict[str, float]:
        return self._seconds("first_token", "tokens", self._length(tokens))

    def decode(self, batch: int) -> dict[str, float]:
        return self._seconds("decode", "batch", self._batch(batch))

    def of_matmul_ceiling(self, tokens: int) -> float:
        row = self._rows("first_token", "tokens", self._length(tokens))[OURS]
        return row["flops"] / row["seconds"] / self._ceilings["flops"]

    def of_read_ceiling(self, batch: int) -> float:
        row = self._rows("decode", "batch", self._batch(batch))[OURS]
        return row["bytes"] / row["seconds"] / self._ceilings["bytes"]

    def _seconds(self, kind: str, size: str, value: int) -> dict[str, float]:
        return {name: row["seconds"] for name, row in self._rows(kind, size, value).items()}

    def _rows(self, kind: str, size: str, value: int) -> dict[str, dict[str, Any]]:
        return {row["setting"]: row for row in self.figures[kind] if row[size] == value}


def model_of(args: argparse.Namespace, preset: str) -> str:
    return "random:tiny" if args.tiny else f"random:gemma-4-{preset}"


def ours(
    preset: str,
    args: argparse.Namespace,
    *,
    decode: float,
    fast_prefill: float,
    prefill: float | None = None,
) -> Results:
    report = Report(args, preset, [*SHORT, 8192], 1, compare=True)
    long = report.first_token(8192)
    targets = [
        Target("first token at 8k: fast prefill off ÷ on", long[SLOW] / long[OURS], fast_prefill),
        same_speed("first token at 8k", long),
    ]
    if prefill:
        share = report.of_matmul_ceiling(8192)
        targets.append(Target("prefill at 8k: share of the matmul ceiling", share, prefill))
    for tokens in SHORT:
        short, name = report.first_token(tokens), f"first token at {tokens}: fast prefill on ÷ off"
        targets.append(Target(name, short[OURS] / short[SLOW], most=1.02))
    return report.figures, targets + decode_targets(report, 1, decode)


def batched(args: argparse.Namespace) -> Results:
    report = Report(args, "E4B", [CONTEXT], 32, compare=True)
    return report.figures, decode_targets(report, 32, 0.65)


def decode_targets(report: Report, batch: int, least: float) -> list[Target]:
    name, share = f"decode step at batch {batch}", report.of_read_ceiling(batch)
    return [
        Target(f"{name}: share of the read ceiling", share, least),
        same_speed(name, report.decode(batch)),
    ]


def eager(args: argparse.Namespace) -> Results:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    report = Report(args, "E4B", [32768], 1, against_eager=True)
    seconds = report.first_token(32768)
    ratio = seconds["transformers"] / seconds[OURS]
    return report.figures, [Target("first token at 32k: speed ÷ transformers", ratio, 6)]


def compiled(args: argparse.Namespace) -> Results:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    report = Report(args, "E4B", [CONTEXT], 1, against_compiled=True)
    seconds = report.decode(1)
    ratio = seconds["transformers, compiled"] / seconds[OURS]
    return report.figures, [
        Target("decode step at batch 1: speed ÷ compiled transformers", ratio, 2.5)
    ]


def start_once(args: argparse.Namespace, cache: str, serving: bool) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    llm = LLM(model_of(args, "E4B"), **(TINY if args.tiny else {}))
    jax.block_until_ready(llm.model)
    start = time.perf_counter()
    if serving:
        AsyncEngine(llm.engine, llm.inputs).warm_up(common_only=True)
    else:
        llm.generate(range(2, 34 if args.tiny else 1026), SamplingParams(max_tokens=1))
    return time.perf_counter() - start


def start(args: argparse.Namespace, *, serving: bool, cold: float, warm: float) -> Results:
    """From weights on the device, in a new process: with no compiled programs, then with them."""
    with tempfile.TemporaryDirectory() as cache:
        seconds = {state: isolated(start_once, args, cache, serving) for state in ("cold", "warm")}
    what = "every program that serving needs" if serving else "the first token of a 1k prompt"
    limits = {"cold": cold, "warm": warm}
    return seconds, [Target(f"seconds to {what}, {k}", seconds[k], most=limits[k]) for k in limits]


SECTIONS: dict[str, Section] = {
    "E4B": partial(ours, "E4B", decode=0.7, fast_prefill=1.7, prefill=0.75),
    "E2B": partial(ours, "E2B", decode=0.55, fast_prefill=2.7),
    "batch-32": batched,
    "start-generate": partial(start, serving=False, cold=60, warm=10),
    "start-serve": partial(start, serving=True, cold=75, warm=25),
    "transformers-eager": eager,
    "transformers-compiled": compiled,
}

if __name__ == "__main__":
    parser = parser_for(__doc__, SECTIONS)
    parser.add_argument("--repeats", type=int, default=7, choices=range(1, 100), metavar="N")
    run(SECTIONS, parser.parse_args())
