"""Files that the release wrote. Never write them anew: every later release must read them."""

import json
from importlib.metadata import PackageNotFoundError, version

import jax
import pytest
from safetensors.numpy import load_file

from gemma4_yoco import LLM, SamplingParams
from tests.released.common import (
    GOLDENS,
    LIMITS,
    SMALL,
    SMALL_FLAGS,
    TINY,
    assert_holds,
    assert_same_form,
    read_json,
)

RESULTS = GOLDENS / "results"


def test_converted_checkpoint_1(small):
    golden = read_json(SMALL / "golden.json")
    assert small.score(golden["prompt"])[0] == pytest.approx(golden["scores"], abs=2e-3)


def load_released_prefix(name, kv_dtype=None):
    llm = LLM(GOLDENS / name, dtype="float32", kv_dtype=kv_dtype, **LIMITS | {"max_model_len": 64})
    file = f"{name}.fp8.v1.safetensors" if kv_dtype else f"{name}.v1.safetensors"
    return llm, llm.load_prefix(GOLDENS / "prefixes" / file)


def test_prefix_file_1():
    llm, tokens = load_released_prefix("gemma4-unshared")
    golden = load_file(GOLDENS / "gemma4-unshared" / "golden.safetensors")  # from transformers
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    [out] = llm.generate(golden["prompt.2"], params)
    assert tokens == out.cached_tokens == 32
    assert out.logprobs == pytest.approx(golden["logprobs.2"][0, out.token_ids], abs=2e-3)


@pytest.mark.parametrize(("name", "kv_dtype"), [("gemma4-unshared", "fp8"), ("qwen3.5", None)])
def test_prefix_file_1_with_scales_or_recurrent_state(name, kv_dtype):
    assert load_released_prefix(name, kv_dtype)[1] == 32


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the record is of a CPU's settings")
@pytest.mark.parametrize(("task", "flags"), [("mmlu", ""), ("gsm8k", "--max-tokens 2")])
def test_evaluation_results_1(run, tmp_path, task, flags):
    text = (RESULTS / f"{task}.v1.jsonl").read_text()
    header, *kept, last = map(json.loads, text.splitlines())
    # A run resumes only where it began, so the copy names this environment.
    header["versions"] = {package: installed(package) for package in header["versions"]}
    header["hardware"]["device"] = jax.devices()[0].device_kind
    path = tmp_path / "record.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in (header, *kept)) + '{"id": ')

    line = f"eval {task} {TINY} --shots 0 {flags} --json --data"
    report = json.loads(run(line, GOLDENS / "harness" / task, "--output", path).out)
    assert report["resumed"] == len(kept)
    assert_holds(report, {key: header[key] for key in ("format", "task", "prompts_sha256")})
    released = read_json(RESULTS / f"{task}.v1.report.json")
    assert_same_form(report, released | {"versions": {}})
    assert report["predictions"][:-1] == released["predictions"][:-1]

    _, *old, new = map(json.loads, path.read_text().splitlines())
    assert old == kept and new["id"] == last["id"]
    assert_same_form(new, last)


def test_bench_json_1(run):
    released = read_json(RESULTS / "bench.v1.json")
    sizes = "--prompt-len 8 --batch-size 1 --context 8 --decode-steps 2 --repeats 1"
    report = json.loads(run(f"bench {SMALL_FLAGS} {sizes} --no-compare --json --model", SMALL).out)
    assert_same_form(report, released)
    assert report["version"] == released["version"] == 1
