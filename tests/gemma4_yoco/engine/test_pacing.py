"""Launches on a simulated device, with a simulated clock."""

from statistics import mean
from types import SimpleNamespace

import numpy as np
import pytest

from gemma4_yoco.engine import pacing
from gemma4_yoco.engine.batching import Kind, StepShape

STEP = 3.2e-3


def simulate(monkeypatch, seqs, host_seconds, unseen=0.0):
    """The last launches' seconds for a step, and the mean wait of a request that came meanwhile.

    The host takes `host_seconds(i)` for launch `i`, which then needs `unseen` more to begin.
    """
    now = end = 0.0

    def sleep(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(pacing, "perf_counter", lambda: now)
    pacer, running, polls, ends, steps = pacing.Pacer(4, sleep), None, [], [], []
    outputs = [SimpleNamespace(sequence=SimpleNamespace(has_grammar=False))] * seqs
    for i in range(200):
        if running:
            pacer.hold_back(running)
        polls.append(now)
        shape = StepShape(Kind.DECODE, seqs, seqs, True)
        step = SimpleNamespace(shape=shape, outputs=outputs, num_steps=pacer.num_steps)
        sleep(host_seconds(i))
        if running:
            waited_from, now = now, max(now, end)
            pacer.record(running, waited_from)
        launched = polls[-1] + host_seconds(i) + unseen
        running, end = step, max(launched, end) + step.num_steps * STEP
        ends.append(end)
        steps.append(step.num_steps)
    # One that comes after a poll waits for the end of that poll's launch.
    waits = np.array(ends[-51:-1]) - (np.array(polls[-51:-1]) + polls[-50:]) / 2
    return (ends[-1] - ends[-51]) / sum(steps[-50:]), mean(waits)


@pytest.mark.parametrize(("host", "longest"), [(1e-3, 1.5), (3e-3, 2.2), (6e-3, 3.6), (12e-3, 6)])
def test_a_new_request_waits_less_and_the_device_never_does(monkeypatch, host, longest):
    step, wait = simulate(monkeypatch, 8, lambda _: host)
    assert step == pytest.approx(STEP) and wait <= longest * STEP


def test_a_large_batch_stays_a_whole_launch_ahead(monkeypatch):
    assert simulate(monkeypatch, 32, lambda _: 1e-3) == pytest.approx((STEP, 6 * STEP))


def test_a_host_that_slows_down_goes_back_to_long_launches(monkeypatch):
    step, _ = simulate(monkeypatch, 1, lambda i: 1e-3 if i < 100 else 9e-3)
    assert step == pytest.approx(STEP)


def test_late_launches_do_not_make_the_next_ones_later(monkeypatch):
    step, _ = simulate(monkeypatch, 1, lambda _: 1e-3, unseen=1e-3)
    assert step < 1.1 * STEP
