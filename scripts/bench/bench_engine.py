"""Times the engine at E4B's shape: batching, page transfers, drafts and FP8, against their targets.

Whatever is timed has run before, and a compilation during a timing is an error.
"""

import argparse
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import bench_kernels
import jax
import jax.numpy as jnp
import numpy as np
from kernel_work import Work, decode
from scipy.optimize import brentq
from targets import Results, Section, Target, parser_for, run

from gemma4_yoco import LLM, generate
from gemma4_yoco.bench.candidates import greedy
from gemma4_yoco.bench.latency import Timing, summarise
from gemma4_yoco.bench.timing import interleaved_medians
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.engine.async_engine import AsyncEngine, Request, Token
from gemma4_yoco.runtime.device import GIB
from kv_layout import Cache, Geometry, Layout, Pool
from kv_layout.offload import HostTier, Restore, make_transfers

DRAFT_TOKENS = 4
rng = np.random.default_rng(0)


class Sizes(NamedTuple):
    model: str = "random:gemma-4-E4B"
    assistant: str = "random:gemma-4-E4B-assistant"
    requests: int = 256
    prompt: int = 4096
    output: int = 128
    batch: int = 32
    context: int = 1024
    prefix: int = 32768
    moved_bytes: int = GIB
    pool_bytes: int = 16 * GIB  # of an engine under load; two are alive at once
    chunk: int = 8192
    laps: int = 5


TINY = Sizes("random:tiny", "random:tiny-assistant", 4, 48, 16, 2, 16, 128, 2**22, 2**24, 32, 1)


def sizes_of(args: argparse.Namespace) -> Sizes:
    sizes = TINY if args.tiny else Sizes()
    return sizes._replace(assistant=args.draft or sizes.assistant)


def prompts_for(llm: LLM, count: int, length: int) -> np.ndarray:
    return rng.integers(llm.model.config.vocab_size, size=(count, length))


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


@contextmanager
def nothing_compiles() -> Iterator[None]:
    events: list[str] = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    if count := events.count("/jax/core/compile/backend_compile_duration"):
        raise RuntimeError(f"{count} programs compiled during a timing")


def compare_times(measures: dict[str, Callable[[], float]], laps: int) -> dict[str, float]:
    """Each one's median. They take turns, after one lap to warm up."""
    interleaved_medians(measures, 1, rest=True)
    with nothing_compiles():
        return interleaved_medians(measures, laps, rest=True)


def serve_all(llm: LLM, prompts: np.ndarray, tokens: int) -> list[Timing]:
    """Every request is there from the start, so each run takes the same steps."""
    engine, times = AsyncEngine(llm.engine, llm.inputs), [[] for _ in prompts]
    ended, errors = threading.Semaphore(0), []

    def on_token(own: list[float], token: Token) -> None:
        own.append(time.perf_counter())
        if token.finish_reason:
            ended.release()

    def on_error(error: BaseException) -> None:
        errors.append(error)
        ended.release()

    for prompt, own in zip(prompts, times, strict=True):
        engine.submit(Request(prompt, greedy(tokens), partial(on_token, own), on_error))
    start = time.perf_counter()
    engine.start()
    for _ in prompts:
        ended.acquire()
    engine.stop()
    if errors:
        raise errors[0]
    return [Timing(start, own[0], own[-1], len(own), 0) for own in times]


def fast_prefill(args: argparse.Namespace) -> Results:
    sizes = sizes_of(args)
    settings = {"max_model_len": sizes.prompt + sizes.output, "max_batch_tokens": sizes.chunk}
    settings |= {"kv_cache_bytes": sizes.pool_bytes, "prefix_cache": False}
    on = LLM(sizes.model, **settings)
    prompts, figures = prompts_for(on, sizes.requests, sizes.prompt), {}
    for name, llm in {"on": on, "off": LLM(on, **settings, fast_prefill=False)}.items():
        serve_all(llm, prompts, sizes.output)
        with nothing_compiles():
            figures[name] = summarise(serve_all(llm, prompts, sizes.output))
    rate, wait = (
        {name: read(own) for name, own in figures.items()}
        for read in (lambda f: f["tokens_per_second"], lambda f: f["first_token_seconds"]["p99"])
    )
    return figures, [
        Target("throughput: fast prefill on ÷ off", rate["on"] / rate["off"], 1.3),
        Target("p99 first token: fast prefill on ÷ off", wait["on"] / wait["off"], most=1),
    ]


def engine_for(sizes: Sizes, model: str | LLM, batch: int, context: int, **settings: Any) -> LLM:
    limits = {"max_model_len": context + 2 * sizes.output, "max_num_seqs": batch}
    return LLM(model, **limits, max_batch_tokens=sizes.chunk, prefix_cache=False, **settings)


