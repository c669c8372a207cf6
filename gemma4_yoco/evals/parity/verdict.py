"""How far one setting is from the baseline on one prompt, and whether rounding explains it."""

from typing import Literal, NamedTuple

import numpy as np

from gemma4_yoco.engine.output import Completion
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.evals.parity.baselines import Trace

FLOAT32_TOLERANCE = 2e-3
# Two sound runs round independently, which puts them about 1.4 such errors apart.
_ERRORS_ALLOWED = 4

type Finding = Literal["same", "near-tie", "inconclusive", "fault"]


class Verdict(NamedTuple):
    verdict: Finding
    first_difference: int | None  # the first step whose greedy token is not the baseline's
    margin: float | None  # by how much the baseline preferred its own token there
    max_logprob_difference: float
    kl: float  # from the baseline, in nats, at the worst step
    tolerance: float


def rounding_tolerances(rounded: list[Trace], exact: list[Trace]) -> list[float]:
    """For each prompt, from the baseline's own error against itself in plain float32."""
    errors = [np.abs(a.logprobs - b.logprobs).max() for a, b in zip(rounded, exact, strict=True)]
    if not np.isfinite(errors).all():
        raise CheckpointError("the baseline itself gives NaN or infinity; check the weights")
    # One prompt's error may be small by luck.
    return (_ERRORS_ALLOWED * np.maximum(errors, np.median(errors))).tolist()


def judge(baseline: Trace, prefilled: Trace, decoded: Completion, tolerance: float) -> Verdict:
    """`prefilled` was fed the baseline's tokens, and `decoded` chose its own."""
    expected, actual = baseline.logprobs.astype(np.float64), prefilled.logprobs
    kl = (np.exp(expected) * (expected - actual)).sum(axis=1).max()
    gaps = [np.abs(expected - actual).max()]

    first, margin = None, None
    for step, (token, top) in enumerate(
        zip(decoded.token_ids, decoded.top_logprobs or [], strict=True)
    ):
        gaps.append(np.abs(expected[step, list(top)] - list(top.values())).max())
        if token != baseline.tokens[step]:  # later steps have other contexts
            first, margin = step, float(expected[step].max() - expected[step, token])
            break

    gap = float(np.max(gaps))
    finding: Finding
    # Rounding can move each of two tokens by the tolerance. NaN fails these comparisons.
    if not (gap <= tolerance and (margin is None or margin <= 2 * tolerance)):
        finding = "fault"
    elif np.abs(expected + np.log(expected.shape[1])).max() <= tolerance:
        finding = "inconclusive"  # even a uniform distribution would have passed
    else:
        finding = "same" if first is None else "near-tie"
    return Verdict(finding, first, margin, gap, abs(float(kl)), tolerance)
