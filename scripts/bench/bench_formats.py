"""Times quantised weights against bfloat16, and runs 4-bit models under a cap on GPU memory.

Every program has a process of its own, and all compile side by side, from shapes alone. Then each
takes the GPU in turn, makes up its weights, and is timed. Decode is a jitted loop of greedy steps
at 1,024 tokens of context, less a loop of one. The rows under a cap load and run a whole `LLM`,
while the rest compile.
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from targets import Target

GIB = 2**30
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "int4": {"quantization": "int4", "embedding_quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "fp8+int8": {"quantization": "fp8", "embedding_quantization": "int8"},
    "w8a8": {"quantization": "fp8-w8a8"},
}


class Work(NamedTuple):
    size: str
    batch: int  # of decode; 0 for the first token after a long prompt
    format: str


class Capped(NamedTuple):
    size: str
    gibibytes: int
    tables: str | None


SPEEDS = {  # the work, and the least speed against bfloat16
    "int4-decode-E4B": (Work("E4B", 1, "int4"), 1.5),
    "int4-decode-26B": (Work("26B-A4B", 1, "int4"), 1.35),
    "int4-decode-31B": (Work("31B", 1, "int4"), 2.4),
    "int4-batch32-E4B": (Work("E4B", 32, "int4"), 1.2),
    "int4-prefill-E4B": (Work("E4B", 0, "int4"), 0.9),
    "fp8-decode-E4B": (Work("E4B", 1, "fp8"), 1.35),
    "fp8-int8-head-decode-E4B": (Work("E4B", 1, "fp8+int8"), 1.35),
    "w8a8-prefill-E4B": (Work("E4B", 0, "w8a8"), 1.3),
    "w8a8-prefill-31B": (Work("31B", 0, "w8a8"), 1.45),
}
CAPS = {
    "memory-E4B": Capped("E4B", 7, "int8"),
    "memory-26B": Capped("26B-A4B", 22, None),
    "memory-31B": Capped("31B", 22, "int8"),
}


def name_of(size: str, args: argparse.Namespace) -> str:
    return "random:tiny" if args.tiny else f"random:gemma-4-{size}"


def program_of(work: Work, args: argparse.Namespace) -> tuple[Any, Any, Any, int]:
    """A jitted function of a model, a cache and a count of steps; their shapes; the most steps."""
    import jax
    import jax.numpy as jnp

    from gemma4_yoco.checkpoint import open_checkpoint
    from gemma4_yoco.functional import static_cache
    from gemma4_yoco.models.model import Model
    from gemma4_yoco.models.registry import abstract_model
    from gemma4_yoco.runtime.compilation import compiler_options
    from kv_layout import Geometry
    from pallas_kernels import Backend

    checkpoint = open_checkpoint(name_of(work.size, args), **FORMATS[work.format])
    decoder = jax.tree.map(lambda spec: spec.struct("bfloat16"), abstract_model(checkpoint.config))
    prompt, context, steps = (64, 16, 2) if args.tiny else (8192, 1024, 33)
    geometry = Geometry(checkpoint.config.cache_groups)
    sizes = (work.batch, context + steps, 1) if work.batch else (1, prompt, prompt)
    shape = static_cache.CacheShape(geometry, Backend(args.attention), *sizes)

    def first_token(model: Model, cache: Any, _: Any) -> tuple[Any, Any]:
        tokens = jnp.arange(prompt)[None] * 7919 % checkpoint.config.vocab_size
        cache = type(cache)(cache.kv, jnp.zeros_like(cache.lengths), shape)
        logits, _, cache = static_cache.prefill(
            model, cache, tokens, jnp.array([prompt]), fast=True
        )
        return logits, cache

    def decode(model: Model, cache: Any, count: Any) -> tuple[Any, Any]:
        def step(_: int, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            tokens = carry[0].argmax(axis=1)
            return static_cache.decode(model, carry[1], tokens, jnp.ones(work.batch, bool))

        cache = type(cache)(cache.kv, jnp.full_like(cache.lengths, context), shape)
        return jax.lax.fori_loop(
            0, count, step, (jnp.eye(work.batch, decoder.config.vocab_size), cache)
        )

    function = jax.jit(
        decode if work.batch else first_token, donate_argnums=1, compiler_options=compiler_options()
    )
    shapes = (
        Model.of(decoder, checkpoint.generation),
        jax.eval_shape(lambda: static_cache.empty(shape)),
    )
    return function, *shapes, steps if work.batch else 1


@cache
def filler(shape: tuple[int, ...], dtype: Any) -> Callable[[], Any]:
    """A compiled program that makes an array of noise, small enough to keep a model finite."""
    import jax
    import jax.numpy as jnp

    def fill() -> Any:
        axes = enumerate(
            (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 7)[: len(shape)]
        )
        bits = sum(jax.lax.broadcasted_iota("uint32", shape, i) * jnp.uint32(k) for i, k in axes)
        bits = (bits ^ bits >> 15) * jnp.uint32(0x2C1B3C6D) >> 16
        return (bits if dtype == jnp.uint16 else (bits / 2**15 - 1) / 16).astype(dtype)

    return jax.jit(fill).lower().compile()


def timed(work: Work, args: argparse.Namespace, parent: Connection) -> float:
    """Seconds for a step, or for the first token."""
    import jax

    from gemma4_yoco.runtime import device

    device.start(0.95)  # 31B in bfloat16 takes more of an H100 than JAX's own share
    function, *shapes, steps = program_of(work, args)
    if args.lower:
        function.trace(*shapes, steps).lower(lowering_platforms=("cuda",))
        return math.nan
    compiled = function.lower(*shapes, steps).compile()
    fillers = jax.tree.map(lambda x: filler(x.shape, x.dtype), shapes)
    parent.send(None)
    parent.recv()
    return seconds_of(compiled, *jax.tree.map(lambda fill: fill(), fillers), steps)


def seconds_of(compiled: Any, model: Any, cache: Any, steps: int) -> float:
    import jax

    def lap(count: int) -> float:
        nonlocal cache
        start = time.perf_counter()
        logits, cache = jax.block_until_ready(compiled(model, cache, count))
        seconds = time.perf_counter() - start
        if not math.isfinite(jax.device_get(logits).sum()):
            raise RuntimeError("the logits are not finite")
        time.sleep(min(2 * seconds, 0.1))  # for a GPU at its power limit
        return seconds

    lap(1), lap(1)
    one = statistics.median(lap(1) for _ in range(3))
    if steps == 1:
        return one
    return (statistics.median(lap(steps) for _ in range(3)) - one) / (steps - 1)


def capped(row: Capped, args: argparse.Namespace, _: Connection) -> float:
    """The peak of GPU memory in GiB, for a prompt and completion of 8,192 tokens together."""
    import jax

    from gemma4_yoco import LLM, SamplingParams

    settings: dict[str, Any] = {"quantization": "int4", "embedding_quantization": row.tables}
    if not args.tiny:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # one region, as a user has it
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        mebibytes = int(subprocess.check_output(query, text=True).split()[0])
        settings["gpu_memory_utilization"] = row.gibibytes * 1024 / mebibytes
    length = 32 if args.tiny else 8192
    llm = LLM(name_of(row.size, args), max_model_len=length, attention=args.attention, **settings)
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
    llm.generate([[3 + i % 500 for i in range(length - 2)]], params)
    stats = jax.local_devices()[0].memory_stats() or {}
    print(f"{row.size}: steps of {llm.config.limits.max_batch_tokens}, {stats}", flush=True)
    return stats.get("peak_bytes_in_use", math.nan) / GIB


def serve(job: Work | Capped, args: argparse.Namespace, parent: Connection) -> None:
    try:
        measure: Any = timed if isinstance(job, Work) else capped
        parent.send(measure(job, args, parent))
    except Exception:
        print(f"{job} failed: {traceback.format_exc(limit=-6)}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"a pattern for: {', '.join(SPEEDS | CAPS)}")
    parser.add_argument("--attention", help="the backend; mosaic by default, and xla if tiny")
    parser.add_argument("--tiny", action="store_true", help="check the script; no figure counts")
    parser.add_argument("--lower", action="store_true", help="only lower the programs for CUDA")
    args = parser.parse_args()
    args.attention = args.attention or ("xla" if args.tiny else "mosaic")
    speeds = {name: row for name, row in SPEEDS.items() if re.search(args.only, name)}
    caps = {
        name: row for name, row in CAPS.items() if re.search(args.only, name) and not args.lower
    }
    if not (speeds or caps):
        sys.exit(f"--only {args.only} matches none of: {', '.join(SPEEDS | CAPS)}")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    works = [each for work, _ in speeds.values() for each in (work._replace(format="bf16"), work)]
    context, began, jobs, results = get_context("spawn"), time.perf_counter(), {}, {}
    for job in dict.fromkeys([*caps.values(), *works]):
        ours, theirs = context.Pipe()
        jobs[job] = ours, context.Process(target=serve, args=(job, args, theirs), daemon=True)
        jobs[job][1].start()
        theirs.close()

    def finish(job: Work | Capped) -> None:
        """Takes its next message: None once it has compiled, and then its figure."""
        pipe, process = jobs[job]
        try:
            results[job] = pipe.recv()
        except EOFError:
            results[job] = failures[job] = math.nan
        if results[job] is not None:
            process.join()  # which frees its memory
            print(f"{time.perf_counter() - began:4.0f} s  {job}: {results[job]:.5g}", flush=True)

    failures: dict[Work | Capped, float] = {}
    for job in jobs:
        finish(job)
    for name, row in caps.items():
        show(Target(f"{name}: peak GiB at 8k", results[row], most=row.gibibytes))
    for name, (work, least) in speeds.items():
        for job in (plain := work._replace(format="bf16"), work):
            if results[job] is None:
                jobs[job][0].send(None)
                finish(job)
        show(Target(f"{name}: speed ÷ bfloat16's", results[plain] / results[work], least))
    sys.exit(bool(failures))


def show(target: Target) -> None:
    target = target._replace(value=None) if math.isnan(target.value or 0) else target
    print(f"{target.verdict:<12} {target}", flush=True)


if __name__ == "__main__":
    main()
