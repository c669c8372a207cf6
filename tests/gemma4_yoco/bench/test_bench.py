import json
from itertools import count, pairwise

import numpy as np
import pytest

from gemma4_yoco import LLM
from gemma4_yoco.bench import candidates, plots
from gemma4_yoco.bench.timing import interleaved_medians
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.cli import main
from gemma4_yoco.models import cost
from kv_layout import Geometry


def config(preset):
    return open_checkpoint(f"random:{preset}").config


def decode_bytes(preset, batch, context):
    return cost.decode_bytes(config(preset), Geometry(config(preset).cache_groups), batch, context)


@pytest.mark.parametrize(("preset", "gigabytes"), [("gemma-4-E4B", 9.29), ("gemma-4-E2B", 4.56)])
def test_a_decode_step_reads_every_matrix_once(preset, gigabytes):
    assert decode_bytes(preset, batch=0, context=1) / 1e9 == pytest.approx(gigabytes, abs=0.005)


def test_a_decode_step_reads_a_window_in_sliding_layers_and_all_in_global_ones():
    one, none = (decode_bytes("gemma-4-E4B", batch, 2000) for batch in (1, 0))
    assert one - none == 35 * 512 * 2048 + 7 * 2000 * 4096


def test_a_decode_step_reads_the_chosen_experts_as_they_are_packed():
    expert = 3 * 2880 * 2880 * (16 + 1) // 32
    none, one, many = (decode_bytes("gpt-oss-20b", batch, 0) for batch in (0, 1, 1000))
    assert (one - none, many - none) == (24 * 4 * expert, 24 * 32 * expert)


def test_a_decode_step_reads_each_recurrent_layers_state():
    one, none = (decode_bytes("Qwen3.5-4B", batch, 2000) for batch in (1, 0))
    state = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)  # a slot pads it a little, to whole tiles
    assert state <= one - none - 8 * 2000 * 4096 < 1.01 * state


def test_a_token_is_multiplied_by_the_active_parameters_alone():
    flops = cost.prefill_flops(config("gemma-4-26B-A4B"), 1, fast=True)
    assert flops / 2e9 == pytest.approx(3.8, abs=0.05)


def test_fast_prefill_needs_the_share_of_flops_that_the_layer_counts_give():
    fast, slow = (cost.prefill_flops(config("gemma-4-E4B"), 8192, on) for on in (True, False))
    assert fast / slow == pytest.approx(23 / 42, rel=0.02)


@pytest.mark.slow
def test_bench_times_each_setting_and_draws_them(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    sizes = "--prompt-len 16 --context 16 --decode-steps 4 --repeats 2"
    assert main([*f"bench --model random:tiny {sizes} --json --plot".split(), str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    first = {row["setting"]: row for row in report["first_token"]}
    assert list(first) == ["page-major", "layer-major", "page-major, fast prefill off"]
    assert all(row["seconds"] > 0 for row in first.values())
    assert first["page-major"]["flops"] < first["page-major, fast prefill off"]["flops"]
    assert [row["setting"] for row in report["decode"]] == ["page-major", "layer-major"]

    kernel = {"work": "prefill", "flops": 1e9, "bytes": 1e6, "seconds": {"page-major": 1e-5}}
    report |= {"ceilings": {"flops": 1e15, "bytes": 3e12}, "layouts": ["page-major"]}
    plots.draw_roofline(report | {"kernels": [kernel]}, tmp_path)
    for name in ("first-token", "throughput", "roofline"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_precompiling_covers_all_that_its_calls_need():
    llm = LLM("random:tiny", max_model_len=64, max_num_seqs=2, prefix_cache=False)
    candidate, calls = candidates.ours(llm, "page-major", True), [(1, 5, 1), (2, 12, 3)]
    candidate.precompile(calls)
    count = len(llm.engine.runner.executables.ready)
    for batch, length, tokens in calls:
        completions = candidate.generate(np.ones((batch, length), int), tokens)
        assert [len(c.token_ids) for c in completions] == [tokens] * batch
    assert len(llm.engine.runner.executables.ready) == count


def test_each_rival_follows_each_other_one_equally_often():
    order = []
    medians = interleaved_medians(
        {name: lambda n=name: order.append(n) or len(order) for name in "abc"}, 2
    )
    assert sorted(map("".join, pairwise([*order, "a"]))) == ["ab", "ac", "ba", "bc", "ca", "cb"]
    assert medians == {"a": 2.5, "b": 4, "c": 4}


def test_a_quick_comparison_is_repeated_until_its_time_is_up():
    laps = count(1)
    interleaved_medians({"quick": lambda: next(laps)}, 1, seconds=0.05)
    assert next(laps) > 10
