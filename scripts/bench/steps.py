"""Times single steps of published shapes, with no engine around them.

Every program has a process of its own, and all compile side by side, from shapes alone. Then each
takes the GPU in turn, makes up its weights, and is timed. Decode is a jitted loop of greedy steps
at 1,024 tokens of context, less a loop of one. Its kernels are chained, as the engine's are.
"""

import argparse
import math
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from targets import Target

CONTEXT = 1024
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
    format: str = "bf16"
    attention: str = "mosaic"
    layout: str = "page-major"

    @property
    def is_chained(self) -> bool:
        return self.batch > 0 and self.attention != "xla"

    def measure(self, args: argparse.Namespace, wait_for_turn: Callable[[], None]) -> float:
        """Seconds for a step, or for the first token."""
        import jax

        from gemma4_yoco.runtime import compilation, device
        from pallas_kernels.chains.launch import loading
        from pallas_kernels.chains.link import link

        device.start(0.95)  # 31B in bfloat16 takes more of an H100 than JAX's own share
        function, *shapes, steps = program_of(self, args)
        if args.lower:
            function.trace(*shapes, steps).lower(lowering_platforms=("cuda",))
            return math.nan
        lowered = function.lower(*shapes, steps)
        place = jax.device_put(0).sharding
        with loading(link(lowered) if self.is_chained and compilation.can_chain(place) else {}):
            compiled = lowered.compile()
        fillers = jax.tree.map(lambda x: filler(x.shape, x.dtype), shapes)
        wait_for_turn()
        return seconds_of(compiled, *jax.tree.map(lambda fill: fill(), fillers), steps)


class Row(NamedTuple):
    """A target's value, from the figures of some jobs. Each job has a `measure`, as `Work` does."""

    jobs: tuple[Any, ...]
    value: Callable[..., float]
    least: float | None = None
    most: float | None = None


def ratio(first: Any, second: Any, **bounds: float) -> Row:
    return Row((first, second), lambda a, b: a / b, **bounds)


def name_of(size: str, args: argparse.Namespace) -> str:
    preset = "tiny" if args.tiny else f"gemma-4-{size}" if size[-1] == "B" else size
    return f"random:{preset}"


def program_of(work: Work, args: argparse.Namespace) -> tuple[Any, Any, Any, int]:
    """A jitted function of a model, a cache and a count of steps; their shapes; the most steps."""
    import jax
    import jax.numpy as jnp

    from gemma4_yoco.checkpoint import open_checkpoint
    from gemma4_yoco.functional import static_cache
    from gemma4_yoco.models.model import Model
    from gemma4_yoco.models.registry import abstract_model
    from gemma4_yoco.runtime.compilation import compiler_options
    from kv_layout import Geometry, Layout
    from pallas_kernels import Backend

    checkpoint = open_checkpoint(name_of(work.size, args), **FORMATS[work.format])
    decoder = jax.tree.map(lambda spec: spec.struct("bfloat16"), abstract_model(checkpoint.config))
    prompt, context, steps = (64, 16, 2) if args.tiny else (8192, CONTEXT, 33)
    geometry = Geometry(checkpoint.config.cache_groups, Layout(work.layout))
    sizes = (work.batch, context + steps, 1) if work.batch else (1, prompt, prompt)
    shape = static_cache.CacheShape(
        geometry, Backend("xla" if args.tiny else work.attention), *sizes
    )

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

    options = compiler_options(concurrent=work.is_chained)
    # The unused lengths give their buffer too. At a new address, XLA would update its CUDA graph.
    jit = partial(jax.jit, donate_argnums=1, keep_unused=True, compiler_options=options)
    function = jit(decode if work.batch else first_token)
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


def seconds_of(compiled: Any, model: Any, cache: Any, steps: int) -> float:
    import jax

    from gemma4_yoco.bench.timing import interleaved_medians

    def lap(count: int) -> float:
        nonlocal cache
        start = time.perf_counter()
        logits, cache = jax.block_until_ready(compiled(model, cache, count))
        seconds = time.perf_counter() - start
        if not math.isfinite(jax.device_get(logits).sum()):
            raise RuntimeError("the logits are not finite")
        return seconds

    def median(count: int, laps: int) -> float:
        return interleaved_medians({count: partial(lap, count)}, laps, rest=True)[count]

    median(1, laps=2)  # to warm up
    one = median(1, laps=3)
    return one if steps == 1 else (median(steps, laps=3) - one) / (steps - 1)


def _serve(job: Any, args: argparse.Namespace, parent: Connection) -> None:
    def wait_for_turn() -> None:
        parent.send(None)
        parent.recv()

    try:
        parent.send(job.measure(args, wait_for_turn))
    except Exception:
        print(f"{job} failed: {traceback.format_exc(limit=-6)}", file=sys.stderr, flush=True)


def _measure(jobs: Iterable[Any], args: argparse.Namespace) -> dict[Any, float]:
    """The figure of each job that has not failed."""
    context, started, figures = get_context("spawn"), {}, {}
    for job in dict.fromkeys(jobs):
        ours, theirs = context.Pipe()
        started[job] = ours, context.Process(target=_serve, args=(job, args, theirs), daemon=True)
        started[job][1].start()
        theirs.close()

    def waits(job: Any) -> bool:
        """Takes its next message: None if it waits for its turn, and then its figure."""
        pipe, process = started[job]
        try:
            if (figure := pipe.recv()) is None:
                return True
            figures[job] = figure
            print(f"{figure:12.5g}  {job}", flush=True)
        except EOFError:
            pass
        process.join()  # which frees its memory
        return False

    for job in list(filter(waits, started)):
        started[job][0].send(None)
        waits(job)
    return figures


def main(about: str | None, rows: dict[str, Row]) -> None:
    """Exits with 1 if a job failed. A missed target is a result, not a failure."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--only", default="", help=f"a pattern for: {', '.join(rows)}")
    parser.add_argument("--tiny", action="store_true", help="check the script; no figure counts")
    parser.add_argument("--lower", action="store_true", help="only lower the programs for CUDA")
    args = parser.parse_args()
    if not (chosen := {name: row for name, row in rows.items() if re.search(args.only, name)}):
        sys.exit(f"--only {args.only} matches none of: {', '.join(rows)}")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jobs = [job for row in chosen.values() for job in row.jobs]
    figures = _measure(jobs, args)
    for name, row in chosen.items():
        value = row.value(*(figures.get(job, math.nan) for job in row.jobs))
        target = Target(name, None if math.isnan(value) else value, row.least, row.most)
        print(f"{'tiny' if args.tiny else target.verdict:<12} {target}", flush=True)
    sys.exit(not figures.keys() >= set(jobs))