def engine_step(llm: LLM, prompts: np.ndarray, tokens: int) -> float:
    """A long call less a short one, over the steps between. A draft step may give several."""

    def call(count: int) -> tuple[float, float]:
        start = time.perf_counter()
        first = llm.generate(prompts, greedy(count))[0]
        return time.perf_counter() - start, (count - 1) / (first.accepted_length or 1)

    seconds, steps = np.subtract(call(2 * tokens), call(tokens))
    return float(seconds / steps)


def overhead(args: argparse.Namespace) -> Results:
    sizes = sizes_of(args)
    llm = engine_for(sizes, sizes.model, sizes.batch, sizes.context)
    prompts, tokens = prompts_for(llm, sizes.batch, sizes.context), sizes.output

    def loop_step() -> float:
        # Both lengths fall in one bucket, so they run one program.
        more, fewer = 2 * tokens, tokens + 1
        long, short = (
            timed(partial(generate, llm.model, prompts, greedy(n))) for n in (more, fewer)
        )
        return (long - short) / (more - fewer)

    steps = {"engine": partial(engine_step, llm, prompts, tokens), "jitted loop": loop_step}
    seconds = compare_times(steps, sizes.laps)
    ratio = seconds["engine"] / seconds["jitted loop"]
    return seconds, [Target("decode step at batch 32: engine ÷ jitted loop", ratio, most=1.1)]


def geometry_of(sizes: Sizes) -> Geometry:
    return Geometry(open_checkpoint(sizes.model).config.cache_groups)


def transfer_rates(geometry: Geometry, sizes: Sizes) -> dict[str, float]:
    """Bytes a second for a random quarter of a pool's pages, to the host and back to others."""
    [group] = geometry.groups
    count = sizes.moved_bytes // geometry.page_bytes(group)
    data = jax.random.normal(jax.random.key(0), geometry.pool_shape(group, 4 * count), jnp.bfloat16)
    data = jax.device_put(data, data.sharding)  # committed, as it is after a restore
    cache = Cache({group.name: Pool(data, group, geometry.layout)})
    sources, targets = rng.permutation(4 * count)[: 2 * count].reshape(2, -1)
    tier = HostTier(geometry, {group.name: 4 * count}, capacity=4 * sizes.moved_bytes)
    keys = [page.tobytes() for page in sources]
    offloads = tier.save(group.name, zip(sources, keys, strict=True), count)
    restores = tier.restores([tier.use(group.name, key) for key in keys], list(targets))

    def offload() -> Any:
        for each in offloads:  # as evicting them from the tier would, so pinned memory is reused
            each.block.pages = None
        make_transfers(cache, offloads)
        return [each.block.pages for each in offloads]

    def restore() -> Any:
        nonlocal cache
        return (cache := make_transfers(cache, restores))

    seconds = compare_times({f.__name__: partial(timed, f) for f in (offload, restore)}, sizes.laps)
    pages = partial(jnp.take, cache[group.name].data, axis=geometry.layout.order(0, 1)[0])
    if not jnp.array_equal(pages(sources), pages(targets)):
        raise AssertionError(f"{geometry.layout}: the pages changed on the way")
    return {way: count * geometry.page_bytes(group) / own for way, own in seconds.items()}


