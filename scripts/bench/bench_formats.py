"""Times quantised weights against bfloat16, and runs 4-bit models under a cap on GPU memory.

A speed is bfloat16's time ÷ the format's. The rows under a cap load and run a whole `LLM`, while
the rest compile.
"""

import argparse
import math
import os
import subprocess
from typing import Any, NamedTuple

from steps import Row, Work, main, name_of, ratio

GIB = 2**30


class Capped(NamedTuple):
    size: str
    gibibytes: int
    tables: str | None

    def measure(self, args: argparse.Namespace, _: object) -> float:
        """The peak of GPU memory in GiB, for a prompt and completion of 8,192 tokens together."""
        if args.lower:
            return math.nan
        import jax

        from gemma4_yoco import LLM, SamplingParams

        settings: dict[str, Any] = {"quantization": "int4", "embedding_quantization": self.tables}
        if not args.tiny:
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # one region, as a user has it
            query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
            mebibytes = int(subprocess.check_output(query, text=True).split()[0])
            settings["gpu_memory_utilization"] = self.gibibytes * 1024 / mebibytes
        length = 32 if args.tiny else 8192
        llm = LLM(name_of(self.size, args), max_model_len=length, **settings)
        params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
        llm.generate([[3 + i % 500 for i in range(length - 2)]], params)
        stats = jax.local_devices()[0].memory_stats() or {}
        print(f"{self.size}: steps of {llm.config.limits.max_batch_tokens}, {stats}", flush=True)
        return stats.get("peak_bytes_in_use", math.nan) / GIB


def speed(work: Work, least: float) -> Row:
    return ratio(work._replace(format="bf16"), work, least=least)


def peak(job: Capped) -> Row:
    return Row((job,), float, most=job.gibibytes)


ROWS = {
    "memory-E4B": peak(Capped("E4B", 7, "int8")),
    "memory-26B": peak(Capped("26B-A4B", 22, None)),
    "memory-31B": peak(Capped("31B", 22, "int8")),
    "int4-decode-E4B": speed(Work("E4B", 1, "int4"), 1.75),
    "int4-decode-26B": speed(Work("26B-A4B", 1, "int4"), 1.35),
    "int4-decode-31B": speed(Work("31B", 1, "int4"), 2.4),
    "int4-batch32-E4B": speed(Work("E4B", 32, "int4"), 1.2),
    "int4-prefill-E4B": speed(Work("E4B", 0, "int4"), 0.9),
    "fp8-decode-E4B": speed(Work("E4B", 1, "fp8"), 1.35),
    "fp8-int8-head-decode-E4B": speed(Work("E4B", 1, "fp8+int8"), 1.35),
    "w8a8-prefill-E4B": speed(Work("E4B", 0, "w8a8"), 1.3),
    "w8a8-prefill-31B": speed(Work("31B", 0, "w8a8"), 1.45),
}

if __name__ == "__main__":
    main(__doc__, ROWS)
