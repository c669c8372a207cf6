"""Serving begins with a few programs, while the rest compile in the background."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.bench.client import Client
from gemma4_yoco.engine import programs
from gemma4_yoco.engine.async_engine import AsyncEngine
from gemma4_yoco.engine.batching import Packer
from gemma4_yoco.engine.memory import Limits
from gemma4_yoco.engine.programs import Executables, Pipeline, program
from scripts.bench.soak import metrics
from tests.gemma4_yoco.engine.test_async_engine import ask, collect, ids, submit
from tests.gemma4_yoco.goldens import GOLDENS, GREEDY, assert_close, goldens_of, poisoned


@pytest.mark.parametrize(("seqs", "tokens"), [(1, 16), (3, 100), (128, 8192), (600, 2048)])
def test_a_few_common_shapes_hold_every_step_that_scores_no_prompt(seqs, tokens):
    packer = Packer(Limits(4096, seqs, tokens, {}, draft_tokens=3), None)
    common, lone, decodes, prompts, scored = groups = packer.shapes_by_need()
    assert sorted(map(repr, packer.shapes())) == sorted(repr(s) for own in groups for s in own)
    assert len(common) <= 4 and len(lone) <= 6
    assert all(any(larger.holds(shape) for larger in common) for shape in lone + decodes + prompts)
    assert all(map(max(scored).holds, scored))


def test_early_requests_are_answered_and_a_failure_in_the_background_stops_the_engine(
    compilations, monkeypatch, caplog
):
    llm = LLM(GOLDENS / "llama", dtype="float32", max_num_seqs=4, max_batch_tokens=32)
    engine, goldens = AsyncEngine(llm.engine, llm.inputs), goldens_of("llama")
    engine.warm_up(common_only=True)
    poisoned(llm)
    compilations.clear()
    jobs = [submit(engine, golden.prompt)[1] for golden in goldens[:2]]
    engine.start()
    try:
        assert [ids(collect(job)) for job in jobs] == [g.greedy.tolist() for g in goldens[:2]]
        assert not compilations

        prompt, greedy = goldens[0].prompt, goldens[0].greedy[:3]
        _, generated = ask(engine, prompt)
        request, _ = ask(engine, [*prompt, *greedy], replace(GREEDY, prompt_logprobs=0))
        scores = [token.logprob for token in request.prompt_tokens[-3:]]
        assert_close(scores, [token.logprob for token in generated[:3]])

        monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _: 1 / 0)
        engine.compile_rest()
        engine._thread.join(60)
        assert isinstance(engine.failure, ZeroDivisionError) and "failed to compile" in caplog.text
        with pytest.raises(RuntimeError, match="has stopped"):
            submit(engine, prompt)
    finally:
        engine.stop()


def test_a_program_that_another_thread_is_compiling_is_compiled_once(monkeypatch):
    begun, finish, calls = threading.Event(), threading.Event(), []
    compile_now = jax.stages.Lowered.compile

    def compile_slowly(lowered):
        calls.append(lowered)
        begun.set()
        finish.wait(60)
        return compile_now(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_slowly)
    double, values = program()(lambda x: {"y": 2 * x}), {"x": np.arange(3, dtype=np.int32)}
    executables = Executables(jax.device_put(values["x"]).sharding, ())
    with ThreadPoolExecutor() as threads:
        threads.submit(executables.precompile, [Pipeline([double], values)])
        assert begun.wait(60)
        threading.Timer(0.3, finish.set).start()
        assert executables.run(double, values)["y"].tolist() == [0, 2, 4]
    assert len(calls) == 1


ENDLESS_COMPILER = """
import signal, sys, time
from gemma4_yoco.cli import main
from gemma4_yoco.engine.core import Engine
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
Engine._compile = lambda *_, quiet=False: time.sleep(600 * quiet)
sys.exit(main("serve random:tiny --port 0 --max-model-len 512".split()))
"""


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 0), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)],
)
def test_a_signal_does_not_wait_for_the_compiler(number, status):
    command, root = [sys.executable, "-c", ENDLESS_COMPILER], Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("Listening"))
            assert metrics(Client(url))["compiling"] == 1
            process.send_signal(number)
            assert (process.wait(30), process.stderr.read()) == (status, "")
        finally:
            process.kill()


def test_each_engine_links_a_lowering_of_its_own(monkeypatch):
    @program(chained=True)
    def double(x):
        return {"x": 2 * x}

    linked = []
    monkeypatch.setattr(programs, "link", lambda own: linked.append(own.compiler_ir()) or {})
    for _ in range(2):
        executables = Executables(jax.device_put(0).sharding, ())
        executables.chains = True
        assert executables.run(double, {"x": np.ones(1, np.float32)})["x"] == 2
    assert linked[0] is not linked[1]
