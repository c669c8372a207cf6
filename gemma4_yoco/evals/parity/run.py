"""One parity check: a baseline, the tolerance that its own rounding sets, then each setting."""

import gc
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gemma4_yoco.engine.inputs import Prompt
from gemma4_yoco.errors import NonFiniteError, SettingError
from gemma4_yoco.evals.engines import Engines, Setting
from gemma4_yoco.evals.parity import baselines
from gemma4_yoco.evals.parity.baselines import Trace
from gemma4_yoco.evals.parity.prompts import Prompts
from gemma4_yoco.evals.parity.verdict import FLOAT32_TOLERANCE, Verdict, judge, rounding_tolerances
from gemma4_yoco.llm import LLM
from gemma4_yoco.sampling.params import MAX_LOGPROBS, SamplingParams

FORMAT_VERSION = 1
_MOST_LOGPROBS = 2**29  # in one set of traces: 2 GiB on the host
_AT_ONCE = 4  # settings; most of their time goes to compiling, which uses few cores


def run(
    engines: Engines,
    settings: list[Setting],
    prompts: Prompts,
    *,
    steps: int,
    against_transformers: bool = False,
    tolerance: float | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    ids, dtype = list(prompts.values()), engines.dtype.name
    if len(ids) * steps > (most := _MOST_LOGPROBS // engines.checkpoint.config.vocab_size):
        raise SettingError(
            f"{len(ids)} prompts of {steps} steps are more than the {most} distributions that "
            "parity keeps; give fewer prompts, or lower --max-tokens"
        )
    baseline: baselines.Baseline = (
        baselines.transformers if against_transformers else baselines.plain_engine
    )
    name = "transformers" if against_transformers else str(baselines.PLAIN)
    say(f"Running the baseline: {name}")
    traces = baseline(engines, dtype, ids, steps)
    gc.collect()  # its weights must go before the next come
    if tolerance is None and (dtype != "float32" or engines.rounds_to_fp8):
        say("Running it in float32, to measure its rounding error (--tolerance skips this)")
        tolerances = _measured_tolerances(engines, baseline, ids, traces)
        gc.collect()
    else:
        tolerances = [FLOAT32_TOLERANCE if tolerance is None else tolerance] * len(ids)

    seqs = min(len(ids), engines.config.max_num_seqs)
    llms = engines.load(settings, max(map(len, ids)) + steps, max_num_seqs=seqs)
    say(f"Checking {len(settings)} settings")
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        checks = pool.map(lambda llm: check(llm, ids, traces, tolerances), llms.values())
        results = [
            {"setting": str(setting), "prompt": prompt, "tokens": len(prompts[prompt])}
            | {key: _finite(value) for key, value in verdict._asdict().items()}
            for setting, verdicts in zip(settings, checks, strict=True)
            for prompt, verdict in zip(prompts, verdicts, strict=True)
        ]
    findings = [result["verdict"] for result in results]
    return {
        "format": "gemma4-yoco parity",
        "version": FORMAT_VERSION,
        **engines.provenance(),
        "baseline": name,
        "steps": steps,
        "faults": findings.count("fault"),
        "near_ties": findings.count("near-tie"),
        "inconclusive": findings.count("inconclusive"),
        "results": results,
    }


def _measured_tolerances(
    engines: Engines, baseline: baselines.Baseline, prompts: list[Prompt], traces: list[Trace]
) -> list[float]:
    """Transformers rounds nothing to FP8, so for that the plain engine is held to itself."""
    along = prompts, len(traces[0].tokens), [trace.tokens for trace in traces]
    if engines.rounds_to_fp8 and baseline is not baselines.plain_engine:
        baseline = baselines.plain_engine
        traces = baseline(engines, engines.dtype.name, *along)
        gc.collect()
    return rounding_tolerances(traces, baseline(engines.unrounded(), "float32", *along))


def check(
    llm: LLM, prompts: list[Prompt], traces: list[Trace], tolerances: list[float]
) -> list[Verdict]:
    """Prefill gathers several rows of a prompt; generating gathers one, and then decodes."""
    params = SamplingParams(
        max_tokens=len(traces[0].tokens), temperature=0, ignore_eos=True, logprobs=MAX_LOGPROBS
    )
    try:
        prefilled = baselines.follow(llm, prompts, [trace.tokens for trace in traces])
        return list(map(judge, traces, prefilled, llm.generate(prompts, params), tolerances))
    except NonFiniteError:  # where the baseline's were finite
        return [Verdict("fault", None, None, math.nan, math.nan, limit) for limit in tolerances]


def _finite(value: Any) -> Any:
    """None in place of NaN or infinity, which JSON cannot hold."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
