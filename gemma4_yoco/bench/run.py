"""One benchmark run."""

import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from gemma4_yoco.bench import candidates
from gemma4_yoco.bench.candidates import Candidate
from gemma4_yoco.bench.ceilings import measure_ceilings
from gemma4_yoco.bench.timing import interleaved_medians
from gemma4_yoco.checkpoint.to_transformers import import_peer, transformers_model
from gemma4_yoco.llm import LLM
from gemma4_yoco.models import cost
from kv_layout import Layout

FORMAT_VERSION = 1
_GRAPH_WARM_UPS = 3  # torch compiles a step, then runs it, and only then records its CUDA graph


@dataclass(frozen=True)
class Workload:
    prompt_lens: Sequence[int]  # for the time to the first token, one prompt at a time
    batch_sizes: Sequence[int]  # for decode
    context: int  # decode's prompts
    decode_steps: int
    repeats: int
    seconds: float = 0  # a comparison that takes less is repeated more often


def run(
    settings: dict[str, Any],
    load: Workload,
    *,
    compare: bool,
    against_eager: bool,
    against_compiled: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Times `LLM(**settings)` and, with `compare`, the other layout and fast prefill switched."""
    if against_eager or against_compiled:
        import_peer()
    report = _time_candidates(settings, load, compare, against_eager, against_compiled, say)
    gc.collect()  # the engines may have filled the device
    # A CPU would take minutes over the ceilings.
    ceilings = None if jax.default_backend() == "cpu" else measure_ceilings()._asdict()
    return report | {"ceilings": ceilings}


def _time_candidates(
    settings: dict[str, Any],
    load: Workload,
    compare: bool,
    against_eager: bool,
    against_compiled: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    longest = max(max(load.prompt_lens), load.context + load.decode_steps) + 1
    settings = settings | {
        "prefix_cache": False,
        "max_model_len": settings.get("max_model_len") or longest,
        "max_num_seqs": settings.get("max_num_seqs") or max(load.batch_sizes),
    }
    layout, fast = settings["kv_layout"], settings["fast_prefill"]
    llm = LLM(**settings, progress=True)
    model, llms = llm.model, [llm]
    field = [candidates.ours(llm, layout, fast)]
    if compare:
        (other,) = set(Layout) - {layout}
        for its_layout, its_fast in ((other.value, fast), (layout, not fast)):
            changes: dict[str, Any] = {
                "model": llm,
                "kv_layout": its_layout,
                "fast_prefill": its_fast,
            }
            llms.append(LLM(**settings | changes))
            field.append(candidates.ours(llms[-1], its_layout, its_fast, its_layout != layout))
    rng = np.random.default_rng(0)

    def seconds(candidate: Candidate, batch: int, length: int, tokens: int) -> float:
        prompts = rng.integers(model.config.vocab_size, size=(batch, length))
        start = time.perf_counter()
        candidate.generate(prompts, tokens)
        return time.perf_counter() - start

    def first_token(length: int, candidate: Candidate) -> float:
        return seconds(candidate, 1, length, 1)

    def decode_step(batch: int, candidate: Candidate) -> float:
        whole = seconds(candidate, batch, load.context, 1 + load.decode_steps)
        return (whole - seconds(candidate, batch, load.context, 1)) / load.decode_steps

    def compare_times(
        measure: Callable[..., float], size: int, field: list[Candidate]
    ) -> dict[Candidate, float]:
        measures = {candidate: partial(measure, size, candidate) for candidate in field}
        return interleaved_medians(measures, load.repeats, seconds=load.seconds, rest=True)

    def warm_up(candidate: Candidate) -> None:
        calls = [(1, length, 1) for length in load.prompt_lens]
        for batch in load.batch_sizes if candidate.decodes else ():
            calls += [(batch, load.context, tokens) for tokens in (1, 1 + load.decode_steps)]
        candidate.precompile(calls)
        for call in calls:
            seconds(candidate, *call)

    say("Compiling and warming up")
    start = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        list(pool.map(warm_up, field))
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "model": str(settings["model"]),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "dtype": model.dtype.name,
        "attention": llm.attention,
        "warm_up_seconds": time.perf_counter() - start,
        "weight_bytes": model.nbytes,
        "pool_bytes": sum(each.engine.runner.cache.nbytes for each in llms),
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "first_token": [],
        "decode": [],
    }
    if against_eager or against_compiled:
        say("Loading transformers")
        if caveat := candidates.transformers_caveat():
            say(caveat)
        device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        peer = transformers_model(llm.config.checkpoint, model.dtype.name, device)
    if against_eager:
        field.append(candidates.transformers(peer))
        warm_up(field[-1])

    for length in load.prompt_lens:
        say(f"Timing the first token after {length}")
        medians = compare_times(first_token, length, field)
        for candidate, median in medians.items():
            flops = cost.prefill_flops(model.config, length, candidate.fast_prefill)
            report["first_token"].append(
                {"setting": candidate.name, "tokens": length, "seconds": median, "flops": flops}
            )
    if against_compiled:  # its prefill is not compiled, so only its decode is timed
        say("Compiling transformers, which takes minutes")
        field.append(candidates.compiled_transformers(peer, load.context + load.decode_steps + 1))
        for batch in [*load.batch_sizes] * _GRAPH_WARM_UPS:
            decode_step(batch, field[-1])
    context = load.context + load.decode_steps // 2
    for batch in load.batch_sizes:
        say(f"Timing decode at batch {batch}")
        read = cost.decode_bytes(model.config, llm.engine.geometry, batch, context)
        decoders = [candidate for candidate in field if candidate.decodes]
        medians = compare_times(decode_step, batch, decoders)
        for candidate, median in medians.items():
            report["decode"].append(
                {"setting": candidate.name, "batch": batch, "seconds": median, "bytes": read}
            )
    return report
