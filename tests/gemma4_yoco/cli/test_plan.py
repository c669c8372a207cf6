import pytest

from gemma4_yoco import load
from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.engine import memory
from kv_layout import Geometry
from tests.gemma4_yoco.goldens import GOLDENS

E4B, GIB = "random:gemma-4-E4B", 2**30

SMALLER = ["--quantization fp8", "--quantization int4"]


def test_e4b_on_a_gpu_matches_arithmetic_by_hand(run):
    [plan] = run("plan", "--memory", "80GiB", "--max-model-len", 32768, "--json", model=E4B).records
    sliding, full = 20 * 2 * 2 * 256 * 2, 4 * 2 * 2 * 512 * 2  # layers, K and V, heads, size, bytes
    assert plan["groups"] == {
        "sliding": {"layers": 20, "window": 512, "bytes_per_token": sliding},
        "global": {"layers": 4, "window": None, "bytes_per_token": full},
    }
    assert plan["sequence_bytes"] == 32768 * full + (512 + 16) * sliding
    assert plan["prefill_bytes"] == plan["sequence_bytes"] + 8192 * sliding
    assert plan["kv_cache_bytes"] == (72 - 3) * GIB - plan["weight_bytes"] - plan["tower_bytes"]


def test_the_engine_has_pages_for_as_many_sequences_as_planned_and_no_more(run):
    flags = ("--dtype", "bfloat16", "--max-model-len", 8000, "--max-batch-tokens", 2048)
    [plan] = run("plan", *flags, "--kv-cache-bytes", "5GiB", "--json", model=E4B).records
    geometry = Geometry(open_checkpoint(E4B).config.cache_groups)

    def holds(seqs):
        limits = memory.fit(
            geometry, 5 * GIB, 8000, max_model_len=8000, max_num_seqs=seqs, max_batch_tokens=2048
        )
        return all(
            limits.pages[g.name] >= memory.pages_needed(geometry, g, 8000, seqs, 2048)
            for g in geometry.groups
        )

    assert holds(plan["sequences"]) and not holds(plan["sequences"] + 1)


def test_a_recurrent_models_state_counts_once_for_each_sequence(run):
    flags = ("--memory", "80GiB", "--max-model-len", 1024, "--json")
    [plan] = run("plan", *flags, model="random:Qwen3.5-4B").records
    # For each layer and key head: two matrices of 128 rows, and 8 rows for the convolution.
    assert plan["state_bytes"] == 24 * 16 * (2 * 128 + 8) * 128 * 4
    assert plan["sequence_bytes"] == plan["state_bytes"] + 1024 * 8 * 2 * 4 * 256 * 2


@pytest.mark.parametrize("name", ["gemma4-e2b-like", "gpt-oss", "qwen3.5"])
def test_weight_bytes_are_those_of_the_loaded_model(run, name):
    [plan] = run("plan", "--dtype", "bfloat16", "--json", model=str(GOLDENS / name)).records
    assert plan["weight_bytes"] == load(GOLDENS / name, "bfloat16").nbytes


def test_a_model_that_does_not_fit_still_gets_its_plan(run):
    result = run("plan", "--memory", "12GiB", "--language-model-only", model=E4B)
    assert result.status == 0
    assert all(
        text in result.out
        for text in ("40 KiB per token", "no room", " 0 fit", "--quantization fp8")
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--max-model-len", 5000], "4096 positions"),
        (["--memory", "1GiB", "--kv-cache-bytes", "1MiB"], "only one of"),
        (["--dtype", "i4,(,"], "dtype must be"),
    ],
)
def test_bad_arguments_are_refused(refusal, args, cause):
    assert cause in refusal("plan", *args)


def test_fp8_pages_hold_nearly_twice_the_tokens(run):
    command = ("plan", "--model", "random:gemma-4-E4B", "--memory", "80GiB", "--json")
    wide, narrow = (run(*command, *more).records[0] for more in ((), ("--kv-dtype", "fp8")))
    assert 1.9 < wide["kv_bytes_per_token"] / narrow["kv_bytes_per_token"] < 2


def test_advice_names_the_length_that_fits_and_following_it_makes_one_fit(run):
    command = ("plan", "--model", "random:gemma-4-31B", "--memory", "79GiB", "--json")
    [plan] = run(*command).records
    assert plan["sequences"] == 0 and plan["longest_sequence"] > 32768
    [advised] = run(*command, *plan["advice"][0].split()).records
    assert (advised["sequences"], advised["advice"]) == (1, [])
    [smaller] = run(*command, "--gpu-memory-utilization", 0.75).records
    assert smaller["longest_sequence"] < 2048


@pytest.mark.parametrize(
    ("budget", "advice"),
    [
        (
            "24GiB",
            ["--quantization int4", "--tensor-parallel 4"],
        ),  # 29.9 GiB in FP8, and 28.6 on each of two
        ("40GiB", [*SMALLER, "--tensor-parallel 2"]),
        (
            "60GiB",
            ["a higher --gpu-memory-utilization", *SMALLER, "--tensor-parallel 2"],
        ),
        ("1GiB", ["more memory"]),
    ],
)
def test_where_the_weights_do_not_fit_only_what_makes_room_is_advised(run, budget, advice):
    [plan] = run("plan", "--memory", budget, "--json", model="random:gemma-4-31B").records
    assert plan["advice"] == advice


def test_smaller_weights_are_not_advised_for_pools_of_a_given_size(run):
    [plan] = run("plan", "--kv-cache-bytes", "1GiB", "--json", model=E4B).records
    assert "a higher --kv-cache-bytes" in plan["advice"]
    assert "--quantization fp8" not in plan["advice"]