def transfers(args: argparse.Namespace) -> Results:
    sizes = sizes_of(args)
    block = jax.random.bits(jax.random.key(0), (sizes.moved_bytes // 4,))
    host, device = (block.sharding.with_memory_kind(kind) for kind in ("pinned_host", "device"))
    copies = {"offload": (block, host), "restore": (jax.device_put(block, host), device)}
    plain = compare_times(
        {w: partial(timed, partial(jax.device_put, *c)) for w, c in copies.items()}, sizes.laps
    )
    figures, targets = {"plain": {way: block.nbytes / own for way, own in plain.items()}}, []
    for group in geometry_of(sizes).groups:
        for layout in Layout:
            name = f"{group.name} pages, {layout}"
            figures[name] = transfer_rates(Geometry((group,), layout), sizes)
            for way, rate in figures[name].items():
                share = rate / figures["plain"][way]
                targets.append(Target(f"{way} of {name}: share of one plain copy", share, 0.8))
    return {"bytes_per_second": figures}, targets


def host_prefix(args: argparse.Namespace) -> Results:
    """The pools hold two prompts, so three more push all of one out to the host."""
    sizes = sizes_of(args)
    settings = {"max_model_len": sizes.prefix + 32, "max_batch_tokens": sizes.chunk}
    llm = LLM(sizes.model, **settings, max_num_seqs=1, host_cache_bytes=16 * sizes.moved_bytes)
    runner, made = llm.engine.runner, []
    transfer = runner.transfer
    runner.transfer = lambda transfers: made.extend(transfers) or transfer(transfers)

    def first_token(prompt: np.ndarray, cached: int) -> float:
        time.sleep(0.1)  # for the last prompt's offloads to end
        made.clear()
        start = time.perf_counter()
        [completion] = llm.generate(prompt, greedy(1))
        seconds = time.perf_counter() - start
        pages = sum((each.targets >= 0).sum() for each in made if isinstance(each, Restore))
        if completion.cached_tokens != cached or pages * llm.engine.geometry.page_size < cached:
            raise AssertionError(
                f"{completion.cached_tokens} cached tokens, {pages} pages restored"
            )
        return seconds

    def restored() -> float:
        history = prompts_for(llm, 4, sizes.prefix + 1)
        for prompt in history:
            first_token(prompt, cached=0)
        return first_token(history[0], cached=sizes.prefix)

    # Recomputing is timed without a prefix cache, so that it pays for no offloading.
    plain = LLM(llm, **settings, max_num_seqs=1, prefix_cache=False)
    prompt = prompts_for(llm, 1, sizes.prefix + 1)
    recomputed = partial(timed, lambda: plain.generate(prompt, greedy(1))[0].token_ids)
    seconds = compare_times({"restored": restored, "recomputed": recomputed}, sizes.laps)
    ratio = seconds["recomputed"] / seconds["restored"]
    return seconds, [Target("first token after 32k: recomputed ÷ restored", ratio, 5)]


def drafts(
    args: argparse.Namespace, count: int = DRAFT_TOKENS, most: float = 1.4, **formats: str
) -> Results:
    """Random weights say nothing about acceptance, so this gives a cost and not a speed-up."""
    sizes = sizes_of(args)
    plain = engine_for(sizes, sizes.model, 1, sizes.prompt, **formats)
    drafting = engine_for(
        sizes, plain, 1, sizes.prompt, draft=sizes.assistant, num_draft_tokens=count
    )
    step = partial(engine_step, prompts=prompts_for(plain, 1, sizes.prompt), tokens=sizes.output)
    seconds = compare_times(
        {"plain": partial(step, plain), "drafting": partial(step, drafting)}, sizes.laps
    )
    cost = seconds["drafting"] / seconds["plain"]
    figures = seconds | {"draft": sizes.assistant, "break_even_rate": break_even_rate(cost, count)}
    print(f"break-even acceptance rate: {figures['break_even_rate']}")
    return figures, [
        Target(f"drafting and verifying {count} tokens ÷ a plain step", cost, most=most)
    ]


def int4_drafts(args: argparse.Namespace) -> Results:
    return drafts(args, 6, 1.45, quantization="int4", embedding_quantization="int4")


def break_even_rate(cost: float, count: int) -> float | None:
    """If each draft is accepted with probability a, a step gives 1 + a + ... + a^k tokens."""
    if cost > count + 1:
        return None
    return brentq(lambda a: sum(a**n for n in range(count + 1)) - max(cost, 1), 0, 1)


def fp8_weights(args: argparse.Namespace) -> Results:
    sizes = sizes_of(args)
    llms = {
        name: engine_for(sizes, sizes.model, 1, sizes.context, dtype="bfloat16", quantization=form)
        for name, form in (("bfloat16", None), ("fp8", "fp8"))
    }
    prompts = prompts_for(llms["fp8"], 1, sizes.context)
    steps = {name: partial(engine_step, llm, prompts, sizes.output) for name, llm in llms.items()}
    seconds = compare_times(steps, sizes.laps)
    ratio = seconds["bfloat16"] / seconds["fp8"]
    return seconds, [Target("decode step at batch 1: speed with FP8 weights ÷ without", ratio, 1.4)]


def fp8_kv(args: argparse.Namespace) -> Results:
    wide = geometry_of(sizes_of(args))
    narrow, figures, targets = replace(wide, kv_dtype="fp8"), {}, []
    for group in wide.kv_groups:
        ratio = wide.page_bytes(group) / narrow.page_bytes(group)
        targets.append(Target(f"{group.name} tokens in a pool: FP8 ÷ bfloat16", ratio, 1.9))
    for work in (Work(decode(64, 8192), 256), Work(decode(64, 8192), 512)):
        prepare = partial(bench_kernels.prepare, work.shrunk() if args.tiny else work, wide.layout)
        timers = {"bfloat16": prepare(), "fp8": prepare("fp8")}
        figures[str(work)] = seconds = compare_times(timers, laps=5)
        ratio = seconds["bfloat16"] / seconds["fp8"]
        targets.append(Target(f"{work}: speed with FP8 KV ÷ without", ratio, 1.4))
    return figures, targets


SECTIONS: dict[str, Section] = {
    section.__name__.replace("_", "-"): section
    for section in (
        fast_prefill,
        overhead,
        transfers,
        host_prefix,
        drafts,
        int4_drafts,
        fp8_weights,
        fp8_kv,
    )
}

if __name__ == "__main__":
    parser = parser_for(__doc__, SECTIONS)
    parser.add_argument("--draft", help=f"in place of {Sizes().assistant}")
    run(SECTIONS, parser.parse_args())
