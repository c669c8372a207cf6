"""Times `LLM.generate` against any installed vLLM's, at E4B's shape, with random weights.

Our engine and two settings of vLLM share one GPU, and take turns. Each row takes the better
of vLLM's two. With the default caches they need an H200.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from targets import Results, Section, Target, parser_for, run

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.bench import plots
from gemma4_yoco.bench.timing import interleaved_medians
from gemma4_yoco.checkpoint.presets import PRESETS

type Json = dict[str, Any]
type Engine = Callable[[list[list[int]], Json], float]  # seconds, for prompts and their sampling

OURS, SHARE, KV_BYTES = "ours", 0.31, 16 * 10**9  # each engine's share of the GPU, and its cache
GRAPH_SIZES = [1, 2, 4, *range(8, 257, 8), 512, 1024]
PEERS: dict[str, Json] = {
    "vLLM": {},
    "vLLM, fast prefill": {
        "kv_sharing_fast_prefill": True,
        "compilation_config": {"cudagraph_capture_sizes": GRAPH_SIZES},
    },
}
SAMPLINGS: dict[str, Json] = {
    "greedy": {},
    "sampled": {"temperature": 1, "top_k": 64, "top_p": 0.95},
    "5 log-probabilities": {"logprobs": 5},
    "a penalty": {"presence_penalty": 1},
}


class Row(NamedTuple):
    batch: int
    prompt: int
    output: int
    least: float  # vLLM's time ÷ ours
    untimed: int = 0  # if any, the row is a decode step after so many tokens
    sampling: str = "greedy"

    def __str__(self) -> str:
        if self.untimed:
            return f"decode step at batch {self.batch}, {self.sampling}"
        if self.output == 1:
            return f"first token after {self.prompt:,}"
        return f"{self.batch} requests of {self.prompt:,} in and {self.output} out"


ROWS = [
    *(Row(1, n, 1, least) for n, least in {128: 1, 1024: 1, 8192: 1.3, 32_000: 1.35}.items()),
    *(Row(n, 1024, 160, least, 32) for n, least in {1: 1.6, 32: 1.5, 128: 1.5}.items()),
    *(Row(n, 1024, 160, 1.25, 32, how) for how in list(SAMPLINGS)[1:] for n in (1, 32)),
    Row(256, 1024, 256, 1.45),
    Row(256, 4096, 128, 1.25),
]
TINY_ROWS = [Row(1, 8, 1, 1), Row(1, 8, 6, 1, 2)]


class Vllm:
    """An `Engine` in a process of its own."""

    def __init__(self, stack: ExitStack, python: str, settings: Json) -> None:
        command = [python, str(Path(__file__).with_name("vllm_worker.py")), json.dumps(settings)]
        pipes: Json = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process: Any = stack.enter_context(subprocess.Popen(command, **pipes))

    def answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"vLLM's process ended with status {self._process.wait()}")
        return json.loads(line)

    def __call__(self, prompts: list[list[int]], sampling: Json) -> float:
        print(json.dumps([prompts, sampling]), file=self._process.stdin, flush=True)
        return self.answer()


def ours(llm: LLM, prompts: list[list[int]], sampling: Json) -> float:
    params, start = SamplingParams(**sampling), time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start


def seconds(engine: Engine, row: Row, vocab_size: int) -> float:
    prompts = np.random.default_rng(0).integers(vocab_size, size=(row.batch, row.prompt)).tolist()
    sampling = {"temperature": 0, "ignore_eos": True} | SAMPLINGS[row.sampling]
    whole = engine(prompts, sampling | {"max_tokens": row.output})
    if not row.untimed:
        return whole
    start = engine(prompts, sampling | {"max_tokens": row.untimed})
    return (whole - start) / (row.output - row.untimed)


def compare(args: argparse.Namespace) -> Results:
    preset, rows = ("tiny", TINY_ROWS) if args.tiny else ("gemma-4-E4B", ROWS)
    common: Json = {"dtype": "bfloat16", "gpu_memory_utilization": SHARE}
    common |= {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    if not args.tiny:
        common |= {"max_model_len": 32_768, "max_num_seqs": 128, "max_num_batched_tokens": 8192}
    common |= {"enable_prefix_caching": False, "kv_cache_memory_bytes": args.kv_bytes}

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # Presets leave out transformers' defaults, but vLLM has another for the global heads.
        config = {"architectures": ["Gemma4ForCausalLM"], "global_head_dim": 512} | PRESETS[preset]
        Path(folder, "config.json").write_text(json.dumps(config))
        dummy = {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}
        peers = {n: Vllm(stack, args.python, common | dummy | own) for n, own in PEERS.items()}
        llm = LLM(f"random:{preset}", **common)
        engines: dict[str, Engine] = {OURS: partial(ours, llm), **peers}
        measure = partial(seconds, vocab_size=llm.model.config.vocab_size)
        timers = {row: {n: partial(measure, e, row) for n, e in engines.items()} for row in rows}
        for own in timers.values():  # ours compiles while vLLM does
            own[OURS]()
        [version] = {peer.answer() for peer in peers.values()}

        figures, targets = {}, []
        for row, own in timers.items():
            laps = 1 if row.batch > common["max_num_seqs"] else args.repeats
            for name in peers:
                own[name]()
            figures[str(row)] = times = interleaved_medians(own, laps, rest=True)
            print(
                f"{row}:", "; ".join(f"{n} {1e3 * s:.2f} ms" for n, s in times.items()), flush=True
            )
            ratio = min(times[name] for name in peers) / times[OURS]
            targets.append(Target(str(row), ratio, row.least))
    if args.plot:
        title = f"vLLM {version}'s time ÷ ours\n{preset}, random weights"
        plots.draw_ratios({target.name: target.value for target in targets}, title, args.plot)
    return {"vllm": version, "seconds": figures}, targets


SECTIONS: dict[str, Section] = {"E4B": compare}

if __name__ == "__main__":
    parser = parser_for(__doc__, SECTIONS)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has vLLM")
    parser.add_argument("--kv-bytes", type=int, default=KV_BYTES, help="each engine's KV cache")
    parser.add_argument("--repeats", type=int, default=3, help="the timings in a median")
    parser.add_argument("--plot", type=Path, help="draw the ratios into this folder")
    arguments = parser.parse_args()
    if arguments.plot:
        plots.prepare(arguments.plot)
    run(SECTIONS, arguments)
