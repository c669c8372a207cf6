"""The benchmark scripts are for a GPU. This runs their cheapest parts at tiny shapes."""

import subprocess
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import jax
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts" / "bench"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return import_module


@pytest.mark.parametrize("name", sorted(file.stem for file in SCRIPTS.glob("*.py")))
def test_every_script_imports(script, name):
    try:
        assert script(name).__doc__
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton", "transformers"):
            raise
        pytest.skip(f"needs {error.name}")


@pytest.mark.parametrize(
    ("value", "verdict"),
    [
        (0.97, "missed"),
        (1, "met"),
        (1.03, "missed"),
        (float("nan"), "missed"),
        (None, "not measured"),
    ],
)
def test_a_figure_is_held_to_both_bounds(script, value, verdict):
    assert script("targets").Target("ratio", value, 0.98, 1.02).verdict == verdict


def test_a_kernel_is_checked_before_it_is_timed(script, monkeypatch):
    kernels = script("bench_kernels")
    args = Namespace(tiny=True, cases="^1x1/1000", sdpa=False, sglang=None, plot=None)
    args.attention = kernels.Backend.MOSAIC
    _, (against_sglang, layouts) = kernels.SECTIONS["E2B"](args)
    assert against_sglang.verdict == "not measured" and layouts.value > 0

    chain = kernels.chain
    monkeypatch.setattr(kernels, "chain", lambda *given: chain(*given)[::-1])  # the wrong layer
    with pytest.raises(AssertionError, match="away from the reference"):
        kernels.SECTIONS["E2B"](args)


def test_the_break_even_rate_gives_as_many_tokens_as_the_step_costs(script):
    rate = script("bench_engine").break_even_rate
    assert rate(1 + 0.5 + 0.25 + 0.125 + 0.0625, 4) == pytest.approx(0.5)
    assert (rate(0.9, 4), rate(5.1, 4)) == (0, None)


def test_weights_are_updated_without_compiling(script):
    _, [target] = script("bench_fine_tuning").update_weights(Namespace(tiny=True))
    assert 0 < target.value < 5


# A call takes 2 ms a token with fast prefill, and twice as long without.
STAND_IN = """
import time
from types import SimpleNamespace as SamplingParams
__version__ = "stand-in"
class LLM:
    def __init__(self, kv_sharing_fast_prefill=False, **_):
        print("a line of its log")
        self.step = 0.002 if kv_sharing_fast_prefill else 0.004
        time.perf_counter = lambda: self.now
        self.now = 0
    def generate(self, prompts, params, use_tqdm):
        self.now += 1 + self.step * params.max_tokens
        return [SamplingParams(outputs=[SamplingParams(token_ids=[0] * params.max_tokens)])]
"""


def test_a_decode_step_is_held_to_the_better_of_vllms_settings(script, monkeypatch, tmp_path):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    bench = script("bench_vllm")
    monkeypatch.setattr(bench, "ours", lambda llm, prompts, how: 0.001 * how["max_tokens"])
    args = Namespace(tiny=True, python=sys.executable, kv_bytes=2**22, repeats=1, plot=tmp_path)
    figures, (_, decode) = bench.compare(args)
    assert figures["vllm"] == "stand-in" and decode.value == pytest.approx(2)
    assert (tmp_path / "ratios.png").exists()


def test_a_timing_may_not_compile(script):
    with (
        pytest.raises(RuntimeError, match="compiled during"),
        script("bench_engine").nothing_compiles(),
    ):
        jax.jit(lambda: 1)()


def test_single_steps_are_timed_in_processes_of_their_own():
    command = [sys.executable, SCRIPTS / "bench_kernel_sets.py", "--tiny", "--only=E2B-prefill-xla"]
    *times, row = subprocess.check_output(command, text=True).splitlines()
    xla, hopper = (float(line.split()[0]) for line in times)
    assert float(row.split()[1]) == pytest.approx(xla / hopper, rel=0.01, abs=0.001)
